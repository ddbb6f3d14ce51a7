"""A small real run on a warm-up and a cosine, scheduled as the diffusers scripts do it."""

import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from diffusers.optimization import get_scheduler


def cosine(optimizer, processes):
    return get_scheduler("cosine", optimizer, num_warmup_steps=2 * processes, num_training_steps=20 * processes)


class Run:
    def __init__(self, lr=1e-2, *, ratio=0.25, optimizer=torch.optim.AdamW, schedule=cosine):
        torch.manual_seed(0)
        self.accelerator = Accelerator(cpu=True)
        model = torch.nn.Sequential(torch.nn.Linear(5, 6), torch.nn.Linear(6, 3))
        groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": lr * ratio}]
        self.optimizer = optimizer(groups, lr=lr)
        scheduler = schedule(self.optimizer, self.accelerator.num_processes)
        self.model, self.stepper, self.scheduler = self.accelerator.prepare(model, self.optimizer, scheduler)

    def train(self, steps):
        """The rates that each step had."""
        rates = []
        for _ in range(steps):
            rates += [group["lr"] for group in self.optimizer.param_groups]
            self.accelerator.backward((self.model(torch.randn(4, 5)) - 1).square().mean())
            self.stepper.step()
            self.scheduler.step()
            self.stepper.zero_grad()
        return rates

    def saved(self, folder, steps):
        self.train(steps)
        self.accelerator.save_state(str(folder))
        return folder

    def resume(self, folder):
        self.accelerator.load_state(str(folder))
        return self

    def weights(self):
        return torch.cat([parameter.detach().flatten() for parameter in self.model.parameters()])

    def moments(self, key="exp_avg"):
        return torch.cat([state[key].flatten() for state in self.optimizer.state.values()])

    def noise(self):
        return [random.random(), float(np.random.rand()), torch.rand(1).item()]


def _reset():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def run():
    yield Run
    _reset()


@pytest.fixture
def on_ranks(tmp_path):
    """Call a function in each of several real processes, and return what they return. Forking spares the imports."""

    def rank(index, number, work):
        _reset()
        names = {"RANK": index, "LOCAL_RANK": index, "WORLD_SIZE": number, "LOCAL_WORLD_SIZE": number}
        os.environ.update({name: str(value) for name, value in names.items()}, MASTER_ADDR="127.0.0.1")
        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=index, world_size=number)
        torch.save(work(), tmp_path / f"result-{index}")
        torch.distributed.barrier()

    def start(number, work):
        (tmp_path / "meeting").unlink(missing_ok=True)
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=rank, args=(index, number, work), daemon=True) for index in range(number)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
            process.kill()
        assert [process.exitcode for process in ranks] == [0] * number
        return [torch.load(tmp_path / f"result-{index}") for index in range(number)]

    return start
