"""Repair, undo and clean for a whole folder of checkpoints."""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from ckptfix.commands import undo
from ckptfix.commands.repair import check_codes, repair
from ckptfix.commands.runs.survey import Row, Survey, survey
from ckptfix.commands.undo import Clean, Undo
from ckptfix.core.findings import Finding, Safety, Verdict
from ckptfix.core.target import Target
from ckptfix.formats import scan
from ckptfix.rules.run import latest_fails, resumes_elsewhere
from ckptfix.store import aside, disk, journal
from ckptfix.store.fingerprints import Known
from ckptfix.trainers import pipeline, run_folder


@dataclass(frozen=True)
class RunRepair:
    survey: Survey  # Of the result, or in a dry run, of the folder as it is.
    repaired: tuple[str, ...]
    set_aside: tuple[str, ...]
    resumes: bool  # From `latest`, once this is done.
    conditions: tuple[Finding, ...]  # What the checkpoint that the run goes on from still needs.


def repair_run(run: Path, target: Target, *, lossy: bool, allow: Collection[str], dry_run: bool) -> RunRepair:
    """Lossy fixes are for the checkpoint that the run will go on from. Older ones lose nothing.

    No checkpoint is made a warm start while an older one is whole, unless the command names it.
    """
    check_codes(allow)
    with nullcontext() if dry_run else disk.locked(run), scan.remembering():
        before = survey(run, target)
        hopeless = before.hopeless if lossy or latest_fails.CODE in allow else []
        kept = before.rows[: len(before.rows) - len(hopeless)]
        last = before.picked if before.is_named else kept[-1] if kept else None
        repaired, does_last_resume = [], bool(last and last.resumes)
        for row in filter(_has_fixes, kept):
            is_last = row is last
            if before.is_outdone(row) and not (is_last and before.is_named):
                continue
            change = repair(
                row.path,
                resumes_elsewhere.pointed_at(target, row.path),
                lossy=lossy and is_last,
                allow=allow if is_last else (),
                dry_run=dry_run,
            )
            repaired += [row.path.name] if change.selection.fixes or change.has_settled else []
            does_last_resume = not change.selection.blockers if is_last else does_last_resume
        hopeless = hopeless if does_last_resume else []
        for row in () if dry_run else hopeless:
            aside.put(row.path)
        after = before if dry_run or not (repaired or hopeless) else survey(run, target)
    set_aside = tuple(row.path.name for row in hopeless)
    if not dry_run:
        conditions = tuple(finding for finding in after.all_findings if finding.is_condition)
        return RunRepair(after, tuple(repaired), set_aside, after.verdict.resumes, conditions)
    is_picked = last is not None and (bool(hopeless) or last.path in before.picks)
    is_named_well = before.is_named or not any(latest_fails.of_names(run_folder.read(run)))
    conditions = tuple(finding for finding in (last.findings if last else ()) if finding.is_condition)
    return RunRepair(after, tuple(repaired), set_aside, does_last_resume and is_picked and is_named_well, conditions)


def _has_fixes(row: Row) -> bool:
    if row.verdict is Verdict.LOST:
        return False
    return any(f.fix and (f.is_error or f.fix.safety is not Safety.LOSSY) for f in row.findings)


def _changed(run: Path) -> list[Path]:
    """A finished run's pipeline is in the folder itself."""
    own = [run] if (run / pipeline.INDEX).exists() and journal.read_all(run) else []
    return [*own, *(path for path in run_folder.read(run).checkpoints if (path / disk.HOME).exists())]


def undo_run(run: Path, *, dry_run: bool) -> Undo:
    aside.check_restorable(run)
    set_aside, homes = aside.listing(run), _changed(run)
    known: Known = {}
    undone = [undo.undo(path, dry_run=True, known=known) for path in homes]  # All can be, or none is.
    if not dry_run:
        for path in homes:
            undo.undo(path, known=known)
        with disk.locked(run):
            aside.restore(run)
    restored = [f"{own.path.name}/{name}" for own in undone for name in own.restored]
    removed = tuple(f"{own.path.name}/{name}" for own in undone for name in own.removed)
    repairs = sum(own.repairs for own in undone) + len(set_aside)
    return Undo(run, repairs, (*(folder.name for folder in set_aside), *restored), removed)


def clean_run(run: Path, *, dry_run: bool) -> Clean:
    set_aside, homes = aside.listing(run), _changed(run)
    size = sum(file.lstat().st_size for folder in set_aside for file in folder.rglob("*") if not file.is_dir())
    known: Known = {}
    cleaned = [undo.clean(path, dry_run=True, known=known) for path in homes]
    if not dry_run:
        for path in homes:
            undo.clean(path, known=known)
        with disk.locked(run):
            aside.delete(run)
    return Clean(run, sum(own.repairs for own in cleaned) + len(set_aside), size + sum(own.size for own in cleaned))
