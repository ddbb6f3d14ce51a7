"""Work out the adapters that a LoRA script would add, given its flags."""

import ast
import math
import re
from dataclasses import replace

from ckptfix.core.checkpoint import Adapter
from ckptfix.core.target import Choice, LayerChoice, Loader, Target, WantedAdapter
from ckptfix.models import catalog
from ckptfix.models.lora.keys import A, is_text_encoder
from ckptfix.models.lora.targeting import Layers
from ckptfix.targets import diffusers_scripts as stock
from ckptfix.targets.choice import is_own_script
from ckptfix.targets.scripts import flag_values, passed_on, resuming, script_text
from ckptfix.targets.scripts.branches import Branches

UNET_MODULES = ("to_q", "to_k", "to_v", "to_out.0")
CLIP_MODULES = ("k_proj", "v_proj", "q_proj", "out_proj")
_ADDED = ("add_k_proj", "add_v_proj")  # SD's script names these too, for the UNets that have them.
_FLAG_OF_KEYWORD = {"r": "rank", "lora_alpha": "lora_alpha", "use_rslora": stock.RSLORA}
_PRUNING = re.compile(r"(?i)(blocks|layers)(\[|\.pop|\s*=\s*.*ModuleList)|num_\w*layers|from_config|prun|\bdel .*\.")
_OF_PEFT = {stock.DORA: "false", stock.RSLORA: "false", "lora_alpha": "8"}
_BLOCK_FLAGS = {"lora_unet_blocks", "use_blora"}
_MOST_TARGETS = 16  # A longer list would fill the report.


def encoders(family: str) -> list[str]:
    """Return the text encoders that a script of this family can train."""
    return ["text_encoder", "text_encoder_2"] if family in (stock.SDXL, stock.SD3) else ["text_encoder"]


def adapts_every_block(target: Target) -> bool:
    """Return whether the script is known to put its LoRA on all of a UNet's blocks. The advanced one has flags."""
    return target.command is not None and not is_own_script(target) and _BLOCK_FLAGS.isdisjoint(target.command.flags)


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
    is_stabilized &= not (command and command.flags.get(stock.RSLORA) == "false")

    def adapter(component: str) -> WantedAdapter:
        saved_ranks = (
            saved.ranks.get(component if choice.is_custom else main or component)
            or saved.ranks[main or min(saved.ranks)]
        )
        rank = max(saved_ranks)
        if command:  # Nothing is known of another script's defaults.
            rank = int(command.number("rank", rank if choice.is_custom else script.defaults["rank"]))
        alpha = _alpha(saved, component, rank, choice, target, is_stabilized)
        modules = _modules(saved, component, choice, target)
        return WantedAdapter(rank, alpha, uses_option(stock.DORA), modules, is_stabilized)

    text_encoders = [component for component in saved.ranks if component != main] or encoders(script.family)
    components = [*filter(None, [main]), *(text_encoders if uses_option(stock.TEXT) else ())]
    return {component: adapter(component) for component in components} if saved.ranks else {}


def with_passed_flags(choice: Choice, target: Target) -> tuple[Choice, Target]:
    """Give the usual names to the flags that a script of the user's own passes to `LoraConfig` as rank and alpha.

    The numbers that it has there in place of flags count as flags too.
    """
    if not choice.is_custom or target.setup or may_build_otherwise(target):
        return choice, target
    passed = passed_on.keywords_of(passed_on.LORA, target.command)
    usual = {name: passed[key] for key, name in (("r", "rank"), ("lora_alpha", "lora_alpha")) if key in passed}
    # Scripts use 0 or -1 for a number that they work out later.
    usual = {name: flag for name, flag in usual.items() if re.fullmatch(r"[1-9]\d*(\.\d*)?", flag.value)}
    numbers = passed_on.fixed_numbers(passed_on.LORA, target.command)
    fixed = {flag: f"{numbers[key]:g}" for key, flag in _FLAG_OF_KEYWORD.items() if key in numbers}
    fixed |= {name: value for name, value in _left_to_peft(target).items() if name != stock.DORA}
    if switch := passed.get(stock.RSLORA):
        fixed[stock.RSLORA] = "true" if switch.is_on else "false"
    if not ((usual or fixed) and target.command):
        return choice, target
    spellings = {name: flag.spelling[2:] for name, flag in usual.items() if name == "rank" or flag != usual.get("rank")}
    flags = {**target.command.flags, **{name: flag.value for name, flag in usual.items()}, **fixed}
    script = replace(choice.script, spellings=spellings)
    return replace(choice, script=script), replace(target, command=replace(target.command, flags=flags))


