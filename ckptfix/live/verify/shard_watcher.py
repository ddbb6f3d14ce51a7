"""Watch a script under FSDP up to its first step, whatever loads its checkpoint. This runs in its own processes."""

import os
import pickle
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch

from ckptfix.core.checkpoint import Name, Optimizer
from ckptfix.core.proof import Proof, Strength, UnverifiableError
from ckptfix.core.target import Resume
from ckptfix.core.wording import count, listed
from ckptfix.live.frameworks import accelerate as accelerate_api
from ckptfix.live.process import devices, diagnoses, naming
from ckptfix.live.process.tensors import equals
from ckptfix.live.verify import leaving
from ckptfix.live.verify.interception import WRITES_NOTHING
from ckptfix.live.verify.overflow import OverflowFinder
from ckptfix.live.verify.script_run import RESUME, RankReport
from ckptfix.live.verify.steps import Steps
from ckptfix.trainers.sharded.sharded_state import plain_key

_LOADERS = ("load_state", "load_fsdp_model", "load_fsdp_optimizer", "load_shards", "_load_state_dict")


def of_torch(_: ModuleType, work: Path) -> None:
    """Send every optimizer step, and in a rank's process any uncaught exception, to the watcher."""
    from ckptfix.live.frameworks import torch as torch_api

    torch_api.before_step(lambda optimizer, _: _watcher(work).stepping(optimizer))
    if "LOCAL_RANK" in os.environ:  # A launcher imports torch too, and has nothing to report.
        sys.excepthook = lambda _, error, __: _watcher(work).crashed(error)


def of_accelerate(_: ModuleType, __: Path) -> None:
    """Keep accelerate from saving and from starting trackers."""
    accelerate_api.install(WRITES_NOTHING)


@cache
def _watcher(work: Path) -> "ShardWatcher":
    return ShardWatcher(work)


