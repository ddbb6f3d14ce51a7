"""Apply a selection of fixes: the one path by which every command changes a checkpoint."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from ckptfix.commands import plan
from ckptfix.commands.inspect import Inspection, inspect_files, inspect_place
from ckptfix.commands.paths import Place
from ckptfix.core.errors import CkptfixError, UnsupportedError
from ckptfix.core.findings import Finding
from ckptfix.core.target import Resume, Target
from ckptfix.formats import scan
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.store import commit, copy, disk, journal, rollback


@dataclass(frozen=True)
class Selection:
    fixes: tuple[Finding, ...] = ()  # Applied, or in a dry run, to be applied.
    blockers: tuple[Finding, ...] = ()  # With any, nothing is changed.
    notes: tuple[Finding, ...] = ()
    unmapped: tuple[str, ...] = ()
    # The errors that the result may not have. None for all, and then it must also be of a kind that can be judged.
    forbidden: frozenset[str] | None = None


@dataclass(frozen=True)
class Change:
    before: Inspection
    selection: Selection
    written: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    result: Path | None = None  # None unless one was written.
    after: Inspection | None = None  # None too for a result of a kind that can't be judged.
    is_in_place: bool = False
    has_settled: bool = False  # An interrupted change was taken back first.


Select = Callable[[Resume, tuple[Finding, ...]], Selection]


def change(
    place: Place, target: Target, select: Select, *, dry_run: bool, output: Path | None, step: int | None = None
) -> Change:
    if output and output.name.endswith(TENSOR_SUFFIXES):
        raise CkptfixError(f"--output {output} is a file's name; give a folder, in which files keep their names")
    if output:
        copy.check_destination(place.path, output)
    is_in_place = not dry_run and output is None
    with disk.locked(place.folder) if is_in_place else nullcontext(), scan.remembering():
        has_settled = is_in_place and (
            rollback.is_interrupted(place.journals()) or bool(journal.leftovers(place.folder))
        )
        if is_in_place:
            rollback.settle(place.folder)
        stamps = disk.stamps(place.files())
        before = inspect_place(place, target, step=step)
        result = apply(before, place.files(), select, dry_run=dry_run, output=output, in_place=(place, stamps))
    return replace(result, has_settled=has_settled)


def apply(
    before: Inspection,
    files: Mapping[str, Path],
    select: Select,
    *,
    dry_run: bool,
    output: Path | None,
    in_place: tuple[Place, Mapping[str, tuple[int, int]]] | None = None,
) -> Change:
    """`in_place` has the stamps that the files had before they were read."""
    if before.resume is None:
        return Change(before, Selection(blockers=before.findings))
    selection = select(before.resume, before.findings)
    if selection.blockers:
        return Change(before, replace(selection, fixes=()))
    changes = plan.unaliased(plan.changes_for(before.resume, selection.fixes), before.aliases, files)
    planned = Change(before, selection, tuple(sorted(changes.writes)), tuple(sorted(changes.removals)))
    if dry_run or not (changes or output):
        return planned

    is_lone = bool(in_place and in_place[0].is_lone)
    result = output / before.path.name if output and is_lone else output or before.path
    reviewed: list[Inspection] = []

    def review(staged: Mapping[str, Path]) -> None:
        if output and in_place and not disk.stamps(in_place[0].files()).items() >= in_place[1].items():
            raise CkptfixError(f"{before.path} changed while it was being copied; try again when nothing writes to it")
        try:
            reviewed.append(inspect_files(result, staged, before.target, is_lone=is_lone))
        except UnsupportedError:
            if selection.forbidden is None:
                raise
            return
        for finding in reviewed[0].findings:
            if finding.is_error and (selection.forbidden is None or finding.code in selection.forbidden):
                raise CkptfixError(f"the new {result} would not resume, so nothing was changed: {finding.message}")

    if output:
        copy.write_copy(files, changes, output, review)
    elif in_place:
        place, stamps = in_place
        commit.commit(place.folder, changes, review, stamps, place.files)
    after = next(iter(reviewed), None)
    return replace(
        planned, result=result, is_in_place=not output, after=after if output or after is None else after.with_backups()
    )
