"""Remove what wrappers and PEFT leave in a model's keys, such as `module.`, `_orig_mod.` or an adapter's name."""

import re

_COMPONENT = r"(?:unet|transformer|controlnet|text_encoder(?:_\d+)?|base_model\.model)\."
_WRAPPER = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_DISTRIBUTED = re.compile(rf"^((?:{_COMPONENT})*)(?:module\.)+")
_ADAPTER_NAME = re.compile(
    r"(\.lora_(?:embedding_)?[AB])\.default(?=\.|$)|(\.lora_magnitude_vector)\.default(?:\.weight)?$"
)
_WRAPPED_LAYER = re.compile(r"\.(base_layer|regular_linear_layer)(?=\.)")


def stripped(key: str, *, adapter_name: bool = False) -> str:
    """Return the key without what wrappers added, and with `adapter_name`, without a LoRA's `.default` too."""
    if "mod" in key:  # Every wrapper's name contains this. Few keys do, and the patterns are slow.
        key = _DISTRIBUTED.sub(r"\1", _WRAPPER.sub("", key))
    return _ADAPTER_NAME.sub(r"\1\2", key) if adapter_name else key


def unnamed(key: str) -> str:
    """Return a live model's key as PEFT saves it, without the name of its default adapter."""
    return re.sub(r"\.(modules_to_save\.[^.]+|default)(?=\.|$)", "", _ADAPTER_NAME.sub(r"\1\2", key))


def unwrapped(key: str) -> str:
    """Return a frozen weight's key as it was before a LoRA was put on its layer."""
    return _WRAPPED_LAYER.sub("", key)


def in_average(key: str) -> str:
    """Return `stripped` for a key of a class that keeps an average in its own `module`, as torch's and timm's do."""
    is_inside = _WRAPPER.sub("", key).startswith("module.")
    return f"module.{stripped(key)}" if is_inside else stripped(key)
