"""Guard a script that saves and loads by itself, at torch's own level. It yields to accelerate and the Trainer.

Here the hook doesn't know what the script's files mean to it. So it repairs nothing, and reports on a resume. It
stops a resume that trains nothing, and keeps a run that has gone NaN from writing its state. A save that such a run
deletes is put back if the run then saves or trains on. If it doesn't, the script has given up that run on purpose, as a
sweep does with a trial.
"""

import ast
import linecache
import os
import re
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase

from ckptfix.core.errors import ResumeError
from ckptfix.core.wording import count, listed
from ckptfix.live.guard import changed_flags, messages, stalls, stops, sweeps
from ckptfix.live.guard.held_files import HeldFiles
from ckptfix.live.guard.latest import CHOICE
from ckptfix.live.process import describing, frames, naming, plain_values, read_files, tensors, winding
from ckptfix.rules.weights import weights_not_finite
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.store import aside
from ckptfix.trainers.one_file import run_files

_DEPTH = 4  # A state dict is looked for this deep in dicts and lists.
_RECENT_STEPS = 4  # The optimizers of so many last steps are the run's. An earlier trial's may have diverged.
_FIRST_STEPS = 16  # An optimizer that first steps later than this belongs to a new stage, and not to the resume.
_LARGEST_FP16 = 65504.0  # Weights that are finite may still overflow as they are narrowed for a save.
_FOR_DEBUGGING = re.compile(r"(?i)(^|[^a-z])(nan|debug|dump|crash|diverged?|bad|fail(ed|ure)?|error)([^a-z]|$)")
_NAMED_LIKE_STATE = re.compile(r"(?i)ckpt|checkpoint|optim|state|last|model|lora|step|epoch|ema|[0-9]{6}")
_PARTLY = (
    "this script saves by itself, so the hook only reports on its resume, and stops it before it writes or deletes a "
    "save once it has gone NaN. NOT guarded: repairs, the choice of the save, the place in the data, and a kill in "
    "mid-save"
)


