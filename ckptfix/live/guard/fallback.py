"""Choose the checkpoint that a restarted run goes on from: the newest that loses nothing, once it is repaired."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ckptfix.commands.inspect import Inspection
from ckptfix.commands.runs import damage as flaws
from ckptfix.core.errors import ResumeError
from ckptfix.core.findings import Safety
from ckptfix.core.target import Target
from ckptfix.core.wording import count, listed
from ckptfix.live.guard import preparation
from ckptfix.rules.files import file_damaged, save_unfinished
from ckptfix.rules.state import stale_files
from ckptfix.saves import run_names
from ckptfix.store import activity
from ckptfix.targets.scripts import by_hand
from ckptfix.trainers import run_folder
from ckptfix.trainers.recognition import held_back, is_unfinished

_UNFINISHED, _BEING_WRITTEN = "its save never finished", "it is still being written"


@dataclass(frozen=True)
class Skip:
    """A checkpoint that was passed over, and the reason."""

    path: Path
    reason: str
    is_whole: bool = True  # Its save was finished.


@dataclass(frozen=True)
class Pick:
    """The checkpoint that was chosen, and the newer ones that were skipped."""

    path: Path | None  # It is None if there is no checkpoint yet.
    skipped: tuple[Skip, ...] = ()  # The newest comes first.

    def told(self) -> list[str]:
        """Return the lines that say what was skipped and how much training is lost."""
        if not (self.path and self.skipped):
            return []
        lost = loss(self.skipped[0].path, self.path)
        return [
            *(f"skipping {skip.path}: {skip.reason}" for skip in self.skipped),
            f"going on from {self.path}: {lost} lost",
        ]


def loss(newer: Path, older: Path) -> str:
    """Return, in words, how much training is lost by going back from `newer` to `older`."""
    lost = (run_names.position(newer) or 0) - (run_names.position(older) or 0)
    if lost <= 0:  # The names started to count again.
        return "some training"
    if older.name.startswith("checkpoint_"):
        return count(lost, "save")
    return count(lost, "epoch" if "epoch" in older.name.lower() else "step")


def pick(run: Path, target: Target, *, lossy: bool) -> Pick:
    """Choose the checkpoint of `run` to resume from, and raise if it has some but none resumes.

    A save that lost its optimizer or its EMA is skipped if there is a whole older one. Those could be started anew,
    but the older save gives the same run to the bit.

    A checkpoint that can't be judged, or that raises a question, is not skipped: the running process decides.
    """
    if kept := held_back(run):
        raise ResumeError(save_unfinished.advice_for_held_back(run, kept))
    checkpoints = run_folder.to_resume(run)
    if not all(map(run_folder.is_for_load_state, checkpoints)):
        raise run_folder.UnorderedError(
            f"{run} holds saves that `load_state` can't load, such as {checkpoints[-1].name}"
        )
    skipped: list[Skip] = []
    last_resort = None
    for index, path in reversed(list(enumerate(checkpoints))):
        with preparation.reading(path):
            inspection = preparation.inspect_if_understood(path, target)
            damage, is_cut_short = _blocking_damage(inspection, lossy), is_unfinished(path, checkpoints[:index])
            is_empty = inspection is None and not any(path.iterdir())
            # Another trainer's save has other files than its neighbours, so it can't be told to be unfinished.
            is_cut_short = is_cut_short and not (inspection is None and _has_foreign_state_file(path))
            lost_state = flaws.lost_state(inspection)
            if (damage or is_cut_short or is_empty) and activity.is_being_written(path):
                skipped.append(Skip(path, _BEING_WRITTEN, is_whole=False))
            elif is_cut_short or is_empty:
                last_resort = last_resort or (Pick(path, tuple(skipped)) if inspection and not damage else None)
                skipped.append(Skip(path, _UNFINISHED, is_whole=False))
            elif lost_state and not damage and any(_is_whole(older, target) for older in reversed(checkpoints[:index])):
                skipped.append(Skip(path, lost_state.message))
            elif damage:
                skipped.append(Skip(path, damage))
            else:
                return Pick(path, tuple(skipped))
    if skipped and not last_resort:
        reasons = "".join(f"\n  {skip.path.name}: {skip.reason}" for skip in skipped)
        advice = f"See `ckptfix inspect {shlex.quote(str(run))}`. To train from the start, move them away."
        raise ResumeError(
            f"no checkpoint in {run} resumes, and ckptfix won't start again from step 0.{reasons}\n{advice}"
        )
    return last_resort or Pick(None)


def require_no_files_of_script(found: Pick, target: Target) -> None:
    """Raise if a save was skipped that the script has chosen, and the script also loads files of its own from there.

    It would take those from one save, and its trainer all else from another.
    """
    if not (found.path and found.skipped):
        return
    with preparation.reading(found.path):
        inspection = preparation.inspect_if_understood(found.path, target)
    if not (inspection and inspection.resume):
        return
    checkpoint, command = inspection.resume.checkpoint, target.command
    if own := [file for file in stale_files.side_files(checkpoint) if by_hand.may_load(command, file)]:
        skip, run = found.skipped[0], shlex.quote(str(found.path.parent))
        raise ResumeError(
            f"the script has chosen {skip.path}, but {skip.reason}. It may take {listed(own)} from there too, so "
            f"ckptfix can't go back to {found.path.name} for it.\n"
            f"Run `ckptfix repair {run} --lossy`, or resume from {found.path} by name."
        )


def _is_whole(path: Path, target: Target) -> bool:
    with preparation.reading(path):
        return flaws.is_whole(preparation.inspect_if_understood(path, target))


def _has_foreign_state_file(path: Path) -> bool:
    """Return whether a folder has a state file under a name that accelerate and the Trainer don't write."""
    files = (file for file in path.iterdir() if file.suffix in (".pt", ".pth", ".ckpt", ".msgpack", ".distcp"))
    return any(file.stem not in ("optimizer", "scheduler", "scaler") and "rng_state" not in file.stem for file in files)


