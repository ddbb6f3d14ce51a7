"""A training script with a data loader, in the forms that people write. It is right in none of them by itself."""

import argparse
import contextlib
import functools
import io
import itertools
import json
import math
import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from tqdm import tqdm

DECODED = []


def parse(words):
    parser = argparse.ArgumentParser()
    parser.add_argument("--output_dir", default="out")
    parser.add_argument("--resume_from_checkpoint")
    parser.add_argument("--seeds_again", action="store_true")
    parser.add_argument("--loop", default="counting")
    parser.add_argument("--sampler", default="shuffled")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--ends_with", default="")
    for flag, default in {"steps": 12, "samples": 10, "batch_size": 2, "accumulation": 1, "seed": 0}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    for flag in ("workers", "stop_at", "limit", "shift"):
        parser.add_argument(f"--{flag}", type=int, default=0)
    for flag in (
        "unprepared",
        "persistent",
        "validates",
        "seeds_epochs",
        "unseeded",
        "all_save",
        "clips_unheld",
        "zeroes",
    ):
        parser.add_argument(f"--{flag}", action="store_true")
    return parser.parse_args(words)


class Crops(torch.utils.data.Dataset):
    """Samples whose augmentation draws from every global generator, and from one of its own."""

    def __init__(self, args):
        self.names, self.calls = ["a", "b"], 0
        self.size, self.shift, self.transforms = args.samples, args.shift, [{"rng": np.random.default_rng(1)}]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        DECODED.append(index)
        crop = [random.gauss(0, 1), np.random.rand(), torch.rand(()).item(), self.transforms[0]["rng"].random()]
        return {"index": index, "x": torch.tensor(crop) + index / self.size + self.shift}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, crops):
        self.crops = crops

    def __len__(self):
        return len(self.crops)

    def __iter__(self):
        return map(self.crops.__getitem__, range(len(self)))


class Buckets:
    """A batch sampler that shuffles its own list in place, so that each order depends on every earlier one."""

    def __init__(self, args, generator):
        order = random.sample(range(args.samples), args.samples)
        self.batches = [order[at : at + args.batch_size] for at in range(0, args.samples, args.batch_size)]
        self.batch_size, self.generator = args.batch_size, generator

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        (self.generator or random).shuffle(self.batches)
        yield from self.batches


class Lazy(Buckets):
    """A batch sampler that draws each batch from the generator that the augmentations use too."""

    def __iter__(self):
        return (random.choice(self.batches) for _ in self.batches)


class Stateful(Buckets):
    def load_state_dict(self, state):
        self.batches = state


def make_loader(args):
    data = Crops(args)
    options = {"num_workers": args.workers, "persistent_workers": args.persistent}
    batch_samplers = {"buckets": Buckets, "seeded buckets": Buckets, "lazy": Lazy, "stateful": Stateful}
    if args.sampler in batch_samplers:
        generator = random.Random(3) if args.sampler == "seeded buckets" else None
        return DataLoader(data, batch_sampler=batch_samplers[args.sampler](args, generator), **options)
    options |= {
        "generator": {"shuffle": True, "generator": torch.Generator().manual_seed(5)},
        "by epoch": {"sampler": DistributedSampler(data, 1, 0)},
        "in order": {"generator": torch.Generator()},  # It then draws no number from the global generator.
        "stream": {},
    }.get(args.sampler, {"shuffle": True})
    return DataLoader(Stream(data) if args.sampler == "stream" else data, args.batch_size, **options)


class Stopped(Exception):  # noqa: N818
    pass


