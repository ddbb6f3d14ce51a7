"""Make a checkpoint ready for a process that is about to load it, and keep it so until it has.

If several ranks or jobs resume from one folder, whichever gets the folder's lock repairs it, and the others then find
nothing left to do. They share only that lock, so none can wait for another in a collective that never comes.
"""

import atexit
import errno
import hashlib
import os
import random
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ckptfix.commands.apply_fixes import Selection, change
from ckptfix.commands.inspect import Inspection, inspect_place
from ckptfix.commands.paths import Place
from ckptfix.commands.repair import every_fix
from ckptfix.core.errors import BusyError, CkptfixError, ResumeError, UnsupportedError
from ckptfix.core.findings import Finding, Safety
from ckptfix.core.target import Resume, Target
from ckptfix.live.guard import live_findings
from ckptfix.rules.adapters import alpha_differs
from ckptfix.rules.command import process_differs
from ckptfix.rules.state import scheduler_missing
from ckptfix.saves import accelerate_state as state
from ckptfix.store import activity, copy, disk
from ckptfix.targets import choice, live_setup
from ckptfix.trainers.transformers import trainer_state

_ATTEMPTS = 5  # Jobs that want different files take turns, and one may lose its turn.
_JITTER = random.SystemRandom()  # The global RNG state is part of what is resumed, so it must not be used.


class DamagedCheckpointError(ResumeError):
    """A stop for which the files are at fault, whatever script loads them."""


