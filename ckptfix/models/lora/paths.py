"""Tables of each layer's path in diffusers' models and in the original ones, with those of UNets and text encoders.

kohya writes a path with underscores for its dots, so only a table of the layers that exist can take it apart.
In these tables, `#` stands for the number of a repeated block.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache

from ckptfix.models import catalog

_NUMBER = re.compile(r"[0-9]{1,4}")
_MOST = 6  # This is more blocks than any UNet has, and more layers than any of its blocks has.
_QKV = ("to_q", "to_k", "to_v")
_IN_ATTENTION = (
    *("proj_in", "proj_out", "transformer_blocks.#.ff.net.0.proj", "transformer_blocks.#.ff.net.2"),
    *(f"transformer_blocks.#.attn{n}.{layer}" for n in (1, 2) for layer in (*_QKV, "to_out.0")),
)
_IN_RESNET = {
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}
_AROUND_UNET = {
    "input_blocks.0.0": "conv_in",
    "out.2": "conv_out",
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "label_emb.0.0": "add_embedding.linear_1",
    "label_emb.0.2": "add_embedding.linear_2",
}


class Table:
    """A map between the layer paths of one naming scheme and those of diffusers.

    `rows` maps each path to its members: diffusers' paths, separated by spaces. There are several where q, k and v are
    fused. The other layers of the diffusers class `alike` have the same path in both. The two halves of the output of
    each `swapped` member are in the opposite order.
    """

    def __init__(self, rows: Mapping[str, str], alike: str | None = None, swapped: Collection[str] = ()) -> None:
        self._members = {flat(path): members.split() for path, members in rows.items()}
        self._paths = {member: path for path, members in rows.items() for member in members.split()}
        self._alike, self.swapped = alike, swapped

    @property
    def named_layers(self) -> Collection[str]:
        """The diffusers layers that the rows name."""
        return self._paths.keys()

    def members(self, path: str) -> tuple[str, ...]:
        """Return the diffusers layers at this path, or none if it is unknown. The path may have dots or underscores."""
        for pattern, number in _patterns(flat(path)):
            if pattern in self._members:
                return tuple(member.replace("#", number) for member in self._members[pattern])
        architecture = catalog.architecture_of(self._alike) if self._alike else None
        module = architecture.unflattened(flat(path)) if architecture else None
        return (module,) if module else ()

    def path(self, module: str) -> str | None:
        """Return this scheme's path for a diffusers layer, or None if it has none."""
        for pattern, number in _patterns(module):
            if pattern in self._paths:
                return self._paths[pattern].replace("#", number)
        return module if self._alike and catalog.classes()[self._alike].has_layers([module]) else None

    def in_diffusers(self) -> "Table":
        """Return a table of the layers of the rows, under diffusers' paths."""
        return _identity_table(self.named_layers)


def flat(path: str) -> str:
    """Return the path with underscores for its dots, as kohya writes it."""
    return path.replace(".", "_")


def under(theirs: str, ours: str, rows: Mapping[str, str]) -> dict[str, str]:
    """Return the rows of a module whose path is `theirs` in the other scheme and `ours` in diffusers."""
    return {
        f"{theirs}.{path}": " ".join(f"{ours}.{member}" for member in members.split()) for path, members in rows.items()
    }


def same(paths: str) -> dict[str, str]:
    """Return the rows for layers that have these paths, which spaces separate, in both schemes."""
    return {path: path for path in paths.split()}


def _identity_table(modules: Iterable[str]) -> Table:
    """Return a table that maps each of these paths to itself."""
    return Table({module: module for module in modules})


def _patterns(path: str) -> Iterator[tuple[str, str]]:
    """Yield the path itself, and then the path with `#` for each of its numbers in turn, with that number."""
    yield path, ""
    for match in _NUMBER.finditer(path):
        yield f"{path[: match.start()]}#{path[match.end() :]}", match[0]


@cache
def original_unet(layers_per_block: int, without_attention: frozenset[int] = frozenset()) -> Table:
    """Return the table of the original UNet, which numbers its layers straight through.

    An upsampler comes one place earlier in an up block with no attention.
    """
    rows, step = dict(_AROUND_UNET), layers_per_block + 1

    def add(resnet: str, diffusers_resnet: str, attention: str, diffusers_attention: str) -> None:
        rows.update({f"{resnet}.{old}": f"{diffusers_resnet}.{new}" for old, new in _IN_RESNET.items()})
        rows.update({f"{attention}.{layer}": f"{diffusers_attention}.{layer}" for layer in _IN_ATTENTION})

    for index in (0, 1):
        add(f"middle_block.{2 * index}", f"mid_block.resnets.{index}", "middle_block.1", "mid_block.attentions.0")
    for block in range(_MOST):
        sides = ("input", "down", block * step + 1, layers_per_block), ("output", "up", block * step, step)
        for side, diffusers_side, first, layers in sides:
            for index in range(layers):
                old, new = f"{side}_blocks.{first + index}", f"{diffusers_side}_blocks.{block}"
                add(f"{old}.0", f"{new}.resnets.{index}", f"{old}.1", f"{new}.attentions.{index}")
        last = block * step + layers_per_block
        rows[f"input_blocks.{last + 1}.0.op"] = f"down_blocks.{block}.downsamplers.0.conv"
        for place in (2, 1) if block in without_attention else (1, 2):  # Both are read, and the last is written.
            rows[f"output_blocks.{last}.{place}.conv"] = f"up_blocks.{block}.upsamplers.0.conv"
    return Table(rows)


@cache
def unet() -> Table:
    """Return the table of every layer that a UNet may have, under diffusers' paths."""
    return original_unet(_MOST).in_diffusers()


CLIP = _identity_table(
    [
        *(f"encoder.layers.#.self_attn.{layer}_proj" for layer in ("q", "k", "v", "out")),
        *("encoder.layers.#.mlp.fc1", "encoder.layers.#.mlp.fc2", "text_projection"),
    ]
)
T5_ENCODER = _identity_table(
    [
        *(f"encoder.block.#.layer.0.SelfAttention.{layer}" for layer in "qkvo"),
        *(f"encoder.block.#.layer.1.DenseReluDense.{layer}" for layer in ("wi_0", "wi_1", "wo")),
    ]
)


def is_in_encoder(module: str) -> bool:
    """Return whether this is the path of a layer of CLIP or T5."""
    return bool(CLIP.path(module) or T5_ENCODER.path(module))
