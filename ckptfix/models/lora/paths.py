"""Each layer's path in diffusers' models, and in the original ones that kohya and ComfyUI use.

kohya writes a path with underscores for its dots, so only a table of the layers that exist can take it apart.
In these tables, `#` stands for the number of a repeated block.
"""

import re
from collections.abc import Iterable, Mapping
from functools import cache

from ckptfix.models.families import Family

_NUMBER = re.compile(r"((?:transformer|double|single|joint)_blocks[._]|encoder[._](?:layers|block)[._])([0-9]{1,4})")
_MOST = 6  # This is more blocks than any UNet has, and more layers than any of its blocks has.
_QKV, _ADDED = ("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj")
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
_FINAL = {"final_layer.linear": ("proj_out",), "final_layer.adaLN_modulation.1": ("norm_out.linear",)}


class Table:
    """A map between the layer paths of one naming scheme and those of diffusers.

    One path stands for several diffusers layers, its members, where q, k and v are fused.
    """

    def __init__(self, rows: Mapping[str, tuple[str, ...]]) -> None:
        self._members = {path.replace(".", "_"): members for path, members in rows.items()}
        self._paths = {member: path for path, members in rows.items() for member in members}

    def members(self, path: str) -> tuple[str, ...]:
        """Return the diffusers layers at this path, or none if it is unknown. The path may have dots or underscores."""
        pattern, number = _unnumbered(path)
        return tuple(member.replace("#", number) for member in self._members.get(pattern.replace(".", "_"), ()))

    def path(self, module: str) -> str | None:
        """Return this scheme's path for a diffusers layer, or None if it has none."""
        pattern, number = _unnumbered(module)
        return self._paths[pattern].replace("#", number) if pattern in self._paths else None

    def in_diffusers(self) -> "Table":
        """Return a table of the same layers under diffusers' paths."""
        return _identity_table(self._paths)


def _identity_table(modules: Iterable[str]) -> Table:
    """Return a table that maps each of these paths to itself."""
    return Table({module: (module,) for module in modules})


def _unnumbered(path: str) -> tuple[str, str]:
    """Return the path with `#` for the number of its repeated block, and that number, or "" if it has none."""
    match = _NUMBER.search(path)
    return (f"{path[: match.end(1)]}#{path[match.end() :]}", match[2]) if match else (path, "")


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
    return Table({path: (module,) for path, module in rows.items()})


@cache
def unet() -> Table:
    """Return the table of every layer that a UNet may have, under diffusers' paths."""
    return original_unet(_MOST).in_diffusers()


def _stream(attention: str, mlp: tuple[str, str], modulation: str, is_text: bool) -> dict[str, tuple[str, ...]]:
    """Return the rows for the image half or the text half of a block that attends to both."""
    suffix, block = "_context" if is_text else "", "transformer_blocks.#"
    return {
        f"{attention}.qkv": tuple(f"{block}.attn.{layer}" for layer in (_ADDED if is_text else _QKV)),
        f"{attention}.proj": (f"{block}.attn.{'to_add_out' if is_text else 'to_out.0'}",),
        mlp[0]: (f"{block}.ff{suffix}.net.0.proj",),
        mlp[1]: (f"{block}.ff{suffix}.net.2",),
        modulation: (f"{block}.norm1{suffix}.linear",),
    }


def _embedders(layers: tuple[str, str], **owners: str) -> dict[str, tuple[str, ...]]:
    """Return the rows for the two layers of each embedder. `owners` maps its original name to that in diffusers."""
    return {
        f"{old}.{layer}": (f"time_text_embed.{new}_embedder.linear_{number}",)
        for old, new in owners.items()
        for number, layer in enumerate(layers, 1)
    }


def _flux() -> Table:
    single = "single_transformer_blocks.#"
    rows = _FINAL | _embedders(("in_layer", "out_layer"), time_in="timestep", vector_in="text", guidance_in="guidance")
    rows |= {
        "img_in": ("x_embedder",),
        "txt_in": ("context_embedder",),
        "single_blocks.#.linear1": (*(f"{single}.attn.{layer}" for layer in _QKV), f"{single}.proj_mlp"),
        "single_blocks.#.linear2": (f"{single}.proj_out",),
        "single_blocks.#.modulation.lin": (f"{single}.norm.linear",),
    }
    for half in ("double_blocks.#.img", "double_blocks.#.txt"):
        rows |= _stream(f"{half}_attn", (f"{half}_mlp.0", f"{half}_mlp.2"), f"{half}_mod.lin", half.endswith("txt"))
    return Table(rows)


def _sd3() -> Table:
    second = "transformer_blocks.#.attn2"
    rows = _FINAL | _embedders(("mlp.0", "mlp.2"), t_embedder="timestep", y_embedder="text")
    rows |= {
        "x_embedder.proj": ("pos_embed.proj",),
        "context_embedder": ("context_embedder",),
        "joint_blocks.#.x_block.attn2.qkv": tuple(f"{second}.{layer}" for layer in _QKV),
        "joint_blocks.#.x_block.attn2.proj": (f"{second}.to_out.0",),
    }
    for half in ("joint_blocks.#.x_block", "joint_blocks.#.context_block"):
        mlp = f"{half}.mlp.fc1", f"{half}.mlp.fc2"
        rows |= _stream(f"{half}.attn", mlp, f"{half}.adaLN_modulation.1", "context" in half)
    return Table(rows)


ORIGINAL = {Family.FLUX: _flux(), Family.SD3: _sd3()}
TRANSFORMERS = {family: table.in_diffusers() for family, table in ORIGINAL.items()}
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
