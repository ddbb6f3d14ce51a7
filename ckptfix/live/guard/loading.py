"""Guard one `load_state`: run the script's load hooks where they can do no harm, fix what they left, and compare."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckptfix.core.errors import ResumeError
from ckptfix.core.target import Resume
from ckptfix.core.wording import count, listed
from ckptfix.live.frameworks import accelerate as accelerate_api
from ckptfix.live.guard import comparing, exports, messages, reloading, reports, stops
from ckptfix.live.guard.binding import Snapshot
from ckptfix.live.guard.preparation import ReadyCheckpoint
from ckptfix.live.process import diagnoses, naming
from ckptfix.live.process.objects import Process
from ckptfix.saves import accelerate_state as state
from ckptfix.targets import choice, secrets


@dataclass
class Loaded:
    """What the checks at the first step need to know of a load."""

    folder: Path
    copy: Path | None = None  # This temporary copy was loaded in the folder's place.
    resume: Resume | None = None  # It is None if the process is not to be compared with the files again.
    initial: dict[int, str] = field(default_factory=dict)  # This maps a tensor's id to its digest before the load.
    # These are such digests for trained weights in no file that ckptfix understands. The script may yet load those.
    unsaved: dict[int, str] = field(default_factory=dict)
    is_understood: bool = True


@dataclass
class _HookFaults:
    """What went wrong in the script's load hooks."""

    crash: str | None = None
    rebound: int = 0
    was_restored: bool = False


class Load:
    """One guarded call of `load_state`, and the comparison after it."""

    def __init__(self, accelerator: Any, process: Process, folder: Path, ready: ReadyCheckpoint) -> None:
        self._accelerator, self._process, self._ready = accelerator, process, ready
        self._faults = _HookFaults()
        self.loaded = Loaded(folder, ready.folder if ready.folder != folder else None)
        self._settings = [dict(group) for optimizer in process.optimizers for group in optimizer.param_groups]
        with stops.attempting(f"the comparison with {folder}"):
            reloading.note_initial_values(process, ready.resume)

    def run(self, load_state: Callable[[str], Any]) -> Any:
        with _contained_hooks(self._accelerator, self._process, self._ready.resume, self._faults):
            return attempt(f"loading {self._ready.folder}", lambda: load_state(str(self._ready.folder)))

    def check(self, *, is_first: bool, is_strict: bool) -> None:
        """Reload what the script dropped, compare the process with the files, and print the result.

        Only in a process's first load does a weight that keeps its value show that it was not loaded.
        """
        self._ready = exports.left_out(self._ready, self._process)
        process, resume, faults = self._process, self._ready.resume, self._faults
        rank = self._accelerator.process_index
        if resume is None:
            return self._check_unknown_format(is_first=is_first)
        if resume.checkpoint.average:
            gc.collect()  # A hook's temporary copy must not be taken for the real one.
            process.average = naming.find_ema()
        trusts_script = choice.is_own_script(resume.target) and not (faults.crash or faults.was_restored)
        notes = _fault_notes(faults, reloading.weights(process, resume, trusts_script=trusts_script))
        reloading.random_state(resume, rank, process.device)

        saved = resume.checkpoint.model_tensors
        live = naming.match(process.models, saved, process.held, searches=True)
        if not is_strict and live:
            live = {name: tensor for name, tensor in live.items() if tensor.shape == saved[name].shape}
            if len(live) < len(saved):
                notes.append(
                    f"warning: with strict=False, {count(len(saved) - len(live), 'saved tensor')} were left out"
                )
                resume = comparing.with_only(resume, live)
        if is_first and is_strict:
            notes += self._exclude_unsaved(resume, set(map(id, live.values())))
        else:
            process.initial = {id(t): process.initial[id(t)] for t in live.values() if id(t) in process.initial}
        differences = comparing.after_load(process, resume, rank)
        reloading.settings_of_warm_start(process.optimizers, self._settings)
        self.loaded.resume, self.loaded.initial = resume, process.initial
        for line in reports.of_load(self._ready, resume, differences, notes):
            messages.say(line)
        return None

    def _exclude_unsaved(self, resume: Resume, saved: set[int]) -> list[str]:
        """Take the trained weights that are in no prepared model and in no known file out of the comparison."""
        process, checkpoint = self._process, resume.checkpoint
        known = saved | {
            id(parameter) for model in accelerate_api.models(self._accelerator) for parameter in model.parameters()
        }
        unsaved = [key for key, parameter in process.held.items() if key not in known and parameter.requires_grad]
        initial = {key: process.initial.pop(key) for key in unsaved if key in process.initial}
        if not (state.unread(checkpoint) or checkpoint.custom_objects):
            self.loaded.unsaved = initial
        if unsaved:
            weights = count(len(unsaved), "trained weight")
            return [f"warning: NOT compared: {weights} outside the prepared models, which only the script can load"]
        own_files = state.unread_weights(checkpoint)
        others = sum(key not in saved and parameter.requires_grad for key, parameter in process.held.items())
        if not (others and own_files):
            return []
        weights = count(others, "trained weight")
        return [f"{weights} that only {listed(own_files)} can hold are checked at the first step"]

    def _check_unknown_format(self, *, is_first: bool) -> None:
        """Report how many trained weights the load changed, for a checkpoint that ckptfix can't read."""
        process = self._process
        trained = [parameter for parameter in process.held.values() if parameter.requires_grad]
        changed = sum(not process.is_initial(parameter) for parameter in trained)
        self.loaded.is_understood = False
        if is_first and not changed:
            self.loaded.unsaved = {id(parameter): process.initial[id(parameter)] for parameter in trained}
        messages.say(
            f"{self._ready.folder} was NOT compared with the process, since ckptfix can't read this kind of "
            f"checkpoint. Loading it changed {changed:,} of {count(len(trained), 'trained weight')}"
        )


