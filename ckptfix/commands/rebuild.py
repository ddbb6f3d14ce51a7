"""Create the files that are missing, or a whole checkpoint folder from a LoRA file."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ckptfix.commands.apply_fixes import Change, Selection, apply, change
from ckptfix.commands.export import for_training
from ckptfix.commands.inspect import inspect_files, inspect_place
from ckptfix.commands.paths import Place, locate
from ckptfix.commands.repair import every_fix
from ckptfix.core.errors import CkptfixError
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume, Target
from ckptfix.formats import safetensors
from ckptfix.formats.safetensors import Safetensors
from ckptfix.rules.files import config_missing, index_outdated, lone_file
from ckptfix.rules.optimizer import optimizer_missing
from ckptfix.rules.state import scaler_missing, scheduler_missing
from ckptfix.rules.steps import step_missing
from ckptfix.rules.weights import ema_missing
from ckptfix.saves import lora_files
from ckptfix.saves.folder import step_in_name
from ckptfix.store import copy
from ckptfix.trainers import lora_sources
from ckptfix.trainers.diffusers.lora import ForeignLoraError
from ckptfix.trainers.diffusers.rules import copy_missing

_MISSING_FILE_CODES = frozenset(
    rule.CODE
    for rule in (
        config_missing,
        copy_missing,
        ema_missing,
        index_outdated,
        optimizer_missing,
        scaler_missing,
        scheduler_missing,
        step_missing,
    )
)
_SUPPLIED_BY_HOOK = (optimizer_missing.CODE, scheduler_missing.CODE)


def rebuild(
    path: Path, target: Target, *, step: int | None = None, dry_run: bool = False, output: Path | None = None
) -> Change:
    """Create a checkpoint's missing files, or a new checkpoint folder from a lone or another tool's LoRA file."""
    place = locate(path)
    step_from_name = step_in_name(output or place.folder) if output or not place.is_lone else None
    if None not in (step, step_from_name) and step != step_from_name:
        raise CkptfixError(
            f"--step {step} contradicts the name of {output or place.folder}, which the scripts take the step from"
        )
    step = step_from_name if step is None else step
    if place.is_lone:
        return _rebuild_from_lora_file(place, target, step, dry_run, output)
    try:
        return change(place, target, _select_missing_files, dry_run=dry_run, output=output, step=step)
    except ForeignLoraError as error:
        if output is None:
            raise
        file = Place(place.folder, error.file, is_lone=True)
    copy.check_destination(place.folder, output)
    return _rebuild_from_lora_file(file, target, step_in_name(place.folder) if step is None else step, dry_run, output)


def _select_missing_files(resume: Resume, findings: tuple[Finding, ...]) -> Selection:
    """Select the fixes that create missing files. Any error that has no fix blocks them."""
    missing = [
        finding
        for finding in findings
        if finding.code in _MISSING_FILE_CODES
        and (finding.file not in resume.checkpoint.listing or finding.code == optimizer_missing.CODE)
    ]
    # Nothing is built around weights that are lost, or for a script that is in doubt.
    blockers = tuple(finding for finding in findings if finding.is_error and not finding.fix)
    return Selection(
        tuple(finding for finding in missing if finding.fix),
        blockers,
        forbidden=_MISSING_FILE_CODES - {copy_missing.CODE, index_outdated.CODE},
    )


def _rebuild_from_lora_file(
    place: Place, target: Target, step: int | None, dry_run: bool, output: Path | None
) -> Change:
    """Build a checkpoint folder around a copy of a LoRA file, which gets diffusers' keys if it has another tool's.

    The file is unchanged, so there is nothing to undo.
    """
    inspection = inspect_place(place, target)
    checkpoint = inspection.resume.checkpoint if inspection.resume else None
    file = checkpoint and lora_sources.of_lone_file(checkpoint)
    conversion = for_training.convert(place.path, file, target) if file else None
    converted = conversion and conversion.content
    if conversion and not converted:
        return Change(inspection, Selection(blockers=conversion.findings))
    if checkpoint is None or not (converted or checkpoint.adapter):
        needs = "name the checkpoint folder that it came from; only a known diffusion model's LoRA can be rebuilt alone"
        blockers = (replace(f, needs=needs) if f.code == lone_file.CODE else f for f in inspection.findings)
        return Change(inspection, Selection(blockers=tuple(blockers)))
    folder = output or place.folder / f"checkpoint-{step or 0}"
    if output is None and folder.exists():
        raise CkptfixError(f"{folder} already exists; give another --step, or --output")
    copy.check_destination(place.path, folder)
    is_safetensors = isinstance(converted or checkpoint.files[place.path.name].content, Safetensors)
    message = "no file records the step, so training counts from 0 again (else give --step)"
    notes = (Finding(lone_file.CODE, Severity.WARNING, message),) if step is None else ()
    conversion_notes = conversion.findings if conversion and converted else ()

    def select(resume: Resume, findings: tuple[Finding, ...]) -> Selection:
        # If nothing tells the optimizer's settings, the folder is still made, and the hook can supply them.
        selection = every_fix(resume, findings)
        blockers = tuple(finding for finding in selection.blockers if finding.code not in _SUPPLIED_BY_HOOK)
        return Selection(
            selection.fixes,
            blockers,
            (*conversion_notes, *notes),
            forbidden=frozenset() if selection.blockers else None,
        )

    with _saved(converted) if converted else nullcontext(place.path) as weights:
        files = {lora_files.STANDARD_FILES[not is_safetensors]: weights}
        before = inspect_files(folder, files, target, step=step or 0)
        return apply(before, files, select, dry_run=dry_run, output=folder)


@contextmanager
def _saved(content: Safetensors) -> Iterator[Path]:
    """Yield a temporary file that holds these weights."""
    with TemporaryDirectory(prefix="ckptfix-") as folder:
        path = Path(folder, lora_files.WEIGHTS)
        with path.open("wb") as stream:
            safetensors.write(stream, content=content)
        yield path
