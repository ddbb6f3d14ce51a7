"""Match each saved name to a tensor of a model, even in models that ckptfix has never seen."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

from ckptfix.core.checkpoint import Name
from ckptfix.core.process import Parameter, Setup
from ckptfix.core.tensor import Tensor
from ckptfix.models import kohya_keys, model_keys
from ckptfix.models.lora import keys, leaks, peft_keys


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


T = TypeVar("T", bound=Shaped)
Local = tuple[str, str]  # This is a name without its component: the module and the part.
Wanted = Mapping[Local, Tensor]
_NUMBERED = re.compile(r"(model|text_encoder)(_\d+)?")  # These are saved in the order that they were prepared in.


def aliases(state: Mapping[str, T], is_held: Callable[[T], bool]) -> dict[Local, T]:
    """Return the tensors of a state dict by every name that each may have been saved under."""
    names = model_keys.names("", state)
    found: dict[Local, T] = {}
    for key, tensor in state.items():
        for local in _possible_names(key, names[key]):
            if local not in found or is_held(tensor):  # Of two adapters on a layer, prefer the one that trains.
                found[local] = tensor
    return found


def of_setup(setup: Setup) -> list[dict[Local, Parameter]]:
    """Return the `aliases` of each model in the setup."""
    return [aliases(model.tensors, lambda parameter: parameter.is_trained) for model in setup.models]


def match(
    models: Sequence[Mapping[Local, T]],
    saved: Mapping[Name, Tensor],
    agrees: Callable[[Mapping[Local, T], Wanted], bool] = lambda *_: False,
) -> dict[Name, T]:
    """Return the model's tensor for each saved name that has one.

    Components that accelerate numbered go to the models in that order, if they fit. Any other goes to the model that
    has most of its names. Of equally good models it gets the first, unless `agrees` tells them apart by their values.
    """
    components, ambiguous = by_component(saved), ambiguous_components(models, saved)
    owners = _by_number(models, components)
    free = [model for model in models if all(model is not taken for taken in owners.values())]
    for by_values in (True, False):
        for component, wanted in components.items():
            if component in owners or (by_values and component not in ambiguous):
                continue
            fitting = [model for model in _best_models(free, wanted) if not by_values or agrees(model, wanted)]
            if fitting:
                owners[component] = fitting[0]
                free = [model for model in free if model is not fitting[0]]
    return {
        name: owner[name.module, name.part]
        for name in saved
        if (name.module, name.part) in (owner := owners.get(name.component, {}))
    }


def ambiguous_components(models: Sequence[Mapping[Local, T]], saved: Mapping[Name, Tensor]) -> set[str]:
    """Return the components whose model can't be told by the names, as with a teacher and its student."""
    components = by_component(saved)
    return {
        component
        for component, wanted in components.items()
        if not _NUMBERED.fullmatch(component)
        and (
            len(_best_models(models, wanted)) > 1
            or any(other is not wanted and overlap(other, wanted) == 2 * len(wanted) for other in components.values())
        )
    }


def by_component(saved: Mapping[Name, Tensor]) -> dict[str, dict[Local, Tensor]]:
    """Return the saved tensors grouped by component."""
    components: dict[str, dict[Local, Tensor]] = {}
    for name, tensor in saved.items():
        components.setdefault(name.component, {})[name.module, name.part] = tensor
    return components


def overlap(model: Mapping[Local, Shaped], wanted: Wanted) -> int:
    """Return how well a model fits the wanted tensors: 1 for each name that it has, or 2 if the shape matches too."""
    return sum(1 + (model[local].shape == tensor.shape) for local, tensor in wanted.items() if local in model)


def _by_number(models: Sequence[Mapping[Local, T]], components: Mapping[str, Wanted]) -> dict[str, Mapping[Local, T]]:
    """Return each component's model by the number in its name, or nothing if the numbers don't fit the models.

    accelerate numbers its files in the order in which the models were prepared. A record lists no tensors for a frozen
    model, so an empty model fits any component.
    """
    owners = {f"model_{index}" if index else "model": model for index, model in enumerate(models[: len(components)])}
    if len(owners) < 2 or owners.keys() != components.keys():
        return {}
    return owners if all(not model or overlap(model, components[name]) for name, model in owners.items()) else {}


def _best_models(models: Sequence[Mapping[Local, T]], wanted: Wanted) -> list[Mapping[Local, T]]:
    """Return the models that have the highest overlap with the wanted tensors, if that is above zero."""
    scores = [overlap(model, wanted) for model in models]
    return [model for model, score in zip(models, scores, strict=True) if score and score == max(scores)]


def _possible_names(key: str, model_name: Name) -> Iterator[Local]:
    """Yield each name, without a component, that the tensor with this key may have been saved under."""
    yield model_name.module, model_name.part
    bare = leaks.stripped(key, adapter_name=True).removeprefix(peft_keys.PREFIX)
    yield bare.rpartition(".")[::2]
    yield bare.removeprefix(keys.TEXT_MODEL).rpartition(".")[::2]
    yield leaks.unnamed(bare).rpartition(".")[::2]
    yield leaks.unnamed(leaks.stripped(key)).rpartition(".")[::2]
    if re.fullmatch(r"prompt_encoder\.[^.]+\.embedding\.weight", bare):
        yield "", "prompt_embeddings"
    if kohya_keys.KEY.fullmatch(key):
        yield kohya_keys.name(key).module, kohya_keys.name(key).part
    if parsed := keys.parse(key, "unet"):
        yield parsed.name.module, parsed.name.part
    if parsed := keys.parse(f"unet.x.{bare}"):  # This is the name in PEFT's own files.
        yield parsed.name.module.removeprefix("x."), parsed.name.part