@contextmanager
def naming_another(folder: Path, target: Target, *, lossy: bool) -> Iterator[None]:
    """If the block refuses this checkpoint, add to the error the name of an older one to use instead."""
    try:
        yield
    except ResumeError as error:
        if other := _older_alternative(folder, target, lossy=lossy):
            error.args = (f"{error}\nResume from {other} instead: {loss(folder, other)} would be lost.",)
        raise


def _older_alternative(folder: Path, target: Target, *, lossy: bool) -> Path | None:
    """Return the newest checkpoint before this one that the process could go on from."""
    older = before(folder)
    for index, path in reversed(list(enumerate(older))):
        with preparation.reading(path):
            inspection = preparation.inspect_if_understood(path, target)
        resume = inspection and inspection.resume
        is_blocked = inspection and resume and preparation.selected(resume, inspection.findings, lossy=lossy).blockers
        if resume and not (is_blocked or is_unfinished(path, older[:index])):
            return path
    return None


def before(folder: Path) -> list[Path]:
    """Return the checkpoints of the same run that are older than `folder`."""
    number = run_names.position(folder)
    return (
        [path for path in run_folder.read(folder.parent).checkpoints if (run_names.position(path) or 0) < number]
        if number
        else []
    )


def _blocking_damage(inspection: Inspection | None, lossy: bool) -> str | None:
    """Return the damage that keeps this checkpoint from being resumed, if there is any."""
    damage = filter(flaws.is_damage, inspection.findings if inspection else ())
    optimizers = inspection.resume.loader.optimizers if inspection and inspection.resume else ()
    # The running process can rebuild these files, even if no fix for them is known yet.
    replaceable = {file for wanted in optimizers for file in (wanted.file, wanted.scheduler_file) if file}
    for finding in sorted(damage, key=lambda finding: bool(finding.fix)):
        if lossy and finding.code == file_damaged.CODE and finding.file in replaceable:
            continue
        if finding.fix is None and (not finding.needs or flaws.is_in_contents(finding)):
            return finding.message
        if finding.fix and finding.fix.safety is Safety.LOSSY and not lossy:
            return f"{finding.message} (--lossy would repair that)"
    return None
