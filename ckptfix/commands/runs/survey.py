"""Inspect each checkpoint of a run, and say where the run went bad and where it would resume from."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from ckptfix import targets
from ckptfix.commands.inspect import Inspection, inspect_place
from ckptfix.commands.paths import Place
from ckptfix.commands.runs import damage
from ckptfix.core.errors import UnsupportedError
from ckptfix.core.findings import Finding, Fix, Safety, Severity, Verdict, verdict_of
from ckptfix.core.target import Resume, Target
from ckptfix.core.wording import listed
from ckptfix.formats import values
from ckptfix.rules import unchecked
from ckptfix.rules.files import file_damaged, save_unfinished
from ckptfix.rules.run import latest_fails, resumes_elsewhere, run_stalled
from ckptfix.rules.weights import weights_missing, weights_not_finite
from ckptfix.saves import run_names, save_order, step_counts
from ckptfix.saves.run_names import Listing
from ckptfix.store import activity
from ckptfix.targets import TargetOptions
from ckptfix.trainers import pipeline, recognition, run_folder

# A folder with only small files of these types, or with empty files, is a save that had only begun.
_TEXT_SUFFIXES = (".json", ".txt", ".md", ".yaml", ".yml", ".jinja", ".log", ".tmp")


@dataclass(frozen=True)
class Row:
    """One checkpoint in the survey of a run."""

    path: Path
    inspection: Inspection | None  # None if it can't be judged.
    trouble: str | None = None  # Why it can't be judged.
    is_being_written: bool = False
    weight_norm: float | None = None
    weight_digest: bytes | None = None

    @property
    def verdict(self) -> Verdict | None:
        return self.inspection.verdict if self.inspection and not self.is_being_written else None

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Return the findings behind the verdict, or none while there is no verdict."""
        return self.inspection.findings if self.inspection and self.verdict else ()

    @property
    def step(self) -> int | None:
        """Return the step that the trainer would go on from, which some take from the folder's name."""
        named, resume = run_names.position(self.path), self.inspection.resume if self.inspection else None
        if resume and resume.loader.progress and self.resumes:
            return resume.checkpoint.step
        if resume and self.path.name.startswith("checkpoint_"):  # accelerate's own names count saves.
            counts = set(map(step_counts.steps_of, resume.checkpoint.optimizers.values())) - {None}
            return counts.pop() if len(counts) == 1 else None
        return resume.checkpoint.step if resume and (named is None or resume.checkpoint.is_one_file) else named

    @property
    def is_in_question(self) -> bool:
        """Return whether it has errors, and all of them rest on a guess about the script."""
        errors = [finding for finding in self.findings if finding.is_error]
        return bool(errors) and all(finding.is_guess for finding in errors)

    @property
    def resumes(self) -> bool:
        return bool(self.verdict and self.verdict.resumes)

    @property
    def loss_scale(self) -> float | None:
        resume = self.inspection.resume if self.inspection else None
        return next((float(state["scale"]) for state in (resume.checkpoint.scalers.values() if resume else ())), None)


