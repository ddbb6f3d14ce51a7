"""Convert each spelling of a LoRA key to one `Name`, and back. No dialect is converted directly to another."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import Enum

from ckptfix.core.checkpoint import Name

A, B, MAGNITUDE = "lora_A", "lora_B", "lora_magnitude_vector"
PARTS = (A, B, MAGNITUDE)
TEXT_MODEL = "text_model."

_COMPONENT = re.compile(r"(unet|transformer|controlnet|text_encoder(?:_\d+)?)\.")
_WRAPPER = re.compile(r"(module|_orig_mod|base_model\.model)\.")
_UNET_ROOT = re.compile(r"(down_blocks|mid_block|up_blocks|conv_in|conv_out|time_embedding|add_embedding)\b")
_TRANSFORMER_ROOT = re.compile(r"(single_)?transformer_blocks\.")
_CLIP_ROOT = re.compile(r"text_model\.|encoder\.layers\.")
_PROCESSOR = re.compile(r"(.+?)(?:\.processor)?\.(to_q|to_k|to_v|to_out|add_k_proj|add_v_proj)_lora\.(down|up)\.weight")
_DOWN_UP = re.compile(r"(.+)\.(lora|lora_linear_layer|lora_layer)\.(down|up)\.weight")
_PEFT = re.compile(r"(.+)\.(lora_A|lora_B)(\.[^.]+)?\.weight")
_DORA = re.compile(r"(.+)\.lora_magnitude_vector((?:\.[^.]+){0,2})")
_PART_OF_DIRECTION = {"down": A, "up": B}
_DIRECTION_OF_PART = {A: "down", B: "up"}
_CLIP_PROJECTION = {"to_q": "q_proj", "to_k": "k_proj", "to_v": "v_proj", "to_out": "out_proj"}


class Dialect(Enum):
    """A way of spelling LoRA keys. Each value is an example."""

    PEFT = "to_q.lora_A"
    DIFFUSERS = "to_q.lora.down"
    LINEAR_LAYER = "q_proj.lora_linear_layer.down"
    LORA_LAYER = "to_q.lora_layer.down"  # A whole model's state dict had this before PEFT.
    PROCESSOR = "processor.to_q_lora.down"
    # The scripts of April and May 2023 put a whole processor, with four pairs, on each CLIP projection.
    PROCESSOR_PER_PROJECTION = "q_proj.to_q_lora.down"
    FOREIGN = "lora_unet_to_q.lora_down"  # This is any spelling of another tool, which only `reading` can parse.


_DIALECT_OF_INFIX = {
    "lora": Dialect.DIFFUSERS,
    "lora_linear_layer": Dialect.LINEAR_LAYER,
    "lora_layer": Dialect.LORA_LAYER,
}


@dataclass(frozen=True)
class Key:
    """A name, and the particulars of how it was spelled."""

    name: Name
    dialect: Dialect
    prefix: str  # This is all that stood before the layer's path: "unet.", "unet.unet.", "module.", "".
    has_text_model: bool
    suffix: str  # This is a leaked adapter name, such as ".default", or ".weight" after a DoRA magnitude.

    @property
    def is_surplus(self) -> bool:
        return is_surplus(self.name)


def is_surplus(name: Name) -> bool:
    """Return whether this is in one of the three pairs on a CLIP projection that are named for another projection."""
    return is_text_encoder(name.component) and bool(re.search(r"_proj\.to_(q|k|v|out)$", name.module))


def is_text_encoder(component: str) -> bool:
    return component.startswith("text_encoder")


def parse(key: str, component: str | None = None) -> Key | None:
    """Return the parsed key, or None if it is not a LoRA parameter of a known component.

    `component` is used for keys that name none.
    """
    stated, path = _split_prefix(key)
    if (component := stated or component) is None:
        return None
    prefix = key[: len(key) - len(path)]
    has_text_model = path.startswith(TEXT_MODEL)
    path = path.removeprefix(TEXT_MODEL)

    suffix = ""
    if match := _PROCESSOR.fullmatch(path):
        module, dialect = _processor_layer(component, match[1], match[2])
        part = _PART_OF_DIRECTION[match[3]]
    elif match := _DOWN_UP.fullmatch(path):
        module, part, dialect = match[1], _PART_OF_DIRECTION[match[3]], _DIALECT_OF_INFIX[match[2]]
    elif match := _PEFT.fullmatch(path):
        module, part, dialect, suffix = match[1], match[2], Dialect.PEFT, match[3] or ""
    elif match := _DORA.fullmatch(path):
        module, part, dialect, suffix = match[1], MAGNITUDE, Dialect.PEFT, match[2]
    else:
        return None
    return Key(Name(component, module, part), dialect, prefix, has_text_model, suffix)


def parse_all(keys: Collection[str]) -> dict[str, Key]:
    """Return the keys that parse, by their text.

    In a transformer's own state dict, the blocks show that the other layers belong to the transformer too.
    """
    parsed = {text: key for text in keys if (key := parse(text))}
    if not any(key.name.component == "transformer" for key in parsed.values()):
        return parsed
    return {text: key for text in keys if (key := parsed.get(text) or parse(text, "transformer"))}


def spell(name: Name, *, text_model: bool = False) -> str:
    """Return the key in PEFT's spelling under the component's prefix, which every current script loads."""
    return f"{_layer_path(name, text_model)}.{name.part}{'' if name.part == MAGNITUDE else '.weight'}"


def spell_for_diffusers(name: Name, *, text_model: bool = False) -> str:
    """Return the key in diffusers' spelling, with `down` and `up`. A DoRA magnitude keeps PEFT's spelling."""
    if name.part == MAGNITUDE:
        return spell(name, text_model=text_model)
    infix = "lora_linear_layer" if is_text_encoder(name.component) else "lora"
    return f"{_layer_path(name, text_model)}.{infix}.{_DIRECTION_OF_PART[name.part]}.weight"


def spell_for_processor(name: Name, *, text_model: bool = False) -> str | None:
    """Return the key in the spelling of attention processors, or None for what a processor never had.

    That is DoRA, a transformer, and any layer but an attention's projections.
    """
    owner, _, projection = _layer_path(name, text_model).removesuffix(".0").rpartition(".")
    if is_text_encoder(name.component):
        pair_name = next((f"{old}_lora" for old, new in _CLIP_PROJECTION.items() if new == projection), None)
    else:
        is_projection = name.component == "unet" and projection in (*_CLIP_PROJECTION, "add_k_proj", "add_v_proj")
        pair_name = f"processor.{projection}_lora" if is_projection else None
    return (
        f"{owner}.{pair_name}.{_DIRECTION_OF_PART[name.part]}.weight" if pair_name and name.part != MAGNITUDE else None
    )


def _layer_path(name: Name, text_model: bool) -> str:
    return f"{name.component}.{TEXT_MODEL if text_model and name.module.startswith('encoder.') else ''}{name.module}"


def _split_prefix(key: str) -> tuple[str | None, str]:
    """Return the component that a key belongs to, if it tells, and the key without component and wrapper prefixes."""
    component = None
    while match := _COMPONENT.match(key) or _WRAPPER.match(key):
        if match.re is _COMPONENT:
            component = component or match[1]
        key = key[match.end() :]
    if component is None:  # A model's own state dict has no prefix, but its layers give it away.
        roots = {"unet": _UNET_ROOT, "transformer": _TRANSFORMER_ROOT, "text_encoder": _CLIP_ROOT}
        component = next((owner for owner, root in roots.items() if root.match(key)), None)
    return component, key


def _processor_layer(component: str, owner: str, projection: str) -> tuple[str, Dialect]:
    """Return the layer's path and the dialect, for a key in the spelling of attention processors."""
    if not is_text_encoder(component):
        return f"{owner}.{'to_out.0' if projection == 'to_out' else projection}", Dialect.PROCESSOR
    clip_name = _CLIP_PROJECTION.get(projection, projection)
    if not owner.endswith("_proj"):
        return f"{owner}.{clip_name}", Dialect.PROCESSOR
    return owner if owner.endswith(f".{clip_name}") else f"{owner}.{projection}", Dialect.PROCESSOR_PER_PROJECTION


SPELLINGS: Mapping[str, Callable[..., str | None]] = {
    "peft": spell,
    "diffusers": spell_for_diffusers,
    "attn-procs": spell_for_processor,
}
