"""Inspect each checkpoint of a run, and say where the run went bad and where it would go on from."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from ckptfix.errors import CkptfixError, UnsupportedError
from ckptfix.findings import Finding, Fix, Safety, Severity, Verdict, verdict_of
from ckptfix.formats import values
from ckptfix.immutable import immutable
from ckptfix.layouts import pipeline, run_folder
from ckptfix.operations.inspection import Inspection, inspect_place
from ckptfix.operations.paths import Place
from ckptfix.rules import latest_fails, run_stalled, weights_missing
from ckptfix.store import activity
from ckptfix.target import Resume, Target


@immutable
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


@immutable
class Survey:
    path: Path
    rows: tuple[Row, ...]  # Oldest first.
    picks: tuple[Path, ...]
    findings: tuple[Finding, ...]

    @property
    def verdict(self) -> Verdict:
        """Of resuming from `latest`."""
        own = [row.verdict for row in self.rows if row.path in self.picks and row.verdict and row.resumes]
        return max([verdict_of(self.findings), *own], key=list(Verdict).index)

    @property
    def all_findings(self) -> tuple[Finding, ...]:
        """Those of the run, and those of the checkpoint that it would go on from."""
        picked = (finding for row in self.rows if row.path in self.picks for finding in row.findings)
        return (*self.findings, *picked)

    @property
    def newest_good(self) -> Row | None:
        return next((row for row in reversed(self.rows) if row.resumes), None)

    @property
    def hopeless(self) -> list[Row]:
        """The lost ones after the last that is not. Nothing is hopeless while there is nothing to fall back to."""
        kept = [index for index, row in enumerate(self.rows) if row.verdict is not Verdict.LOST]
        return list(self.rows[kept[-1] + 1 :]) if kept and self.rows[kept[-1]].verdict else []


def survey(run: Path, target: Target, *, quick: bool = False) -> Survey:
    listing = run_folder.read(run)
    rows = tuple(row_of(path, target, quick=quick, measures=not quick) for path in listing.checkpoints)
    if rows and all(row.trouble for row in rows):
        raise UnsupportedError(rows[-1].trouble)
    partial = Survey(run, rows, listing.picks, ())
    findings = (*latest_fails.of_names(listing), *_of_pick(partial), *_stalls(rows), *_of_pipeline(run, target))
    return Survey(run, rows, listing.picks, findings)


def latest(run: Path, target: Target) -> tuple[Path | None, list[Row]]:
    """The newest checkpoint that resumes, and the newer ones that don't. Older ones are not read."""
    if run.exists() and not run.is_dir():
        raise CkptfixError(f"{run} is not a folder of checkpoints")
    skipped: list[Row] = []
    for path in reversed(run_folder.to_resume(run)):
        row = row_of(path, target)
        if row.resumes:
            return path, skipped
        if row.trouble:  # It may be sound, so falling back could throw work away.
            raise UnsupportedError(row.trouble)
        skipped.append(row)
    return None, skipped


def row_of(path: Path, target: Target, *, quick: bool = False, measures: bool = False) -> Row:
    try:
        inspection = inspect_place(Place(path), target, quick=quick)
    except UnsupportedError as error:
        if any(file.is_file() and file.stat().st_size > 1 << 16 for file in Place(path).files().values()):
            return Row(path, None, str(error), activity.is_being_written(path))
        inspection = Inspection(path, target, (weights_missing.none_at_all(),))  # A save that had only begun.
    resume = inspection.resume
    # accelerate writes the random states last.
    is_whole = resume is not None and inspection.verdict.resumes and bool(resume.checkpoint.random_states)
    if not is_whole and activity.is_being_written(path):
        return Row(path, inspection, is_being_written=True)
    return Row(path, inspection, None, False, *(_measured(resume) if resume and measures else ()))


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


def _of_pick(run: Survey) -> Iterator[Finding]:
    row = next((row for row in run.rows if row.path in run.picks and not row.resumes), None)
    if row is None:
        return
    if row.is_being_written:
        yield latest_fails.of_pick(row.path, "which is still being written", None, "wait for the save to end")
    elif row.inspection is None:
        yield latest_fails.of_pick(row.path, "which ckptfix can't judge", None, "name the checkpoint to resume from")
    elif row.verdict is Verdict.REPAIRABLE:
        yield latest_fails.of_pick(row.path, "which needs repair", Fix(Safety.EXACT, "repair it", ()), None)
    elif row.verdict is Verdict.LOST:
        lost = [own.path for own in run.hopeless]
        fix = latest_fails.setting_aside(lost, run.rows[-len(lost) - 1].path) if lost else None
        yield latest_fails.of_pick(row.path, "which is lost", fix, None)
    else:
        errors = [finding for finding in row.findings if finding.is_error]
        needs = next((finding.needs for finding in errors if finding.needs and not finding.fix), None)
        fix = None if needs else Fix(Safety.LOSSY, "repair it; inspect it to see what would be lost", ())
        yield latest_fails.of_pick(row.path, "whose repair needs a decision", fix, needs)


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
        if digest and run_folder.position(same[0].path) != run_folder.position(same[-1].path):
            yield run_stalled.between(same[0].path.name, same[-1].path.name)
