"""Inspect each checkpoint of a run, and say where the run went bad and where it would go on from."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np

from ckptfix.commands.inspect import Inspection, inspect_place
from ckptfix.commands.paths import Place
from ckptfix.commands.runs import damage
from ckptfix.core.errors import UnsupportedError
from ckptfix.core.findings import Finding, Fix, Safety, Severity, Verdict, verdict_of
from ckptfix.core.target import Resume, Target
from ckptfix.formats import values
from ckptfix.rules import unchecked
from ckptfix.rules.run import latest_fails, resumes_elsewhere, run_stalled
from ckptfix.rules.weights import weights_missing
from ckptfix.saves import run_names, save_order
from ckptfix.store import activity
from ckptfix.trainers import pipeline, run_folder

# A folder with only these, or with empty files, is a save that had only begun.
_NOTES = (".json", ".txt", ".md", ".yaml", ".yml", ".jinja", ".log", ".tmp")


@dataclass(frozen=True)
class Row:
    path: Path
    inspection: Inspection | None  # None if it can't be judged.
    trouble: str | None = None
    is_being_written: bool = False
    weight_norm: float | None = None
    weight_digest: bytes | None = None

    @property
    def verdict(self) -> Verdict | None:
        return self.inspection.verdict if self.inspection and not self.is_being_written else None

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Those behind the verdict, so none while there is no verdict."""
        return self.inspection.findings if self.inspection and self.verdict else ()

    @property
    def resumes(self) -> bool:
        return bool(self.verdict and self.verdict.resumes)

    @property
    def loss_scale(self) -> float | None:
        resume = self.inspection.resume if self.inspection else None
        return next((float(state["scale"]) for state in (resume.checkpoint.scalers.values() if resume else ())), None)


@dataclass(frozen=True)
class Survey:
    path: Path
    rows: tuple[Row, ...]  # Oldest first.
    picks: tuple[Path, ...]
    findings: tuple[Finding, ...]
    is_named: bool = False  # The command names the checkpoint to take, and doesn't leave that to `latest`.

    @property
    def chooser(self) -> str:
        return "the command" if self.is_named else "`latest`"

    @property
    def picked(self) -> Row | None:
        return next((row for row in self.rows if row.path in self.picks), None)

    @property
    def verdict(self) -> Verdict:
        """Of resuming from `latest`."""
        verdicts = [row.verdict for row in self.rows if row.path in self.picks and row.verdict and row.resumes]
        return max([verdict_of(self.findings), *verdicts], key=list(Verdict).index)

    @property
    def all_findings(self) -> tuple[Finding, ...]:
        """Those of the run, and those of the checkpoint that it would go on from."""
        picked = (finding for row in self.rows if row.path in self.picks for finding in row.findings)
        return (*self.findings, *picked)

    @property
    def newest_good(self) -> Row | None:
        return next((row for row in reversed(self.rows) if row.resumes), None)

    def is_outdone(self, row: Row) -> bool:
        """Tell whether only a warm start could go on from this row, while an older checkpoint is whole."""
        older = self.rows[: self.rows.index(row)]
        has_whole = any(other.verdict and damage.is_whole(other.inspection) for other in older)
        return bool(row.verdict and damage.lost_optimizer(row.inspection)) and has_whole

    @property
    def hopeless(self) -> list[Row]:
        """The last rows, which are lost or outdone. Nothing is hopeless while there is nothing to fall back to."""
        kept = [at for at, row in enumerate(self.rows) if row.verdict is not Verdict.LOST and not self.is_outdone(row)]
        if self.is_named or not (kept and self.rows[kept[-1]].verdict):
            return []
        return list(self.rows[kept[-1] + 1 :])


def survey(run: Path, target: Target, *, quick: bool = False) -> Survey:
    listing = run_folder.read(run)
    try:
        checkpoints, doubts = run_folder.in_order(listing), []
    except save_order.RestartedError as error:
        checkpoints, doubts = listing.checkpoints, [latest_fails.of_restart(listing.checkpoints[-1], str(error))]
    except run_folder.UnorderedError as error:
        checkpoints, doubts = listing.checkpoints, [unchecked.finding(str(error))]
    wanted = resumes_elsewhere.named_folder(target)
    named = tuple(path for path in checkpoints if wanted and path.resolve() == wanted.resolve())[-1:]
    picks = named or listing.picks
    rows = []
    for path in checkpoints:  # Only the checkpoint that the run goes on from needs a command that leads to it.
        judged_for = target if path in picks else resumes_elsewhere.pointed_at(target, path)
        rows.append(row_of(path, judged_for, quick=quick, measures=not quick))
    if rows and all(row.trouble for row in rows):
        raise UnsupportedError(rows[-1].trouble)
    partial = Survey(run, tuple(rows), picks, (), is_named=bool(named))
    of_names = () if named else (*latest_fails.of_names(listing), *_of_order(partial), *doubts)
    return replace(partial, findings=(*of_names, *_of_pick(partial), *_stalls(rows), *_of_pipeline(run, target)))