class Run:
    def __init__(self, args, before_prepare):
        self.args, self.seen, self.step = args, [], 0
        settings = DataLoaderConfiguration(use_seedable_sampler=args.sampler == "seedable")
        self.accelerator = accelerator = Accelerator(
            cpu=args.device == "cpu", gradient_accumulation_steps=args.accumulation, dataloader_config=settings
        )
        before_prepare(accelerator)
        set_seed(args.seed)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
        set_seed(args.seed, device_specific=True)
        if args.unseeded:
            random.seed()
            torch.seed()
        self.noise = torch.Generator().manual_seed(7 + accelerator.process_index)
        trained = list(model.parameters())[2 if args.clips_unheld else 0 :]
        self.model, self.optimizer = accelerator.prepare(model, torch.optim.AdamW(trained, lr=0.01))
        self.loader = make_loader(args) if args.unprepared else accelerator.prepare(make_loader(args))
        if args.seeds_again:
            set_seed(args.seed + 1)
        self.per_epoch = -(-len(self.loader) // args.accumulation)
        if saved := args.resume_from_checkpoint and self.checkpoints():
            folder = saved[-1] if args.resume_from_checkpoint == "latest" else Path(args.resume_from_checkpoint)
            accelerator.load_state(Path(args.output_dir, folder.name))
            self.step = int(folder.name.split("-")[1])

    def checkpoints(self):
        return sorted(Path(self.args.output_dir).glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))

    def epochs(self):
        return range(self.step // self.per_epoch, -(-self.args.steps // self.per_epoch))

    def begin_epoch(self, epoch):
        if self.args.seeds_epochs:
            set_seed(100 + epoch)
            self.noise.manual_seed(epoch)
        if self.args.unprepared and self.args.sampler == "by epoch":
            self.loader.sampler.set_epoch(epoch)

    def train(self, batch, count=None):
        """Train on a batch, and save after each step. Return whether the run is at its end."""
        args, accelerator = self.args, self.accelerator
        self.seen.append([count, batch["index"].tolist()])
        if args.zeroes:
            self.model.zero_grad()
        with accelerator.accumulate(self.model):
            x = batch["x"].to(accelerator.device) + torch.randn(4, generator=self.noise).to(accelerator.device)
            accelerator.backward(self.model(x + torch.randn_like(x)).square().mean())
            if args.clips_unheld:
                accelerator.clip_grad_norm_(self.model.parameters(), 0.1)
            self.optimizer.step()
            self.optimizer.zero_grad()
        if accelerator.sync_gradients:
            if self.step == args.stop_at > 0 and args.ends_with == "another step":
                raise Stopped
            self.step += 1
            if accelerator.is_main_process or args.all_save:
                self.save()
            if self.step == args.stop_at and not args.ends_with:
                raise Stopped
            if args.validates:
                torch.rand(3)
        return self.step >= args.steps

    def save(self):
        for folder in (
            self.checkpoints()[: max(len(self.checkpoints()) - self.args.limit + 1, 0)] if self.args.limit else ()
        ):
            shutil.rmtree(folder)
        if self.step == self.args.stop_at and self.args.ends_with == "kill":
            self.optimizer.state_dict = lambda: os.kill(os.getpid(), signal.SIGKILL)
        if self.step == self.args.stop_at and self.args.ends_with == "error":
            self.optimizer.state_dict = lambda: 1 / 0
        folder = Path(self.args.output_dir, f"checkpoint-{self.step}")
        self.accelerator.save_state(folder)
        if self.args.ends_with == "kill before its note":
            if self.step == self.args.stop_at:
                os.kill(os.getpid(), signal.SIGKILL)
            (folder / "note.json").write_text("{}")


def counting(run):
    for epoch in run.epochs():
        run.begin_epoch(epoch)
        for count, batch in enumerate(run.loader):
            if run.train(batch, count):
                break


def with_progress_bar(run):
    for _epoch in run.epochs():
        bar = tqdm(enumerate(run.loader, 1), disable=True)
        seen = 0
        for count, batch in bar:
            seen += 1  # noqa: SIM113
            bar.set_postfix(mean=1 / seen)
            if run.train(batch, count):
                break


def one_pass(run, loader, *, trains):
    for batch in tqdm(loader, disable=True):
        if trains and run.train(batch):
            break


def evaluating_first(run):
    one_pass(run, run.loader, trains=False)
    for _epoch in run.epochs():
        one_pass(run, run.loader, trains=True)


def drawing_before_its_loop(run):
    torch.rand(3)
    for _epoch in range(run.step // run.per_epoch, 3):
        run.model.train()
        for batch in run.loader:
            if run.train(batch):
                break


def seeding_after_each_epoch(run):
    set_seed(run.step // run.per_epoch)
    for epoch in range(run.step // run.per_epoch, 3):
        for batch in run.loader:
            if run.train(batch):
                break
        set_seed(epoch + 1)


def with_a_partial_collate(run):
    def collate(rows, rng):
        batch = default_collate(rows)
        return batch | {"x": batch["x"] * rng.random()}

    loader = DataLoader(run.loader.dataset, 2, collate_fn=functools.partial(collate, rng=random.Random(3)))
    for _epoch in run.epochs():
        one_pass(run, loader, trains=True)


def validating_at_the_top(run):
    validation = DataLoader(run.loader.dataset if run.args.validates else range(4), shuffle=True)
    for _epoch in run.epochs():
        one_pass(run, validation, trains=False)
        one_pass(run, run.loader, trains=True)


def validating_every_second_epoch(run):
    for epoch in run.epochs():
        for batch in run.loader:
            run.train(batch)
        if epoch % 2 == 1:
            torch.rand(3)


def scoring_inline(run):
    held_out = run.accelerator.prepare(DataLoader(range(4)))
    for _epoch in run.epochs():
        for batch in run.loader:
            run.train(batch)
        for _ in held_out:
            pass


def scoring_in_a_function(run):
    held_out = DataLoader(range(4))

    def score():
        return sum(held_out)

    for _epoch in run.epochs():
        for batch in run.loader:
            run.train(batch)
        score()


def mixing_with_the_batch_before(run):
    before = None
    for _epoch in run.epochs():
        for batch in run.loader:
            mixed = batch["x"] if before is None else batch["x"] + before
            before = batch["x"]
            run.accelerator.backward(run.model(mixed).sum())
            run.train(batch)


def carrying_a_hidden_state(run):
    for _epoch in run.epochs():
        hidden = torch.zeros(())
        for batch in run.loader:
            hidden = run.model(batch["x"] + hidden.detach()).mean()
            run.accelerator.backward(hidden)
            run.train(batch)


def growing_at_one_step(run):
    size = 1
    for _epoch in run.epochs():
        for batch in run.loader:
            if run.step == 3:
                size = 2
            run.accelerator.backward(run.model(batch["x"] * size).sum())
            run.train(batch)


def scheduling_by_the_epochs_loss(run):
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(run.optimizer)
    for _epoch in run.epochs():
        total = 0.0
        for batch in run.loader:
            total += batch["x"].sum().item()
            run.train(batch)
        plateau.step(total)


def capping_its_epochs(run):
    step = run.step
    for _epoch in range(step // len(run.loader), 3):
        for index, batch in enumerate(run.loader):
            if index >= 3:
                break
            step += 1
            if run.train(batch, step):
                return


def decaying_after_its_save(run):
    for _epoch in run.epochs():
        for batch in run.loader:
            run.train(batch)
            run.optimizer.param_groups[0]["lr"] *= 0.9


def with_a_hidden_count(run):
    noise = iter(range(100)).__next__
    for _epoch in run.epochs():
        for batch in run.loader:
            run.train(batch | {"x": batch["x"] + noise()})


def with_a_cursor(run):
    """It is exact by itself, since it restores the place of a dataset that ignores its indices."""

    class Cursor(Crops):
        def __getitem__(self, index):
            self.calls += 1
            return {"index": self.calls, "x": torch.full([4], self.calls / 100)}

    data = Cursor(run.args)
    data.calls = run.step * 2
    loader = DataLoader(data, 2)
    for _epoch in run.epochs():
        for batch in loader:
            if run.train(batch):
                return


def mining_hard_samples(run):
    sampler = torch.utils.data.WeightedRandomSampler(torch.ones(10), 10)
    loader = DataLoader(run.loader.dataset, 2, sampler=sampler)
    for _epoch in run.epochs():
        for batch in loader:
            sampler.weights[batch["index"]] += 1e-9
            run.train(batch)


def changing_its_decay_after_an_epoch(run):
    for epoch in run.epochs():
        for batch in run.loader:
            run.train(batch)
        if epoch == 1:
            run.optimizer.param_groups[0]["weight_decay"] = 0.5


def for_three_more_epochs(run):
    step = run.step
    for _epoch in range(3):
        for batch in run.loader:
            step += 1
            run.train(batch, step)


def for_the_epochs_left(run):
    step = run.step
    left = math.ceil((14 - step) / len(run.loader))
    for _epoch in range(left):
        for batch in run.loader:
            step += 1
            run.train(batch, step)


def for_the_epochs_left_inline(run):
    step = run.step
    for _epoch in range(math.ceil((14 - step) / len(run.loader))):
        for batch in run.loader:
            step += 1
            run.train(batch, step)


def with_sobol_noise(run):
    sobol = torch.quasirandom.SobolEngine(4, scramble=True, seed=1)
    for _epoch in run.epochs():
        for batch in run.loader:
            if run.train(batch | {"x": batch["x"] + sobol.draw(1)}):
                break


def forever(loader):
    while True:
        yield from loader


def by_steps(run):
    batches = forever(run.loader)
    for step in range(run.step, run.args.steps):
        run.train(next(batches), step)


def for_the_steps_left(run):
    batches, step = forever(run.loader), run.step
    for index in range(run.args.steps - step):
        batch = next(batches)
        if index % 4 == 2:
            run.accelerator.backward(run.model(batch["x"]).mean())
        step += 1
        run.train(batch, step)


def caching_its_samples(run):
    cache = {}
    for _epoch in run.epochs():
        for batch in run.loader:
            first = cache.setdefault(batch["index"][0].item(), batch["x"][0])
            run.accelerator.backward(run.model(first).mean())
            if run.train(batch):
                return


def counting_by_its_bar(run):
    for _epoch in run.epochs():
        bar = tqdm(run.loader, file=io.StringIO(), mininterval=0)
        for batch in bar:
            if run.train(batch) or bar.n == 3:
                break


def counting_after_its_save(run):
    step = max(run.step - 1, 0)
    for _epoch in run.epochs():
        for batch in run.loader:
            run.train(batch)
            step += 1
            if step == run.args.steps:
                return


def restarting_its_iterator(run):
    batches, step = iter(run.loader), run.step
    while step < run.args.steps:
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(run.loader)
            batch = next(batches)
        step += 1
        run.train(batch, step)


def never_restoring_its_epoch(run):
    step = run.step
    for _epoch in range(100):
        for batch in run.loader:
            step += 1
            if run.train(batch, step):
                return


def skipping_by_its_counter(run):
    first_epoch, resume_step = divmod(run.step, run.per_epoch)
    for epoch in run.epochs():
        for count, batch in enumerate(run.loader):
            if epoch == first_epoch and count < resume_step:
                continue
            if run.train(batch, count):
                break


def skipping_from_the_first_epoch(run):
    resume_step, step = run.step, 0
    for _epoch in range(3):
        for batch in run.loader:
            step += 1
            if step <= resume_step:
                continue
            if run.train(batch, step):
                break


class Skipper:
    def __init__(self, run):
        self.run, self.to_skip = run, run.step % run.per_epoch

    def take(self, batch):
        if self.to_skip > 0:
            self.to_skip -= 1
            return False
        return self.run.backward(batch)


def skipping_in_a_method(run):
    run.backward = run.train
    skipper = Skipper(run)
    for _epoch in run.epochs():
        for batch in run.loader:
            if skipper.take(batch):
                break


def on_few_lines(run):
    batches = iter(run.loader)
    for step in range(run.step, run.args.steps):
        try: batch = next(batches)  # fmt: skip  # noqa: E701
        except StopIteration: batches = iter(run.loader); batch = next(batches)  # fmt: skip  # noqa: E701, E702
        run.train(batch, step)


def logging_every(loader):
    count = 0
    for batch in loader:
        yield batch
        count += 1  # noqa: SIM113
        if count % 100 == 0:
            print(count)


def through_a_logger(run):
    for _epoch in run.epochs():
        for count, batch in enumerate(logging_every(run.loader)):
            if run.train(batch, count):
                break


class Stepper:
    def __init__(self, run):
        self.run, self.batches, self.step, self.save = run, forever(run.loader), run.step, run.save
        run.save, self.stop_at, run.args.stop_at = lambda: None, run.args.stop_at, 0

    def take_step(self):
        for _ in range(1):
            self.run.train(next(self.batches))
        self.step += 1
        self.save()


def with_a_method_for_each_step(run):
    stepper = Stepper(run)
    while stepper.step < (stepper.stop_at or run.args.steps):
        stepper.take_step()


def reordering_its_dataset(run):
    for _epoch in run.epochs():
        run.loader.dataset.names.reverse()
        for batch in run.loader:
            run.train(batch)


def fetching_before_it_saves(run):
    batches = forever(run.loader)
    batch = next(batches)
    for step in range(run.step, run.args.steps):
        run.save = lambda: None
        with contextlib.suppress(Stopped):
            run.train(batch, step)
        batch = next(batches)
        Run.save(run)
        if run.step == run.args.stop_at:
            return


def stepping_by_epoch(run):
    schedule = run.accelerator.prepare(torch.optim.lr_scheduler.StepLR(run.optimizer, 1))
    for _epoch in run.epochs():
        for batch in run.loader:
            run.train(batch)
        schedule.step()


def stepping_on_the_same_line(run):
    schedule = run.accelerator.prepare(torch.optim.lr_scheduler.StepLR(run.optimizer, 1))
    for _epoch in run.epochs():
        one_pass(run, run.loader, trains=True); schedule.step()  # fmt: skip  # noqa: E702


def validating_a_batch_at_a_time(run):
    others = forever(DataLoader(range(8), shuffle=True))
    for _epoch in run.epochs():
        for batch in run.loader:
            run.train(batch)
            with torch.no_grad():
                next(others)


def staying_in_eval_mode(run):
    for _epoch in run.epochs():
        run.model.train()
        for batch in run.loader:
            run.train(batch)
            run.model.eval()


def freezing_once(run):
    for _epoch in run.epochs():
        for batch in run.loader:
            if run.step == 3:
                run.model[0].requires_grad_(False)
            run.train(batch)


def with_a_curriculum(run):
    for _epoch in run.epochs():
        run.loader.dataset.shift = run.step / 10
        for batch in run.loader:
            run.train(batch)


def validating_after_a_stop(run):
    stop_at, run.args.stop_at, run.save = run.args.stop_at, 0, lambda: None
    for _epoch in run.epochs():
        for batch in run.loader:
            if run.train(batch) or run.step == stop_at:
                break
        torch.rand(3)
        if run.step == stop_at:
            return Run.save(run)
    return None


def shifting_after_each_epoch(run):
    for _epoch in run.epochs():
        for batch in run.loader:
            run.train(batch)
        run.loader.dataset.shift += 0.5
        run.loader.dataset.names.reverse()


def keeping_a_scale(run):
    scale = 1
    for _epoch in run.epochs():
        for count, batch in enumerate(run.loader):
            if count % 3 == 0:
                scale = random.uniform(1, 2)
            run.accelerator.backward(run.model(batch["x"] * scale).sum())
            run.train(batch)


def repeating_each_batch(run):
    for _epoch in range(run.step // 10, 2):
        for batch in run.loader:
            for _ in range(2):
                run.train(batch)


def counting_its_losses(run):
    for epoch in run.epochs():
        losses = []
        for batch in run.loader:
            run.train(batch, epoch * 5 + len(losses))
            losses.append(0)


def saving_at_the_top(run):
    batches, stop_at, run.args.stop_at, run.save = forever(run.loader), run.args.stop_at, 0, lambda: None
    for step in range(run.step, run.args.steps):
        Run.save(run)
        if step == stop_at > 0:
            return
        run.train(next(batches), step)


def validating_with_persistent_workers(run):
    others = DataLoader(range(2), num_workers=1, persistent_workers=True)
    for _epoch in run.epochs():
        for batch in run.loader:
            if run.train(batch):
                break
        with torch.no_grad():
            list(others)


def previewing_once_an_epoch(run):
    for _epoch in run.epochs():
        was_shown = False
        for batch in run.loader:
            if not was_shown:
                torch.randn(3)
                was_shown = True
            run.train(batch)


def dropping_its_last_gradients(run):
    """It steps at every second batch and saves after each epoch, so the fifth batch's gradients are thrown away."""
    for epoch in range(run.step, 3):
        run.optimizer.zero_grad()
        for count, batch in enumerate(run.loader):
            run.seen.append(batch["index"].tolist())
            run.accelerator.backward(run.model(batch["x"]).sum())
            if count % 2:
                run.optimizer.step()
                run.optimizer.zero_grad()
        run.step = epoch + 1
        run.save()


def previewing_its_own_data(run):
    for _epoch in run.epochs():
        for batch in run.loader:
            run.train(batch)
            if run.step == 7:
                next(iter(run.loader))


def with_negative_samples(run):
    for _epoch in run.epochs():
        run.loader.dataset.negatives = torch.randperm(100).tolist()
        for batch in run.loader:
            run.train(batch)


def with_a_second_stream(run):
    extra = (row for _ in range(100) for row in torch.randn(3, 4))
    for _epoch in run.epochs():
        for batch in run.loader:
            next(extra)
            run.train(batch)


def drawing_on_first_use(run):
    noise = None
    for _epoch in run.epochs():
        for batch in run.loader:
            if noise is None:
                noise = torch.randn(4)
            run.train(batch)


def decaying_by_hand(run):
    for _epoch in run.epochs():
        for group in run.optimizer.param_groups:
            group["lr"] *= 0.8
        for batch in run.loader:
            run.train(batch)


def drawing_by_epoch(run):
    for epoch in run.epochs():
        run.begin_epoch(epoch)
        scale = random.uniform(1, 2)
        for batch in run.loader:
            if run.train(batch | {"x": batch["x"] * scale}):
                break


def adding_its_first_step_later(run):
    for _epoch in run.epochs():
        first = run.step
        for count, batch in enumerate(run.loader):
            step = count
            step += first
            if run.train(batch, step):
                break


def skipping_with_accelerate(run):
    for _epoch in run.epochs():
        loader = skip_first_batches(run.loader, run.step % run.per_epoch)
        for batch in loader:
            if run.train(batch):
                break


def skipping_with_islice(run):
    for _epoch in run.epochs():
        done = run.step % run.per_epoch
        loader = itertools.islice(run.loader, done, None) if done else run.loader
        for batch in loader:
            if run.train(batch):
                break


def winding_forward(run):
    batches = forever(run.loader)
    for _ in range(run.step):
        next(batches)
    for step in range(run.step, run.args.steps):
        run.train(next(batches), step)


def with_a_counter_of_its_own(run):
    for _epoch in run.epochs():
        count = 0
        for batch in run.loader:
            count += 1  # noqa: SIM113
            if run.train(batch, count):
                break


def adding_its_first_step(run):
    for _epoch in run.epochs():
        first = run.step
        for count, batch in enumerate(run.loader):
            if run.train(batch, first + count):
                break


def with_the_next_epoch(run):
    for _epoch in range(-(-run.step // run.per_epoch), 3):
        for batch in run.loader:
            run.train(batch)


def cycling(run):
    batches = itertools.cycle(run.loader)
    for step in range(run.step, run.args.steps):
        run.train(next(batches), step)


def ahead(loader):
    batches = iter(loader)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


def prefetching(run):
    for _epoch in run.epochs():
        for batch in ahead(run.loader):
            if run.train(batch):
                break


def by_the_loaders_length(run):
    for _epoch in run.epochs():
        batches = iter(run.loader)
        for _ in range(len(run.loader)):
            if run.train(next(batches)):
                break


def main(words=None, before_prepare=lambda _: None):
    """Train, and return the batches that were trained on and the weights."""
    run = Run(parse(words), before_prepare)
    try:
        globals()[run.args.loop](run)
    except Stopped:
        run.accelerator.wait_for_everyone()
    return {"seen": run.seen, "weights": [parameter.cpu().tolist() for parameter in run.model.parameters()]}


if __name__ == "__main__":
    Path(f"result-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(main()))
