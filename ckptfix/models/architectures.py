"""The names of a model's layers, and the order in which it gives its parameters to an optimizer."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from ckptfix.core.checkpoint import Name
from ckptfix.core.target import Libraries

# This maps the path of a module to the orders in which it may create its parameters and children. Each order is a
# string of names. `#` stands for any number. A layer that has only a weight and a bias may be left out.
Children = Mapping[str, Sequence[str]]
IN_LAYER = "weight bias lora_A lora_B lora_magnitude_vector"
_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")


def unnumbered(path: str) -> str:
    """Return the path with `#` in place of each number, so that it stands for that layer in every block."""
    return _NUMBER.sub("#", path)


@dataclass(frozen=True, eq=False)
class Architecture:
    """What a model class builds. All of its paths are `unnumbered`."""

    children: Children
    buffers: Collection[str] = ()  # These keys are saved, and are not parameters.
    optional: Collection[str] = ()  # Some configs or blocks lack these modules, and so all that is inside them.
    library: str = "diffusers"
    # This maps a release to the orders that differed before it. The newest release comes first.
    before: Mapping[str, Children] = field(default_factory=dict)

    def under(self, libraries: Libraries) -> "Architecture":
        """Return the architecture as these libraries build it."""
        later = sum(not libraries.at_least(self.library, *map(int, release.split("."))) for release in self.before)
        return self.versions[later]

    @cached_property
    def versions(self) -> tuple["Architecture", ...]:
        """The architecture of today, followed by each form that it had in earlier releases."""
        versions = [self]
        for changed in self.before.values():
            versions.append(replace(self, children={**versions[-1].children, **changed}, before={}))
        return tuple(versions)

    @property
    def eras(self) -> list[Libraries]:
        """Libraries that build each of the `versions`, in the same order."""
        return [Libraries({self.library: release}) for release in (*self.before, "0")]

    @cached_property
    def modules(self) -> frozenset[str]:
        """The paths of all modules and parameters, apart from the weight and the bias of a layer."""
        words = ((parent, word) for parent, orders in self.children.items() for word in " ".join(orders).split())
        return frozenset(f"{parent}.{word}".lstrip(".") for parent, word in words if word not in ("weight", "bias"))

    @cached_property
    def layers(self) -> frozenset[str]:
        """The paths of the modules that may have a weight of their own."""
        return frozenset(path for path in self.modules if self._is_layer(path))

    def is_buffer(self, name: Name) -> bool:
        return bool(self.buffers) and unnumbered(f"{name.module}.{name.part}".lstrip(".")) in self.buffers

    def is_optional(self, path: str) -> bool:
        """Return whether some model of this class has no module at this unnumbered path."""
        return any(f"{path}.".startswith(f"{module}.") for module in self.optional)

    def unflattened(self, flat: str, parent: str = "") -> str | None:
        """Return the layer whose path this is with underscores for its dots, as kohya writes it, or None."""
        for word in dict.fromkeys(" ".join(self.children.get(unnumbered(parent), ())).split()):
            head = flat.partition("_")[0] if word == "#" else word
            if unnumbered(head) != word or not f"{flat}_".startswith(f"{head}_"):
                continue
            path, rest = f"{parent}.{head}".lstrip("."), flat[len(head) + 1 :]
            if found := self.unflattened(rest, path) if rest else unnumbered(path) in self.layers and path:
                return found
        return None

    def sort(self, names: Iterable[Name]) -> tuple[Name, ...] | None:
        """Return the names in the model's order, or None if it lacks one of them or may have them in several orders."""
        paths = {name: tuple(filter(None, [*name.module.split("."), name.part])) for name in names}
        words_under = defaultdict(set)
        for path in paths.values():
            for depth, word in enumerate(path):
                words_under[path[:depth]].add(word)
        positions = {}
        for parent, words in words_under.items():
            if (order := self._order_of(unnumbered(".".join(parent)), set(map(unnumbered, words)))) is None:
                return None
            positions[parent] = {word: (order.index(unnumbered(word)), len(word), word) for word in words}
        return tuple(sorted(paths, key=lambda n: [positions[paths[n][:i]][word] for i, word in enumerate(paths[n])]))

    def _is_layer(self, path: str) -> bool:
        return any("weight" in order.split() for order in self.children.get(path, ["weight"]))

    def _order_of(self, parent: str, words: set[str]) -> tuple[str, ...] | None:
        """Return these children of a module in their order, or None unless they have exactly one."""
        orders = [*self.children.get(parent, ()), *([IN_LAYER] if self._is_layer(parent) else [])]
        found = {tuple(word for word in order.split() if word in words) for order in orders}
        complete = [order for order in found if len(order) == len(words)]
        return complete[0] if len(complete) == 1 else None


def children_of(parameters: Iterable[str]) -> dict[str, list[str]]:
    """Return the `Children` of a model that has these parameters, in this order."""
    words_under: dict[str, dict[str, None]] = defaultdict(dict)
    for parameter in parameters:
        words = parameter.split(".")
        for depth, word in enumerate(words):
            words_under[".".join(words[:depth])][unnumbered(word)] = None
    orders: dict[str, dict[str, None]] = defaultdict(dict)
    for parent, words_in_order in words_under.items():
        orders[unnumbered(parent)][" ".join(words_in_order)] = None
    return {parent: list(found) for parent, found in orders.items()}


def merged(architectures: Sequence[Architecture]) -> Architecture:
    """Return an architecture that has the layers of each of these, which must come from one library."""

    def joined(parts: Iterable[Children]) -> Children:
        children: dict[str, list[str]] = defaultdict(list)
        for part in parts:
            for parent, orders in part.items():
                children[parent] += [order for order in orders if order not in children[parent]]
        return dict(children)

    releases = {release for architecture in architectures for release in architecture.before}
    newest_first = sorted(releases, key=lambda release: list(map(int, release.split("."))), reverse=True)
    library = architectures[0].library
    eras = (Libraries({library: release}) for release in (*newest_first[1:], "0"))
    before = {
        release: joined(architecture.under(era).children for architecture in architectures)
        for release, era in zip(newest_first, eras, strict=False)
    }
    buffers = {key for architecture in architectures for key in architecture.buffers}
    return Architecture(joined(part.children for part in architectures), buffers, library=library, before=before)


_sorted = lru_cache(maxsize=8)(Architecture.sort)  # One inspection asks for the same order several times.


def order(names: Iterable[Name], architectures: Mapping[str, Architecture | None]) -> tuple[Name, ...] | None:
    """Return the names in parameter order, with the components in the order that `architectures` lists them.

    Return None if a component's architecture is not known, or the component has a module that the architecture lacks.
    """
    components: dict[str, list[Name]] = {component: [] for component in architectures}
    for name in names:
        components.setdefault(name.component, []).append(name)
    ordered: list[Name] = []
    for component, component_names in components.items():
        architecture = architectures.get(component)
        sorted_names = _sorted(architecture, tuple(component_names)) if architecture else None
        if component_names and sorted_names is None:
            return None
        ordered += sorted_names or ()
    return tuple(ordered)
