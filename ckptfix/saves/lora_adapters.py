"""Work out the adapters that a LoRA script would add, given its flags."""

import math

from ckptfix.core.checkpoint import Adapter
from ckptfix.core.target import Choice, Target, WantedAdapter
from ckptfix.models.lora.keys import is_text_encoder
from ckptfix.targets import diffusers_scripts as stock

UNET_MODULES = ("to_q", "to_k", "to_v", "to_out.0")
CLIP_MODULES = ("k_proj", "v_proj", "q_proj", "out_proj")
_ADDED = ("add_k_proj", "add_v_proj")  # SD's script names these too, for the UNets that have them.
_JOINT = tuple(f"attn.{module}" for module in (*UNET_MODULES, *_ADDED, "add_q_proj", "to_add_out"))
FLUX_MODULES = (*_JOINT, "ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2")
_MODULES = {stock.SD: UNET_MODULES, stock.SDXL: UNET_MODULES, stock.FLUX: FLUX_MODULES, stock.SD3: _JOINT}


def encoders(family: str) -> list[str]:
    """Return the text encoders that a script of this family can train."""
    return ["text_encoder", "text_encoder_2"] if family in (stock.SDXL, stock.SD3) else ["text_encoder"]


def is_stock(saved: Adapter, family: str) -> bool:
    """Return whether a stock script of this family could have trained the adapter.

    The scripts for transformers take any layers by a flag, so of the transformers only PixArt's layers are checked.
    """
    text_encoders = [component for component in saved.ranks if is_text_encoder(component)]
    return (
        len(frozenset[int]().union(*saved.ranks.values())) == 1
        and text_encoders in ([], encoders(family))
        and len(saved.ranks) == len(text_encoders) + 1
        and all(set(saved.modules[component]) == set(CLIP_MODULES) for component in text_encoders)
        and (family != stock.PIXART or {*UNET_MODULES, "net.2"} <= set(saved.modules["transformer"]))
        and set(saved.modules.get("unet", UNET_MODULES)) - set(_ADDED) == set(UNET_MODULES)
    )


def wanted(saved: Adapter, choice: Choice, target: Target) -> dict[str, WantedAdapter]:
    """Return the adapter that the script would add to each component."""
    script, command = choice.script, target.command
    main = next((component for component in saved.ranks if not is_text_encoder(component)), None)

    def uses_option(option: str) -> bool:
        return option in script.options and option in (command.flags if command else choice.used)

    # A custom script may use rsLoRA without a flag.
    has_flag = command is not None and stock.RSLORA in command.flags
    is_stabilized = uses_option(stock.RSLORA) or (choice.is_custom and (saved.is_stabilized or has_flag))

    def adapter(component: str) -> WantedAdapter:
        saved_ranks = (
            saved.ranks.get(component if choice.is_custom else main or component)
            or saved.ranks[main or min(saved.ranks)]
        )
        rank = max(saved_ranks)
        if command:  # Nothing is known of another script's defaults.
            rank = int(command.number("rank", rank if choice.is_custom else script.defaults["rank"]))
        alpha = _alpha(saved, component, rank, choice, target, is_stabilized)
        return WantedAdapter(rank, alpha, uses_option(stock.DORA), _modules(saved, component, choice, target))

    text_encoders = [component for component in saved.ranks if component != main] or encoders(script.family)
    components = [*filter(None, [main]), *(text_encoders if uses_option(stock.TEXT) else ())]
    return {component: adapter(component) for component in components} if saved.ranks else {}


def as_saved(saved: Adapter, choice: Choice, target: Target) -> dict[str, WantedAdapter]:
    """Return the adapter of a script that is not known. If it has several, nothing tells which a flag is for."""
    return wanted(saved, choice, target) if len(saved.ranks) == 1 else {}


def _alpha(saved: Adapter, component: str, rank: int, choice: Choice, target: Target, is_stabilized: bool) -> float:
    """Return the alpha that the script would give the adapter of a component."""
    script, command = choice.script, target.command
    recorded = saved.alphas.get(component, target.lora_alpha)
    # Flux's script had alpha = rank until it got a flag for it, whose default is not the rank.
    is_before_flag = script.family == stock.FLUX and not target.libraries.at_least("diffusers", 0, 34)
    default = rank if is_before_flag else script.defaults.get("lora_alpha", rank)
    if command and "lora_alpha" in command.flags:
        default = command.number("lora_alpha", default)
    elif choice.is_custom or (command is None and "lora_alpha" in script.options and not is_before_flag):
        return recorded or (rank if choice.is_custom else default)
    return default * math.sqrt(max(rank, 0)) if is_stabilized else default


def _modules(saved: Adapter, component: str, choice: Choice, target: Target) -> tuple[str, ...]:
    """Return the `target_modules` that the script would give a component's adapter."""
    script, saved_modules = choice.script, saved.modules.get(component, ())
    if is_text_encoder(component):
        return (choice.is_custom and saved_modules) or CLIP_MODULES
    if choice.is_custom or script.family not in _MODULES:
        return saved_modules
    if "lora_layers" not in script.options:
        return (*UNET_MODULES, *(module for module in _ADDED if module in saved_modules))
    if target.command is None:
        return saved_modules
    flags = target.command.flags
    kontext_modules = ["proj_mlp"] if target.command.script == stock.KONTEXT else []
    default = (*_MODULES[script.family], *kontext_modules)
    modules = [word.strip() for word in (flags.get("lora_layers") or "").split(",") if word] or default
    blocks = [word.strip() for word in (flags.get("lora_blocks") or "").split(",") if word]
    return tuple(f"transformer_blocks.{block}.{module}" for block in blocks for module in modules) or tuple(modules)