def builds_dora(target: Target) -> bool | None:
    """Return whether a script's one `LoraConfig` has `use_dora`, or None if its source doesn't tell."""
    if may_load_config(target):
        return None
    if switch := passed_on.keywords_of(passed_on.LORA, target.command).get(stock.DORA):
        return switch.is_on
    flags = flag_values.of(target.command)
    match [
        keyword.value for call in flags.calls(passed_on.LORA) for keyword in call.keywords if keyword.arg == stock.DORA
    ]:
        case [ast.Constant(bool(constant))] if (
            len(flags.calls(passed_on.LORA)) == 1 and stock.DORA not in flags.assigned
        ):
            return constant
    return False if stock.DORA in _left_to_peft(target) else None


def _left_to_peft(target: Target) -> dict[str, str]:
    """Return PEFT's defaults for the settings that a script's one `LoraConfig` lacks, and that it never mentions."""
    flags, text = flag_values.of(target.command), target.command and script_text.source(target.command)
    match flags.calls(passed_on.LORA):
        case [ast.Call(args=[], keywords=keywords)] if text and all(keyword.arg for keyword in keywords):
            may_rescale = re.search(r"scaling|set_scale|scale_l|set_adapters|alpha_pattern", text)
            return {} if may_rescale else {name: value for name, value in _OF_PEFT.items() if name not in text}
    return {}


def without_unfollowed_alpha(choice: Choice, target: Target) -> Target:
    """Return the target without `--lora_alpha`, unless the script is known to build the resumed adapter with it."""
    if target.command is None or "lora_alpha" in choice.script.spellings or _has_rank_as_alpha(choice, target):
        return target
    if "lora_alpha" in passed_on.fixed_numbers(passed_on.LORA, target.command) and not may_build_otherwise(target):
        return target
    flags = {name: value for name, value in target.command.flags.items() if name != "lora_alpha"}
    return replace(target, command=replace(target.command, flags=flags))


def _has_rank_as_alpha(choice: Choice, target: Target) -> bool:
    passed = passed_on.keywords_of(passed_on.LORA, target.command)
    return "rank" in choice.script.spellings and passed.get("r") == passed.get("lora_alpha")


def may_build_otherwise(target: Target) -> bool:
    """Return whether the resumed adapter may get its rank from elsewhere than the flag: a pattern, or its config."""
    flags = flag_values.of(target.command)
    keywords = (keyword for call in flags.calls(passed_on.LORA) for keyword in call.keywords)
    return any(keyword.arg == "rank_pattern" for keyword in keywords) or may_load_config(target)


def may_load_config(target: Target) -> bool:
    """Return whether the script may build the resumed adapter from its files, and not from its flags."""
    flags = flag_values.of(target.command)
    if any("Peft" in ast.unparse(call.func) for call in flags.calls("from_pretrained")):
        return True
    # These build an adapter from its files, unless the model already has one.
    if not flags.calls("load_adapter|load_lora_adapter"):
        return False
    branches = Branches(flags.nodes, flags.calls("load_state"))
    return any(all(branches.ways_to(call)) for call in flags.calls("get_peft_model|add_adapter"))


