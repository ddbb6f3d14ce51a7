"""Apply every fix that is allowed, or none if an error would remain."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from ckptfix import plan, rules
from ckptfix.errors import CkptfixError
from ckptfix.findings import Finding, Safety
from ckptfix.operations.inspection import Inspection, inspect, inspect_files
from ckptfix.operations.paths import checkpoint_folder
from ckptfix.store import commit, copy, disk, rollback
from ckptfix.target import Target


@dataclass(frozen=True)
class Repair:
    before: Inspection
    after: Inspection | None = None  # None unless a result was written.
    fixes: tuple[Finding, ...] = ()  # Applied, or in a dry run, to be applied.
    blockers: tuple[Finding, ...] = ()  # The errors that no allowed fix cures.
    written: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    has_settled: bool = False  # An interrupted change was taken back first.


def repair(
    path: Path,
    target: Target,
    *,
    lossy: bool = False,
    allow: Collection[str] = (),
    dry_run: bool = False,
    output: Path | None = None,
) -> Repair:
    if unknown := set(allow) - {rule.code for rule in rules.all_rules()}:
        raise CkptfixError(f"--allow {min(unknown)} is not the code of any finding")
    folder = checkpoint_folder(path)
    if output:
        copy.check_destination(folder, output)
    is_in_place = not dry_run and output is None
    with disk.locked(folder) if is_in_place else nullcontext():
        has_settled = is_in_place and rollback.is_interrupted(folder)
        if is_in_place:
            rollback.settle(folder)
        stamps = disk.stamps(disk.listing(folder))
        before = inspect(folder, target)
        if before.resume is None:
            return Repair(before, blockers=before.findings)

        fixes = tuple(
            f for f in before.findings if f.fix and (f.fix.safety is not Safety.LOSSY or lossy or f.code in allow)
        )
        if blockers := tuple(f for f in before.findings if f.is_error and not any(f is fixed for fixed in fixes)):
            return Repair(before, blockers=blockers, has_settled=has_settled)
        changes = plan.changes_for(before.resume, fixes)
        result = Repair(
            before, None, fixes, (), tuple(sorted(changes.writes)), tuple(sorted(changes.removals)), has_settled
        )
        if dry_run or not (changes or output):
            return result

        reviewed: list[Inspection] = []

        def review(files: Mapping[str, Path]) -> None:
            reviewed.append(inspect_files(output or folder, files, target))
            if error := next((finding for finding in reviewed[0].findings if finding.is_error), None):
                raise CkptfixError(f"the repaired {folder} would not resume, so nothing was changed: {error.message}")

        if output:
            copy.write_copy(disk.listing(folder), changes, output, review)
        else:
            commit.commit(folder, changes, review, stamps)
        return replace(result, after=reviewed[0] if output else reviewed[0].with_backups())
