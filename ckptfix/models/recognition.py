"""Decide which transformer a LoRA is for, where the user and the run's record don't say. Every command asks here."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ckptfix.core.checkpoint import Name
from ckptfix.models import catalog, families
from ckptfix.models.architectures import unnumbered
from ckptfix.models.catalog import ModelClass
from ckptfix.models.lora import known_models, peft_keys
from ckptfix.models.lora.keys import A
from ckptfix.models.lora.known_models import FLUX, SD3, KnownModel

Shapes = Mapping[str, tuple[int, ...]]  # This has the shape of each adapted weight by its path, or () if unknown.

_NARROWEST = 1024  # Every published transformer is at least this wide.
# Other models are built from the same blocks as these, and are trained far less often.
_POPULAR = (
    *("Flux", "Flux2", "SD3", "Qwen-Image", "Z-Image", "Wan", "HunyuanVideo", "HiDream", "Lumina2", "Sana", "PixArt"),
    *("CogVideoX", "CogView4", "LTXVideo", "Krea2", "Ideogram4"),
)
_COPIES = ("SanaWMLTX2RefinerTransformer3DModel",)  # These are a known family's model in another's pipeline.


@dataclass(frozen=True)
class Clues:
    """What is known of a LoRA besides its transformer's layers."""

    script: str | None = None  # The stock script of its run trains this class.
    header: Mapping[str, str] = field(default_factory=dict)
    spelled_for: Collection[KnownModel] = ()  # Its keys had the original names of one of these families.
    has_encoders: bool = False  # It also adapts CLIP or T5.
    order: Sequence[Name] = ()  # Its optimizer has the parameters in this order, if the state shows that.
    ruled_out: Collection[KnownModel] = ()  # These families lack one of its components.


@dataclass(frozen=True)
class Recognised:
    """The models that a LoRA may be for."""

    classes: Sequence[ModelClass] = ()  # The likeliest comes first.
    is_named: bool = False  # No other class is nearly as likely as the first.
    is_certain: bool = False  # It is stated, or has a published model's sizes and all of those have one order.
    models: Sequence[KnownModel] = ()  # Of the families that export knows, it may be these, the likeliest first.
    is_stated: bool = False  # Its script, its header or the spelling of its keys names the model.


def transformer(shapes: Shapes, clues: Clues | None = None) -> Recognised:
    """Return the models that a LoRA with these layers may be for."""
    clues = clues or Clues()
    if stated := _stated(shapes, clues):
        return stated
    classes, is_named = _by_layers(shapes)
    sized = [known for known in classes if known.has_sizes(shapes)]
    certain = sized if len(by_order(sized, shapes)) == 1 else []
    models = [model for known in classes for model in _models_of(known) if model not in clues.ruled_out]
    if spelled := [model for model in known_models.TRANSFORMERS if model in clues.spelled_for]:
        is_named = is_named and any(model in spelled for model in _models_of(classes[0]))
        models = [model for model in models if model in spelled] if is_named else spelled
        classes = list(dict.fromkeys(map(_class_of, models)))
    elif not models or not _models_of(classes[0]) or (len(models) == 1 and not is_named):
        # A class is no less likely just because export doesn't know its names.
        return Recognised(classes, is_named, bool(certain) and classes[0] in certain)
    models = _narrowed(models, shapes, clues)
    is_named = len(models) == 1 or (is_named and _class_of(models[0]) is classes[0])
    if is_named:
        classes = list(dict.fromkeys([_class_of(models[0]), *classes]))
    return Recognised(classes, is_named, classes[0] in certain, models)


def whole_model(names: Collection[Name]) -> list[ModelClass]:
    """Return the transformers that have just the layers of this state dict, which may have a LoRA inside."""
    layers = {unnumbered(layer_of(name)) for name in names if name.part == "weight" and ".lora_" not in name.module}
    bare = {unnumbered(f"{name.module}.{name.part}".lstrip(".").removeprefix(peft_keys.PREFIX)) for name in names}
    fitting = catalog.with_layers(layers) if layers else []
    return [
        known
        for known in fitting
        if all(map(known.architecture.is_optional, known.architecture.layers - layers - bare))
    ]


def layer_of(name: Name) -> str:
    """Return the path of a whole model's layer without what PEFT adds to it."""
    return name.module.removeprefix(peft_keys.PREFIX).removesuffix(".base_layer")


def title_of_whole_model(names: Collection[Name]) -> str | None:
    """Return the model whose layers a state dict has. Of several that are built alike, it is the popular one."""
    titles = [known.title for known in whole_model(names)]
    likely = [title for title in titles if title in _POPULAR] or titles
    return likely[0] if len(likely) == 1 else None


def _stated(shapes: Shapes, clues: Clues) -> Recognised | None:
    """Return the model that the script, the header or the keys name, unless the layers contradict that."""
    of_script = catalog.classes().get(clues.script or "")
    is_like_sd3 = families.of_transformer(shapes) is families.Family.SD3
    if of_script and of_script.has_layers(shapes) and (of_script.name == SD3.class_name or not is_like_sd3):
        return Recognised([of_script], True, True, _models_of(of_script), is_stated=True)
    model = known_models.of_header(clues.header)
    class_name = model.class_name if model else clues.header.get(known_models.MODEL_KEY)
    known = catalog.classes().get(class_name or "")
    if known and model not in clues.ruled_out and not catalog.is_for_another(shapes, class_name):
        return Recognised([known], True, True, [model] if model else _models_of(known), is_stated=True)
    if len(spelled := [model for model in clues.spelled_for if model.class_name]) == 1:
        return Recognised([_class_of(spelled[0])], True, True, spelled, is_stated=True)
    return None