class OwnSaves:
    """What one process has loaded, stepped and written outside of accelerate's `load_state` and `save_state`."""

    def __init__(self, is_yielding: Callable[[], bool], has_accelerator: Callable[[], bool], began: float) -> None:
        self._is_yielding, self._has_accelerator = is_yielding, has_accelerator
        self._read, self._compared = read_files.ReadFiles(lambda file: file.is_of_a_save, began), set[int]()
        self._recent: deque[weakref.ref[Any]] = deque(maxlen=_RECENT_STEPS)
        self._steps, self._began, self._has_resumed = 0, began, False
        # This has the step at which each optimizer's run was first saved.
        self._first_saves: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._optimizers: set[int] = set()
        self._stall = stalls.Stall()
        self._norms: weakref.WeakSet[Any] = weakref.WeakSet()  # These trained layers began with sound statistics.
        self._folders: set[Path] = set()  # The script's saves are in these.
        self._diverged: set[Path] = set()  # A trial that has gone NaN was let write these.
        self._deleted = HeldFiles()  # The script has deleted these since its last step, after it had gone NaN.
        self._has_told = self._is_to_tell = self._is_listening = self._is_moving = False

    def reading(self, path: Path, error: BaseException | None) -> None:
        if not self._steps:
            self._read.note(path, error)
            if (
                path.name.endswith(run_files.SUFFIXES)
                and _NAMED_LIKE_STATE.search(path.name)
                and not self._is_yielding()
            ):
                self._listen()  # The script may open this file for a new save before its first step.

    def loading(self, owner: Any) -> AbstractContextManager[None]:
        return nullcontext() if self._is_yielding() else self._read.loading(owner)

    def stepping(self, optimizer: Any, *, has_closure: bool) -> None:
        if not self._steps and winding.is_step_of(optimizer):
            return
        if self._deleted:
            self._settle_deletions(optimizer)
        self._recent.append(weakref.ref(optimizer))
        self._steps += 1
        if self._steps == 1 and not (self._read or self._is_yielding()):
            _warn_if_nothing_was_loaded()
        if self._steps <= _FIRST_STEPS and not self._is_yielding():
            with stops.attempting("the script's models"):
                self._note_norms(optimizer)
        if (self._steps <= _FIRST_STEPS or self._is_to_tell) and not self._is_yielding():
            if self._is_to_tell or not self._has_accelerator():
                self._tell()
            if self._read and self._steps <= _FIRST_STEPS:
                with stops.attempting("the script's resume"):
                    self._report_resume(optimizer, has_closure=has_closure)
                    if self._stall.is_certain(optimizer, has_closure=has_closure) and self._has_resumed:
                        raise messages.stopping(ResumeError(f"this resume trains nothing: {stalls.fault(optimizer)}."))

    def writing(self, value: Any, path: Path | None) -> None:
        """Raise if this is the state of a run that has gone NaN. Lightning writes to memory, with no `path`."""
        if self._is_yielding():
            return
        with stops.attempting("a save"):
            if not self._steps:
                self._read.writing(value)
                return
            trained = self._trained()
            state = list(_state_in(value, {tuple(tensor.shape) for tensor in trained}))
            if not state or not (path or read_files.is_checkpoint(value)):
                return
            if not (path and _FOR_DEBUGGING.search(path.stem)) and any(map(_has_diverged, state)):
                self._judge_write(path)
            elif path:
                self._diverged.discard(path.resolve())
            self._first_saves.setdefault(self._recent[-1]() or self, self._steps)
            if path:
                self._watch(path.parent)
            # The write may be a final export, or the first part of a save that goes on to use `save_state`.
            self._is_to_tell = not self._has_told
            if self._is_to_tell and not _may_call_save_state():
                self._tell()

    def _judge_write(self, path: Path | None) -> None:
        """Stop a run that has gone NaN, unless it is a trial of a sweep, which goes on to the next.

        Any run may be one if this is its first save, and that can't take the place of any other.
        """
        is_first = self._first_saves.get(self._recent[-1]() or self, self._steps) == self._steps
        is_new = path and is_first and not (self._has_resumed or path.exists() or self._has_older_saves(path.parent))
        if not (path and (is_new or (sweeps.is_in_one() and not self._deleted))):
            self._require_health(f"{path.name if path else 'The checkpoint'} was not written", _LARGEST_FP16, path)
        elif path.resolve() not in self._diverged and (fault := self._fault(_LARGEST_FP16)):
            self._diverged.add(path.resolve())
            with self._moving():
                is_taken = path.is_file() and path.stat().st_size
                kept = f"; the earlier one is kept in {aside.put(path)}" if is_taken else ""
            messages.say(f"warning: {fault}, and the script writes them to {path.name}{kept}")

    def _has_older_saves(self, folder: Path) -> bool:
        files = (file for file in folder.glob("*") if file.name.endswith(TENSOR_SUFFIXES))
        return any(file.stat().st_mtime < self._began for file in files)

    def _settle_deletions(self, optimizer: Any) -> None:
        """Stop if the run that had gone NaN steps again, and otherwise let the saves that it deleted go."""
        if not any(recent() is optimizer for recent in self._recent):
            self._recent.clear()
        self._require_health("The run was to train on after it had deleted a save")
        self._deleted.release()

    def _tell(self) -> None:
        if not self._has_told:
            messages.say(_PARTLY)
        self._has_told, self._is_to_tell = True, False

    def _trained(self) -> list[torch.Tensor]:
        optimizers = {id(optimizer): optimizer for recent in self._recent if (optimizer := recent()) is not None}
        return describing.parameters(optimizers.values())

    def _require_health(self, outcome: str, limit: float = torch.inf, unwritten: Path | None = None) -> None:
        if fault := self._fault(limit):
            if unwritten:
                self._remove_if_empty(unwritten)
            self._deleted.put_back()
            raise messages.stopping(ResumeError(f"{fault}. {outcome}, and the earlier saves are still there."))

    def _remove_if_empty(self, file: Path) -> None:
        """Remove the file and the folder that the script has made for a save, which it would take for the newest."""
        with suppress(OSError):
            if file.is_file() and file.stat().st_size == 0:
                self._unlink(file)
            if file.parent.resolve() not in self._folders and any(map(str.isdecimal, file.parent.name)):
                file.parent.rmdir()

    def _unlink(self, file: Path) -> None:
        with self._moving():
            file.resolve().unlink()

    @contextmanager
    def _moving(self) -> Iterator[None]:
        """Keep the audit hook from taking ckptfix's own changes for the script's."""
        self._is_moving = True
        try:
            yield
        finally:
            self._is_moving = False

    def _fault(self, limit: float = torch.inf) -> str | None:
        """Return what has gone NaN in the run, or None if it can train on."""
        trained = self._trained()
        if spoiled := sum(_has_diverged(tensor, limit) for tensor in trained):
            return f"{spoiled:,} of {count(len(trained), 'trained weight')} have become NaN or infinite"
        held = set(map(id, trained))
        if spoiled := sum(_has_spoiled_statistics(norm) for norm in self._norms if id(norm.weight) in held):
            message = f"the running statistics of {count(spoiled, 'norm layer')} have become NaN or infinite"
            if len(self._optimizers) == 1:
                return message
            self._norms = weakref.WeakSet(norm for norm in self._norms if not _has_spoiled_statistics(norm))
            messages.say(f"warning: {message}. {weights_not_finite.ONLY_IN_EVAL}")
        return None

    def _note_norms(self, optimizer: Any) -> None:
        """Find the norm layers that an optimizer trains. A batch that a scaler skips still spoils their statistics."""
        if id(optimizer) not in self._optimizers:
            self._optimizers.add(id(optimizer))
            held = {id(parameter) for parameter in describing.parameters([optimizer]) if parameter.dim() == 1}
            norms = [norm for norm in naming.instances(_NormBase) if id(norm.weight) in held] if held else []
            self._norms.update(norm for norm in norms if not _has_spoiled_statistics(norm))

    def _report_resume(self, optimizer: Any, *, has_closure: bool) -> None:
        """Say what came of the script's loads, for an optimizer whose parameters no other has moved yet."""
        held = set(map(id, describing.parameters([optimizer])))
        if not held.isdisjoint(self._compared) or self._read.is_auxiliary(optimizer):
            return
        is_first, self._compared = not self._compared, self._compared | held
        for path, error in self._read.failed.items() if is_first else ():
            if _NAMED_LIKE_STATE.search(path.name):
                messages.say(f"warning: the script could not load {path} ({error}), and trains on without it")
                self._watch(path.parent)
        if not (result := self._read.compare(optimizer, is_first=is_first)):
            return
        self._has_resumed = True
        for path in result.paths:
            self._watch(path.parent)
        names = listed(path.name for path in result.paths)
        for difference in result.differences:
            messages.say(f"warning: after loading {names}, {difference.message}. That is wrong for a resume")
        changes = changed_flags.since(result.paths[0]) if is_first else []
        for change in changes:
            messages.say(f"warning: after loading {names}, {change}")
        if not has_closure and (stall := stalls.fault(optimizer)):
            messages.say(f"warning: after loading {names}, {stall}")
        elif result.equal and not (result.differences or changes):
            rest = f". Not confirmed: {'; '.join(result.not_compared)}" if result.not_compared else ""
            messages.say(f"resumed from {names}: {'; '.join(result.equal)}{rest}")

    def _watch(self, folder: Path) -> None:
        """Keep the saves in this folder from being deleted or overwritten by a run that has gone NaN."""
        self._listen()
        self._folders.add(folder.resolve())

    def _listen(self) -> None:
        if not self._is_listening:
            sys.addaudithook(self._audit)
        self._is_listening = True

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        is_loss = event in ("os.remove", "os.rename", "shutil.rmtree") or (event == "open" and args[2] & os.O_TRUNC)
        if not (is_loss and isinstance(args[0], str | os.PathLike)) or self._is_moving:
            return
        if not self._steps and Path(args[0]).absolute() in self._read.paths and not self._is_yielding():
            with stops.attempting("the script's resume"):
                self._read.compare_now()
        elif not self._is_save(path := Path(args[0])):
            return
        elif os.name == "nt" or (event == "open" and not _opens_for_torch()):  # Windows can't delete an open file.
            self._require_health(f"{path.name} was left as it is")
        elif (fault := self._fault()) and event == "open":  # What it writes may be a sound copy, so `writing` decides.
            self._deleted.hold(path.resolve())
            self._unlink(path)
        elif fault:
            messages.say(
                f"warning: {fault}, and the script {'moves' if event == 'os.rename' else 'deletes'} {path.name}"
            )
            self._deleted.hold(path)

    def _is_save(self, path: Path) -> bool:
        """Return whether this is a file in a folder of saves, or a folder that is one save among others."""
        if self._is_yielding() or _FOR_DEBUGGING.search(path.stem):
            return False
        if path.name.endswith(TENSOR_SUFFIXES) and path.is_file():
            return path.parent.resolve() in self._folders
        runs = {run for folder in self._folders for run in (folder, *folder.parents[:2])}
        is_in_run = path.is_dir() and path.resolve().parent in runs
        return is_in_run and any(file.name.endswith(TENSOR_SUFFIXES) for file in path.rglob("*"))


