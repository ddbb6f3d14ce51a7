"""Compare PEFT's `target_modules` with a LoRA's layers. PEFT adapts each module whose path ends in a target."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from ckptfix.models.architectures import Architecture, unnumbered
from ckptfix.models.catalog import depths_of

ANY_START = ".*"  # A lone target that begins so is a pattern for the whole path.
_PROJECTIONS = ({"to_q", "to_k", "to_v"}, {"q_proj", "k_proj", "v_proj"})
_MOST_BLOCKS = 1000


@dataclass(frozen=True)
class Layers:
    """The layers that a LoRA has, and what is known of the other layers of its model."""

    adapted: Collection[str]
    architecture: Architecture | None = None
    in_base: Collection[str] = ()  # These are the paths of all layers of the base model, if it is at hand.

    def left_out(self, targets: Collection[str]) -> list[str]:
        """Return the adapted layers that these targets don't select."""
        return [layer for layer in self.adapted if not _is_selected(layer, targets)]

    def added(self, targets: Collection[str]) -> list[str]:
        """Return layers that these targets are sure to select, and that were not adapted."""
        adapted = set(self.adapted)
        return [layer for layer in self._sure() if layer not in adapted and _is_selected(layer, targets)]

    def further(self, targets: Collection[str], depths: Mapping[str, int]) -> list[str]:
        """Return the selected layers of the block after the last adapted one, if no base tells and it is this deep."""
        ends = {} if self.in_base else depths_of(self.adapted)
        following = (
            f"{blocks}.{end}.{layer.removeprefix(f'{blocks}.{end - 1}.')}"
            for blocks, end in ends.items()
            for layer in self.adapted
            if end < depths.get(blocks, 0) and layer.startswith(f"{blocks}.{end - 1}.")
        )
        return [layer for layer in following if _is_selected(layer, targets)]

    def as_targets(self) -> list[str] | None:
        """Return short targets that select just the adapted layers, or None if none can be found."""
        if not (self.architecture or self.in_base):
            return None
        adapted, sure = set(self.adapted), set(self._sure())
        unwanted = {ending for layer in sure - adapted for ending in _endings(layer)}
        # A target must not match a layer that only some models of the class have, or a module that is no layer.
        modules = self.architecture.modules if self.architecture else _with_parents(self.in_base)
        maybe = {ending for path in modules - set(map(unnumbered, adapted)) for ending in _endings(path)}

        def target(layer: str) -> str:
            fitting = (end for end in _endings(layer) if end not in unwanted and unnumbered(end) not in maybe)
            return next((ending for ending in fitting if not ending[0].isdecimal()), layer)

        targets = list(dict.fromkeys(map(target, self.adapted)))
        return None if self.added(targets) else targets  # A whole path, such as `proj_out`, may end others too.

    def _sure(self) -> Collection[str]:
        """Return layers that the model is sure to have."""
        if self.in_base:
            return self.in_base
        return list(_implied(self.adapted, self.architecture) if self.architecture else _projections(self.adapted))


def _implied(adapted: Collection[str], architecture: Architecture) -> Iterator[str]:
    """Yield one of each kind of layer that every such model has, and the adapted kinds in all earlier blocks."""
    for path in sorted(architecture.layers - set(map(unnumbered, adapted))):
        if not architecture.is_optional(path):
            yield path.replace("#", "0")
    for blocks, depth in depths_of(adapted).items():
        last = f"{blocks}.{depth - 1}."
        usual = (
            layer for layer in adapted if layer.startswith(last) and not architecture.is_optional(unnumbered(layer))
        )
        for layer in usual:
            yield from (f"{blocks}.{index}.{layer.removeprefix(last)}" for index in range(min(depth, _MOST_BLOCKS)))


def _projections(adapted: Collection[str]) -> Iterator[str]:
    """Yield the projections of each attention that has an adapted one."""
    for owner, _, last in (layer.rpartition(".") for layer in adapted):
        yield from (f"{owner}.{other}" for kinds in _PROJECTIONS if last in kinds for other in sorted(kinds))


def _is_selected(layer: str, targets: Collection[str]) -> bool:
    if pattern := next((target for target in targets if target.startswith(ANY_START)), None):
        with suppress(re.error):
            return bool(re.fullmatch(pattern, layer))
    return any(ending in targets for ending in _endings(layer))


def _endings(path: str) -> list[str]:
    """Return each ending of a path, the shortest first."""
    words = path.split(".")
    return [".".join(words[start:]) for start in reversed(range(len(words)))]


def _with_parents(layers: Collection[str]) -> set[str]:
    paths = {tuple(unnumbered(layer).split(".")) for layer in layers}
    return {".".join(path[: length + 1]) for path in paths for length in range(len(path))}