@dataclass(frozen=True)
class Survey:
    """The checkpoints of a run, the ones that a resume would pick, and the findings about the run as a whole."""

    path: Path
    rows: tuple[Row, ...]  # Oldest first.
    picks: tuple[Path, ...]
    findings: tuple[Finding, ...]
    is_named: bool = False  # The command names the checkpoint to take, and doesn't leave that to `latest`.
    has_latest: bool = True  # The trainer is known to have a `latest` like that of diffusers' scripts.
    is_in_doubt: bool = False  # The pick has trained furthest, and may not be the newest.

    @property
    def chooser(self) -> str:
        """Return the words for what picks the checkpoint, for use in a message."""
        if self.is_named or self.has_latest:
            return "the command" if self.is_named else "`latest`"
        return "a resume from the furthest" if self.is_in_doubt else "a resume from the newest"

    @property
    def picked(self) -> Row | None:
        return next((row for row in self.rows if row.path in self.picks), None)

    @property
    def verdict(self) -> Verdict:
        """Return the verdict on resuming the run from `latest`, or from the checkpoint that the command names."""
        verdicts = [row.verdict for row in self.rows if row.path in self.picks and row.verdict and row.resumes]
        return max([verdict_of(self.findings), *verdicts], key=list(Verdict).index)

    @property
    def all_findings(self) -> tuple[Finding, ...]:
        """Return the findings of the run, and those of the checkpoint that it would resume from."""
        picked = (finding for row in self.rows if row.path in self.picks for finding in row.findings)
        return (*self.findings, *picked)

    @property
    def newest_good(self) -> Row | None:
        return next((row for row in reversed(self.rows) if row.resumes), None)

    def is_outdone(self, row: Row) -> bool:
        """Return whether this checkpoint has lost what no repair brings back, while an older one is whole."""
        older = self.rows[: self.rows.index(row)]
        has_loss = damage.lost_state(row.inspection) or damage.lost_best(row.inspection)
        has_loss = has_loss or any(damage.is_in_contents(finding) and not finding.fix for finding in row.findings)
        has_whole = any(other.verdict and damage.is_whole(other.inspection) for other in older)
        return bool(row.verdict and has_loss) and has_whole

    @property
    def hopeless(self) -> list[Row]:
        """Return the rows at the end of the run that are lost, or that `is_outdone` holds for.

        The list is empty if there is no checkpoint to fall back to, or if the command names the checkpoint.
        """
        kept = [
            index for index, row in enumerate(self.rows) if row.verdict is not Verdict.LOST and not self.is_outdone(row)
        ]
        if self.is_named or not (kept and self.rows[kept[-1]].verdict):
            return []
        return list(self.rows[kept[-1] + 1 :])


def survey(run: Path, target: Target, *, quick: bool = False) -> Survey:
    """Inspect every checkpoint of a run, and check the run as a whole."""
    listing = run_folder.read(run)
    try:
        checkpoints, doubts = run_folder.in_order(listing), []
    except save_order.RestartedError as error:
        checkpoints, doubts = listing.checkpoints, [latest_fails.of_restart(listing.checkpoints[-1], str(error))]
    except run_folder.UnorderedError as error:
        checkpoints, doubts = listing.checkpoints, [unchecked.finding(str(error))]
    others = run_folder.outside_series(checkpoints)
    wanted = resumes_elsewhere.named_save(target, run) or resumes_elsewhere.typed_among(target, others)
    checkpoints += tuple(path for path in others if wanted and path.resolve() == wanted.resolve())
    named = tuple(path for path in checkpoints if wanted and path.resolve() == wanted.resolve())[-1:]
    picks = named or listing.picks
    rows = []
    for path in checkpoints:  # Only the checkpoint that the run resumes from needs a command that leads to it.
        row_target = target if path in picks else resumes_elsewhere.pointed_at(target, path)
        rows.append(row_of(path, row_target, quick=quick, measures=not quick))
    if rows and all(row.trouble for row in rows):
        raise UnsupportedError(rows[-1].trouble)
    has_latest = listing.has_latest and not resumes_elsewhere.has_own_way(target)
    partial = Survey(run, tuple(rows), picks, (), is_named=bool(named), has_latest=has_latest, is_in_doubt=bool(doubts))
    naming_findings = (
        tuple(_newer_than_named(partial)) if named else (*of_names(listing, target), *_order_findings(partial), *doubts)
    )
    if others and not named:
        message = f"only the numbered saves are judged here; to judge {listed(path.name for path in others)}, name it"
        naming_findings += (unchecked.finding(message),)
    of_saves = (*_pick_findings(partial), *islice(_inherited_findings(partial), 1), *_stall_findings(rows))
    of_exports = (*_pipeline_findings(run, target), *_export_findings(listing, rows, quick=quick))
    of_kept = [save_unfinished.of_held_back(run, kept)] if (kept := recognition.held_back(run)) else []
    return replace(partial, findings=(*of_kept, *naming_findings, *of_saves, *of_exports))


