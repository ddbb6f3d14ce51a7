"""A config for a model that was saved without one."""

import re

from ckptfix.checkpoint import Name, State
from ckptfix.identity.architectures import CLIP, UNET
from ckptfix.layouts.model_keys import TOKENS
from ckptfix.layouts.models import Model
from ckptfix.target import Target
from ckptfix.targets import base_model

# What `train_unconditional.py` builds unless it is given a config. Before 0.13 it could build nothing else.
_UNCONDITIONAL = {
    "_class_name": "UNet2DModel",
    "in_channels": 3,
    "out_channels": 3,
    "layers_per_block": 2,
    "block_out_channels": [128, 128, 256, 256, 512, 512],
    "down_block_types": ["DownBlock2D"] * 4 + ["AttnDownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "AttnUpBlock2D"] + ["UpBlock2D"] * 4,
}


def find(model: Model, target: Target) -> State | None:
    """The base's, if it fits the weights."""
    config: State | None = None
    if target.base:
        config = base_model.read_config(target.base, model.component)
    elif target.command and target.command.script == "train_unconditional.py":
        config = _UNCONDITIONAL | {"sample_size": int(target.command.number("resolution", 64))}
    return config if config and _fits(config, model) else None


def _fits(config: State, model: Model) -> bool:
    """As far as the shapes tell. They don't tell the number of attention heads, for one."""

    def shape(module: str) -> tuple[int, ...]:
        tensor = model.tensors.get(Name(model.component, module, "weight"))
        return tensor.shape if tensor else ()

    def depth(pattern: str) -> int:
        return len({match[0] for name in model.tensors if (match := re.match(pattern, name.module))})

    if model.architecture is CLIP:
        sizes = (config.get("vocab_size"), config.get("hidden_size"))
        return shape(TOKENS) == sizes and depth(r"encoder\.layers\.\d+") == config.get("num_hidden_layers")
    if model.architecture is not UNET:
        return "block_out_channels" not in config or bool(depth(r"(\w+\.)?down_blocks"))
    widths = [shape(f"down_blocks.{index}.resnets.0.conv2")[:1] for index in range(depth(r"down_blocks\.\d+"))]
    crossing = {t.shape[1:] for n, t in model.tensors.items() if n.module.endswith("attn2.to_k") and n.part == "weight"}
    stated = config.get("cross_attention_dim")
    return (
        [width for own in widths for width in own] == config.get("block_out_channels")
        and shape("conv_in")[1:2] == (config.get("in_channels"),)
        and depth(r"down_blocks\.0\.resnets\.\d+") == config.get("layers_per_block", 2)
        and (not isinstance(stated, int) or crossing <= {(stated,)})
        and bool(shape("controlnet_mid_block")) == (config.get("_class_name") == "ControlNetModel")
    )
