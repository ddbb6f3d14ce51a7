"""Watch a script that loads with `torch.load` take its first step, write a report, and end the process."""

import atexit
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch

from ckptfix.core.checkpoint import Certainty
from ckptfix.core.proof import ORDER, Proof, Strength
from ckptfix.core.target import Resume
from ckptfix.core.wording import listed
from ckptfix.live.frameworks import torch as torch_api
from ckptfix.live.launch import arming
from ckptfix.live.process import describing, devices, diagnoses, naming, read_files, winding
from ckptfix.live.process.file_comparison import Comparison
from ckptfix.live.verify import leaving
from ckptfix.live.verify.overflow import OverflowFinder
from ckptfix.live.verify.script_run import RESUME, RankReport
from ckptfix.live.verify.steps import Steps
from ckptfix.targets.command import redacted

# While another optimizer has yet to step, the first may take this many more. A WGAN's critic takes five for one.
_MOST_FURTHER_STEPS = 6


def of_torch(module: ModuleType, work: Path) -> None:
    """Send each load and each optimizer step to the watcher."""
    torch_api.after_read(module.load, partial(_note_read, work))
    torch_api.before_write(module.save, partial(_note_write, work))
    torch_api.around_state_loads(partial(_loading, work))
    torch_api.around_steps(lambda optimizer, step: _watcher(work).stepping(optimizer, step))


def of_safetensors(module: ModuleType, work: Path) -> None:
    torch_api.after_read(module.load_file, partial(_note_read, work))
    torch_api.before_write(module.save_file, partial(_note_write, work))


def _note_read(work: Path, path: Path, error: BaseException | None) -> None:
    if torch.utils.data.get_worker_info() is None:  # A data loader's worker has nothing to report.
        _watcher(work).read.note(path, error)


def _loading(work: Path, owner: Any) -> AbstractContextManager[None]:
    return nullcontext() if torch.utils.data.get_worker_info() else _watcher(work).read.loading(owner)


def _note_write(work: Path, value: Any, _: Path | None) -> None:
    if torch.utils.data.get_worker_info() is None:
        _watcher(work).read.writing(value)


@cache
def _watcher(work: Path) -> "_Watcher":
    """Return this process's watcher, and create it on first use. A launcher imports torch too, and never needs one."""
    watcher = _Watcher(work)
    sys.excepthook = lambda _, error, __: watcher.crashed(error)
    atexit.register(watcher.exited)
    return watcher