def of_names(listing: Listing, target: Target) -> Iterator[Finding]:
    """Yield what the names in a run's folder do to `latest`. A script with a way of its own may well cope with them."""
    is_guess = listing.has_latest and resumes_elsewhere.has_own_way(target)
    for finding in latest_fails.of_names(listing):
        message = f"if the script finds its newest checkpoint as diffusers' scripts do, {finding.message}"
        yield unchecked.finding(message, finding.file) if is_guess else finding


def row_of(path: Path, target: Target, *, quick: bool = False, measures: bool = False) -> Row:
    """Inspect one checkpoint of a run. With `measures`, also compute the norm and digest of its trained weights."""
    try:
        inspection = inspect_place(Place.of_save(path), target, quick=quick)
    except UnsupportedError as error:
        if holds_data(path):
            return Row(path, None, str(error), activity.is_being_written(path))
        inspection = Inspection(path, target, (weights_missing.none_at_all(),))  # The save had only begun.
    resume = inspection.resume
    # accelerate writes the random states last.
    has_last_file = resume is not None and bool(resume.checkpoint.random_states or not resume.loader.random_state_file)
    if not (has_last_file and inspection.verdict.resumes) and path.exists() and activity.is_being_written(path):
        return Row(path, inspection, is_being_written=True)
    return Row(path, inspection, None, False, *(_norm_and_digest(resume) if resume and measures else ()))


def _loss(row: Row) -> str:
    """Return a clause on what a checkpoint has lost."""
    if damage.lost_optimizer(row.inspection):
        return "whose optimizer state is lost"
    return (
        "whose record of the best checkpoint is lost"
        if damage.lost_best(row.inspection)
        else "which lacks a sound file"
    )


def holds_data(folder: Path) -> bool:
    """Return whether the folder holds real data, unlike a save that had only begun."""
    files = Place.of_save(folder).files().values()
    return any(
        file.is_file() and file.stat().st_size > (1 << 16 if file.suffix in _TEXT_SUFFIXES else 0) for file in files
    )


def _norm_and_digest(resume: Resume) -> tuple[float | None, bytes | None]:
    """Return the norm and the SHA-256 digest of the trained weights, leaving out the EMA.

    Weights are taken in order of name and as fp32 values, so that a repair or an upcast of one checkpoint makes no
    difference.
    """
    tensors = resume.checkpoint.tensors
    ema_component = resume.checkpoint.average and resume.checkpoint.average.component
    names = sorted(
        (name for name in resume.loader.trained if name.component != ema_component and tensors[name].dtype.is_float),
        key=str,
    )
    squares, digest = 0.0, hashlib.sha256()
    for piece in (piece.astype(np.float32) for name in names for piece in values.pieces(tensors[name])):
        squares += float(np.square(piece, dtype=np.float64).sum())
        digest.update(piece.tobytes())
    return (math.sqrt(squares), digest.digest() if math.isfinite(squares) else None) if names else (None, None)


def _order_findings(run: Survey) -> Iterator[Finding]:
    """Yield a finding if a checkpoint that resumes is newer than the one that would be picked."""
    picked, good = run.picked, run.newest_good
    if picked and good and len(run.picks) == 1 and run.rows.index(good) > run.rows.index(picked):
        yield latest_fails.of_order(picked.path, good.path)
    elif picked and picked.resumes and (step := picked.step) is not None and run_names.position(picked.path):
        furthest = max((row for row in run.rows if row.resumes), key=lambda row: row.step or 0)
        if (furthest.step or 0) > step:
            message = f"{picked.path.name} is at step {step}, and {furthest.path.name} has got to {furthest.step}"
            yield Finding(latest_fails.CODE, Severity.WARNING, message, picked.path.name)


