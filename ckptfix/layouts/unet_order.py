"""The order in which each release's scripts gave a UNet's and a CLIP encoder's LoRA parameters to the optimizer."""

from collections.abc import Iterable

from ckptfix.checkpoint import Name
from ckptfix.lora.keys import PARTS, Dialect, Key

COMPONENTS = ("unet", "text_encoder", "text_encoder_2")
# Sibling modules in the order that they are registered. The UNet makes its up blocks before its middle one.
_UNET = (
    *("conv_in", "time_embedding", "add_embedding", "linear_1", "linear_2"),
    *("down_blocks", "up_blocks", "mid_block", "conv_out"),
    *("attentions", "resnets", "downsamplers", "upsamplers"),
    *("conv", "conv1", "time_emb_proj", "conv2", "conv_shortcut"),
    *("proj_in", "transformer_blocks", "proj_out", "attn1", "attn2", "ff", "net", "proj"),
    *("to_q", "to_k", "to_v", "to_out"),
)
_CLIP = ("encoder", "text_projection", "layers", "self_attn", "mlp", "fc1", "fc2")
_TODAY = (*_UNET, *_CLIP, "k_proj", "v_proj", "q_proj", "out_proj")
# From 0.17.1 until PEFT came in with 0.25, the scripts listed CLIP's projections by hand.
_BEFORE_PEFT = (*_UNET, *_CLIP, "q_proj", "k_proj", "v_proj", "out_proj")
_OWN_PAIR = {"q_proj": "to_q", "k_proj": "to_k", "v_proj": "to_v", "out_proj": "to_out"}


def is_known(name: Name) -> bool:
    return name.component in COMPONENTS and all(word in _TODAY or word.isdecimal() for word in name.module.split("."))


def today(keys: Iterable[Key]) -> tuple[Name, ...]:
    return _sorted(keys, _TODAY)


def before_peft(keys: Iterable[Key]) -> tuple[Name, ...]:
    return _sorted(keys, _BEFORE_PEFT)


def _sorted(keys: Iterable[Key], siblings: tuple[str, ...]) -> tuple[Name, ...]:
    def position(key: Key) -> tuple[int, list[int], int]:
        words = key.name.module.split(".")
        if key.dialect is Dialect.PROCESSOR_PER_PROJECTION and words[-1] in _OWN_PAIR:
            words.append(_OWN_PAIR[words[-1]])  # Its place among the surplus pairs.
        path = [int(word) if word.isdecimal() else siblings.index(word) for word in words]
        return COMPONENTS.index(key.name.component), path, PARTS.index(key.name.part)

    return tuple(dict.fromkeys(key.name for key in sorted(keys, key=position)))
