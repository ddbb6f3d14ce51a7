"""`ckptfix latest`: the newest checkpoint that resumes as it is, or why none should be given to the script."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ckptfix.commands.runs import damage
from ckptfix.commands.runs.survey import Row, row_of
from ckptfix.core.errors import CkptfixError, UnsupportedError
from ckptfix.core.findings import Finding
from ckptfix.core.target import Target
from ckptfix.rules.files import file_damaged
from ckptfix.rules.run import resumes_elsewhere
from ckptfix.trainers import recognition, run_folder


@dataclass(frozen=True)
class Newest:
    path: Path | None = None
    skipped: tuple[Row, ...] = ()  # The newer ones, newest first.
    refused: Row | None = None  # One that is too good to skip, and that would not resume correctly as things are.
    doubts: tuple[Finding, ...] = ()  # Damaged files in the answer, which the script may or may not need.

    @property
    def is_none_yet(self) -> bool:
        return not (self.path or self.skipped or self.refused)


def find(run: Path, target: Target) -> Newest:
    """Checkpoints older than the answer are not inspected."""
    if (run.exists() or run.is_symlink()) and not run.is_dir():
        raise CkptfixError(f"{run} is not a folder of checkpoints")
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
        if row.resumes and not obstacles(row, target):
            doubts = tuple(found for found in row.findings if found.is_condition and found.code == file_damaged.CODE)
            return Newest(path, tuple(skipped), doubts=doubts)
        if row.resumes or not _may_skip(row, checkpoints[: checkpoints.index(path)], target):
            return Newest(None, tuple(skipped), row)
        skipped.append(row)
    return Newest(None, tuple(skipped))


def obstacles(row: Row, target: Target) -> list[Finding]:
    """Return its errors, the incurable first, and the conditions that a given command doesn't meet."""
    errors = sorted((finding for finding in row.findings if finding.is_error), key=lambda finding: bool(finding.fix))
    return errors + [finding for finding in row.findings if finding.is_condition and target.command]


def _may_skip(row: Row, older: Sequence[Path], target: Target) -> bool:
    """Only damage justifies losing training. One that needs a repair or an answer is refused, and not skipped."""
    if row.is_being_written or any(found.is_error and found.code == file_damaged.CODE for found in row.findings):
        return True
    if target.command or target.base or target.precision or target.lora_alpha:
        by_itself = row_of(row.path, Target(target.libraries, layout=target.layout))
        if by_itself.resumes:  # A flag is at fault, and not the checkpoint.
            return False
    if damage.lost_optimizer(row.inspection):
        return True
    is_unfinished = recognition.is_unfinished(row.path, older)
    return any(map(damage.is_damage, row.findings)) or is_unfinished
