"""Work out which class of transformer a LoRA is for, from the names and the sizes of its layers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ckptfix.core.checkpoint import Name
from ckptfix.models import catalog, families
from ckptfix.models.architectures import unnumbered
from ckptfix.models.catalog import ModelClass
from ckptfix.models.lora.keys import A

# Other models are built from the same blocks as these, and are trained far less often.
_POPULAR = (
    *("Flux", "Flux2", "SD3", "Qwen-Image", "Z-Image", "Wan", "HunyuanVideo", "HiDream", "Lumina2", "Sana", "PixArt"),
    *("CogVideoX", "CogView4", "LTXVideo", "Krea2", "Ideogram4"),
)


@dataclass(frozen=True)
class Recognised:
    """The classes that a LoRA's layers point to."""

    classes: Sequence[ModelClass] = ()  # The likeliest comes first.
    is_named: bool = False  # No other class is nearly as likely as the first.
    is_certain: bool = False  # It has a published model's sizes, and all models of those sizes have one order.


def transformer(shapes: Mapping[str, tuple[int, ...]]) -> Recognised:
    """Return the classes that these adapted layers fit best. `shapes` has their weights' shapes, by path."""
    fitting = catalog.with_layers(shapes) if shapes else []
    sized = [known for known in fitting if known.has_sizes(shapes)]
    sign = families.of_transformer(shapes)
    by_sign = [known for known in fitting if sign and families.of_class(known.name) is sign]
    likely = sized or by_sign or [known for known in fitting if _is_covered(known, shapes)] or fitting
    popular = [known for known in likely if known.title in _POPULAR]
    classes = list(dict.fromkeys([*(known for known in by_sign if known in likely), *popular, *likely]))
    is_named = len(popular or likely) == 1 or (bool(by_sign) and by_sign[0] in likely)
    return Recognised(classes, is_named, is_certain=len(by_order(sized, shapes)) == 1)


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
