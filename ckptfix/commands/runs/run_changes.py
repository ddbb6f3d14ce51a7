"""Run `repair`, `undo` and `clean` on a whole folder of checkpoints."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from ckptfix.commands import undo
from ckptfix.commands.paths import Place
from ckptfix.commands.repair import check_codes, repair
from ckptfix.commands.runs.survey import Row, Survey, of_names, survey
from ckptfix.commands.undo import Clean, Undo
from ckptfix.core.findings import Finding, Safety, Verdict
from ckptfix.core.target import Target
from ckptfix.formats import scan
from ckptfix.rules.run import latest_fails, resumes_elsewhere
from ckptfix.saves import torn
from ckptfix.store import ages, aside, disk, journal
from ckptfix.store.fingerprints import Cache
from ckptfix.trainers import pipeline, run_folder


@dataclass(frozen=True)
class RunRepair:
    """The result of repairing a run's folder of checkpoints."""

    survey: Survey  # It describes the result, or in a dry run, the folder as it is.
    repaired: tuple[str, ...]
    set_aside: tuple[str, ...]
    resumes: bool  # Whether the run resumes from `latest` once the repair is done.
    conditions: tuple[Finding, ...]  # What the checkpoint that the run goes on from still needs.
    losses: tuple[str, ...]  # These describe the lossy fixes that it was given.
    rebuilt: tuple[str, ...]  # These describe the files that were made anew for it.


def repair_run(run: Path, target: Target, *, lossy: bool, allow: Collection[str], dry_run: bool) -> RunRepair:
    """Repair the checkpoints of a run, and set aside the newest ones if they are lost and that is allowed.

    Lossy fixes are applied only to the checkpoint that the run will resume from, so older ones lose nothing. No
    checkpoint is made a warm start while an older one is whole, unless the command names it.
    """
    check_codes(allow)
    # The repair of a file locks the folder that it lies in, which is the run's.
    has_files = any(Place.of_save(path).is_lone for path in run_folder.read(run).checkpoints)
    with nullcontext() if dry_run or has_files else disk.locked(run), scan.remembering():
        before = survey(run, target)
        to_set_aside = before.hopeless if lossy or latest_fails.CODE in allow else []
        kept = before.rows[: len(before.rows) - len(to_set_aside)]
        last = before.picked if before.is_named else kept[-1] if kept else None
        repaired, losses, does_last_resume = [], [], bool(last and last.resumes)
        rebuilt: tuple[str, ...] = ()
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
            repaired += [row.path.name] if change.selection.fixes or change.rolled_back_first else []
            fixes = (finding.fix for finding in change.selection.fixes if finding.fix)
            losses += [fix.description for fix in fixes if fix.safety is Safety.LOSSY]
            if is_last:
                does_last_resume, rebuilt = not change.selection.blockers, tuple(_rebuilt(change.selection.fixes))
        to_set_aside = to_set_aside if does_last_resume else []
        moved = [path for row in to_set_aside for path in (*_links_to(row.path), row.path)]
        for path in () if dry_run else moved:
            with disk.locked(run) if has_files else nullcontext():
                aside.put(path)
        after = before if dry_run or not (repaired or to_set_aside) else survey(run, target)
    set_aside = tuple(path.name for path in moved)
    if not dry_run:
        if (run / disk.HOME).is_dir():
            ages.make_oldest(run / disk.HOME, [row.path for row in after.rows])
        conditions = tuple(finding for finding in after.all_findings if finding.is_condition)
        return RunRepair(after, tuple(repaired), set_aside, after.verdict.resumes, conditions, tuple(losses), rebuilt)
    is_picked = last is not None and (bool(to_set_aside) or last.path in before.picks)
    are_names_sound = before.is_named or not any(each.is_error for each in of_names(run_folder.read(run), target))
    conditions = tuple(finding for finding in (last.findings if last else ()) if finding.is_condition)
    resumes = does_last_resume and is_picked and are_names_sound
    return RunRepair(after, tuple(repaired), set_aside, resumes, conditions, tuple(losses), rebuilt)


def _links_to(save: Path) -> list[Path]:
    """Return the links beside a file that lead to it, such as `last.ckpt`. Without the file, they would dangle."""
    links = (path for path in save.parent.iterdir() if path.is_symlink() and path != save)
    return [link for link in links if save.is_file() and link.resolve() == save.resolve()]


def _rebuilt(fixed: Iterable[Finding]) -> Iterator[str]:
    for finding in fixed:
        if finding.file and finding.fix and finding.fix.safety is Safety.REBUILT:
            yield f"{finding.file}: {finding.fix.description}"


def _has_fixes(row: Row) -> bool:
    if row.verdict is Verdict.LOST:
        return False
    return any(finding.fix and (finding.is_error or finding.fix.safety is not Safety.LOSSY) for finding in row.findings)


def _changed_folders(run: Path) -> list[Path]:
    """Return the folders of the run that ckptfix has changed.

    The run's folder itself may be one, since a finished run's pipeline is saved there.
    """
    pipeline_folders = [run] if (run / pipeline.INDEX).exists() and journal.read_all(run) else []
    return [*pipeline_folders, *filter(_is_changed, run_folder.read(run).checkpoints)]


def _is_changed(save: Path) -> bool:
    place = Place.of_save(save)
    return bool(place.journals()) if place.is_lone else (save / disk.HOME).exists()


def has_backups_of_run(path: Path) -> bool:
    """Return whether the path is a run's folder, or was one until its last checkpoint was set aside."""
    return run_folder.is_run(path) or (path.is_dir() and bool(aside.listing(path)))


def undo_run(run: Path, *, dry_run: bool) -> Undo:
    """Undo the changes to every checkpoint of a run, and bring back those that were set aside."""
    set_aside = aside.listing(run)
    unfinished = [run / kept.name for kept in set_aside if torn.whole_copy(run / kept.name)]
    aside.check_restorable(run, unfinished)
    folders = _changed_folders(run)
    known: Cache = {}
    # The dry run comes first, so that no checkpoint is undone unless all can be.
    undone = [undo.undo(path, dry_run=True, known=known) for path in folders]
    if not dry_run:
        for path in folders:
            undo.undo(path, known=known)
        with disk.locked(run):
            aside.restore(run, unfinished)
        ages.make_newest([run / kept.name for kept in set_aside], run.glob("[!.]*"))
    restored = [_in_run(result.path, name) for result in undone for name in result.restored]
    removed = tuple(_in_run(result.path, name) for result in undone for name in result.removed)
    repairs = sum(result.repairs for result in undone) + len(set_aside)
    return Undo(run, repairs, (*(folder.name for folder in set_aside), *restored), removed)


def _in_run(save: Path, name: str) -> str:
    return f"{save.name}/{name}" if save.is_dir() else name


def clean_run(run: Path, *, dry_run: bool) -> Clean:
    """Delete the backups of every checkpoint of a run, and the checkpoints that were set aside."""
    set_aside, folders = aside.listing(run), _changed_folders(run)
    files = (file for save in set_aside for file in (save, *save.rglob("*")) if not file.is_dir())
    size = sum(file.lstat().st_size for file in files)
    known: Cache = {}
    cleaned = [undo.clean(path, dry_run=True, known=known) for path in folders]
    if not dry_run:
        for path in folders:
            undo.clean(path, known=known)
        with disk.locked(run):
            aside.delete(run)
    return Clean(
        run, sum(result.repairs for result in cleaned) + len(set_aside), size + sum(result.size for result in cleaned)
    )