def as_saved(saved: Adapter, choice: Choice, target: Target) -> dict[str, WantedAdapter]:
    """Return the adapters of a script that is not known, or none if nothing tells which of them a flag is for."""
    if len(saved.ranks) < 2:
        return wanted(saved, choice, target)
    if not has_one_rank_for_all(saved, target):
        return {}
    target = without_unfollowed_alpha(choice, target)
    alone = (replace(saved, ranks={component: ranks}) for component, ranks in saved.ranks.items())
    return {component: adapter for each in alone for component, adapter in wanted(each, choice, target).items()}


def has_one_rank_for_all(saved: Adapter, target: Target) -> bool:
    """Return whether the saved adapters have one rank, and the script gives every `LoraConfig` the same."""
    given = {
        *passed_on.keywords_of(passed_on.LORA, target.command),
        *passed_on.fixed_numbers(passed_on.LORA, target.command),
    }
    is_read = "r" in given and not (target.setup or may_build_otherwise(target))
    return is_read and len(frozenset[int]().union(*saved.ranks.values())) == 1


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
    saved_modules = saved.modules.get(component, ())
    if is_text_encoder(component):
        return (choice.is_custom and saved_modules) or CLIP_MODULES
    if choice.is_custom:
        return saved_modules
    if choice.script.family in (stock.SD, stock.SDXL):
        return (*UNET_MODULES, *(module for module in _ADDED if module in saved_modules))
    return chosen.default if (chosen := layers_of_command(choice, target)) else saved_modules


def layers_of_command(choice: Choice, target: Target) -> LayerChoice | None:
    """Return the `target_modules` that the command gives its denoiser, and their flag, if they are known."""
    command, text = target.command, target.script_text
    if command is None:
        return None
    is_diffusers = not choice.is_custom or resuming.is_diffusers(command)
    of_script = text.layers if text else stock.layers(command.script, target.libraries) if is_diffusers else None
    flag = of_script.flag if of_script else "lora_layers" if is_diffusers else None
    if typed := _items(command.flags.get(flag or "") or (text.defaults.get(flag or "") if text else None)):
        of_script = LayerChoice(typed, flag)
    elif flag and text and not flag_values.has_only_flags(command, text):
        return None  # The flag may come from a file.
    if of_script and (blocks := _items(command.flags.get("lora_blocks"))):
        narrowed = tuple(f"transformer_blocks.{block}.{layer}" for block in blocks for layer in of_script.default)
        return LayerChoice(narrowed, flag) if is_diffusers else None
    return of_script


def layers(loader: Loader, component: str, target: Target) -> Layers:
    """Return a component's adapted layers, with what is known of its others."""
    adapted = [name.module for name in loader.weights if name.component == component and name.part == A]
    known = catalog.classes().get(loader.transformer or "")
    shapes = target.base.shapes if target.base else {}
    in_base = [
        name.module
        for name, shape in shapes.items()
        if name.component == component and name.part == "weight" and len(shape) > 1
    ]
    # A script of the user's own may take blocks out of the base, and then the adapter doesn't reach the last one.
    depths = catalog.depths_of(adapted).items()
    source = target.command and script_text.source(target.command)
    may_prune = loader.choice.is_custom and (not source or _PRUNING.search(source))
    is_usable = set(adapted) <= set(in_base) and (not may_prune or depths <= catalog.depths_of(in_base).items())
    return Layers(adapted, known.architecture if known else None, in_base if is_usable else ())


def flag_for_saved_layers(loader: Loader, target: Target) -> str | None:
    """Without a command, return the flag that a stock script needs if the saved layers are not its default."""
    defaults = list(filter(None, (stock.layers(file, target.libraries) for file in loader.script.files)))
    if target.command or loader.choice.is_custom or not (defaults and defaults[0].flag):
        return None
    saved = layers(loader, "transformer", target)
    if any(not (saved.left_out(chosen.default) or saved.added(chosen.default)) for chosen in defaults):
        return None
    targets = saved.as_targets()
    return f"--{defaults[0].flag} {','.join(targets)}" if targets and len(targets) <= _MOST_TARGETS else None


def _items(text: str | None) -> tuple[str, ...]:
    return tuple(word.strip() for word in (text or "").split(",") if word.strip())
