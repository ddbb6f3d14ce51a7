"""Check that a config fits a model's weights, and find a config for a model that was saved without one."""

import re
from collections.abc import Mapping

from ckptfix.core.checkpoint import Name, State
from ckptfix.core.file_errors import DamagedFileError
from ckptfix.core.target import Target
from ckptfix.core.tensor import Tensor
from ckptfix.models import catalog
from ckptfix.models.model_keys import TOKENS, recognise
from ckptfix.targets import base_model

# `train_unconditional.py` builds this unless it is given a config. Before 0.13 it could build nothing else.
_UNCONDITIONAL = {
    "_class_name": "UNet2DModel",
    "in_channels": 3,
    "out_channels": 3,
    "layers_per_block": 2,
    "block_out_channels": [128, 128, 256, 256, 512, 512],
    "down_block_types": ["DownBlock2D"] * 4 + ["AttnDownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "AttnUpBlock2D"] + ["UpBlock2D"] * 4,
}
_SIZES = ("block_out_channels", "hidden_size")


def find(component: str, tensors: Mapping[Name, Tensor], target: Target) -> State | None:
    """Return the base model's config, or with no base the unconditional script's default, if it fits the weights."""
    config: State | None = None
    if target.base:
        config = base_model.read_config(target.base, component)
    elif target.command and target.command.script == "train_unconditional.py":
        config = _UNCONDITIONAL | {"sample_size": int(target.command.number("resolution", 64))}
    return config if config and _fits(config, tensors) else None


def check(tensors: Mapping[Name, Tensor], config: State) -> None:
    """Raise if the config can't be that of these weights. A model of the user's own may have any config."""
    names_class = bool(config.keys() & {"_class_name", "architectures", "model_type"})
    architecture = recognise(tensors)
    if not config or (architecture and not names_class and config.keys().isdisjoint(_SIZES)):
        raise DamagedFileError("is not the config of a model: it names no class")
    known = catalog.architecture_of(str(config.get("_class_name")))
    is_comparable = known is catalog.unet() or architecture  # Someone's own model may have a known class's name.
    if (
        known
        and is_comparable
        and tensors
        and known.modules.isdisjoint(name.module.partition(".")[0] for name in tensors)
    ):
        raise DamagedFileError(
            f"describes a {config['_class_name']}, and the weights beside it have none of its layers"
        )
    # Another class may give the same settings another meaning.
    is_stock = known is architecture or "_class_name" not in config
    if architecture and is_stock and not config.keys().isdisjoint(_SIZES) and not _fits(config, tensors):
        raise DamagedFileError("describes a model of other sizes than the weights beside it")


def _fits(config: State, tensors: Mapping[Name, Tensor]) -> bool:
    """Return whether the config fits the tensors, as far as their shapes tell.

    Shapes do not tell the number of attention heads, for example.
    """
    architecture = recognise(tensors)
    shapes = {name.module: tensor.shape for name, tensor in tensors.items() if name.part == "weight"}

    def shape(module: str) -> tuple[int, ...]:
        return shapes.get(module, ())

    def depth(pattern: str) -> int:
        return len({match[0] for name in tensors if (match := re.match(pattern, name.module))})

    if architecture is catalog.clip():
        sizes = (config.get("vocab_size"), config.get("hidden_size"))
        return shape(TOKENS) == sizes and depth(r"encoder\.layers\.\d+") == config.get("num_hidden_layers")
    if architecture is not catalog.unet():
        return "block_out_channels" not in config or bool(depth(r"(\w+\.)?down_blocks"))
    widths = [shape(f"down_blocks.{index}.resnets.0.conv2")[:1] for index in range(depth(r"down_blocks\.\d+"))]
    cross_attention_widths = {
        t.shape[1:] for n, t in tensors.items() if n.module.endswith("attn2.to_k") and n.part == "weight"
    }
    stated_width, layers = config.get("cross_attention_dim"), config.get("layers_per_block", 2)
    return (
        [width for block_widths in widths for width in block_widths] == config.get("block_out_channels")
        and shape("conv_in")[1:2] == (config.get("in_channels"),)
        and (not isinstance(layers, int) or depth(r"down_blocks\.0\.resnets\.\d+") == layers)
        and (not isinstance(stated_width, int) or cross_attention_widths <= {(stated_width,)})
        and (config.get("_class_name") != "UNet2DConditionModel" or not shape("controlnet_mid_block"))
    )
