"""Convert a `Lora` to the files that diffusers and PEFT load. `Written` is the result of every tool's writer."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ckptfix.core.checkpoint import Name, State
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count, listed
from ckptfix.formats import assembled
from ckptfix.formats.safetensors import Safetensors
from ckptfix.models.lora import keys, known_models, peft_keys, peft_settings
from ckptfix.models.lora.adapter import METADATA_KEY
from ckptfix.models.lora.base_models import BaseModel
from ckptfix.models.lora.keys import MAGNITUDE, A, B
from ckptfix.models.lora.known_models import KnownModel
from ckptfix.models.lora.layers import T5, Layer, Lora, RefusalError, Site

DIFFUSERS_FILE, PEFT_FILE, PEFT_CONFIG = (
    "pytorch_lora_weights.safetensors",
    "adapter_model.safetensors",
    "adapter_config.json",
)
COMPONENT_KEY = "ckptfix.component"  # This goes in the header of a PEFT adapter, whose keys name no component.
_DOUBLED = (
    "the text_encoder has each key with and without `text_model.`, to load on any transformers; PEFT may warn of "
    "the unused half"
)
_IN_PIPELINES = ("unet", "transformer", "text_encoder", "text_encoder_2")


@dataclass(frozen=True)
class Written:
    """The contents of an export's files, by file name, with what was left out or assumed."""

    weights: Mapping[str, Safetensors]
    configs: Mapping[str, State] = field(default_factory=dict)
    left_out: Mapping[Site, str] = field(default_factory=dict)  # Each reason continues "a layer that ...".
    notes: tuple[Finding, ...] = ()
    assumptions: tuple[str, ...] = ()
    layers_per_block: int | None = None  # The layers' names were made with this block size.
    family: KnownModel | None = None  # The layers' names are those that the tool has for this family.


def for_diffusers(lora: Lora, model: BaseModel, name: str) -> Written:
    """Return the LoRA as the file that diffusers loads, with each layer's scale multiplied into B.

    The header can't be relied on for the scale: only `load_lora_weights` of a path reads it, and only from diffusers
    0.34 on.
    """
    return _with_scale(lora, 1)


def for_training(lora: Lora) -> Written:
    """Return the LoRA as the file that a training script resumes from, with its alpha in the header.

    A script has one rank and one alpha. So lower ranks are padded with zeros, and differing scales go into B.
    """
    ranks = sorted({layer.rank for layer in lora.layers.values()})
    scales = [layer.scale for layer in lora.layers.values()]
    has_one_scale = scales[0] > 0 and all(math.isclose(scale, scales[0], rel_tol=1e-7) for scale in scales)
    padded = replace(lora, layers={site: layer.with_rank(ranks[-1]) for site, layer in lora.layers.items()})
    written = _with_scale(padded, scales[0] if has_one_scale else 1)
    if len(ranks) == 1:
        return written
    message = f"its layers have the ranks {listed(ranks)}, and all are padded with zeros to {ranks[-1]} for the script"
    return replace(written, notes=(*written.notes, Finding("ranks-padded", Severity.INFO, message)))


