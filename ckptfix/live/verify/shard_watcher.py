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
from ckptfix.live.frameworks import accelerate as accelerate_calls
from ckptfix.live.process import devices, diagnoses, naming
from ckptfix.live.process.tensors import equals
from ckptfix.live.verify import leaving
from ckptfix.live.verify.interception import WRITES_NOTHING
from ckptfix.live.verify.overflow import Watch
from ckptfix.live.verify.script_run import RESUME, RankReport
from ckptfix.live.verify.steps import Steps
from ckptfix.trainers.sharded.sharded_state import plain_key

_LOADERS = ("load_state", "load_fsdp_model", "load_fsdp_optimizer", "load_shards", "_load_state_dict")


def of_torch(_: ModuleType, work: Path) -> None:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(lambda optimizer, *_: _watcher(work).stepping(optimizer))
    if "LOCAL_RANK" in os.environ:  # A launcher imports torch too, and has nothing to tell.
        sys.excepthook = lambda _, error, __: _watcher(work).crashed(error)


def of_accelerate(_: ModuleType, __: Path) -> None:
    accelerate_calls.install(WRITES_NOTHING)


@cache
def _watcher(work: Path) -> "ShardWatcher":
    return ShardWatcher(work)


class ShardWatcher:
    def __init__(self, work: Path) -> None:
        self._work, self._proof = work, Proof(Strength.SCRIPT)
        self._resume: Resume = pickle.loads((work / RESUME).read_bytes())
        self._steps: Steps | None = None
        self._device, self._is_stepping = torch.device("cpu"), False

    def stepping(self, optimizer: Any) -> None:
        # torch makes the state that it will load into by a step of no length.
        if self._is_stepping or any(frame.name == "_init_optim_state" for frame in traceback.extract_stack(limit=12)):
            return
        self._is_stepping, doing = True, "the comparison"
        try:
            if self._steps is None:
                with torch.no_grad():
                    self._compare(optimizer)
                self._steps = Steps(self._proof, Watch({}), is_scaled=False)
            doing = "the step"
            is_decided = self._steps.take(_own_parts(optimizer), optimizer.step)
        except Exception as error:
            diagnoses.record(self._proof, error, "step-failed" if self._steps else None, doing)
            self._end()
        self._is_stepping = False
        if is_decided:
            self._end(waits=True)

    def crashed(self, error: BaseException) -> NoReturn:
        is_loading = any(frame.name in _LOADERS for frame in traceback.extract_tb(error.__traceback__))
        # torch gathers the ranks' errors into one of its own, which says nothing in its first lines.
        failures = getattr(error, "failures", None) if type(error).__name__ == "CheckpointException" else None
        cause = next(iter(failures.values()))[0] if failures else error
        is_loading = (is_loading or bool(failures)) and "Connection" not in str(cause)
        diagnoses.record(self._proof, cause, *(("load-failed", "loading") if is_loading else (None, "the script")))
        self._end()

    def _compare(self, optimizer: Any) -> None:
        """Every rank gathers the same tensors in the same order, one at a time."""
        proof, checkpoint = self._proof, self._resume.checkpoint
        groups = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
        models = [model for model in naming.roots() if not groups.keys().isdisjoint(map(id, model.parameters()))]
        if any(type(module).__name__ == "FullyShardedDataParallel" for model in models for module in model.modules()):
            raise UnverifiableError("ckptfix can compare only FSDP2's parameters with the files, and this is FSDP1")
        if not models:
            message = "the optimizer holds none of the models' parameters, which would stop learning"
            proof.fail("optimizer-detached", message, needs="make the optimizer after the model has been sharded")
            self._end(waits=True)
        model = max(models, key=lambda own: sum(id(parameter) in groups for parameter in own.parameters()))
        by_key = {_plain(key): parameter for key, parameter in model.named_parameters(remove_duplicate=False)}
        self._device = next(iter(by_key.values())).device
        proof.device = devices.describe(self._device)
        live = {w.name: by_key[_plain(w.key)] for w in checkpoint.weights if w.name and _plain(w.key) in by_key}
        file, saved = max(checkpoint.optimizers.items(), key=lambda pair: len(live.keys() & pair[1].names))
        if not saved.certainty.has_names:
            raise UnverifiableError(f"{file} records no names, so its states can't be told apart")
        component = next((name.component for name in saved.names if name in live), None)
        live = {name: parameter for name, parameter in live.items() if name.component == component}

        known = set(map(id, live.values()))
        wrong = [str(name) for name, own in live.items() if not equals(_whole(own), checkpoint.tensors[name])]
        wrong += [
            key for key, own in by_key.items() if id(own) in groups and own.requires_grad and id(own) not in known
        ]
        if wrong:
            message = f"{count(len(wrong), 'parameter')} don't hold their saved weights at the first step"
            needs = "give the command whatever flag makes the script resume from this checkpoint"
            proof.fail("weights-not-restored", message, listed(wrong, 1), needs if len(wrong) >= len(live) else None)
        else:
            proof.proved.append(f"gathered from the ranks, all {count(len(live), 'saved parameter')} equal the shards'")
        if strays := list(_without_their_state(optimizer, saved, live, groups)):
            message = f"in the process, {count(len(strays), 'parameter')} lack their own saved optimizer state"
            proof.fail("moments-not-restored", message, listed(strays, 1))
        else:
            proof.proved.append(f"each of {count(len(saved.state), 'optimizer state')} is on its owner")
        self._compare_scheduler(optimizer, file)
        others = [
            *["the buffers"] * (len(live) < len(checkpoint.tensors)),
            *sorted(checkpoint.optimizers.keys() - {file}),
        ]
        proof.not_proved.append(f"{listed([*others, 'the random state'], 5)}: only the first step is watched")

    def _compare_scheduler(self, optimizer: Any, file: str) -> None:
        name = next((own.scheduler_file for own in self._resume.loader.optimizers if own.file == file), None)
        saved = self._resume.checkpoint.schedulers.get(name or "")
        if not saved:
            return
        schedulers = naming.instances(torch.optim.lr_scheduler.LRScheduler)
        own = [each for each in schedulers if getattr(each.optimizer, "optimizer", each.optimizer) is optimizer]
        if not own:
            self._proof.not_proved.append(f"{name}: the process has no scheduler for it")
        elif any(equals(each.state_dict(), {k: v for k, v in saved.items() if k != "lr_lambdas"}) for each in own):
            self._proof.proved.append("the scheduler equals the file's")
        else:
            self._proof.fail("state-not-restored", f"after loading, the scheduler differs from {name}")

    def _end(self, *, waits: bool = False) -> NoReturn:
        self._proof.peak_memory = devices.peak_memory(self._device)
        testimony = RankReport(self._proof, *leaving.rank_and_ranks(), None)
        leaving.write_report(self._work, testimony)
        if waits and torch.distributed.is_initialized():  # Another rank may still be receiving from this one.
            with suppress(RuntimeError):
                torch.distributed.barrier()
        leaving.leave(self._work, testimony)


def _plain(key: str) -> str:
    return plain_key(key.replace("_checkpoint_wrapped_module.", ""))


def _whole(value: Any) -> Any:
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def _without_their_state(
    optimizer: Any, saved: Optimizer, live: dict[Name, Any], groups: dict[int, Any]
) -> Iterator[Name]:
    for group in saved.groups:
        for name in filter(saved.state.__contains__, group.names):
            parameter = live.get(name)
            state = {key: _whole(value) for key, value in optimizer.state.get(parameter, {}).items()}
            if not (equals(state, dict(saved.state[name])) and equals(groups[id(parameter)], dict(group.settings))):
                yield name


def _own_parts(optimizer: Any) -> Any:
    """This rank's part of each parameter and of its gradient, in the same memory."""

    def part(tensor: Any) -> Any:
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()

    groups = []
    for group in optimizer.param_groups:
        parts = []
        for parameter in (own for own in group["params"] if own.grad is not None):
            parts.append(part(parameter))
            parts[-1].grad = part(parameter.grad).to(parameter.dtype)
        groups.append({**group, "params": parts})
    return SimpleNamespace(param_groups=groups)
