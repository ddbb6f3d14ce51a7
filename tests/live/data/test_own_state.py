"""Scripts that keep state of their own. A resume equals its twin, or else the hook says what differs."""

import ast
import copy
import functools
import io
import itertools
import math
import random
import shutil
from collections import deque
from pathlib import Path

import peft
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import set_seed
from diffusers import EMAModel
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import ckptfix
from ckptfix.live.data import unsaved
from tests.live.data.conftest import UNCHECKED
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


class Meter:
    total = 0.0

    def add(self, loss):
        self.total += loss


def by_epoch(stop, uses):
    accelerator, loader, model, optimizer = start(Samples(), 1)
    model.register_buffer("temperature", torch.ones(()))
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer.optimizer)
    step = resumed(accelerator)
    for _epoch in range(step // 6, 2):
        meter, bar = Meter(), tqdm(total=6, file=io.StringIO())
        if uses == "a meter":
            model.temperature.mul_(0.5)
        for batch in loader:
            loss = model(batch / model.temperature).square().mean()
            if bar.n > 4:
                loss = loss * 2
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            meter.add(loss.item())
            bar.update(uses == "a progress bar")
            step += 1
            if step == stop:
                return accelerator.save_state(SAVE)
        scheduler.step(meter.total)
    return None


def capped(stop):
    accelerator, loader, model, optimizer = start(Samples(), 1)
    step = resumed(accelerator)
    while step < 9:
        for index, batch in enumerate(loader):
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step == 3:
                accelerator.save_state(SAVE)
            if step == stop:
                return None
            if index + 1 == 3:
                break
    return model.weight.tolist()


class Counting:
    def __init__(self, stop):
        self.accelerator, self.loader, self.model, self.optimizer = start(Samples(), 1)
        self.step, self.stop = resumed(self.accelerator), stop
        self.epoch = 1 if self.step else 0

    def one_epoch(self):
        self.epoch += 1
        for batch in self.loader:
            self.accelerator.backward(self.model(batch).square().mean())
            self.optimizer.step()
            self.step += 1
            if self.step == self.stop:
                self.accelerator.save_state(SAVE)

    def fit(self):
        while self.epoch < 2:
            self.one_epoch()


def validating(stop):
    accelerator, loader, model, optimizer = start(Samples(), 1)
    step = resumed(accelerator)
    first_epoch = step // 6
    for epoch in range(first_epoch, 2):
        for batch in loader:
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            step += 1
            if step == stop:
                accelerator.save_state(SAVE)
        if (epoch - first_epoch) % 2 == 0:
            model(torch.randn(4))


@pytest.mark.parametrize(
    ("uses", "lost"),
    [("a meter", ["meter.total", "model.temperature"]), ("a progress bar", ["bar.n", "meter.total"])],
)
def test_what_is_built_up_within_an_epoch_or_at_its_top_is_named(capsys, uses, lost):
    by_epoch(3, uses)
    by_epoch(None, uses)
    assert f"trains with `{lost[0]}` and `{lost[1]}`, which the resume has not restored" in capsys.readouterr().err


@pytest.mark.parametrize("stop", [3, 5])
def test_an_epoch_that_the_script_caps_is_not_entered_again(stop):
    twin = capped(None)
    shutil.rmtree(SAVE)
    capped(stop)
    assert capped(None) == twin


def test_an_epoch_that_a_method_counts_at_its_top_is_not_taken_for_the_saved_one(capsys):
    Counting(3).fit()
    Counting(None).fit()
    assert "left as the script has it, since the script goes on with another epoch" in capsys.readouterr().err


def previewing(stop):
    accelerator, loader, model, optimizer = start(Samples(), 1)
    step = resumed(accelerator)
    for index, batch in enumerate(loader):
        if index == 0:
            preview = batch
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        step += 1
        if step == stop:
            accelerator.save_state(SAVE)
    return model(preview)


def test_a_script_that_keeps_its_first_batch_is_given_one(capsys):
    previewing(3)
    assert previewing(None).shape == (2, 4)
    assert "needs an epoch's first batch, at which it sets `preview`" in capsys.readouterr().err


class Distilling(Counting):
    best = math.inf

    def fit(self):
        for _epoch in range(self.step // 6, 2):
            teacher = copy.deepcopy(self.model)
            for batch in self.loader:
                self.accelerator.backward((self.model(batch) - teacher(batch) - 1).square().mean())
                self.optimizer.step()
                self.step += 1
                self.validate(1 / self.step)
                if self.step == self.stop:
                    return self.accelerator.save_state(SAVE)
        return None

    def validate(self, loss):
        if loss < self.best:
            self.best = loss
        else:
            for group in self.optimizer.param_groups:
                group["lr"] *= 0.5


def test_a_copy_of_the_model_and_a_best_loss_that_sets_the_rate_are_named(capsys):
    Distilling(3).fit()
    Distilling(None).fit()
    assert "trains with `self.best` and `teacher`, which the resume has not restored" in capsys.readouterr().err


class Remembering(Samples):
    @functools.cache  # noqa: B019
    def latent(self, index):
        return torch.randn(4)

    def __getitem__(self, index):
        return self.latent(index)


def clearing(stop):
    accelerator, loader, model, optimizer = start(samples := Remembering(), 1)
    for epoch in range(resumed(accelerator) // 3, 2):
        samples.latent.cache_clear()
        set_seed(epoch)
        for batch in loader:
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        if stop:
            return accelerator.save_state(SAVE)
    return model.weight.tolist()


def test_finding_the_place_leaves_nothing_in_a_cache_that_the_script_has_emptied():
    twin = clearing(None)
    clearing(3)
    assert clearing(None) == twin


class WarmUp(nn.Module):
    calls = 0

    def forward(self, batch):
        self.calls += 1
        return batch * min(self.calls / 5, 1)


def looking_ahead(stop, clamps):
    accelerator, loader, model, optimizer = start(Samples(), 1)
    slow, net = [weight.detach().clone() for weight in model.parameters()], nn.Sequential(WarmUp(), model)
    step = resumed(accelerator)
    for batch in loader:
        accelerator.backward(net(batch).square().mean())
        optimizer.step()
        step += 1
        for kept, weight in zip(slow, model.parameters(), strict=True):
            kept.lerp_(weight.detach(), 0.5)
            weight.data.copy_(kept)
        if step == stop:
            accelerator.save_state(SAVE)
            if clamps:
                model.weight.data.clamp_(-0.1, 0.1)
            break


@pytest.mark.parametrize(
    ("clamps", "told"), [(False, "`net.0.calls` and `slow`"), (True, "`model.weight.data.clamp_`")]
)
def test_slow_weights_a_layers_count_and_a_clamp_after_the_save_are_named(capsys, clamps, told):
    looking_ahead(3, clamps)
    looking_ahead(None, clamps)
    assert told in capsys.readouterr().err


def filtered(model, history):
    """Add a running mean of the gradients to them, and return that mean."""
    history = model.weight.grad.clone() if history is None else history.lerp(model.weight.grad, 0.1)
    model.weight.grad += history
    return history


def intervening(stop, habit):
    accelerator, loader, model, optimizer = start(Samples(), 1)
    model.register_parameter("base", nn.Parameter(torch.ones(1), requires_grad=False))
    accelerator.register_save_state_pre_hook(lambda _, weights, __: weights[0].update(base=torch.ones(1)))
    step = resumed(accelerator)
    history, mean, validated = None, None, step if habit == "validates" else 0
    for batch in loader:
        loss = model(batch).square().mean()
        accelerator.backward(loss)
        if habit == "filters":
            history = filtered(model, history)
        if habit == "drops":
            mean = loss.item() if mean is None else (mean + loss.item()) / 2
        if mean and loss.item() > 2 * mean:
            optimizer.zero_grad()
        optimizer.step()
        step += 1
        if habit == "validates" and step - validated >= 2:
            validated = step
            torch.rand(1)
        model.base.data += habit == "drifts"
        if step == stop:
            accelerator.save_state(SAVE)
        if stop and step > stop:
            break


@pytest.mark.parametrize(
    ("habit", "told"),
    [
        ("filters", "`history`"),
        ("drops", "`mean`"),
        ("validates", "`validated`"),
        ("drifts", "weights that it doesn't train"),
    ],
)
def test_state_that_shows_only_after_the_first_loss_is_named(capsys, habit, told):
    intervening(3, habit)
    intervening(None, habit)
    assert told in capsys.readouterr().err


class Lookahead:
    def __init__(self, model):
        self.pairs = list(model.parameters())
        self.slow = [weight.detach().clone() for weight in self.pairs]

    def sync(self):
        for slow, weight in zip(self.slow, self.pairs, strict=True):
            weight.data.copy_(slow.lerp_(weight.data, 0.5))


def with_helpers(stop):
    accelerator, loader, model, optimizer = start(Samples(), 1)
    ema, lookahead, best = EMAModel(model.parameters()), Lookahead(model), math.inf
    step = resumed(accelerator)
    for batch in loader:
        loss = model(batch).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        step += 1
        lookahead.sync()
        ema.step(model.parameters())
        if loss.item() < best:
            best = loss.item()
        if step == stop:
            accelerator.save_state(SAVE)
        if loss.item() > best + 1e9:
            break


def test_an_unsaved_ema_a_helpers_weights_and_the_score_that_stops_a_run_are_named(capsys):
    with_helpers(3)
    with_helpers(None)
    assert "`best`, `ema.shadow_params` and `lookahead.slow`" in capsys.readouterr().err


def hooked(stop):
    accelerator, loader, model, optimizer = start(Samples(), 1)
    model.weight.register_hook(functools.partial(lambda calls, gradient: gradient - next(calls), itertools.count()))
    step = resumed(accelerator)
    for batch in loader:
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        step += 1
        if step == stop:
            accelerator.save_state(SAVE)


def test_another_result_of_the_first_step_is_reported_whatever_its_cause(capsys):
    hooked(3)
    hooked(None)
    assert "this step has another result" in capsys.readouterr().err


CACHING = """
@functools.cache
def null_embedding():
    return torch.randn(4)

def train():
    for batch in loader:
        if step == initial_step + 3:
            validate(model, null_embedding())
"""


def test_a_cached_draw_and_a_check_soon_after_the_start_are_found():
    module = ast.parse(CACHING)
    assert unsaved._drawn_on_first_use(module, module.body[1]) == ["null_embedding()"]
    assert unsaved._validating_from_start(module.body[1]) == ["initial_step"]


def test_a_validation_that_is_timed_from_the_start_is_named(capsys):
    validating(3)
    validating(None)
    assert "times its validation from `first_epoch`" in capsys.readouterr().err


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
    caveat = f"; the script trains with {lost}, which the resume has not restored" if lost else UNCHECKED
    assert f"continuing at batch 4 of 6{caveat}\n" in capsys.readouterr().err
    assert f"trains with {lost}" in report if lost else "not exactly" not in report, report


class Replacing(Samples):
    def __getitem__(this, index):  # noqa: N805
        this.cache[index] = random.choice([0.0, 1.0])
        return torch.full((4,), this.cache.get(0, 0.5))


def test_a_dataset_is_read_whatever_it_calls_itself(capsys):
    weighted(3, is_registered=True, dataset=Replacing)
    weighted(None, is_registered=True, dataset=Replacing)
    assert "`dataset.cache` changes with each batch" in capsys.readouterr().err


def allocating_ranks(stop):
    accelerator, loader, *_ = start(Samples(), 1)
    config = peft.AdaLoraConfig(init_r=4, target_r=1, total_step=12, target_modules=["0"])
    model = peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), config)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    step = resumed(accelerator)
    for batch in loader:
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        model.base_model.update_and_allocate(step)
        optimizer.zero_grad()
        step += 1
        if step == stop:
            return accelerator.save_state(SAVE)
    return None


def test_the_scores_by_which_adalora_allocates_its_ranks_are_named(capsys):
    allocating_ranks(3)
    allocating_ranks(None)
    assert "`model.base_model.rankallocator`, which the resume has not restored" in capsys.readouterr().err


def test_a_function_that_caches_its_draws_for_the_dataset_is_named(capsys):
    weighted(3, is_registered=True, dataset=Remembering)
    weighted(None, is_registered=True, dataset=Remembering)
    assert "`latent.cache` changes with each batch" in capsys.readouterr().err


def test_samples_that_are_cached_with_their_augmentations_are_named(capsys):
    weighted(3, is_registered=True, dataset=AugmentedThenCached)
    weighted(None, is_registered=True, dataset=AugmentedThenCached)
    assert "continuing at batch 4 of 6; `dataset.cache` changes with each batch" in capsys.readouterr().err
