"""`ckptfix latest`: find the newest checkpoint that resumes as it is, or say why the script should get none."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckptfix.commands.runs import damage
from ckptfix.commands.runs.survey import Row, row_of
from ckptfix.core.errors import CkptfixError, UnsupportedError
from ckptfix.core.findings import Finding
from ckptfix.core.target import Target
from ckptfix.rules import unchecked
from ckptfix.rules.files import file_damaged, file_missing, save_unfinished, script_files
from ckptfix.rules.run import resumes_elsewhere
from ckptfix.trainers import recognition, run_folder


@dataclass(frozen=True)
class Newest:
    """The checkpoint to resume from, if there is one, and the newer ones that were passed over."""

    path: Path | None = None
    skipped: tuple[Row, ...] = ()  # The newer checkpoints, newest first.
    refused: Row | None = None  # A checkpoint that is too good to skip, but would not resume correctly as things are.
    doubts: tuple[Finding, ...] = ()  # Damaged or stale files in `path`, which the script may or may not need.

    @property
    def is_none_yet(self) -> bool:
        """Return whether the run has no checkpoints at all."""
        return not (self.path or self.skipped or self.refused)


def find(run: Path, target: Target) -> Newest:
    """Return the newest checkpoint of the run that resumes as it is. Older checkpoints are not inspected."""
    if (run.exists() or run.is_symlink()) and not run.is_dir():
        raise CkptfixError(f"{run} is not a folder of checkpoints")
    if kept := recognition.held_back(run):
        raise CkptfixError(save_unfinished.advice_for_held_back(run, kept))
    checkpoints = run_folder.to_resume(run)
    if checkpoints and (stray := run_folder.newer_stray(checkpoints)):
        raise run_folder.UnorderedError(
            f"{stray} may be newer than {checkpoints[-1].name}; name the one to resume from"
        )
    skipped: list[Row] = []
    for path in reversed(checkpoints):
        row = row_of(path, resumes_elsewhere.pointed_at(target, path))
        if row.trouble and not row.is_being_written:  # It may be sound, so falling back could throw work away.
            raise UnsupportedError(row.trouble)
        older = checkpoints[: checkpoints.index(path)]
        if row.resumes and not obstacles(row, target) and _is_torn_beside_whole_save(row, older, target):
            skipped.append(row)
            continue
        if row.resumes and not obstacles(row, target):
            picked = row.inspection and row.inspection.resume and row.inspection.resume.loader.picked
            return Newest(path / picked if picked else path, tuple(skipped), doubts=tuple(_doubts(row)))
        if row.resumes or not _may_skip(row, older, target):
            return Newest(None, tuple(skipped), row)
        skipped.append(row)
    return Newest(None, tuple(skipped))


def torn_files(row: Row) -> list[Finding]:
    """Return the findings about files of the script's own that are cut short or gone, and that it may load."""
    conditions = [finding for finding in row.findings if finding.is_condition and finding.code == file_damaged.CODE]
    resume = row.inspection.resume if row.inspection else None
    lost = script_files.lost_and_maybe_needed(resume) if resume else []
    return conditions + [finding for finding in row.findings if finding.code == unchecked.CODE and finding.file in lost]


def _is_torn_beside_whole_save(row: Row, older: Sequence[Path], target: Target) -> bool:
    """Return whether a save has lost a file of the script's own, while the save before it resumes with all of them."""
    if not (older and torn_files(row)):
        return False
    before = row_of(older[-1], resumes_elsewhere.pointed_at(target, older[-1]))
    return before.resumes and not torn_files(before)


def _doubts(row: Row) -> Iterator[Finding]:
    """Yield the findings about damaged, absent or stale files that the script may or may not need."""
    for finding in row.findings:
        is_absent = finding.code == unchecked.CODE and finding.file and not (row.path / finding.file).exists()
        is_stale = finding.code == unchecked.CODE and finding.is_silent
        if is_absent or is_stale or finding in torn_files(row):
            yield finding


def obstacles(row: Row, target: Target) -> list[Finding]:
    """Return a checkpoint's errors, those without a fix first, and the conditions that a given command doesn't meet."""
    errors = sorted((finding for finding in row.findings if finding.is_error), key=lambda finding: bool(finding.fix))
    return errors + [finding for finding in row.findings if finding.is_condition and target.command]


def _may_skip(row: Row, older: Sequence[Path], target: Target) -> bool:
    """Return whether it is right to pass over this checkpoint for an older one.

    Only damage justifies losing training. A checkpoint that needs a repair or an answer is refused instead.
    """
    if row.path.is_dir() and recognition.holds_several(row.path):  # Its older saves are inside it.
        return False
    if row.is_being_written or any(map(damage.is_in_contents, row.findings)):
        return True
    if target.command or target.base or target.precision or target.lora_alpha:
        without_flags = row_of(row.path, Target(target.libraries, layout=target.layout))
        if without_flags.resumes:  # A flag is at fault, and not the checkpoint.
            return False
    # Without a command, the script is taken to be the one that wrote the save before.
    has_lost_file = not target.command and file_missing.CODE in (error.code for error in obstacles(row, target))
    if has_lost_file or damage.lost_state(row.inspection):
        return True
    is_unfinished = recognition.is_unfinished(row.path, older)
    return any(map(damage.is_damage, row.findings)) or is_unfinished