@dataclass(frozen=True)
class ReadyCheckpoint:
    """A checkpoint that is ready to load, with the fixes that made it so."""

    folder: Path  # This is the folder to load, which may be a temporary copy.
    inspection: Inspection | None  # It is None if the folder can't be judged.
    fixes: tuple[Finding, ...] = ()  # This process applied these.
    before: tuple[Finding, ...] = ()  # These were found before the fixes.

    @property
    def resume(self) -> Resume | None:
        return self.inspection.resume if self.inspection else None


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Hold a shared lock on the folder during the block, waiting for it as long as need be."""
    with ExitStack() as stack:
        while True:
            with suppress(BusyError):
                stack.enter_context(disk.locked(folder, shared=True))
                break
            _pause()
        yield


def inspect_if_understood(folder: Path, target: Target) -> Inspection | None:
    """Inspect a folder for this process. Return None if the state may be in files that only the script understands."""
    if live_setup.loads_optimizer_itself(target) and not (folder / trainer_state.OPTIMIZER).exists():
        return None
    try:
        inspection = inspect_place(Place(folder), target)
    except UnsupportedError:
        return None
    if inspection.resume:
        inspection = replace(inspection, findings=live_findings.relevant(inspection.resume, inspection.findings))
    checkpoint = inspection.resume and inspection.resume.checkpoint
    if checkpoint and not checkpoint.weights and choice.is_own_script(target):
        is_sound = checkpoint.random_states and not any(file.damage for file in checkpoint.files.values())
        return None if is_sound and (checkpoint.custom_objects or state.unread(checkpoint)) else inspection
    return inspection


def selected(resume: Resume, findings: tuple[Finding, ...], *, lossy: bool) -> Selection:
    """Return the fixes to apply for this process, and the findings that keep it from resuming."""
    setup = resume.target.setup
    if setup and (differences := tuple(process_differs.given_process(resume, setup))):
        return Selection(blockers=differences)
    if not setup and choice.is_own_script(resume.target) and resume.checkpoint.random_states:
        # The save went on past the scheduler, so a script of unknown habits gave accelerate none.
        findings = tuple(found for found in findings if found.code != scheduler_missing.CODE or found.is_error)
    relevant = live_findings.relevant(resume, findings)
    allowed = {finding.code for finding in relevant} - {alpha_differs.CODE} if lossy else set()
    selection = every_fix(resume, relevant, allowed)
    conditions = live_findings.unmet_conditions(resume, relevant, would_repair=bool(selection.fixes))
    # An error that doesn't count for this process is still there after the repair.
    ignored = {finding.code for finding in findings if finding.is_error} - {finding.code for finding in relevant}
    forbidden = frozenset(finding.code for finding in selection.fixes) if ignored else None
    blockers = (*selection.blockers, *(finding for finding in conditions if not finding.is_error))
    return replace(selection, blockers=blockers, forbidden=forbidden)


def job_of(processes: int) -> str:
    """Return an id that the ranks of one launch have in common, for `made_ready`."""
    return f"{os.getppid()} {os.environ.get('MASTER_PORT')}" if processes > 1 else ""


@contextmanager
def made_ready(folder: Path, target: Target, *, lossy: bool, job: str = "") -> Iterator[ReadyCheckpoint]:
    """Repair the folder, or a temporary copy if it is read-only, and yield the checkpoint to load.

    No other ckptfix changes the folder inside the block. Processes with the same `job` share a temporary copy.
    """
    place, select, done = Place(folder), partial(selected, lossy=lossy), ReadyCheckpoint(folder, None)
    for _ in range(_ATTEMPTS):
        with reading(folder):
            stamps, inspection = _inspect_when_stable(place, target)
            selection = select(inspection.resume, inspection.findings) if inspection and inspection.resume else None
            is_ready = selection and not selection.blockers and not selection.fixes
            if inspection is None or is_ready or (done.fixes and selection and inspection.verdict.resumes):
                yield replace(done, inspection=inspection)
                return
            if not _is_save_finished(inspection) and activity.is_being_written(folder):
                raise ResumeError(f"{folder} is still being written. Is another run using the same output folder?")
            if selection and selection.blockers:
                raise _refusal(folder, selection.blockers)
        try:
            result = _repair_in_place(place, target, select, stamps) if _is_writable(folder) else None
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
                raise
            result = None
        if result is None:
            with _repaired_copy(place, target, select, f"{job or os.getpid()} {stamps}") as copied:
                yield copied
            return
        done = replace(done, fixes=done.fixes + result, before=inspection.findings)
    raise ResumeError(f"{folder} keeps being changed, as by another job that repairs it for another script")


def _inspect_when_stable(place: Place, target: Target) -> tuple[dict[str, tuple[int, int]], Inspection | None]:
    """Return the files' sizes and times, and an inspection during which they did not change.

    Where the filesystem has no shared locks, files may move while they are read.
    """
    for _ in range(_ATTEMPTS):
        with suppress(FileNotFoundError):
            stamps = disk.stamps(place.files())
            inspection = inspect_if_understood(place.folder, target)
            if disk.stamps(place.files()) == stamps:
                return stamps, inspection
        _pause()
    raise ResumeError(f"{place.folder} is still being written. Is another run using the same output folder?")


def _is_save_finished(inspection: Inspection) -> bool:
    """Return False if the checkpoint lacks its RNG states, which a trainer writes last."""
    return inspection.resume is None or bool(inspection.resume.checkpoint.random_states)


def _is_writable(folder: Path) -> bool:
    """Return whether the folder may be repaired in place.

    Root may write anywhere, but a folder that no one else may write to is meant to stay as it is.
    """
    return os.access(folder, os.W_OK) and bool(folder.stat().st_mode & 0o222)


def _repair_in_place(
    place: Place, target: Target, select: partial[Selection], stamps: dict[str, tuple[int, int]]
) -> tuple[Finding, ...]:
    """Repair the folder and return the fixes that were applied.

    There are none if another process got there first. That process may now be loading.
    """
    while True:
        try:
            result = change(place, target, select, dry_run=False, output=None)
        except BusyError:
            _pause()
            with suppress(FileNotFoundError):
                if disk.stamps(place.files()) == stamps:
                    continue
            return ()
        if result.before.resume is None:
            raise _refusal(place.folder, result.selection.blockers)
        return result.selection.fixes


@contextmanager
def _repaired_copy(
    place: Place, target: Target, select: partial[Selection], identity: str
) -> Iterator[ReadyCheckpoint]:
    """Yield a repaired temporary copy of the checkpoint.

    The copy keeps the folder's name, from which scripts take the step, and lasts as long as a process that uses it.
    """
    real = place.folder.resolve()
    home = Path(tempfile.gettempdir(), f"ckptfix-{hashlib.sha256(f'{real} {identity}'.encode()).hexdigest()[:16]}")
    home.mkdir(mode=0o700, exist_ok=True)
    if home.is_symlink() or (hasattr(os, "getuid") and home.stat().st_uid != os.getuid()):
        raise CkptfixError(f"{home} belongs to someone else; set TMPDIR to another folder")
    folder, fixes = home / real.name, tuple[Finding, ...]()
    atexit.register(discard_copy, folder)
    while not folder.exists() or copy.is_incomplete(folder):
        with suppress(BusyError), disk.locked(home), reading(place.folder):
            if copy.is_incomplete(folder):
                shutil.rmtree(folder)
            if not folder.exists():
                result = change(place, target, select, dry_run=False, output=folder)
                if result.selection.blockers:
                    raise _refusal(place.folder, result.selection.blockers)
                fixes = result.selection.fixes
            break
        _pause()
    with reading(home):
        yield ReadyCheckpoint(folder, inspect_if_understood(folder, target), fixes)


def discard_copy(folder: Path) -> None:
    """Delete a temporary copy, unless another process has it locked."""
    with suppress(BusyError, OSError), disk.locked(folder.parent):
        shutil.rmtree(folder.parent)


def _refusal(folder: Path, blockers: tuple[Finding, ...]) -> ResumeError:
    lines = [f"{folder} would not resume correctly, and was not changed."]
    for finding in blockers:
        found = f" ({finding.found})" if finding.found else ""
        lines.append(f"  {finding.code}: {finding.message}{found}")
        if finding.is_error and finding.fix and finding.fix.safety is Safety.LOSSY:
            lines.append(f"    with --lossy (in Python, lossy=True): {finding.fix.description}")
        elif finding.needs:
            lines.append(f"    needs: {finding.needs}")
        if finding.command:
            lines.append(f"    or, to change the checkpoint: {finding.command}")
        elif finding.code == alpha_differs.CODE and finding.fix:
            repair = f"ckptfix repair {shlex.quote(str(folder))} --allow {finding.code} -- COMMAND"
            lines.append(f"    or, if a flag gives the script its alpha, to change the checkpoint: {repair}")
    is_damaged = any(finding.code in live_findings.DAMAGE for finding in blockers)
    return (DamagedCheckpointError if is_damaged else ResumeError)("\n".join(lines))


def _pause() -> None:
    time.sleep(_JITTER.uniform(0.05, 0.3))
