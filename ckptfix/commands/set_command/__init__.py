"""Change a run's learning rate, number of processes or step, and keep its history."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ckptfix.commands.apply_fixes import Change, Selection, change
from ckptfix.commands.inspect import inspect_place
from ckptfix.commands.paths import Place, locate
from ckptfix.commands.set_command import processes as by_processes
from ckptfix.commands.set_command import rate as by_rate
from ckptfix.commands.set_command import step as by_step
from ckptfix.commands.set_command.draft import Draft, RefusedError, Row
from ckptfix.core.checkpoint import Form
from ckptfix.core.errors import CkptfixError, UnsupportedError
from ckptfix.core.findings import Finding, Fix, Safety, Severity, Verdict, verdict_of
from ckptfix.core.target import Resume, Target
from ckptfix.rules.command.settings_changed import CODE
from ckptfix.rules.files import file_damaged, file_misnamed, pickle_unsafe, save_unfinished
from ckptfix.rules.optimizer import moments_not_finite, optimizer_missing
from ckptfix.rules.state import scheduler_groups, scheduler_missing
from ckptfix.saves import run_names
from ckptfix.saves.folder import step_in_name
from ckptfix.store import derived_files, record
from ckptfix.trainers import run_folder

# With one of these errors, the files that hold the settings can't be trusted, or a repair would replace them.
_REPAIR_FIRST = frozenset(
    rule.CODE
    for rule in (
        file_damaged,
        file_misnamed,
        moments_not_finite,
        optimizer_missing,
        pickle_unsafe,
        save_unfinished,
        scheduler_groups,
        scheduler_missing,
    )
)


@dataclass(frozen=True)
class Settings:
    """The new values that the user asked for. None leaves a setting as it is."""

    rate: float | None = None
    processes: int | None = None
    step: int | None = None


@dataclass(frozen=True)
class SetResult:
    """The result of `set`: the change to the files, and each number before and after."""

    change: Change
    rows: tuple[Row, ...]
    output: Path | None  # The --output that was given, or else the new folder that has the new step in its name.


def set_run(
    path: Path, target: Target, settings: Settings, *, dry_run: bool = False, output: Path | None = None
) -> SetResult:
    """Apply the new settings to a checkpoint."""
    if settings.rate is not None and not 0 < settings.rate < math.inf:
        raise CkptfixError(f"--lr needs a number above 0, not {settings.rate}")
    place, rows = locate(path), list[Row]()
    output, notes = _destination(place, target, settings.step, output)
    recorded = None if place.is_lone else record.read(place.folder)
    files = place.files()
    covered_by_record = {
        name for name in files if recorded and derived_files.is_derived(place.folder, recorded, name, files)
    }

    def select(resume: Resume, findings: tuple[Finding, ...]) -> Selection:
        is_checkpoint = resume.checkpoint.form is Form.CHECKPOINT
        if blockers := [
            finding
            for finding in findings
            if finding.is_error and (finding.code in _REPAIR_FIRST or verdict_of([finding]) is Verdict.LOST)
        ]:
            return Selection(blockers=tuple(blockers))
        if not is_checkpoint:
            raise CkptfixError(
                f"{path} holds only weights, and no run to change; `ckptfix rebuild` makes one of a LoRA"
            )
        if not resume.loader.can_set:
            advice = "consolidate shards first" if resume.checkpoint.sharding else "change the trainer's config instead"
            raise UnsupportedError(f"set can't change this ({resume.checkpoint.kind}); {advice}")
        try:
            draft = _draft_changes(resume, settings)
        except RefusedError as refusal:
            return Selection(blockers=(refusal.finding,))
        rows.extend(draft.rows)
        changed = "; ".join(f"{row.setting} to {row.after:g}" for row in rows if row.before != row.after)
        fix = Fix(Safety.LOSSY, f"set {changed}", tuple(draft.edits.values()))
        fixes = (Finding(CODE, Severity.INFO, "the run's settings, as you asked", fix=fix),) if draft.edits else ()
        return Selection(fixes, notes=(*draft.notes, *notes), forbidden=_REPAIR_FIRST)

    result = change(place, target, select, dry_run=dry_run, output=output)
    if recorded and result.result and result.before.resume:
        # No state has moved, so the parameter names in the hook's record still hold. Its number of processes may not.
        checkpoint = result.before.resume.checkpoint
        schedulers = checkpoint.schedulers if settings.processes in (None, recorded.processes) else {}
        with suppress(OSError):  # The checkpoint is complete without the record.
            derived_files.add_to_record(
                recorded, place.folder, result.result, covered_by_record & {*checkpoint.optimizers, *schedulers}
            )
        result = replace(result, after=inspect_place(Place(result.result), target))
    return SetResult(result, tuple(rows), output)


def _draft_changes(resume: Resume, settings: Settings) -> Draft:
    draft = Draft(resume)
    if settings.rate is not None:
        by_rate.apply(draft, settings.rate)
    if settings.processes is not None:
        by_processes.apply(draft, settings.processes, moves_schedule=settings.step is None)
    if settings.step is not None:
        by_step.apply(draft, settings.step, settings.processes)
    return draft


def _destination(
    place: Place, target: Target, step: int | None, output: Path | None
) -> tuple[Path | None, tuple[Finding, ...]]:
    """Return the folder to write to (None for a change in place), and notes that explain it.

    Where the folder's name gives the step, another step needs another folder. The source stays as it is, so nothing is
    renamed.
    """
    resume = None if step is None or place.is_lone else inspect_place(place, target, quick=True).resume
    is_named = place.folder.name.startswith("checkpoint-") and step_in_name(place.folder) is not None
    if step is None or resume is None or not (is_named or resume.loader.counts_steps):
        return output, ()
    if output and step_in_name(output) not in (None, step):
        raise CkptfixError(f"--step {step} contradicts the name of {output}, which the scripts take the step from")
    if output or step_in_name(place.folder) == step:
        return output, ()
    run = place.folder.parent if place.folder.name not in ("", "..") else place.folder.resolve().parent
    folder = run / f"checkpoint-{step}"
    if folder.exists():
        raise CkptfixError(f"the step is in the folder's name, and {folder} already exists; move it, or give --output")
    message = f"the step is in the folder's name, so the result is a new folder, and {place.folder} stays as it is"
    notes = [Finding(CODE, Severity.INFO, message)]
    if later := [
        checkpoint_path
        for checkpoint_path in run_folder.read(run).checkpoints
        if (run_names.number(checkpoint_path) or 0) > step
    ]:
        message = f"resume from {folder.name} by name, or move the later ones away: `latest` takes {later[-1].name}"
        notes.append(Finding(CODE, Severity.WARNING, message))
    return folder, tuple(notes)