def _by_layers(shapes: Shapes) -> tuple[list[ModelClass], bool]:
    """Return the classes that these layers may be of, the likeliest first, and whether that is far likelier."""
    fitting = catalog.with_layers(shapes) if shapes else []
    sized = [known for known in fitting if known.has_sizes(shapes)]
    sign = families.of_transformer(shapes)
    by_sign = [known for known in fitting if sign and families.of_class(known.name) is sign]
    likely = sized or by_sign or [known for known in fitting if _is_covered(known, shapes)] or fitting
    popular = [known for known in likely if known.title in _POPULAR]
    classes = list(dict.fromkeys([*(known for known in by_sign if known in likely), *popular, *likely]))
    is_named = len(popular or likely) == 1 or (bool(by_sign) and by_sign[0] in likely)
    if sized:
        return _among_variants(classes, is_named, fitting)
    is_like_flux = classes == [_class_of(FLUX)]
    if is_like_flux and families.has_default_layers_of_flux(shapes):
        return classes, True
    widths = {module: shape[1] for module, shape in shapes.items() if len(shape) > 1}
    if families.has_width_of_sd3(widths) and _class_of(SD3) in fitting:
        return [_class_of(SD3)], True
    # The LoRA may be on only some blocks of any published model that is wide and deep enough. And the signs of Flux
    # are also those of Hunyuan's models.
    others = [
        known
        for known in fitting
        if known not in classes and _models_of(known)
        if len(shapes) == 1 or is_like_flux or _has_room(known, shapes)
    ]
    return [*classes, *others], is_named and (is_like_flux or not others)


def _among_variants(
    sized: list[ModelClass], is_named: bool, fitting: Sequence[ModelClass]
) -> tuple[list[ModelClass], bool]:
    """Return the likely classes where some have the LoRA's sizes, and whether the first is far likelier.

    Some classes are variants of a known family, with its layers and with the sizes of one of its published models.
    """
    if supported := list(filter(_models_of, sized)):
        others = [known for known in sized if known not in supported and known.name not in _COPIES]
        return (sized, True) if is_named else ([*supported, *others], len(supported) == 1 and not others)
    relatives = list(filter(_models_of, fitting))
    is_variant = len(relatives) == 1 and relatives[0].title in _POPULAR
    return ([*relatives, *sized], False) if is_variant else (sized, is_named)


def _narrowed(models: list[KnownModel], shapes: Shapes, clues: Clues) -> list[KnownModel]:
    """Return the families that remain after each further sign. A sign that would leave none is ignored."""
    if clues.has_encoders:
        models = [model for model in models if model.has_encoders] or models
    models = [model for model in models if model.agreement(shapes) >= 0] or models
    roomy = [model for model in models if _has_room(_class_of(model), shapes)]
    if not (roomy and all(model.is_rare for model in roomy)):  # A rare model counts if only it has these sizes.
        models = [model for model in models if not model.is_rare] or models
    return [model for model in models if _may_have_order(_class_of(model), clues.order)] or models


def _may_have_order(known: ModelClass, order: Sequence[Name]) -> bool:
    """Return whether the class has had its parameters in this order, in any release."""
    names = tuple(name for name in order if name.component == "transformer")
    return not names or any(version.sort(names) == names for version in known.architecture.versions)


def _has_room(known: ModelClass, shapes: Shapes) -> bool:
    """Return whether the published model of a class has these widths, and at least as many blocks in each list."""
    widths, published = {width for shape in shapes.values() for width in shape[:2]}, known.depths or {}
    is_as_wide = max(widths, default=0) >= _NARROWEST and widths.issubset(known.widths)
    return is_as_wide and all(depth <= published.get(name, 0) for name, depth in catalog.depths_of(shapes).items())


def _models_of(known: ModelClass) -> list[KnownModel]:
    return known_models.of_class(known.name)


def _class_of(model: KnownModel) -> ModelClass:
    return catalog.classes()[model.class_name or ""]


def by_order(classes: Collection[ModelClass], layers: Collection[str]) -> list[list[ModelClass]]:
    """Return the classes in groups that create these layers in the same order today."""
    names = {Name("", unnumbered(layer).replace("#", "0"), A) for layer in layers}
    groups: dict[object, list[ModelClass]] = {}
    for known in classes:
        groups.setdefault(known.architecture.sort(names), []).append(known)
    return list(groups.values())


def _is_covered(known: ModelClass, layers: Collection[str]) -> bool:
    """Return whether the class has no other layers that end as these do. PEFT would have adapted those too."""
    adapted = set(map(unnumbered, layers))
    endings = tuple({"." + ".".join(path.split(".")[-2:]) for path in adapted})
    others = (path for path in known.architecture.layers - adapted if path.endswith(endings))
    return all(map(known.architecture.is_optional, others))
