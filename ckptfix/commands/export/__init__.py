"""Write a LoRA for another tool, and prove from the written files that every layer does what it did."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO

from ckptfix.commands.export import proof, run_facts
from ckptfix.commands.export import source as export_source
from ckptfix.core.checkpoint import State
from ckptfix.core.errors import CkptfixError
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.wording import count, listed
from ckptfix.formats import safetensors, values
from ckptfix.models import catalog
from ckptfix.models.lora import base_models, comfyui, known_models, kohya, reading, single_file, stems, writing
from ckptfix.models.lora.adapter import METADATA_KEY
from ckptfix.models.lora.base_models import BaseModel
from ckptfix.models.lora.known_models import KnownModel
from ckptfix.models.lora.layers import Lora, RefusalError
from ckptfix.models.lora.writing import PEFT_CONFIG, PEFT_FILE, Written
from ckptfix.saves.folder import Folder
from ckptfix.store import ages, copy
from ckptfix.store.changes import Changes, NewFile
from ckptfix.trainers import lora_sources, recognition

TOOLS: Mapping[str, Callable[[Lora, BaseModel, str], Written]] = {
    "kohya": kohya.for_kohya,
    "musubi": kohya.for_musubi,
    "comfyui": comfyui.for_comfyui,
    "diffusers": writing.for_diffusers,
    "peft": writing.for_peft,
}
_FOR_ANY_MODEL = ("diffusers", "peft")
# These header keys describe the old tensors. The rest of a header, such as the trigger words, still holds.
_STALE_HEADER_KEYS = re.compile(
    rf"{METADATA_KEY}|ckptfix\..*|sshs_.*|modelspec\.hash.*|ss_network_(module|dim|alpha|args)"
)
_BASE_MODEL_SETTINGS = ("task_type", "base_model_name_or_path", "revision", "auto_mapping", "fan_in_fan_out")
_MOST_KEYS_LISTED = 3
_BYTES_PER_TENSOR = 512  # The estimate of a header's size allows this many bytes for each tensor.


@dataclass(frozen=True)
class Export:
    """The result of `export`: what was read, what was written or left out, and how closely the two agree."""

    path: Path
    tool: str
    output: Path
    sources: tuple[str, ...] = ()
    lora: Lora = field(default_factory=lambda: Lora({}))
    family: KnownModel | None = None
    findings: tuple[Finding, ...] = ()
    assumptions: tuple[str, ...] = ()
    left_out: Mapping[str, str] = field(default_factory=dict)  # Maps each key that is left out to the reason.
    written: tuple[str, ...] = ()
    proved: int = 0  # How many layers were proved to act as they did.
    error: float | None = None  # The largest `distance` between a written layer and its source.

    @property
    def is_refused(self) -> bool:
        return any(finding.is_error for finding in self.findings)


def tools_for(class_name: str) -> tuple[str, ...]:
    """Return the values of `--to` that export supports for a LoRA of this diffusers or transformers class."""
    known = catalog.classes().get(class_name)
    if known and known.kind in ("language model", "controlnet"):
        return ("peft",)
    families = known_models.of_class(class_name)
    return tuple(
        tool for tool in TOOLS if tool in _FOR_ANY_MODEL or any(single_file.supports(f, tool) for f in families)
    )


def export(
    path: Path,
    tool: str,
    output: Path,
    *,
    family: KnownModel | None = None,
    base: str | None = None,
    alpha: float | None = None,
    lossy: bool = False,
    dry_run: bool = False,
) -> Export:
    """Write the LoRA at `path` to `output` in the format of `tool`. A refusal is returned as an error finding."""
    if alpha is not None and not math.isfinite(alpha):
        raise CkptfixError(f"--lora-alpha needs a number, not {alpha}")
    with export_source.opened(path, output) as source:
        result = Export(path, tool, output, tuple(file.name for file in source.files))
        model = stated = export_source.stated_model(family, base)
        run = run_facts.read(path, result.sources, wants_order=not (stated.title or tool in _FOR_ANY_MODEL))
        try:
            lora = reading.read(source.files, alpha, stated, run.alphas)
            model = export_source.model_of(lora, source, stated, run)
            assumptions = () if lora.open_ranks else (*lora.assumptions, *export_source.assumptions(lora, source))
            result = replace(result, lora=lora, family=model.family, assumptions=assumptions)
            check_exportable(lora, base)
            run_facts.check_strength(lora, run.alphas, model)
            if stems.OTHER in lora.components and tool != "peft":
                message = "its layers are those of a language model, or of no diffusion model that ckptfix knows"
                raise RefusalError("not-plain-lora", message, "export it --to peft")
            written = with_header(TOOLS[tool](lora, model, source.title), source.metadata, model)
            if stems.OTHER in lora.components:
                kept = {
                    key: value
                    for key, value in source.files[0].settings.items()
                    if key in _BASE_MODEL_SETTINGS and value
                }
                written = replace(
                    written, configs={name: {**config, **kept} for name, config in written.configs.items()}
                )
            written = replace(written, notes=(*written.notes, *export_source.notes(source)))
            result = _with_findings(result, written, model, lossy, alpha)
            if result.is_refused:
                return result
            error = _write(lora, written, output, dry_run, source.check_unchanged)
        except RefusalError as refusal:
            finding = Finding(refusal.code, Severity.ERROR, str(refusal), needs=refusal.needs)
            is_in_doubt = refusal.code == "model-unknown" and len(model.choices) > 1
            result = replace(result, assumptions=()) if refusal.code == "alpha-unknown" else result
            return replace(result, findings=(finding, *result.findings), family=None if is_in_doubt else result.family)
    files = tuple(sorted([*written.weights, *written.configs]))
    return replace(result, written=files, proved=len(lora.layers) - len(written.left_out), error=error)


def check_exportable(lora: Lora, base: str | None) -> None:
    """Raise RefusalError if the LoRA has no layers, holds NaN or infinity, or doesn't fit the base model."""
    if not lora.layers:
        key, reason = next(iter(lora.strays.items()))
        raise RefusalError("not-plain-lora", f"none of its layers can be exported: {key} {reason}")
    if non_finite_keys := [
        layer.keys[0] for layer in lora.layers.values() if not all(map(values.is_finite, layer.tensors))
    ]:
        message = (
            f"there is NaN or infinity in {count(len(non_finite_keys), 'layer')}, such as that of {non_finite_keys[0]}"
        )
        raise RefusalError("weights-not-finite", message, "export an earlier checkpoint")
    if base and (misfit := base_models.misfit(lora, export_source.base_shapes(base), base)):
        needs = (
            "give the --base that it was trained on, or if the script changes its layers, use --to peft and no --base"
        )
        raise RefusalError("base-differs", misfit, needs)


