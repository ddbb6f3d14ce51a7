"""The description of a family of models whose names in other tools have been checked."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ckptfix.models.lora.paths import Table

OUTSIDE_BLOCKS = r"(?!\w+\.[0-9]+\.).*"  # This matches the layers that are in none of the model's own lists of blocks.
QKV, ADDED_QKV = "attn.to_q attn.to_k attn.to_v", "attn.add_q_proj attn.add_k_proj attn.add_v_proj"


@dataclass(frozen=True)
class Network:
    """How sd-scripts or musubi-tuner, which are both by kohya, adapt a model."""

    module: str  # This is the value of `--network_module`.
    table: Table | None = None  # A UNet has none, since its names depend on the size of its blocks.
    in_musubi: bool = True
    skips: str | None = OUTSIDE_BLOCKS  # It doesn't load the layers whose paths in diffusers match this.


@dataclass(frozen=True, eq=False)
class KnownModel:
    """A family of models, and the names that ComfyUI and kohya have for its layers."""

    option: str  # This is the value of `--model`.
    title: str
    class_name: str | None = None  # This is diffusers' transformer class. A UNet has none.
    comfyui: Table | None = None  # This has the paths in ComfyUI's own model.
    kohya: Network | None = None
    # ComfyUI also takes diffusers' paths after these prefixes, for all layers but those that match `unmapped`.
    prefixes: Collection[str] = ()
    unmapped: str | None = None
    own_prefixes: Collection[str] = ()  # ComfyUI takes its own paths after these, as after `diffusion_model.`.
    header: str | None = None  # kohya's `ss_base_model_version` matches this.
    # By the ending of its path, this has a layer's outputs per input. It is 1 for any other part of a fused layer.
    proportions: Mapping[str, float] = field(default_factory=dict)
    has_fixed_proportions: bool = True  # If not, they are only those of the published model.
    has_encoders: bool = False  # The names of its CLIP and T5 encoders have been checked too.
    is_rare: bool = False  # It has a common model's layers, and a LoRA is taken for that unless something says so.
    interleaved_if: str | None = None  # A trainer that puts this in its keys orders a fused layer's rows by head.

    def __str__(self) -> str:
        return self.title

    @cached_property
    def tables(self) -> tuple[Table, ...]:
        """Each scheme that a transformer's LoRA may use for its paths, ending with diffusers' own."""
        tables = self.comfyui, self.kohya and self.kohya.table, Table({}, self.class_name)
        return tuple(dict.fromkeys(table for table in tables if table))

    def proportion(self, module: str) -> float | None:
        """Return how many outputs a layer has for each input, if that is listed."""
        return next((ratio for ending, ratio in self.proportions.items() if module.endswith(ending)), None)

    def agreement(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        """Return how many of these diffusers layers have the model's proportions, less the number that have others."""
        ratios = {module: shape[0] / shape[1] for module, shape in shapes.items() if len(shape) > 1 and shape[1]}
        pairs = ((self.proportion(module), ratio) for module, ratio in ratios.items())
        return sum(1 if math.isclose(wanted, found) else -1 for wanted, found in pairs if wanted)


def embedder(theirs: str, layers: str, ours: str) -> dict[str, str]:
    """Return the rows for two layers that diffusers calls `linear_1` and `linear_2`. `layers` has their other names."""
    return {f"{theirs}.{layer}": f"{ours}.linear_{number}" for number, layer in enumerate(layers.split(), 1)}
