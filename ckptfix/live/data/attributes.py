"""Put back what decoding a batch has changed in a dataset or a collate function, such as a cursor or a running mean."""

import copy
from collections.abc import Callable
from typing import Any

from ckptfix.live.data import generators


def kept(loader: Any) -> Callable[[], None]:
    """Return a function that gives those, and the user's objects in them, their present attributes again."""
    tables = [generators.attributes(part) for part in generators.own_parts_of(loader)]
    values = [(table, dict(table)) for table in tables if table]
    containers = [
        (value, copy.copy(value)) for _, saved in values for value in saved.values() if type(value) in (list, dict, set)
    ]

    def put_back() -> None:
        for container, contents in (*values, *containers):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)

    return put_back
