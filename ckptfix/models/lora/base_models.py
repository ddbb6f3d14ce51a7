"""Work out which model a LoRA is for, and how its UNet is built, as far as its layers tell."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ckptfix.core.checkpoint import Name, State
from ckptfix.models import catalog, families, recognition
from ckptfix.models.lora import known_models, paths
from ckptfix.models.lora.known_models import FLUX, SD, SDXL, KnownModel
from ckptfix.models.lora.layers import T5, Lora, RefusalError
from ckptfix.models.recognition import Clues

_STOCK_UNIT, _STOCK_LAYERS = 320, 2  # Every width in SD's and SDXL's blocks is a multiple of the first.
_NUMBERED = re.compile(r"(down|up)_blocks\.(\d+)\.(attentions|resnets)\.(\d+)\.")


@dataclass(frozen=True)
class BaseModel:
    """What is known of the model that a LoRA is for."""

    family: KnownModel | None = None
    is_guess: bool = False
    name: str | None = None  # This is the model's class, if that is known and belongs to no family.
    layers_per_block: int | None = None
    without_attention: frozenset[int] = frozenset()  # These are the indices of the up blocks with no attention.
    rivals: tuple[KnownModel, ...] = ()  # Unless the family is certain, it may be any of these.
    unchecked: tuple[str, ...] = ()  # It may also be one of these models, by their titles.

    @property
    def choices(self) -> tuple[KnownModel, ...]:
        """Each family that it may be of, the likeliest first."""
        return self.rivals or ((self.family,) if self.family else ())

    @property
    def title(self) -> str | None:
        """The name that people know the model by, if it is known."""
        return self.family.title if self.family else self.name and catalog.title(self.name)

    @property
    def stated_name(self) -> str | None:
        """What a file's header may call it: its family's option, or else its class. A guess has no such name."""
        if self.is_guess:
            return None
        return self.family.option if self.family else self.name or (self.rivals[0].class_name if self.rivals else None)

    @property
    def titles(self) -> tuple[str, ...]:
        """The name of each model that it may be."""
        return (catalog.title(self.name),) if self.name else (*map(str, self.choices), *self.unchecked)


def of_config(config: State) -> BaseModel:
    """Return the base model that a diffusers config describes."""
    name = str(config.get("_class_name"))
    if name != "UNet2DConditionModel":
        return of_class(name)
    layers, kinds = config.get("layers_per_block", _STOCK_LAYERS), config.get("up_block_types")
    return BaseModel(
        SDXL if config.get("addition_embed_type") == "text_time" else SD,
        layers_per_block=layers if type(layers) is int and 0 < layers < 7 else None,
        without_attention=frozenset(
            index for index, kind in enumerate(kinds if isinstance(kinds, list) else ()) if "Attn" not in str(kind)
        ),
    )


def of_class(name: str) -> BaseModel:
    """Return the base model that the name of a diffusers class stands for."""
    found = known_models.of_class(name)
    return _one_of(found) if found else BaseModel(name=name)


def _one_of(choices: Sequence[KnownModel]) -> BaseModel:
    """Return a base model that is certain to be of one of these families."""
    return BaseModel(choices[0]) if len(choices) == 1 else BaseModel(rivals=tuple(choices))


def recognise(
    lora: Lora, metadata: Mapping[str, str], order: Sequence[Name] = (), script: str | None = None
) -> BaseModel:
    """Return the base model that a LoRA's header and layers point to. Its family is None unless the signs agree.

    `order` and `script` are what its run shows, as in `Clues`.
    """
    if "transformer" in lora.components:
        has_encoders = any(paths.is_in_encoder(module) for _, module in lora.layers)
        ruled_out = set(known_models.ALL) - possible(lora)
        return _of_transformer(lora, Clues(script, metadata, lora.hints, has_encoders, order, ruled_out))
    if (stated := known_models.of_header(metadata)) in possible(lora):
        return BaseModel(stated)
    widths = {module: layer.shape[1] for module, layer in lora.of("unet").items()}
    if others := catalog.other_unets(widths):
        titles = tuple(known.title for known in others)
        return (
            BaseModel(is_guess=True, unchecked=titles) if others[1:] else BaseModel(is_guess=True, name=others[0].name)
        )
    of_unet = families.of_unet(widths, lora.components) if widths else set()
    signs = ({known_models.BY_OPTION[family.value] for family in of_unet} or set(lora.hints)) & possible(lora)
    return BaseModel(signs.pop(), is_guess=True) if len(signs) == 1 else BaseModel()


def possible(lora: Lora) -> set[KnownModel]:
    """Return the families that may have all of the LoRA's components."""
    transformers = set(known_models.TRANSFORMERS)
    owners = {
        "unet": {SD, SDXL},
        "transformer": transformers,
        "text_encoder_2": {SDXL, *transformers} - {FLUX},
        T5: transformers,
    }
    return set(known_models.ALL).intersection(*(owners[name] for name in lora.components if name in owners))


