"""Put back what decoding a batch has changed in a dataset, a collate function or a sampler, such as a cursor."""

import copy
import functools
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from ckptfix.live.data import generators

_LRU_CACHE = type(functools.cache(len))


class Kept:
    """The present attributes of some objects, such as a dataset and the user's objects in it."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._tables = [(table, dict(table)) for table in map(generators.attributes, parts) if table]
        held = (value for _, saved in self._tables for value in saved.values())
        self._containers = [(value, copy.copy(value)) for value in held if type(value) in (list, deque, dict, set)]
        self._empty_caches = [cache for cache in _lru_caches(parts) if not cache.cache_info().currsize]

    def put_back(self) -> None:
        for container, contents in (*self._tables, *self._containers):
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(contents)
        self.empty_caches()

    def empty_caches(self) -> None:
        """Empty again the caches that were empty, as the script may have made them for a new epoch."""
        for container, contents in self._containers:
            if type(container) is dict and not contents:
                container.clear()
        for cache in self._empty_caches:
            cache.cache_clear()


def _lru_caches(parts: Sequence[Any]) -> Iterator[Any]:
    """Yield the functions with an `lru_cache` among these objects' attributes and methods, and in their modules."""
    kinds = {type(part) for part in parts}
    modules = filter(None, (sys.modules.get(kind.__module__) for kind in kinds))
    owners = (*modules, *(base for kind in kinds for base in kind.__mro__))
    tables = (*map(vars, owners), *map(generators.attributes, parts))
    return (value for table in tables for value in table.values() if type(value) is _LRU_CACHE)