def _with_scale(lora: Lora, scale: float) -> Written:
    """Return the file that diffusers loads, in which every layer has this scale."""
    unloaded = "diffusers' pipelines don't load, since it belongs to {}"
    left_out = {
        site: unloaded.format("the T5 encoder" if site[0] == T5 else f"the {site[0]}")
        for site in lora.layers
        if site[0] not in _IN_PIPELINES
    }
    tensors: dict[str, Tensor] = {}
    header: dict[str, object] = {}
    notes = []
    for component in (component for component in lora.components if component in _IN_PIPELINES):
        layers = {module: layer.with_scale(scale) for module, layer in _for_peft(lora, component).items()}
        spell = keys.spell_for_diffusers if keys.is_text_encoder(component) else keys.spell
        tensors |= {
            spell(parameter, text_model=True): tensor for parameter, tensor in _named(component, layers).items()
        }
        if keys.is_text_encoder(component):  # transformers 5 loads a magnitude only by the name that it has in a model.
            magnitude_keys = [key for key in tensors if key.startswith(f"{component}.") and key.endswith(MAGNITUDE)]
            tensors |= {f"{key}.weight": tensors[key] for key in magnitude_keys}
        header |= {f"{component}.{key}": value for key, value in peft_settings.settings_for(layers).items()}
        if len({layer.rank for layer in layers.values()}) > 1:
            message = f"the {component} has mixed ranks, which diffusers before 0.34 loads at a wrong strength"
            notes.append(Finding("loader-differs", Severity.WARNING, message))
    folded = sum(layer.scale != scale for site, layer in lora.layers.items() if site not in left_out)
    if folded and scale == 1:
        message = (
            f"the scale of {count(folded, 'layer')} is multiplied into lora_B, so alpha = rank now, as loaders assume"
        )
        notes.append(Finding("scale-folded", Severity.INFO, message))
    content = Safetensors(tensors, {METADATA_KEY: json.dumps(header, sort_keys=True)})
    return Written({DIFFUSERS_FILE: content}, left_out=left_out, notes=tuple(notes))


def for_peft(lora: Lora, model: BaseModel, name: str) -> Written:
    """Return the LoRA as PEFT adapters, one for each component, since an adapter is for one model.

    If there are several, each goes in a folder named for its component.
    """
    weights, configs, notes = {}, {}, []
    for component in lora.components:
        layers = _for_peft(lora, component)
        pipeline_name = "text_encoder_2" if component == T5 and model.family is known_models.FLUX else component
        folder = f"{pipeline_name}/" if len(lora.components) > 1 else ""
        # transformers 5.6 took `text_model.` out of CLIPTextModel, and PEFT skips the keys that a model lacks.
        nestings = [component != T5 and keys.is_text_encoder(component)]
        if component == "text_encoder" and model.family is not known_models.SD3:
            nestings.append(False)
            notes.append(Finding("keys-doubled", Severity.INFO, _DOUBLED))
        tensors = {
            peft_keys.PREFIX + keys.spell(parameter, text_model=is_nested).removeprefix(f"{component}."): tensor
            for parameter, tensor in _named(component, layers).items()
            for is_nested in nestings
        }
        weights[folder + PEFT_FILE] = Safetensors(tensors, {COMPONENT_KEY: component})
        configs[folder + PEFT_CONFIG] = peft_settings.settings_for(layers, component in lora.stabilized)
    return Written(weights, configs, notes=tuple(notes))


def _for_peft(lora: Lora, component: str) -> dict[str, Layer]:
    """Return a component's layers with their DoRA magnitudes in PEFT's shape. Refuse a DoRA that PEFT can't hold."""
    layers = lora.of(component)
    other_tools = "export it for kohya or comfyui"
    if any(layer.is_by_input for layer in layers.values()):
        message = f"the {component}'s DoRA has a magnitude for each input, and PEFT's has one for each output"
        raise RefusalError("dora-differs", message, other_tools)
    if len({layer.magnitude is None for layer in layers.values()}) > 1:
        message = f"only some of the {component}'s layers are DoRA, and in PEFT all are or none"
        raise RefusalError("dora-differs", message, other_tools)
    return {module: replace(layer, magnitude=_in_peft_shape(layer)) for module, layer in layers.items()}


def _in_peft_shape(layer: Layer) -> Tensor | None:
    """Return the layer's DoRA magnitude in the shape that PEFT gives it, or None if it has none."""
    outputs, _, *kernel = layer.shape
    return layer.magnitude and assembled.reshaped(
        layer.magnitude, (1, outputs, *[1] * len(kernel)) if kernel else (outputs,)
    )


def _named(component: str, layers: Mapping[str, Layer]) -> dict[Name, Tensor]:
    """Return the tensors of a component's layers, by name."""
    return {
        Name(component, module, part): tensor
        for module, layer in layers.items()
        for part, tensor in zip((A, B, MAGNITUDE), layer.tensors, strict=False)
    }
