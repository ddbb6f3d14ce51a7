"""The keys that transformers 5 saves a model under, where those are not the keys of the model in memory.

`scripts/generate_old_keys.py` writes the data. It has a table for each model class, from the template of a saved key to
that of the model's key. A template has `#` for each index that is carried over. A table also lists the keys that stay
as they are, and has null for a tensor that is merged, split or transposed on the way, which no renaming can cure.
"""

import gzip
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any

from ckptfix.core.checkpoint import State
from ckptfix.core.target import Libraries

DATA = Path(__file__).with_name("old_keys.json.gz")
INDEX = re.compile(r"(?<![^._])[0-9]+(?![^.])")
Table = Mapping[str, str | None]
_LEGACY_NORMS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_MOST_INDICES = 6


@dataclass(frozen=True)
class OldKeys:
    """The saved keys that the model doesn't have."""

    keys: tuple[str, ...] = ()
    renamed: Mapping[str, str] | None = None  # This maps each to the model's key, if renaming is enough to load them.
    is_certain: bool = True  # This is False if the target's release may still use these keys itself.


def find(keys: Collection[str], config: State, libraries: Libraries) -> OldKeys:
    """Return which keys of a whole model, saved with this config, the target's model would not take."""
    if "auto_map" in config:  # transformers doesn't convert a model whose code comes from the Hub.
        return OldKeys()
    saved_by = Libraries({"transformers": str(config.get("transformers_version") or "0")})
    # Before release 5 a save had the model's own keys, so a `gamma` in it was really called that.
    current = {key: _with_new_norm(key) if saved_by.at_least("transformers", 5) else key for key in keys}
    is_certain = True
    if libraries.at_least("transformers", 5):
        table, is_own_class = _table(config)
        converted = {key: _converted(spelled, table, is_own_class) for key, spelled in current.items()} if table else {}
        if old := [key for key, (is_known, new) in converted.items() if is_known and new != current[key]]:
            is_newest = libraries.at_least("transformers", *_data()["transformers"])
            is_certain = is_newest or _was_converted_earlier(old, config, libraries)
            renamed = {key: new for key, (is_known, new) in converted.items() if is_known and new}
            if not (is_newest and is_own_class and len(set(renamed.values())) == len(keys)):
                return OldKeys(tuple(old), None, is_certain)
            current = renamed
    changed = {key: new for key, new in current.items() if new != key}
    return OldKeys(tuple(changed), changed if len(set(current.values())) == len(keys) else None)


def is_unknown(config: State, libraries: Libraries) -> bool:
    """Return whether the target may convert this model's keys in a way that the data doesn't describe."""
    if "auto_map" in config or not libraries.at_least("transformers", 5):
        return False
    return _class_name(config) in _data()["unbuilt"]


def _class_name(config: State) -> str:
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def _with_new_norm(key: str) -> str:
    """Return the key with a LayerNorm's `gamma` or `beta` renamed to `weight` or `bias`."""
    for old, new in _LEGACY_NORMS.items():
        if key.endswith(old):
            return key.removesuffix(old) + new
    return key


def _was_converted_earlier(old: Collection[str], config: State, libraries: Libraries) -> bool:
    """Return whether a release before that of the data is known to convert these keys too."""
    if any(".experts.0." in key for key in old):
        return True
    return config.get("model_type") in ("vit", "deit", "beit") and libraries.at_least("transformers", 5, 9)


@cache
def _data() -> Any:
    return json.loads(gzip.decompress(DATA.read_bytes()))


def _table(config: State) -> tuple[Table, bool]:
    """Return the table of the config's class and True, or for a script's own class, that of its type and False."""
    data, name = _data(), _class_name(config)
    if name in data["classes"]:
        return json.loads(data["tables"][data["classes"][name]]), True
    merged: dict[str, str | None] = {}
    for number in data["types"].get(str(config.get("model_type")), ()):
        for old, new in json.loads(data["tables"][number]).items():
            if merged.get(old) != old:  # A key that any class of this type has is no sign of a conversion.
                merged[old] = new
    return merged, False


def _converted(key: str, table: Table, is_own_class: bool) -> tuple[bool, str | None]:
    """Return whether the table knows the key, and the model's key for it. A script's class may add any prefix."""
    if is_own_class:
        return look_up(key, table)
    words = key.split(".")
    for start in range(max(len(words) - 2, 1)):
        ending = ".".join(words[start:])
        is_known, new = look_up(ending, table)
        if is_known and new and new.partition(".")[2] == ending.partition(".")[2]:
            return True, key  # Only the first word differs, and a script's class may call its model that.
        if is_known:
            return True, new and key.removesuffix(ending) + new
    return False, None


def look_up(key: str, table: Table) -> tuple[bool, str | None]:
    """Return whether a template of the table fits the key, and what it makes of it."""
    for template, indices in _templates(key):
        if template in table:
            new = table[template]
            return True, new and new.replace("#", "{}").format(*indices)
    return False, None


def _templates(key: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each template that fits the key, the most literal first, with the indices that it stands for."""
    indices = INDEX.findall(key)
    if len(indices) > _MOST_INDICES:
        return
    for size in range(len(indices) + 1):
        for positions in combinations(range(len(indices)), size):
            yield template_of(key, positions), [indices[position] for position in positions]


def template_of(key: str, positions: Collection[int]) -> str:
    """Return the key with `#` in place of the indices at these positions among its indices."""
    first, *rest = INDEX.split(key)
    pairs = enumerate(zip(INDEX.findall(key), rest, strict=True))
    return first + "".join(("#" if position in positions else index) + text for position, (index, text) in pairs)
