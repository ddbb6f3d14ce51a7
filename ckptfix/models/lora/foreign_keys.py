"""Name the spelling of another tool's keys for a transformer, and tell whether diffusers' loader converts it.

A spelling is a key with the name of a scheme in place of the layer's path, such as
"diffusion_model.{wan.comfyui}.lora_A.weight". The catalog has those that each class's loader was seen to convert.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import product

from ckptfix.models import catalog
from ckptfix.models.lora.known_models import KnownModel
from ckptfix.models.lora.paths import Table, flat

_PREFIXES = ("diffusion_model.", "", "transformer.", "base_model.model.", "lora_unet_", "lora_transformer_")
_ENDINGS = (".lora_A.weight", ".lora_A.default.weight", ".lora_down.weight")
_ENDING = re.compile(r"\.(lora_A|lora_down|lora\.down)(\.[^.]+)?\.weight$")


class Alphas(Enum):
    """What a loader has to do with a file's `.alpha` keys. The value follows the spelling in the catalog."""

    ABSENT = ""
    TOLERATED = " alpha"  # They equal the ranks, and may be left in, since the training scripts ignore them.
    REMOVED = " alpha removed"  # They equal the ranks. `load_lora_weights` refuses any that are left in.
    APPLIED = " alpha applied"


@dataclass(frozen=True)
class Spelling:
    """One way to spell the key of a layer's first matrix."""

    prefix: str
    scheme: str
    ending: str
    table: Table

    def __str__(self) -> str:
        return f"{self.prefix}{{{self.scheme}}}{self.ending}"

    def key(self, module: str) -> str | None:
        """Return the key for this layer of diffusers' model, or None if the scheme has no name for it."""
        path = self.table.path(module)
        return path and self.prefix + (flat(path) if self.prefix.endswith("_") else path) + self.ending


def is_matrix(key: str) -> bool:
    """Return whether this is the key of a LoRA layer's first matrix, in any tool's spelling."""
    return bool(_ENDING.search(key))


def spellings(own: Table, family: KnownModel | None) -> Iterator[Spelling]:
    """Yield each spelling with diffusers' paths, which `own` has, or with one of the family's original schemes."""
    schemes = {own: "path"}
    if family:
        for tool, table in (("comfyui", family.comfyui), ("kohya", family.kohya and family.kohya.table)):
            if table and table.named_layers:
                schemes.setdefault(table, f"{family.option}.{tool}")
    for prefix, (table, scheme), ending in product(_PREFIXES, schemes.items(), _ENDINGS):
        yield Spelling(prefix, scheme, ending, table)


def are_converted(keys: Mapping[str, str], alphas: Alphas, class_name: str | None, family: KnownModel | None) -> bool:
    """Return whether the `lora_state_dict` of a class's pipeline converts all these layers.

    `keys` has the key of each layer's first matrix, by the layer's path in diffusers' model.
    """
    known = catalog.classes().get(class_name or "")
    return known is not None and any(
        known.loads(f"{spelling}{alphas.value}", keys)
        for spelling in spellings(Table({}, class_name), family)
        if all(spelling.key(module) == key for module, key in keys.items())
    )