class _Watcher:
    """The receiver of one process's loads and steps."""

    def __init__(self, work: Path) -> None:
        self.read = read_files.ReadFiles(lambda file: self._is_part(file.path))
        self._work, self._proof = work, Proof(Strength.SCRIPT)
        self._resume: Resume = pickle.loads((work / RESUME).read_bytes())
        self._checkpoint = Path(arming.orders(work)["checkpoint"])
        self._steps: Steps | None = None
        self._optimizer: Any = None
        self._compared: set[int] = set()  # These are the ids of the parameters whose optimizers have stepped.
        self._compared_count = self._further_steps = 0
        self._is_decided = False  # The first optimizer's step has been judged.
        self._device = torch.device("cpu")

    def stepping(self, optimizer: Any, step: Callable[[], Any]) -> None:
        """Run a step. Each optimizer is compared with the files before its first, and the first one's are judged."""
        if winding.is_step_of(optimizer):
            step()
            return
        held = set(map(id, describing.parameters([optimizer])))
        if held.isdisjoint(self._compared) and not self.read.is_auxiliary(optimizer):
            self._compared |= held
            if self._optimizer is None:
                self._optimizer = optimizer
                self._compare(optimizer)
                self._steps = Steps(self._proof, OverflowFinder({}), is_scaled=bool(self._resume.checkpoint.scalers))
            else:
                self._compare_further(optimizer)
        if self._steps is None or held.isdisjoint(self._compared):
            step()
            return
        try:
            if optimizer is self._optimizer and not self._is_decided:
                self._is_decided = self._steps.take(optimizer, step)
            else:
                self._further_steps += self._is_decided and optimizer is self._optimizer
                step()
        except Exception as error:
            diagnoses.record(self._proof, error, "step-failed", "the step", self._redacted)
            self._end()
        is_waiting = self._is_decided and self._further_steps < _MOST_FURTHER_STEPS and self._has_unseen_optimizer()
        if self._proof.failures or (self._is_decided and not is_waiting):
            self._end()

    def _has_unseen_optimizer(self) -> bool:
        """Return whether the script has built an optimizer for other parameters, which has not stepped yet."""
        others = (describing.parameters([other]) for other in naming.instances(torch.optim.Optimizer))
        return any(held and self._compared.isdisjoint(map(id, held)) for held in others)

    def _compare_further(self, optimizer: Any) -> None:
        if result := self.read.compare(optimizer, is_first=False):
            self._compared_count += 1
            self._record(result, optimizer)

    def _record(self, result: Comparison, optimizer: Any) -> None:
        proof, checkpoint = self._proof, self._resume.checkpoint
        for difference in result.differences:
            if checkpoint.optimizers or difference.code != "moments-not-restored":
                proof.fail(difference.code, difference.message)
        for doubt in () if checkpoint.is_one_file else result.doubts:
            proof.fail(doubt.code, doubt.message)
        proof.proved += [text for text in result.equal if text not in proof.proved]
        for text in result.not_compared:
            proof.guess("all of its state", text)
        if _could_trade_states(optimizer) and not all(
            saved.certainty is Certainty.DECIDED for saved in checkpoint.optimizers.values()
        ):
            proof.guess(ORDER, "that each optimizer state is on its owner: the owners are not known")

    def _compare(self, optimizer: Any) -> None:
        proof = self._proof
        self._device = describing.parameters([optimizer])[0].device
        proof.device = devices.describe(self._device)
        if failures := self._failures():
            proof.fail("load-failed", f"{failures[0]}, and the script trains on without it")
        elif not (result := self.read.compare(optimizer)) and any(map(self._is_part, self.read.paths)):
            proof.guess("all of its state", "the state that it loaded, since it saved over the file before its step")
        elif not result:
            others = listed(str(file.path) for file in self.read.files() if file.is_of_a_save)
            message = f"the script loads {others}" if others else "the script never loads it, and trains from the start"
            needs = "give the command whatever flag makes the script resume from this checkpoint"
            proof.fail("load-failed", message, needs=needs)
        else:
            self._compared_count += 1
            self._record(result, optimizer)
            proof.not_proved.append(
                "the script's count of steps and epochs, its RNG state, its place in the data, and any other entry"
            )
        if proof.failures:
            self._end()

    def _is_part(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self._checkpoint)

    def _failures(self) -> list[str]:
        failed = self.read.failed.items()
        return [
            self._redacted(f"loading {path.name} stopped with {why}") for path, why in failed if self._is_part(path)
        ]

    def crashed(self, error: BaseException) -> NoReturn:
        """Record an uncaught exception. It is the checkpoint's fault if it came from a load."""
        is_of_load = bool(self._failures()) or (any(map(self._is_part, self.read.paths)) and _is_in_a_load(error))
        if not self._is_decided:
            diagnoses.record(self._proof, error, "load-failed" if is_of_load else None, "the script", self._redacted)
        self._end()

    def exited(self) -> NoReturn:
        if self._steps and not self._is_decided:
            self._steps.ran_out()
        elif not self._steps:
            self._proof.obstacle = "the script ended before its first step; it may need more steps or epochs"
        self._end()

    def _redacted(self, text: str) -> str:
        command = self._resume.target.command
        return redacted(text, command) if command else text

    def _end(self) -> NoReturn:
        has_unloaded = self._compared_count < len(self._resume.loader.optimizers)
        if self._is_decided and (has_unloaded or self._has_unseen_optimizer()):
            self._proof.guess("the other optimizers", "the optimizers that took no step while verify watched")
        if self._compared_count > 1:
            self._proof.not_proved.append("that the steps of the further optimizers move their weights")
        self._proof.not_proved = list(dict.fromkeys(self._proof.not_proved))
        self._proof.peak_memory = devices.peak_memory(self._device)
        report = RankReport(self._proof, *leaving.rank_and_ranks(), None)
        leaving.write_report(self._work, report)
        leaving.leave(self._work, report)


def _could_trade_states(optimizer: Any) -> bool:
    """Return whether two parameters with a history have one shape, so that another order would go unnoticed."""
    shapes = [parameter.shape for parameter in describing.parameters([optimizer]) if optimizer.state.get(parameter)]
    return len(set(shapes)) < len(shapes)


def _is_in_a_load(error: BaseException) -> bool:
    """Return whether the exception came from inside a `load_state_dict`, or one of Lightning's steps of restoring."""
    names = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(name.endswith("load_state_dict") or name.startswith("restore_") for name in names)
