"""Apply a selection of fixes. Every command that applies fixes to a checkpoint does it through this module."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import filterfalse
from pathlib import Path

from ckptfix.commands import plan
from ckptfix.commands.inspect import Inspection, inspect_files, inspect_place
from ckptfix.commands.paths import Place
from ckptfix.core.edits import OrderByAge
from ckptfix.core.errors import CkptfixError, UnsupportedError
from ckptfix.core.findings import Finding
from ckptfix.core.target import Resume, Target
from ckptfix.formats import scan
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.store import ages, commit, copy, disk, journal, record, rollback
from ckptfix.trainers import recognition


@dataclass(frozen=True)
class Selection:
    """The fixes that a command has chosen, and the findings that block or accompany them."""

    fixes: tuple[Finding, ...] = ()  # These are applied, or in a dry run, would be.
    blockers: tuple[Finding, ...] = ()  # If there are any, nothing is changed.
    notes: tuple[Finding, ...] = ()
    unmapped: tuple[str, ...] = ()
    # The codes of the errors that the result may not have. None forbids all errors, and also requires a result of a
    # kind that ckptfix can judge.
    forbidden: frozenset[str] | None = None


@dataclass(frozen=True)
class Change:
    """The result of applying a selection: the files that changed, and the inspections from before and after."""

    before: Inspection
    selection: Selection
    written: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    result: Path | None = None  # Where the changed checkpoint is, or None if nothing was written.
    after: Inspection | None = None  # None if nothing was written, or if the result can't be judged.
    is_in_place: bool = False
    rolled_back_first: bool = False  # An interrupted change was taken back first.


Select = Callable[[Resume, tuple[Finding, ...]], Selection]


def change(
    place: Place, target: Target, select: Select, *, dry_run: bool, output: Path | None, step: int | None = None
) -> Change:
    """Inspect a checkpoint and apply the fixes that `select` chooses, in place or in a copy at `output`.

    A change in place locks the folder, and first takes back any change that was interrupted.
    """
    if output and output.name.endswith(TENSOR_SUFFIXES):
        raise CkptfixError(f"--output {output} is a file's name; give a folder, in which files keep their names")
    if output:
        copy.check_destination(place.path, output)
    is_in_place = not dry_run and output is None
    with disk.locked(place.folder) if is_in_place else nullcontext(), scan.remembering():
        was_interrupted = is_in_place and (
            rollback.is_interrupted(place.journals()) or bool(journal.leftovers(place.folder))
        )
        if is_in_place:
            rollback.undo_interrupted(place.folder)
        if was_interrupted:
            ages.put_in_order(recognition.by_age(place.folder))
        stamps = disk.stamps(place.files())
        before = inspect_place(place, target, step=step)
        result = apply(before, place.files(), select, dry_run=dry_run, output=output, in_place=(place, stamps))
    return replace(result, rolled_back_first=was_interrupted)


def apply(
    before: Inspection,
    files: Mapping[str, Path],
    select: Select,
    *,
    dry_run: bool,
    output: Path | None,
    in_place: tuple[Place, Mapping[str, tuple[int, int]]] | None = None,
) -> Change:
    """Apply the fixes that `select` chooses to a checkpoint that has already been inspected.

    The new files are inspected before they are committed. `in_place` holds the source's place, and the stamps (size and
    modification time) that its files had before they were read.
    """
    if before.resume is None:
        return Change(before, Selection(blockers=before.findings))
    selection = select(before.resume, before.findings)
    if selection.blockers:
        return Change(before, replace(selection, fixes=()))
    changes = plan.unaliased(plan.changes_for(before.resume, selection.fixes), before.aliases, files)
    planned = Change(before, selection, tuple(sorted(changes.writes)), tuple(sorted(changes.removals)))
    if dry_run or not (changes or output or any(map(_is_only_of_ages, selection.fixes))):
        return planned

    is_lone = bool(in_place and in_place[0].is_lone)
    result = output / before.path.name if output and is_lone else output or before.path
    reviewed: list[Inspection] = []

    def review(staged: Mapping[str, Path]) -> None:
        if output and in_place and not disk.stamps(in_place[0].files()).items() >= in_place[1].items():
            raise CkptfixError(f"{before.path} changed while it was being copied; try again when nothing writes to it")
        try:
            found = inspect_files(result, staged, before.target, is_lone=is_lone, staged=planned.written)
            reviewed.append(replace(found, findings=tuple(filterfalse(_is_only_of_ages, found.findings))))
        except UnsupportedError:
            if selection.forbidden is None:
                raise
            return
        for finding in reviewed[0].findings:
            if finding.is_error and (selection.forbidden is None or finding.code in selection.forbidden):
                raise CkptfixError(f"the new {result} would not resume, so nothing was changed: {finding.message}")

    if output:
        recorded = record.files_in(before.path) if in_place and not is_lone else {}
        copy.write_copy({**files, **recorded}, changes, output, review)
        ages.put_in_order(recognition.by_age(output))
    elif in_place and not changes:
        ages.put_in_order(recognition.by_age(in_place[0].folder))
        return replace(planned, result=result, after=inspect_place(in_place[0], before.target))
    elif in_place:
        place, stamps = in_place
        if is_lone:
            changes = replace(changes, modified_at=ages.modification_time_for(place.path))
        commit.commit(place.folder, changes, review, stamps, place.files)
        ages.put_in_order(recognition.by_age(place.folder))
    after = next(iter(reviewed), None)
    return replace(
        planned, result=result, is_in_place=not output, after=after if output or after is None else after.with_backups()
    )


def _is_only_of_ages(finding: Finding) -> bool:
    """Return whether a finding is cured by the order of ages, which is set once the files are in their places."""
    return finding.fix is not None and finding.fix.edits == (OrderByAge(),)