def misfit(lora: Lora, shapes: Mapping[Name, tuple[int, ...]], base: str) -> str | None:
    """Describe a layer of the LoRA that a base with these weights has no place for, or return None."""
    in_base, denoisers = {name.component for name in shapes}, {"unet", "transformer"}
    for (component, module), layer in lora.layers.items():
        shape = shapes.get(Name(component, module, "weight"))
        is_comparable = component in in_base or (component in denoisers and not denoisers.isdisjoint(in_base))
        is_packed = shape is not None and shape[1:] == (1,)  # A quantized weight is saved as one column.
        if is_comparable and shape != layer.shape and not is_packed:
            there = f"it has the shape {shape}" if shape else "there is no such layer"
            return f"it changes {component}.{module} of shape {layer.shape}, and in {base} {there}"
    return None


def is_for_another(lora: Lora, class_name: str | None) -> bool:
    """Return whether this transformer class lacks some of the LoRA's layers, while another class has them all."""
    return catalog.is_for_another(lora.of("transformer"), class_name)


def _of_transformer(lora: Lora, clues: Clues) -> BaseModel:
    """Return what `recognition` makes of a transformer's LoRA, as a base model."""
    found = recognition.transformer({module: layer.shape for module, layer in lora.of("transformer").items()}, clues)
    models, is_guess = tuple(found.models), not found.is_stated
    if found.is_named and not models:
        return BaseModel(name=found.classes[0].name, is_guess=is_guess)
    if found.is_stated:
        return replace(_one_of(models), is_guess=known_models.GUESS_KEY in clues.header and not clues.script)
    if found.is_named and sum(model.class_name == models[0].class_name for model in models) == 1:
        return BaseModel(models[0], is_guess=True, rivals=models)
    if not (found.classes and known_models.of_class(found.classes[0].name)):
        return BaseModel()
    unchecked = (known.title for known in found.classes if not (models and known_models.of_class(known.name)))
    return BaseModel(is_guess=True, rivals=models, unchecked=tuple(unchecked))


def layers_per_block(outputs: Mapping[str, int], modules_for: Callable[[int], list[str | None]]) -> tuple[int, str]:
    """Return `layers_per_block` for a UNet with no config at hand, and the assumption to report, or "" for none.

    `outputs` has the widths of the layers inside its blocks. `modules_for` gives their paths in diffusers' model if it
    had so many layers in a block, with None for those that it would lack.
    """
    if all(width % _STOCK_UNIT == 0 for width in outputs.values()) and all(modules_for(_STOCK_LAYERS)):
        return _STOCK_LAYERS, ""
    fitting = [count for count in range(1, 5) if _fills_blocks(modules_for(count), count)]
    if len(fitting) != 1:
        raise RefusalError(
            "model-unknown",
            "its UNet is not the stock one, and how the original names its layers depends on the size of its blocks",
            "give --base",
        )
    return fitting[0], f"The UNet has layers_per_block = {fitting[0]}, as the LoRA's layers suggest (else give --base)."


def _fills_blocks(modules: list[str | None], count: int) -> bool:
    """Return whether the modules all exist, span down and up blocks, and fill their blocks at this block size."""
    found = defaultdict(set)
    for match in filter(None, (_NUMBERED.match(module or "") for module in modules)):
        found[match[1], match[2], match[3]].add(int(match[4]))
    is_full = all(indices == set(range(count + (side == "up"))) for (side, _, _), indices in found.items())
    return all(modules) and is_full and {side for side, _, _ in found} == {"down", "up"}
