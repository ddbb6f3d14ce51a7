"""Work out which model's names a transformer's LoRA has, and translate them to diffusers'.

Many models share names, such as Flux, Flux2 and HunyuanVideo, and diffusers calls the same path differently in each.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from ckptfix.core.wording import listed
from ckptfix.models import catalog
from ckptfix.models.lora import fusing, known_models
from ckptfix.models.lora.fusing import MisfitError
from ckptfix.models.lora.known_models import KnownModel
from ckptfix.models.lora.layers import Layer, RefusalError
from ckptfix.models.lora.paths import Table, flat

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Translation:
    """The model by whose names a LoRA is read."""

    model: KnownModel
    models: Sequence[KnownModel] = ()  # All of these give the same result. It is empty if the names are diffusers'.

    def split(self, path: str, layer: Layer) -> dict[str, Layer]:
        """Return the diffusers layers that the layer at this path stands for."""
        table, members = _look_up(self.model, path)
        if not members:
            raise MisfitError(f"is not in {self.model}" if self.models else "is in no model that ckptfix knows")
        marker = self.model.interleaved_if
        if len(members) > 1 and marker and marker in layer.keys[0]:
            raise MisfitError("has the rows of q, k and v in turn for each head, and doesn't tell a head's size")
        return fusing.split(layer, members, table, self.model)


@dataclass(frozen=True)
class _Reading:
    """What one model makes of a LoRA's paths."""

    model: KnownModel
    members: Mapping[str, tuple[str, ...]]  # This has only the paths that it knows, and whose shapes fit.
    shapes: Shapes  # These are the shapes of all members.

    @property
    def has_published_sizes(self) -> bool:
        return catalog.classes()[self.model.class_name or ""].has_sizes(self.shapes)


def translate(
    shapes: Shapes, stated: Sequence[KnownModel], class_name: str | None, header: KnownModel | None, has_encoders: bool
) -> Translation:
    """Return how to read the layers that have these paths and shapes, or refuse if that would be a guess.

    `stated` or `class_name` is what the model is known to be, and `header` is what the file says that it is.
    """
    if class_name:
        return Translation(_in_diffusers_only(class_name))
    transformers = [model for model in stated if model.class_name] or known_models.TRANSFORMERS
    readings = _best([_reading(model, shapes) for model in transformers], lambda reading: len(reading.members))
    if len(readings[0].members) < len(shapes):
        if stated and (other := _with_all(shapes, known_models.TRANSFORMERS)):
            message = f"its keys are not those of {listed(stated, conjunction='or')}, and would fit {other}"
            raise RefusalError("base-differs", message, "correct --model or --base")
        if not stated and (other := _with_all(shapes, _every_class())):
            return Translation(other)
    if not readings[0].members:
        return Translation(readings[0].model)
    readings = _best(readings, lambda reading: reading.model is header)
    readings = _best(readings, lambda reading: reading.model.agreement(reading.shapes))
    possible = _best(readings, lambda reading: not reading.model.is_rare)
    readings = _best(possible, lambda reading: reading.has_published_sizes)  # A model may come in other sizes too.
    readings = _best(readings, lambda reading: has_encoders and reading.model.has_encoders)
    first, models = readings[0], [reading.model for reading in readings]
    if any(reading.members != first.members for reading in readings):
        message = f"its keys fit {listed(models, 8)}, whose layers diffusers names differently"
        raise RefusalError("model-unknown", message, f"give --base, or to export, --model {_options(models)}")
    is_renamed = any(flat(path) != flat(members[0]) for path, members in first.members.items())
    alike = [reading.model for reading in possible if reading.members == first.members]
    alike = [model for model in alike if has_encoders and model.has_encoders] or alike
    return Translation(first.model, alike if is_renamed else ())


def are_of_one_transformer(paths: Collection[str]) -> bool:
    """Return whether one model has all of these paths, under diffusers' names or its original ones."""
    return bool(catalog.with_layers(paths)) or _with_all(paths, known_models.TRANSFORMERS) is not None


def _options(models: Sequence[KnownModel]) -> str:
    return "|".join(model.option for model in models)


def _look_up(model: KnownModel, path: str) -> tuple[Table, tuple[str, ...]]:
    """Return the first of the model's tables that has this path, and its members there. There may be none."""
    return next(((table, members) for table in model.tables if (members := table.members(path))), (model.tables[0], ()))


def _reading(model: KnownModel, shapes: Shapes) -> _Reading:
    members_by_path: dict[str, tuple[str, ...]] = {}
    member_shapes: dict[str, tuple[int, ...]] = {}
    for path, shape in shapes.items():
        _, members = _look_up(model, path)
        if members and (found := fusing.member_shapes(shape, members, model)):
            members_by_path[path] = members
            member_shapes |= found
    return _Reading(model, members_by_path, member_shapes)


def _best(readings: Sequence[_Reading], score: Callable[[_Reading], int]) -> list[_Reading]:
    """Return the readings that have the highest score."""
    scores = [score(reading) for reading in readings]
    return [reading for reading, number in zip(readings, scores, strict=True) if number == max(scores)]


def _with_all(paths: Collection[str], models: Sequence[KnownModel]) -> KnownModel | None:
    """Return the first of these models that has all of these paths, if any."""
    return next((model for model in models if all(_look_up(model, path)[1] for path in paths)), None)


def _every_class() -> list[KnownModel]:
    return [_in_diffusers_only(name) for name, known in catalog.classes().items() if known.kind == "transformer"]


def _in_diffusers_only(class_name: str) -> KnownModel:
    """Return a model of which only diffusers' names are known. Other tools' prefixes may still come before those."""
    return KnownModel("", catalog.title(class_name), class_name)
