"""A `Lora` as the files that diffusers and PEFT load, and what all the tools' writers share."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ckptfix.core.checkpoint import Name, State
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count
from ckptfix.formats import assembled
from ckptfix.formats.safetensors import Safetensors
from ckptfix.models.lora import keys, peft_keys, peft_settings
from ckptfix.models.lora.adapter import METADATA_KEY
from ckptfix.models.lora.families import BaseModel
from ckptfix.models.lora.keys import MAGNITUDE, A, B
from ckptfix.models.lora.layers import T5, Family, Layer, Lora, RefusalError, Site

DIFFUSERS_FILE, PEFT_FILE, PEFT_CONFIG = (
    "pytorch_lora_weights.safetensors",
    "adapter_model.safetensors",
    "adapter_config.json",
)
COMPONENT_KEY = "ckptfix.component"  # In the header of a PEFT adapter, whose keys don't say it.
_DOUBLED = (
    "the text_encoder has each key with and without `text_model.`, to load on any transformers; PEFT may warn of "
    "the unused half"
)
_IN_PIPELINES = ("unet", "transformer", "text_encoder", "text_encoder_2")


@dataclass(frozen=True)
class Written:
    weights: Mapping[str, Safetensors]
    configs: Mapping[str, State] = field(default_factory=dict)
    left_out: Mapping[Site, str] = field(default_factory=dict)  # Each with why; the words continue "a layer that ...".
    notes: tuple[Finding, ...] = ()
    assumptions: tuple[str, ...] = ()
    layers_per_block: int | None = None  # What the names were made with.


def for_diffusers(lora: Lora, model: BaseModel, name: str) -> Written:
    """The scale goes into B. Only `load_lora_weights` of a path reads the header, and only from diffusers 0.34 on."""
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
        layers = {module: layer.with_scale(1) for module, layer in _for_peft(lora, component).items()}
        spell = keys.spell_for_diffusers if keys.is_text_encoder(component) else keys.spell
        tensors |= {spell(own, text_model=True): tensor for own, tensor in _named(component, layers).items()}
        if keys.is_text_encoder(component):  # transformers 5 loads a magnitude only by the name that it has in a model.
            own_keys = [key for key in tensors if key.startswith(f"{component}.") and key.endswith(MAGNITUDE)]
            tensors |= {f"{key}.weight": tensors[key] for key in own_keys}
        header |= {f"{component}.{key}": value for key, value in peft_settings.describing(layers).items()}
        if len({layer.rank for layer in layers.values()}) > 1:
            message = f"the {component} has mixed ranks, which diffusers before 0.34 loads at a wrong strength"
            notes.append(Finding("loader-differs", Severity.WARNING, message))
    if folded := sum(layer.scale != 1 for site, layer in lora.layers.items() if site not in left_out):
        message = (
            f"the scale of {count(folded, 'layer')} is multiplied into lora_B, so alpha = rank now, as loaders assume"
        )
        notes.append(Finding("scale-folded", Severity.INFO, message))
    content = Safetensors(tensors, {METADATA_KEY: json.dumps(header, sort_keys=True)})
    return Written({DIFFUSERS_FILE: content}, left_out=left_out, notes=tuple(notes))


def for_peft(lora: Lora, model: BaseModel, name: str) -> Written:
    """An adapter is for one model, so each component has its own: in a folder named for it, if there are several."""
    weights, configs, notes = {}, {}, []
    for component in lora.components:
        layers = _for_peft(lora, component)
        own_name = "text_encoder_2" if component == T5 and model.family is Family.FLUX else component
        folder = f"{own_name}/" if len(lora.components) > 1 else ""
        # transformers 5.6 took `text_model.` out of CLIPTextModel, and PEFT skips the keys that a model lacks.
        nestings = [component != T5 and keys.is_text_encoder(component)]
        if component == "text_encoder" and model.family is not Family.SD3:
            nestings.append(False)
            notes.append(Finding("keys-doubled", Severity.INFO, _DOUBLED))
        tensors = {
            peft_keys.PREFIX + keys.spell(own, text_model=is_nested).removeprefix(f"{component}."): tensor
            for own, tensor in _named(component, layers).items()
            for is_nested in nestings
        }
        weights[folder + PEFT_FILE] = Safetensors(tensors, {COMPONENT_KEY: component})
        configs[folder + PEFT_CONFIG] = peft_settings.describing(layers, component in lora.stabilized)
    return Written(weights, configs, notes=tuple(notes))


def _for_peft(lora: Lora, component: str) -> dict[str, Layer]:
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
    outputs, _, *kernel = layer.shape
    return layer.magnitude and assembled.reshaped(
        layer.magnitude, (1, outputs, *[1] * len(kernel)) if kernel else (outputs,)
    )


def _named(component: str, layers: Mapping[str, Layer]) -> dict[Name, Tensor]:
    return {
        Name(component, module, part): tensor
        for module, layer in layers.items()
        for part, tensor in zip((A, B, MAGNITUDE), layer.tensors, strict=False)
    }
