"""Which tensor of which model each saved name stands for, in models that ckptfix may never have seen."""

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
Local = tuple[str, str]  # A name without its component.
Wanted = Mapping[Local, Tensor]
_NUMBERED = re.compile(r"(model|text_encoder)(_\d+)?")  # These are saved in the order that they were prepared in.


def aliases(state: Mapping[str, T], is_held: Callable[[T], bool]) -> dict[Local, T]:
    """Every name that each tensor of a state dict may have been saved under."""
    names = model_keys.names("", state)
    found: dict[Local, T] = {}
    for key, tensor in state.items():
        for local in _locals(key, names[key]):
            if local not in found or is_held(tensor):  # Of two adapters on a layer, the one that trains.
                found[local] = tensor
    return found


def of_setup(setup: Setup) -> list[dict[Local, Parameter]]:
    return [aliases(model.tensors, lambda parameter: parameter.is_trained) for model in setup.models]


def match(
    models: Sequence[Mapping[Local, T]],
    saved: Mapping[Name, Tensor],
    agrees: Callable[[Mapping[Local, T], Wanted], bool] = lambda *_: False,
) -> dict[Name, T]:
    """Each component goes to the model with most of its names, and the first of equals, unless the values tell."""
    components, doubtful = by_component(saved), twins(models, saved)
    owners = _by_number(models, components)
    free = [own for own in models if all(own is not taken for taken in owners.values())]
    for by_values in (True, False):
        for component, wanted in components.items():
            if component in owners or (by_values and component not in doubtful):
                continue
            fitting = [own for own in _best(free, wanted) if not by_values or agrees(own, wanted)]
            if fitting:
                owners[component] = fitting[0]
                free = [own for own in free if own is not fitting[0]]
    return {
        name: own[name.module, name.part]
        for name in saved
        if (name.module, name.part) in (own := owners.get(name.component, {}))
    }


def twins(models: Sequence[Mapping[Local, T]], saved: Mapping[Name, Tensor]) -> set[str]:
    """The components whose model no name tells, as with a teacher and its student."""
    components = by_component(saved)
    return {
        component
        for component, wanted in components.items()
        if not _NUMBERED.fullmatch(component)
        and (
            len(_best(models, wanted)) > 1
            or any(other is not wanted and overlap(other, wanted) == 2 * len(wanted) for other in components.values())
        )
    }


def by_component(saved: Mapping[Name, Tensor]) -> dict[str, dict[Local, Tensor]]:
    components: dict[str, dict[Local, Tensor]] = {}
    for name, tensor in saved.items():
        components.setdefault(name.component, {})[name.module, name.part] = tensor
    return components


def overlap(own: Mapping[Local, Shaped], wanted: Wanted) -> int:
    return sum(1 + (own[local].shape == tensor.shape) for local, tensor in wanted.items() if local in own)


def _by_number(models: Sequence[Mapping[Local, T]], components: Mapping[str, Wanted]) -> dict[str, Mapping[Local, T]]:
    """accelerate numbers its files as the models were prepared. Of a frozen one, a record knows no tensors."""
    owners = {f"model_{index}" if index else "model": own for index, own in enumerate(models[: len(components)])}
    if len(owners) < 2 or owners.keys() != components.keys():
        return {}
    return owners if all(not own or overlap(own, components[name]) for name, own in owners.items()) else {}


def _best(models: Sequence[Mapping[Local, T]], wanted: Wanted) -> list[Mapping[Local, T]]:
    scores = [overlap(own, wanted) for own in models]
    return [own for own, score in zip(models, scores, strict=True) if score and score == max(scores)]


def _locals(key: str, whole: Name) -> Iterator[Local]:
    yield whole.module, whole.part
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
    if parsed := keys.parse(f"unet.x.{bare}"):  # As PEFT's own files have it.
        yield parsed.name.module.removeprefix("x."), parsed.name.part