def attempt(doing: str, load: Callable[[], Any]) -> Any:
    """Run a part of the real loader. Its error is a stop, unless it is the machine's, as when memory runs out."""
    try:
        return load()
    except Exception as error:
        if isinstance(error, ResumeError) or diagnoses.is_of_machine(error):
            raise
        raise ResumeError(f"{doing} stopped with {secrets.summary(error)}") from error


@contextmanager
def _contained_hooks(accelerator: Any, process: Process, resume: Resume | None, faults: _HookFaults) -> Iterator[None]:
    """Wrap the script's load hooks during the block, to catch a crash and undo their damage to the models.

    They run before accelerate loads the optimizer, which casts its state to whatever dtype they leave.
    """
    table = accelerate_api.load_hooks(accelerator)
    hooks = dict(table)

    def contained(models: list[Any], folder: str) -> None:
        snapshot = None
        with stops.attempting("the script's load hook"):
            snapshot = Snapshot(process.models, process.held.values())
        try:
            for hook in hooks.values():
                hook(models, folder)
        except Exception as error:
            _require_replaceable(error, resume)
            faults.crash = secrets.summary(error)
            models.clear()
        if snapshot:
            with stops.attempting("the script's load hook"):
                faults.rebound = snapshot.rebind()
                if snapshot.was_rebuilt():
                    snapshot.restore()
                    faults.was_restored = True
                snapshot.restore_dtypes()

    if not hooks:
        yield
        return
    first = next(iter(hooks))
    table.clear()
    table[first] = contained
    try:
        yield
    finally:
        added = {key: hook for key, hook in table.items() if key != first}
        table.clear()
        table.update(hooks | added)


def _require_replaceable(error: Exception, resume: Resume | None) -> None:
    """Raise unless ckptfix can do all that the script's load hook, which has crashed, was to do."""
    if diagnoses.is_of_machine(error):
        raise error
    message = f"the script's load hook stopped with {secrets.summary(error)}"
    if _is_of_missing_file(error) and (resume is None or choice.is_own_script(resume.target)):
        raise ResumeError(message) from error  # A file that such a script misses may hold its step counter.
    if unread := state.unread(resume.checkpoint) if resume else ["its files"]:
        reason = f"ckptfix can't load in its place, since it doesn't know what to do with {listed(unread)}"
        raise ResumeError(f"{message}. {reason}") from error


def _is_of_missing_file(error: BaseException | None) -> bool:
    """Return whether a file was not found. The libraries then take its path for a Hub id, and fail on that."""
    if error is None:
        return False
    is_of_hub = type(error).__module__.startswith("huggingface_hub")
    return isinstance(error, OSError) or is_of_hub or _is_of_missing_file(error.__cause__ or error.__context__)


def _fault_notes(faults: _HookFaults, reloaded: int) -> list[str]:
    notes = []
    if faults.crash:
        notes.append(f"the script's load hook stopped with {faults.crash}, so ckptfix loads in its place")
    if faults.was_restored:
        notes.append("the script's load hook added parameters that the optimizer doesn't hold; that was undone")
    if faults.rebound:
        notes.append(reports.rebound(faults.rebound))
    if reloaded:
        notes.append(f"loaded {count(reloaded, 'tensor')} that the script had dropped or misplaced")
    return notes