def _warn_if_nothing_was_loaded() -> None:
    """Warn if the command names a file to resume from that the run's folder has, and the script has read none."""
    name = Path(CHOICE.asked or "").name
    if CHOICE.run and name.endswith(run_files.SUFFIXES) and (file := CHOICE.run / name).is_file():
        messages.say(f"warning: the script has not loaded {CHOICE.asked}, and may save over {file} as it starts again")


def _has_diverged(tensor: torch.Tensor, limit: float = torch.inf) -> bool:
    """Return whether a tensor has NaN, or reaches the limit. A mask has negative infinity by design."""
    return tensors.has_numbers(tensor) and not bool(tensor.detach().amax().float() < limit)


def _has_spoiled_statistics(norm: Any) -> bool:
    return norm.track_running_stats and (_has_diverged(norm.running_mean) or _has_diverged(norm.running_var))


def _state_in(value: Any, shapes: set[tuple[int, ...]]) -> Iterator[torch.Tensor]:
    """Yield the tensors in `value` that may be trained weights or their state, as opposed to latents or samples."""
    for item in plain_values.nested(value, _DEPTH):
        if isinstance(item, torch.nn.Module):
            yield from item.parameters()
        elif isinstance(item, torch.optim.Optimizer):
            yield from describing.parameters([item])
        elif isinstance(item, Mapping) and "param_groups" in item:
            yield from (part for part in plain_values.nested(item, _DEPTH) if isinstance(part, torch.Tensor))
        elif isinstance(item, torch.Tensor) and item is not value and tuple(item.shape) in shapes:
            yield item


def _opens_for_torch() -> bool:
    """Return whether the script is at a `with` statement that gives its file to `torch.save`."""
    statement = next((frames.statement_of(f) for f in frames.of_script() if frames.package_of(f) != "pathlib"), None)
    return bool(statement and isinstance(statement.node, ast.With) and "torch.save(" in ast.unparse(statement.node))


def _may_call_save_state() -> bool:
    """Return whether any source file on the stack, other than accelerate's and ckptfix's, mentions `save_state`."""
    files = {
        frame.f_code.co_filename
        for frame, _ in traceback.walk_stack(sys._getframe())
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("accelerate", "ckptfix")
    }
    return any("save_state" in line for file in files for line in linecache.getlines(file))