def with_header(written: Written, old_header: Mapping[str, str], model: BaseModel) -> Written:
    """Return the output with the still valid keys of the source's header, and the model if it is known."""
    header = {key: text for key, text in old_header.items() if not _STALE_HEADER_KEYS.fullmatch(key)} | {"format": "pt"}
    if stated := model.stated_name:
        header[known_models.MODEL_KEY] = stated
        header.pop(known_models.GUESS_KEY, None)
    elif model.family and model.family in known_models.TRANSFORMERS:
        header[known_models.GUESS_KEY] = model.family.option
    weights = {
        name: replace(content, metadata={**header, **(content.metadata or {})})
        for name, content in written.weights.items()
    }
    return replace(written, weights=weights)


def _with_findings(result: Export, written: Written, model: BaseModel, lossy: bool, alpha: float | None) -> Export:
    """Return the result with its findings, its assumptions and the keys that are left out."""
    lora = result.lora
    lost = lost_keys(lora, written)
    frozen = dict.fromkeys(lora.frozen, "belongs to the model that the LoRA was saved inside")
    can_go_on = len(written.left_out) < len(lora.layers)
    if lossy and can_go_on:
        findings = [*left_out_findings(lost, Severity.WARNING, None)]
    else:
        needs = "give --lossy to export the rest, which will act differently" if can_go_on else None
        findings = [*left_out_findings(lost, Severity.ERROR, needs)]
    if not any(finding.is_error for finding in findings):
        findings += [*written.notes, *left_out_findings(frozen, Severity.INFO, None)]
    if alpha is not None and not lora.uses_given_alpha:
        findings.append(Finding("alpha-recorded", Severity.WARNING, "--lora-alpha is not used: the files record alpha"))
    assumptions = [*result.assumptions, *written.assumptions]
    if model.family and model.is_guess and result.tool not in _FOR_ANY_MODEL:
        assumptions.append(f"The model is {model.family}, as its layers suggest (else give --model).")
    return replace(result, findings=tuple(findings), assumptions=tuple(assumptions), left_out={**lost, **frozen})


def lost_keys(lora: Lora, written: Written) -> dict[str, str]:
    """Return the reason for each key that may act, and that is in none of the written layers."""
    lost = dict(lora.strays)
    for site, reason in written.left_out.items():
        lost |= dict.fromkeys(lora.layers[site].keys, f"is in a layer that {reason}")
    return lost


def left_out_findings(reasons: Mapping[str, str], severity: Severity, needs: str | None) -> Iterator[Finding]:
    """Yield one finding for each reason for which keys are left out."""
    for reason in dict.fromkeys(reasons.values()):
        keys = [key for key, key_reason in reasons.items() if key_reason == reason]
        verb = "would be" if severity is Severity.ERROR else "is" if len(keys) == 1 else "are"
        message = f"{count(len(keys), 'key')} {verb} left out; {'it' if len(keys) == 1 else 'each'} {reason}"
        found = listed(keys, _MOST_KEYS_LISTED) + (" (--json lists them all)" if len(keys) > _MOST_KEYS_LISTED else "")
        yield Finding("keys-left-out", severity, message, found=found, needs=needs)


def _write(lora: Lora, written: Written, output: Path, dry_run: bool, check_source: Callable[[], None]) -> float:
    """Write the files, prove them, and return the largest distance of a layer from its source.

    A result that fails its proof is deleted again. A dry run does the proof in memory.
    """
    if dry_run:
        configs = {name: written.configs.get(name.replace(PEFT_FILE, PEFT_CONFIG)) for name in written.weights}
        return proof.prove(
            lora,
            written,
            [lora_sources.saved(name, content, configs[name]) for name, content in written.weights.items()],
        )
    errors = []

    def review(files: Mapping[str, Path]) -> None:
        folder = Folder(output, files, reads_values=True)
        errors.append(proof.prove(lora, written, lora_sources.load(folder, list(written.weights))))
        check_source()

    writes = {name: _json_file(config) for name, config in written.configs.items()}
    for name, content in written.weights.items():
        size = sum(tensor.nbytes + _BYTES_PER_TENSOR for tensor in content.tensors.values())
        writes[name] = NewFile(partial(safetensors.write, content=content), size, like="")
    gate = next(iter(written.configs or written.weights))
    copy.write_copy({}, Changes(writes, frozenset(), gate, ()), output, review)
    ages.put_in_order(recognition.by_age(output.parent))  # ai-toolkit would resume from the export.
    return errors[0]


def _json_file(config: State) -> NewFile:
    data = f"{json.dumps(config, indent=2)}\n".encode()

    def write(stream: IO[bytes]) -> None:
        stream.write(data)

    return NewFile(write, len(data), like="")
