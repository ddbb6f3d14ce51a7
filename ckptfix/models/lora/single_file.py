"""What kohya's and ComfyUI's files share: one file with an alpha for each layer, whose names depend on the model."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import listed
from ckptfix.formats import assembled
from ckptfix.models.lora import keys, paths
from ckptfix.models.lora.base_models import BaseModel
from ckptfix.models.lora.known_models import SD, SDXL, KnownModel
from ckptfix.models.lora.layers import T5, Layer, RefusalError, Site
from ckptfix.models.lora.writing import Written

MODULE_KEY = "ss_network_module"
NO_NAME = "{} has no name for"
_ENCODERS = {"text_encoder": "lora_te1", "text_encoder_2": "lora_te2", T5: "lora_te3"}
_DORA_IN_COMFYUI = (
    "ComfyUI (as of 0.3.64) divides DoRA's magnitudes by the norms of the base weight, and PEFT by those of the "
    "adapted one, so the effect is not quite the same in both"
)


def supports(family: KnownModel, tool: str) -> bool:
    """Return whether the family's names are known for "comfyui", "kohya" or "musubi"."""
    if tool == "comfyui":
        return bool(family.comfyui) or family in (SD, SDXL)
    return family.kohya is not None and (tool == "kohya" or family.kohya.in_musubi)


def for_each_choice(model: BaseModel, tool: str, write: Callable[[KnownModel], Written]) -> Written:
    """Return the file for the model's family. If it may be of several, refuse unless their files have the same keys."""
    if not (model.choices or model.name):
        message = f"{tool}'s names depend on the model, and its layers don't tell which it is for"
        raise RefusalError("model-unknown", message, "give --model or --base")
    if model.name or not supports(model.choices[0], tool):
        raise _unsupported(model, tool)
    choices = [family for family in model.choices if supports(family, tool)]
    written, *others = map(write, choices)
    if any(_layout(other) != _layout(written) for other in others):
        options = "|".join(family.option for family in choices)
        message = f"its layers fit {listed(model.titles, 8)}, which would not all get the same keys for {tool}"
        raise RefusalError(
            "model-unknown", message, f"give --model {options}" + (", or --base" if model.is_guess else "")
        )
    written = replace(written, family=choices[0])
    if model.family:
        return written
    # The name of kohya's network module would be a guess.
    weights = {
        file: replace(content, metadata={k: v for k, v in (content.metadata or {}).items() if k != MODULE_KEY})
        for file, content in written.weights.items()
    }
    assumed = f"The model is {listed(choices, 8, conjunction='or')}, which all take this file (else give --model)."
    return replace(written, weights=weights, assumptions=(*written.assumptions, assumed))


def _layout(written: Written) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor that would be written, by its key."""
    return {key: tensor.shape for content in written.weights.values() for key, tensor in content.tensors.items()}


def _unsupported(model: BaseModel, tool: str) -> RefusalError:
    """Return the refusal for a model whose names in this tool are not known."""
    title = model.title or listed(model.titles, 8, conjunction="or")
    known = [other for other in ("comfyui", "kohya") if model.family and supports(model.family, other)]
    needs = f"export it for {listed([*known, 'diffusers', 'peft'], 4, conjunction='or')}"
    if model.is_guess:
        message = f"its layers suggest {title}, for which ckptfix knows no names in {tool}"
        return RefusalError("model-unknown", message, f"{needs}; if it is for another model, give --model or --base")
    return RefusalError("model-unknown", f"it is for {title}, for which ckptfix knows no names in {tool}", needs)


def flat_stem(path: str) -> str:
    """Return how kohya's keys begin for a layer of the UNet or the transformer."""
    return f"lora_unet_{paths.flat(path)}"


def encoder_stem(site: Site, family: KnownModel | None) -> str | None:
    """Return how kohya's keys begin for a text encoder's layer, or None for any other layer."""
    component, module = site
    if family and not family.has_encoders:
        return None
    if component not in _ENCODERS or not (paths.T5_ENCODER if component == T5 else paths.CLIP).path(module):
        return None
    nested = keys.TEXT_MODEL if module.startswith("encoder.layers.") else ""
    return f"{'lora_te' if family is SD else _ENCODERS[component]}.{nested}{module}".replace(".", "_")


def tensors_of(layers: Mapping[str, Layer]) -> dict[str, Tensor]:
    """Return the tensors of all layers, which are given by the start of their keys."""
    return {key: tensor for stem, layer in layers.items() for key, tensor in _tensors_by_key(stem, layer).items()}


def _tensors_by_key(stem: str, layer: Layer) -> dict[str, Tensor]:
    """Return a layer's tensors and its alpha by their keys. A stem with dots gets PEFT's names for the matrices."""
    down, up = ("lora_A", "lora_B") if "." in stem else ("lora_down", "lora_up")
    tensors = {
        f"{stem}.{down}.weight": layer.down,
        f"{stem}.{up}.weight": layer.up,
        f"{stem}.alpha": assembled.scalar(layer.scale * layer.rank),
    }
    if magnitude := layer.magnitude:  # Its shape tells the axis, and has to broadcast over the weight.
        shape = [1] * len(layer.shape)
        shape[layer.is_by_input] = magnitude.numel
        tensors[f"{stem}.dora_scale"] = assembled.reshaped(magnitude, tuple(shape))
    return tensors


def dora_note(layers: Mapping[str, Layer]) -> tuple[Finding, ...]:
    """Return a warning if ComfyUI would apply any layer's DoRA magnitudes differently from PEFT."""
    is_affected = any(layer.magnitude and not layer.is_by_input for layer in layers.values())
    return (Finding("loader-differs", Severity.WARNING, _DORA_IN_COMFYUI),) if is_affected else ()