def _newer_than_named(run: Survey) -> Iterator[Finding]:
    """Yield a warning if the command names a save such as `last.ckpt`, and another has trained further."""
    picked, good = run.picked, run.newest_good
    if picked and good and "last" in picked.path.name and (good.step or 0) > (picked.step or math.inf):
        message = f"the command takes {picked.path.name}, at step {picked.step}, and {good.path.name} is at {good.step}"
        yield Finding(latest_fails.CODE, Severity.WARNING, message, picked.path.name)


def _pick_findings(run: Survey) -> Iterator[Finding]:
    """Yield a finding if a checkpoint that would be picked doesn't resume."""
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
        why = "which is lost" if row.verdict is Verdict.LOST else _loss(row)
        fix = latest_fails.setting_aside(lost, run.rows[-len(lost) - 1].path)
    elif row.verdict is Verdict.LOST:
        why = "which is lost"
        needs = f"give the command {run.newest_good.path} instead" if run.is_named and run.newest_good else None
    elif row.verdict is Verdict.REPAIRABLE:
        is_rebuilt = any(error.is_error and error.fix and error.fix.safety is Safety.REBUILT for error in row.findings)
        why, fix = "which needs repair", Fix(Safety.REBUILT if is_rebuilt else Safety.EXACT, "repair it", ())
    else:
        why = "which may or may not suit your script" if row.is_in_question else "whose repair needs a decision"
        needs = next((error.needs for error in row.findings if error.is_error and error.needs and not error.fix), None)
        fix = None if needs else Fix(Safety.LOSSY, "repair it; inspect it to see what would be lost", ())
    yield latest_fails.of_pick(run.chooser, row.path, why, fix, needs)


def _pipeline_findings(run: Path, target: Target) -> Iterator[Finding]:
    """Yield, as warnings, the errors in the pipeline that a finished run saves beside its checkpoints."""
    if (run / pipeline.INDEX).exists():
        for finding in inspect_place(Place(run), replace(target, layout="pipeline"), quick=True).findings:
            if finding.is_error:
                message = f"in the pipeline here, {finding.message} (see --layout pipeline)"
                yield Finding(finding.code, Severity.WARNING, message, finding.file)


def _export_findings(listing: Listing, rows: Sequence[Row], *, quick: bool) -> Iterator[Finding]:
    """Yield a warning for each damaged or diverged LoRA file that was saved beside a checkpoint which resumes."""
    for row in rows:
        if not (row.resumes and (file := listing.exports.get(row.path))):
            continue
        alone = Place(file.parent, file.name, is_lone=True)
        for finding in inspect_place(alone, targets.resolve(TargetOptions()), quick=quick).findings:
            if finding.code in (file_damaged.CODE, weights_not_finite.CODE):
                fault = "is damaged" if finding.code == file_damaged.CODE else "has NaN or infinity in it"
                message = f"{file.name} {fault}. No resume reads it; to get the LoRA again, export {row.path.name}"
                yield Finding(finding.code, Severity.WARNING, message, file.name)


def _inherited_findings(run: Survey) -> Iterator[Finding]:
    """Yield a note if an earlier checkpoint would have resumed wrongly in silence, which the later ones don't show."""
    earlier = run.rows[: run.rows.index(run.picked)] if run.picked and run.picked.resumes else ()
    for row in earlier:
        if any(finding.is_error and finding.is_silent for finding in row.findings):
            yield unchecked.finding(
                f"if the run was resumed from {row.path.name} as it is now, the later saves have inherited its fault"
            )


def _stall_findings(rows: Sequence[Row]) -> Iterator[Finding]:
    """Yield a finding for each series of checkpoints over which the trained weights did not change."""
    for digest, group in groupby(rows, key=lambda row: row.weight_digest):
        same = list(group)
        are_numbered_saves = len(same) > 1 and same[0].path.name.startswith("checkpoint_")
        if digest and (are_numbered_saves or same[0].step != same[-1].step):
            yield run_stalled.between(same[0].path.name, same[-1].path.name)
