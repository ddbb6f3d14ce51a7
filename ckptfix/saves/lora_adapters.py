"""The adapters that a LoRA script would add, given its flags."""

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
    return ["text_encoder", "text_encoder_2"] if family in (stock.SDXL, stock.SD3) else ["text_encoder"]


def is_stock(saved: Adapter, family: str) -> bool:
    """The transformers' scripts take any layers, by a flag."""
    texts = [component for component in saved.ranks if is_text_encoder(component)]
    return (
        len(frozenset[int]().union(*saved.ranks.values())) == 1
        and texts in ([], encoders(family))
        and len(saved.ranks) == len(texts) + 1
        and all(set(saved.modules[component]) == set(CLIP_MODULES) for component in texts)
        and (family != stock.PIXART or {*UNET_MODULES, "net.2"} <= set(saved.modules["transformer"]))
        and set(saved.modules.get("unet", UNET_MODULES)) - set(_ADDED) == set(UNET_MODULES)
    )


def wanted(saved: Adapter, choice: Choice, target: Target) -> dict[str, WantedAdapter]:
    script, command = choice.script, target.command
    main = next((component for component in saved.ranks if not is_text_encoder(component)), None)

    def has(option: str) -> bool:
        return option in script.options and option in (command.flags if command else choice.used)

    # A script of one's own needs no flag for that.
    has_flag = command is not None and stock.RSLORA in command.flags
    is_stabilized = has(stock.RSLORA) or (choice.is_custom and (saved.is_stabilized or has_flag))

    def adapter(component: str) -> WantedAdapter:
        own = (
            saved.ranks.get(component if choice.is_custom else main or component)
            or saved.ranks[main or min(saved.ranks)]
        )
        rank = max(own)
        if command:  # Nothing is known of another script's defaults.
            rank = int(command.number("rank", rank if choice.is_custom else script.defaults["rank"]))
        alpha = _alpha(saved, component, rank, choice, target, is_stabilized)
        return WantedAdapter(rank, alpha, has(stock.DORA), _modules(saved, component, choice, target))

    texts = [component for component in saved.ranks if component != main] or encoders(script.family)
    components = [*filter(None, [main]), *(texts if has(stock.TEXT) else ())]
    return {component: adapter(component) for component in components} if saved.ranks else {}


def as_saved(saved: Adapter, choice: Choice, target: Target) -> dict[str, WantedAdapter]:
    """Return the adapter of a script that is not known. If it has several, nothing tells which a flag is for."""
    return wanted(saved, choice, target) if len(saved.ranks) == 1 else {}


def _alpha(saved: Adapter, component: str, rank: int, choice: Choice, target: Target, is_stabilized: bool) -> float:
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
    script, own = choice.script, saved.modules.get(component, ())
    if is_text_encoder(component):
        return (choice.is_custom and own) or CLIP_MODULES
    if choice.is_custom or script.family not in _MODULES:
        return own
    if "lora_layers" not in script.options:
        return (*UNET_MODULES, *(module for module in _ADDED if module in own))
    if target.command is None:
        return own
    flags = target.command.flags
    default = (*_MODULES[script.family], *["proj_mlp"] * (target.command.script == stock.KONTEXT))
    modules = [word.strip() for word in (flags.get("lora_layers") or "").split(",") if word] or default
    blocks = [word.strip() for word in (flags.get("lora_blocks") or "").split(",") if word]
    return tuple(f"transformer_blocks.{block}.{module}" for block in blocks for module in modules) or tuple(modules)
