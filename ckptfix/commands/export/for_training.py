"""Convert a lone LoRA file in another tool's spelling to the one that diffusers' training scripts resume from."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckptfix.commands import export
from ckptfix.commands.export import proof, run_facts
from ckptfix.commands.export import source as export_source
from ckptfix.core.errors import CkptfixError
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Target
from ckptfix.core.wording import count
from ckptfix.formats.safetensors import Safetensors
from ckptfix.models.lora import adapter, base_models, keys, loaders, reading, stems, writing
from ckptfix.models.lora.base_models import BaseModel
from ckptfix.models.lora.layers import Lora, RefusalError
from ckptfix.models.lora.reading import RunAlphas, SavedFile
from ckptfix.targets import choice
from ckptfix.targets import diffusers_scripts as stock
from ckptfix.trainers import lora_sources

CODE = "keys-converted"
_TO_LEAVE_OUT = "export it --to diffusers with --lossy, and rebuild that file"


@dataclass(frozen=True)
class Conversion:
    """The converted file with notes about it, or else the errors that prevent it."""

    content: Safetensors | None
    findings: tuple[Finding, ...]


def convert(path: Path, file: SavedFile, target: Target) -> Conversion | None:
    """Return the conversion of a LoRA file, or None if it has diffusers' keys, or is for no diffusion model."""
    try:
        return _converted(file, target, run_facts.read(path, [file.name]).alphas)
    except RefusalError as refusal:
        has_diffusers_keys = keys.parse_all(file.tensors).keys() >= set(filter(stems.is_lora, file.tensors))
        if has_diffusers_keys and refusal.code != "alpha-unknown":
            return None  # It has diffusers' keys, so the rules of a checkpoint judge it.
        return Conversion(None, (Finding(refusal.code, Severity.ERROR, str(refusal), needs=refusal.needs),))


def _converted(file: SavedFile, target: Target, run: RunAlphas) -> Conversion | None:
    stated = _base_model(target)
    lora = reading.read([file], target.lora_alpha, stated, run)
    if stems.OTHER in lora.components or not lora.layers:
        return None
    run_facts.check_logs(lora, run)
    if _is_ready(lora, file, target) and not _has_alpha_from_run(lora, file, run):
        return None
    export.check_exportable(lora, None)
    model = stated if stated.title else base_models.recognise(lora, file.metadata)
    written = export.with_header(writing.for_training(lora), file.metadata, model)
    if lost := export.lost_keys(lora, written):
        return Conversion(None, tuple(export.left_out_findings(lost, Severity.ERROR, _TO_LEAVE_OUT)))
    content = written.weights[writing.DIFFUSERS_FILE]
    proof.prove(lora, written, [lora_sources.saved(writing.DIFFUSERS_FILE, content)])
    message = f"its {count(len(lora.layers), 'layer')} got diffusers' keys, and scale x B x A is the same"
    alpha = next(iter(adapter.describe({}, adapter.header_settings(content.metadata)).alphas.values()))
    rank = max(layer.rank for layer in lora.layers.values())
    message += f"; train it with rank {rank} and alpha {alpha:g}"
    notes = [Finding(CODE, Severity.INFO, message), *written.notes]
    notes += [Finding(CODE, Severity.INFO, f"assumed: {assumption}") for assumption in lora.assumptions]
    return Conversion(content, tuple(notes))


def _is_ready(lora: Lora, file: SavedFile, target: Target) -> bool:
    """Return whether a copy of the file will do. A script of the user's own may load what diffusers' scripts don't."""
    if not loaders.has_diffusers_keys(lora) or file.origin == writing.PEFT_CONFIG:  # The copy would lose its alpha.
        return False
    is_for_stock = target.command and not (choice.is_own_script(target) or stock.RSLORA in target.command.flags)
    if lora.stabilized and is_for_stock:
        return False  # The stock script builds a plain LoRA, whose alpha can give the same strength.
    has_one_rank = len({layer.rank for layer in lora.layers.values()}) == 1
    return choice.is_own_script(target) or (has_one_rank and loaders.is_as_diffusers_saves(lora))


def _has_alpha_from_run(lora: Lora, file: SavedFile, run: RunAlphas) -> bool:
    """Return whether only the run's logs or record tell the strength, so that a copy of the file would lose it."""
    is_in_run = not file.settings and bool(run.logged or run.recorded or run.settings)
    return is_in_run and any(layer.scale != 1 for layer in lora.layers.values())


def _base_model(target: Target) -> BaseModel:
    """Return the model that the target's base is, if its config can be read."""
    with suppress(CkptfixError):
        return export_source.stated_model(None, target.base.location if target.base else None)
    return BaseModel()
