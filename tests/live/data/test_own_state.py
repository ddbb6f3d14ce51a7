"""Scripts that keep state of their own. A resume equals its twin, or else the hook says what differs."""

import random
from collections import deque
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader

import ckptfix
from tests.support import cli

SAVE = "out/checkpoint-3"


class Weights:
    def __init__(self):
        self.history, self.cache = torch.ones(4), {}

    def update(self, loss):
        self.history.mul_(0.5).add_(loss.detach())

    def at(self, size):
        if size not in self.cache:
            self.cache[size] = torch.ones(size)
        return self.cache[size]

    def state_dict(self):
        return {"history": self.history}

    def load_state_dict(self, state):
        self.history = state["history"]


class RandomShift:
    def __call__(self, sample):
        return sample + random.random()


class Samples:
    def __init__(self):
        self.cache, self.transform = {}, RandomShift()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.full((4,), index / 12)


class AugmentedThenCached(Samples):
    def __getitem__(self, index):
        if index not in self.cache:
            sample = self.transform(torch.full((4,), index / 12))
            self.cache[index] = sample
        return self.cache[index]


class CachedThenAugmented(Samples):
    def __getitem__(self, index):
        if index not in self.cache:
            sample = torch.full((4,), index / 12)
            self.cache[index] = sample
        sample = self.transform(self.cache[index])
        return sample.clamp(0, 1)


def start(dataset, models):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    set_seed(0)
    accelerator = Accelerator(cpu=True)
    ckptfix.guard(accelerator)
    built = [nn.Linear(4, 4) for _ in range(models)]
    optimizers = [torch.optim.Adam(model.parameters(), lr=0.1) for model in built]
    return accelerator, *accelerator.prepare(DataLoader(dataset, batch_size=2, shuffle=True), *built, *optimizers)


def resumed(accelerator):
    if Path(SAVE).exists():
        accelerator.load_state(SAVE)
        return 3
    return 0


def weighted(stop, is_registered=False, dataset=Samples):
    accelerator, loader, model, optimizer = start(dataset(), 1)
    weights = Weights()
    if is_registered:
        accelerator.register_for_checkpointing(weights)
    step, losses = resumed(accelerator), []
    for batch in loader:
        loss = (model(batch).square() * weights.at(4) / weights.history).mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        weights.update(loss)
        losses.append(loss.item())
        step += 1
        if step == stop:
            accelerator.save_state(SAVE)
            break
    return model.weight.tolist()


def clipped(stop):
    accelerator, loader, model, optimizer = start(Samples(), 1)
    step, norms = resumed(accelerator), deque([9.0], maxlen=2)
    for batch in loader:
        accelerator.backward(model(batch).square().mean())
        norms.append(float(accelerator.clip_grad_norm_(model.parameters(), min(norms) / 2)))
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step == stop:
            accelerator.save_state(SAVE)
            break
    return model.weight.tolist()


def adversarial(stop):
    accelerator, loader, generator, critic, of_generator, of_critic = start(Samples(), 2)
    step = resumed(accelerator)
    for batch in loader:
        accelerator.backward(critic(generator(batch).detach()).square().mean())
        of_critic.step()
        of_critic.zero_grad()
        accelerator.backward(-critic(generator(batch)).mean())
        of_generator.step()
        of_generator.zero_grad()
        step += 1
        if step == stop:
            accelerator.save_state(SAVE)
            break
    return critic.weight.tolist()


@pytest.mark.parametrize(
    ("script", "options", "lost"),
    [
        (weighted, {}, "`weights.history`"),
        (weighted, {"is_registered": True}, None),
        (weighted, {"is_registered": True, "dataset": CachedThenAugmented}, None),
        (clipped, {}, "`norms`"),
        (adversarial, {}, None),
    ],
)
def test_a_resume_is_exact_unless_inspect_and_the_hook_name_what_is_lost(capsys, script, options, lost):
    twin = script(None, **options)
    script(3, **options)
    report = " ".join(cli("inspect", SAVE).output.split())
    capsys.readouterr()
    assert (script(None, **options) == twin) == (lost is None)
    caveat = f"; the script trains with {lost}, which is not as it was at the save" if lost else ""
    assert f"continuing at batch 4 of 6{caveat}\n" in capsys.readouterr().err
    assert f"trains with {lost}" in report if lost else "trains with" not in report


def test_samples_that_are_cached_with_their_augmentations_are_named(capsys):
    weighted(3, is_registered=True, dataset=AugmentedThenCached)
    weighted(None, is_registered=True, dataset=AugmentedThenCached)
    assert "continuing at batch 4 of 6; `dataset.cache` changes with each batch" in capsys.readouterr().err