class ShardWatcher:
    """The watcher of one rank under FSDP. It builds the proof, and ends the process once it has one."""

    def __init__(self, work: Path) -> None:
        self._work, self._proof = work, Proof(Strength.SCRIPT)
        self._resume: Resume = pickle.loads((work / RESUME).read_bytes())
        self._steps: Steps | None = None
        self._device, self._is_stepping = torch.device("cpu"), False

    def stepping(self, optimizer: Any) -> None:
        """Take and judge the step that the optimizer is about to take. Before the first, compare with the files."""
        # torch takes a dummy step to create the optimizer state that it will load into. That step is ignored.
        if self._is_stepping or any(frame.name == "_init_optim_state" for frame in traceback.extract_stack(limit=12)):
            return
        self._is_stepping, doing = True, "the comparison"
        try:
            if self._steps is None:
                with torch.no_grad():
                    self._compare(optimizer)
                self._steps = Steps(self._proof, OverflowFinder({}), is_scaled=False)
            doing = "the step"
            is_decided = self._steps.take(_local_shards(optimizer), optimizer.step)
        except Exception as error:
            diagnoses.record(self._proof, error, "step-failed" if self._steps else None, doing)
            self._end()
        self._is_stepping = False
        if is_decided:
            self._end(waits=True)

    def crashed(self, error: BaseException) -> NoReturn:
        """Record an uncaught exception, as a failed load if it came from loading, and end the process."""
        is_loading = any(frame.name in _LOADERS for frame in traceback.extract_tb(error.__traceback__))
        # torch gathers the ranks' errors into one of its own, which says nothing in its first lines.
        failures = getattr(error, "failures", None) if type(error).__name__ == "CheckpointException" else None
        cause = next(iter(failures.values()))[0] if failures else error
        is_loading = (is_loading or bool(failures)) and "Connection" not in str(cause)
        diagnoses.record(self._proof, cause, *(("load-failed", "loading") if is_loading else (None, "the script")))
        self._end()

    def _compare(self, optimizer: Any) -> None:
        """Compare the weights, the optimizer and the scheduler with the checkpoint.

        Every rank gathers the same tensors in the same order, one at a time.
        """
        proof, checkpoint = self._proof, self._resume.checkpoint
        groups = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
        models = [model for model in naming.roots() if not groups.keys().isdisjoint(map(id, model.parameters()))]
        if any(type(module).__name__ == "FullyShardedDataParallel" for model in models for module in model.modules()):
            raise UnverifiableError("ckptfix can compare only FSDP2's parameters with the files, and this is FSDP1")
        if not models:
            message = "the optimizer holds none of the models' parameters, which would stop learning"
            proof.fail("optimizer-detached", message, needs="make the optimizer after the model has been sharded")
            self._end(waits=True)
        model = max(models, key=lambda candidate: sum(id(parameter) in groups for parameter in candidate.parameters()))
        by_key = {_plain(key): parameter for key, parameter in model.named_parameters(remove_duplicate=False)}
        self._device = next(iter(by_key.values())).device
        proof.device = devices.describe(self._device)
        live = {
            weight.name: by_key[_plain(weight.key)]
            for weight in checkpoint.weights
            if weight.name and _plain(weight.key) in by_key
        }
        file, saved = max(checkpoint.optimizers.items(), key=lambda pair: len(live.keys() & pair[1].names))
        if not saved.certainty.has_names:
            raise UnverifiableError(f"{file} records no names, so its states can't be told apart")
        component = next((name.component for name in saved.names if name in live), None)
        live = {name: parameter for name, parameter in live.items() if name.component == component}

        self._compare_weights(live, by_key, groups)
        self._compare_optimizer(optimizer, saved, live, groups)
        self._compare_scheduler(optimizer, file)
        others = [
            *(["the buffers"] if len(live) < len(checkpoint.tensors) else []),
            *sorted(checkpoint.optimizers.keys() - {file}),
        ]
        proof.not_proved.append(f"{listed([*others, 'the random state'], 5)}: only the first step is watched")

    def _compare_weights(self, live: dict[Name, Any], by_key: dict[str, Any], groups: dict[int, Any]) -> None:
        """Check that each parameter equals its saved weight, and that every trained parameter has a saved weight."""
        tensors = self._resume.checkpoint.tensors
        known = set(map(id, live.values()))
        wrong = [str(name) for name, parameter in live.items() if not equals(_gathered(parameter), tensors[name])]
        wrong += [
            key
            for key, parameter in by_key.items()
            if id(parameter) in groups and parameter.requires_grad and id(parameter) not in known
        ]
        if wrong:
            message = f"{count(len(wrong), 'parameter')} don't hold their saved weights at the first step"
            needs = "give the command whatever flag makes the script resume from this checkpoint"
            self._proof.fail(
                "weights-not-restored", message, listed(wrong, 1), needs if len(wrong) >= len(live) else None
            )
        else:
            self._proof.proved.append(
                f"gathered from the ranks, all {count(len(live), 'saved parameter')} equal the shards'"
            )

    def _compare_optimizer(
        self, optimizer: Any, saved: Optimizer, live: dict[Name, Any], groups: dict[int, Any]
    ) -> None:
        """Check that each saved optimizer state is on the parameter that it was saved for."""
        if strays := list(_without_their_state(optimizer, saved, live, groups)):
            message = f"in the process, {count(len(strays), 'parameter')} lack their own saved optimizer state"
            self._proof.fail("moments-not-restored", message, listed(strays, 1))
        else:
            self._proof.proved.append(f"each of {count(len(saved.state), 'optimizer state')} is on its owner")

    def _compare_scheduler(self, optimizer: Any, file: str) -> None:
        name = next((wanted.scheduler_file for wanted in self._resume.loader.optimizers if wanted.file == file), None)
        saved = self._resume.checkpoint.schedulers.get(name or "")
        if not saved:
            return
        schedulers = naming.instances(torch.optim.lr_scheduler.LRScheduler)
        attached = [
            scheduler
            for scheduler in schedulers
            if getattr(scheduler.optimizer, "optimizer", scheduler.optimizer) is optimizer
        ]
        if not attached:
            self._proof.not_proved.append(f"{name}: the process has no scheduler for it")
        elif any(
            equals(scheduler.state_dict(), {key: value for key, value in saved.items() if key != "lr_lambdas"})
            for scheduler in attached
        ):
            self._proof.proved.append("the scheduler equals the file's")
        else:
            self._proof.fail("state-not-restored", f"after loading, the scheduler differs from {name}")

    def _end(self, *, waits: bool = False) -> NoReturn:
        """Write this rank's report and end the process. With `waits`, first wait for the other ranks."""
        self._proof.peak_memory = devices.peak_memory(self._device)
        report = RankReport(self._proof, *leaving.rank_and_ranks(), None)
        leaving.write_report(self._work, report)
        if waits and torch.distributed.is_initialized():  # Another rank may still be receiving from this one.
            with suppress(RuntimeError):
                torch.distributed.barrier()
        leaving.leave(self._work, report)


def _plain(key: str) -> str:
    return plain_key(key.replace("_checkpoint_wrapped_module.", ""))


def _gathered(value: Any) -> Any:
    """Return the full tensor of a sharded one, gathered from the ranks. Any other value is returned as it is."""
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def _without_their_state(
    optimizer: Any, saved: Optimizer, live: dict[Name, Any], groups: dict[int, Any]
) -> Iterator[Name]:
    """Yield the name of each saved optimizer state whose parameter lacks that state or its group's settings."""
    for group in saved.groups:
        for name in filter(saved.state.__contains__, group.names):
            parameter = live.get(name)
            state = {key: _gathered(value) for key, value in optimizer.state.get(parameter, {}).items()}
            if not (equals(state, dict(saved.state[name])) and equals(groups[id(parameter)], dict(group.settings))):
                yield name


def _local_shards(optimizer: Any) -> Any:
    """Return a stand-in optimizer that holds this rank's shard of each parameter that has a gradient.

    Each shard shares its parameter's memory, and has this rank's shard of the gradient.
    """

    def part(tensor: Any) -> Any:
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()

    groups = []
    for group in optimizer.param_groups:
        parts = []
        for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
            parts.append(part(parameter))
            parts[-1].grad = part(parameter.grad).to(parameter.dtype)
        groups.append({**group, "params": parts})
    return SimpleNamespace(param_groups=groups)