def row_of(path: Path, target: Target, *, quick: bool = False, measures: bool = False) -> Row:
    try:
        inspection = inspect_place(Place(path), target, quick=quick)
    except UnsupportedError as error:
        if holds_data(path):
            return Row(path, None, str(error), activity.is_being_written(path))
        inspection = Inspection(path, target, (weights_missing.none_at_all(),))  # A save that had only begun.
    resume = inspection.resume
    # accelerate writes the random states last.
    is_whole = resume is not None and inspection.verdict.resumes and bool(resume.checkpoint.random_states)
    if not is_whole and activity.is_being_written(path):
        return Row(path, inspection, is_being_written=True)
    return Row(path, inspection, None, False, *(_measured(resume) if resume and measures else ()))


def holds_data(folder: Path) -> bool:
    """Tell a save that ckptfix can't judge from one that had only begun."""
    files = Place(folder).files().values()
    return any(file.is_file() and file.stat().st_size > (1 << 16 if file.suffix in _NOTES else 0) for file in files)


def _measured(resume: Resume) -> tuple[float | None, bytes | None]:
    """By name and by value, so that a repair or an upcast of one checkpoint makes no difference."""
    tensors = resume.checkpoint.tensors
    average = resume.checkpoint.average and resume.checkpoint.average.component
    names = sorted((n for n in resume.loader.trained if n.component != average and tensors[n].dtype.is_float), key=str)
    squares, digest = 0.0, hashlib.sha256()
    for piece in (piece.astype(np.float32) for name in names for piece in values.pieces(tensors[name])):
        squares += float(np.square(piece, dtype=np.float64).sum())
        digest.update(piece.tobytes())
    return (math.sqrt(squares), digest.digest() if math.isfinite(squares) else None) if names else (None, None)


def _of_order(run: Survey) -> Iterator[Finding]:
    picked, good = run.picked, run.newest_good
    if picked and good and len(run.picks) == 1 and run.rows.index(good) > run.rows.index(picked):
        yield latest_fails.of_order(picked.path, good.path)


def _of_pick(run: Survey) -> Iterator[Finding]:
    row = next((row for row in run.rows if row.path in run.picks and not row.resumes), None)
    if row is None:
        return
    fix, needs = None, None
    if row.is_being_written:
        why, needs = "which is still being written", "wait for the save to end"
    elif row.inspection is None:
        why, needs = "which ckptfix can't judge", "name the checkpoint to resume from"
    elif row in run.hopeless:
        lost = [other.path for other in run.hopeless]
        why = "which is lost" if row.verdict is Verdict.LOST else "whose optimizer state is lost"
        fix = latest_fails.setting_aside(lost, run.rows[-len(lost) - 1].path)
    elif row.verdict is Verdict.LOST:
        why = "which is lost"
    elif row.verdict is Verdict.REPAIRABLE:
        why, fix = "which needs repair", Fix(Safety.EXACT, "repair it", ())
    else:
        why = "whose repair needs a decision"
        needs = next((error.needs for error in row.findings if error.is_error and error.needs and not error.fix), None)
        fix = None if needs else Fix(Safety.LOSSY, "repair it; inspect it to see what would be lost", ())
    yield latest_fails.of_pick(run.chooser, row.path, why, fix, needs)


def _of_pipeline(run: Path, target: Target) -> Iterator[Finding]:
    """A finished run saves its pipeline among its checkpoints."""
    if (run / pipeline.INDEX).exists():
        for finding in inspect_place(Place(run), replace(target, layout="pipeline"), quick=True).findings:
            if finding.is_error:
                message = f"in the pipeline here, {finding.message} (see --layout pipeline)"
                yield Finding(finding.code, Severity.WARNING, message, finding.file)


def _stalls(rows: Sequence[Row]) -> Iterator[Finding]:
    for digest, group in groupby(rows, key=lambda row: row.weight_digest):
        same = list(group)
        if digest and run_names.position(same[0].path) != run_names.position(same[-1].path):
            yield run_stalled.between(same[0].path.name, same[-1].path.name)
