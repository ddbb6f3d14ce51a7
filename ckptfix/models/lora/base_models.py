"""Work out which model a LoRA is for, and how its UNet is built, as far as its layers tell."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ckptfix.core.checkpoint import Name, State
from ckptfix.models import catalog, families, recognition
from ckptfix.models.catalog import ModelClass
from ckptfix.models.lora import known_models, originals, paths
from ckptfix.models.lora.known_models import FLUX, SD, SD3, SDXL, KnownModel
from ckptfix.models.lora.layers import T5, Lora, RefusalError

_STOCK_UNIT, _STOCK_LAYERS = 320, 2  # Every width in SD's and SDXL's blocks is a multiple of the first.
_NARROWEST = 1024  # Every published transformer is at least this wide.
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


def recognise(lora: Lora, metadata: Mapping[str, str], order: Sequence[Name] = ()) -> BaseModel:
    """Return the base model that a LoRA's header and layers point to. Its family is None unless the signs agree.

    `order` is the order of the parameters in the run's optimizer, if its state shows that.
    """
    stated = known_models.of_header(metadata)
    if stated and stated in possible(lora) and not is_for_another(lora, stated.class_name):
        return BaseModel(stated)
    if "transformer" in lora.components:
        return _of_transformer(lora, order)
    widths = {module: layer.shape[1] for module, layer in lora.of("unet").items()}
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


def is_for_another(lora: Lora, class_name: str | None) -> bool:
    """Return whether this transformer class lacks some of the LoRA's layers, while another class has them all."""
    return catalog.is_for_another(lora.of("transformer"), class_name)


def _of_transformer(lora: Lora, order: Sequence[Name]) -> BaseModel:
    """Return the base model that the spelling, the layers and the sizes of a transformer's LoRA point to."""
    shapes = {module: layer.shape for module, layer in lora.of("transformer").items()}
    classes, is_named = _likely_classes(shapes)
    likely = [model for name in classes for model in known_models.of_class(name) if model in possible(lora)]
    if hinted := [model for model in known_models.TRANSFORMERS if model in lora.hints]:  # Its keys were an original's.
        if len(hinted) == 1:
            return BaseModel(hinted[0])
        is_named = is_named and bool(likely) and likely[0] in hinted and likely[0].class_name == classes[0]
        likely = [model for model in likely if model in hinted] if is_named else hinted
    elif not classes:
        return BaseModel()
    elif not known_models.of_class(classes[0]):
        return BaseModel(name=classes[0], is_guess=True) if is_named else BaseModel()
    elif len(likely) == 1 and not is_named:  # The others are no less likely just because their names are unknown.
        return BaseModel(is_guess=True, unchecked=tuple(map(catalog.title, classes)))
    if any(paths.CLIP.path(module) or paths.T5_ENCODER.path(module) for _, module in lora.layers):
        likely = [model for model in likely if model.has_encoders] or likely
    likely = [model for model in likely if originals.agreement(model, shapes) >= 0] or likely
    likely = [model for model in likely if not model.is_rare] or likely
    likely = [model for model in likely if _may_have_order(model, order)] or likely
    if len(likely) == 1 or (is_named and sum(model.class_name == classes[0] for model in likely) == 1):
        return BaseModel(likely[0], is_guess=True, rivals=tuple(likely))
    unchecked = () if hinted else tuple(catalog.title(name) for name in classes if not known_models.of_class(name))
    return BaseModel(is_guess=True, rivals=tuple(likely), unchecked=unchecked)


def _may_have_order(model: KnownModel, order: Sequence[Name]) -> bool:
    """Return whether the model's class has had its parameters in this order, in any release."""
    names = tuple(name for name in order if name.component == "transformer")
    return any(
        version.sort(names) == names for version in catalog.classes()[model.class_name or ""].architecture.versions
    )


def _likely_classes(shapes: Mapping[str, tuple[int, ...]]) -> tuple[list[str], bool]:
    """Return the classes that these layers may be of, the likeliest first, and whether that is far likelier."""
    fitting = catalog.with_layers(shapes)
    is_as_wide_as_sd3 = families.has_width_of_sd3({module: shape[1] for module, shape in shapes.items()})
    recognised = recognition.transformer(shapes)
    likely = [known.name for known in recognised.classes]
    if any(known.has_sizes(shapes) for known in fitting):
        return _among_variants(likely, recognised.is_named, fitting)
    if likely == [FLUX.class_name] and families.has_default_layers_of_flux(shapes):
        return likely, True
    if is_as_wide_as_sd3 and (of_sd3 := [known.name for known in fitting if known.name == SD3.class_name]):
        return of_sd3, True
    # The LoRA may be on only some blocks of any published model that is wide and deep enough. And the signs of Flux
    # are also those of Hunyuan's models.
    widths, depths = {width for shape in shapes.values() for width in shape[:2]}, catalog.depths_of(shapes)
    is_like_flux = likely == [FLUX.class_name]
    others = [
        known.name
        for known in fitting
        if known.name not in likely and known_models.of_class(known.name)
        if len(shapes) == 1 or is_like_flux or _has_room(known, widths, depths)
    ]
    return [*likely, *others], recognised.is_named and (is_like_flux or not others)


def _among_variants(sized: list[str], is_named: bool, fitting: Sequence[ModelClass]) -> tuple[list[str], bool]:
    """Return the likely classes where some have the LoRA's sizes, and whether the first is far likelier.

    Some classes are variants of a known family, with its layers and with the sizes of one of its published models.
    """
    if supported := [name for name in sized if known_models.of_class(name)]:
        return (sized, True) if is_named else (supported, len(supported) == 1)
    relatives = [known.name for known in fitting if known_models.of_class(known.name)]
    return ([*relatives, *sized], False) if len(relatives) == 1 else (sized, is_named)


def _has_room(known: ModelClass, widths: set[int], depths: Mapping[str, int]) -> bool:
    """Return whether the published model of a class has these widths, and at least this many blocks in each list."""
    published = known.depths or {}
    is_as_wide = max(widths) >= _NARROWEST and widths.issubset(known.widths)
    return is_as_wide and all(depth <= published.get(name, 0) for name, depth in depths.items())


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
