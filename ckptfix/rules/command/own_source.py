"""Compare what was saved with what the source of a script of the user's own is certain to build."""

import re
from collections.abc import Iterator

from ckptfix.core.target import Method, Reception, Resume
from ckptfix.core.wording import count, listed
from ckptfix.models.lora.peft_settings import change_of_base
from ckptfix.saves import lora_adapters, peft_files
from ckptfix.targets import choice
from ckptfix.targets.scripts import before_load, optimizer_groups, passed_on, wrapping

_HEADS = {"classifier", "score", "qa_outputs"}  # PEFT adds these by itself, for some task types.
Difference = tuple[str, str]  # This is a message, and the advice on how to undo the difference.


def differences(resume: Resume) -> list[Difference]:
    """Return the differences of the first kind that has any, since one cause may show in several ways."""
    checks = (_of_rank_beside_pattern, _of_registered_and_wrapped, _of_adapter_switch, _of_whole_modules, _of_groups)
    return next(filter(None, (list(check(resume)) for check in (*checks, _of_start, _of_wrappers))), [])


def _of_registered_and_wrapped(resume: Resume) -> Iterator[Difference]:
    """Yield the differences that the script's source shows: fewer registered objects, or an added adapter."""
    checkpoint, command = resume.checkpoint, resume.target.command
    if not choice.is_for_plain_load_state(resume):
        return
    saved, registered = len(checkpoint.custom_objects), before_load.registered(command)
    if registered.left_out_by and saved > registered.least:
        message = f"it has {count(saved, 'registered object')}, and with these flags the script has {registered.least}"
        yield message, f"give {registered.left_out_by} as in the original run"
    if resume.loader.method is Method.ACCELERATE and not _has_adapter(resume) and before_load.adds_adapter(command):
        message = "it was trained without an adapter, and with these flags the script adds one"
        yield message, "resume with the flags of the original run"


def _of_adapter_switch(resume: Resume) -> Iterator[Difference]:
    """Yield a difference if a flag has the script add an adapter where the run had none, or the reverse."""
    checkpoint, target = resume.checkpoint, resume.target
    if target.setup or choice.knows_script(target) or not (switch := before_load.adapter_switch(target.command)):
        return
    advice = f"give {switch.spelling} as in the original run"
    if (checkpoint.adapter or checkpoint.adapter_configs) and not switch.is_on:
        yield "it was trained with an adapter, and with these flags the script adds none", advice
    elif switch.is_on and resume.loader.behavior.runs_loop and checkpoint.weights and not _has_adapter(resume):
        yield "it was trained without an adapter, and with these flags the script adds one", advice


def _of_wrappers(resume: Resume) -> Iterator[Difference]:
    """Yield a difference if a flag has the script compile or wrap its model where the run didn't, or the reverse."""
    checkpoint = resume.checkpoint
    if resume.target.setup or not (choice.is_for_plain_load_state(resume) or checkpoint.is_one_file):
        return
    for prefix, switch in wrapping.switches(resume.target.command):
        # An averaged model has a `module` of its own, which is no leak.
        leaked = (weight for weight in checkpoint.weights if resume.loader.received(weight) is Reception.LEAKED)
        has_prefix = any(re.match(rf"(module\.|_orig_mod\.)?{re.escape(prefix)}", weight.key) for weight in leaked)
        if has_prefix != switch.is_on and resume.loader.method is Method.ACCELERATE:
            saved, built = ("lack", "has") if switch.is_on else ("have", "lacks")
            message = f"its keys {saved} the prefix `{prefix}`, which the script's model {built} with these flags"
            renaming = "" if switch.is_on else ", or take the prefix out with `ckptfix rename-keys`"
            yield message, f"give {switch.spelling} as in the original run{renaming}"


def _has_adapter(resume: Resume) -> bool:
    checkpoint = resume.checkpoint
    is_in_keys = any(re.search(r"base_model\.|prompt_|lora_|adapter", weight.key) for weight in checkpoint.weights)
    return is_in_keys or bool(checkpoint.adapter or checkpoint.adapter_configs)


def _of_rank_beside_pattern(resume: Resume) -> Iterator[Difference]:
    """Yield a difference if a saved layer has a rank that neither the rank's flag nor a `rank_pattern` gives."""
    saved, command = resume.checkpoint.adapter, resume.target.command
    if saved is None or len(saved.ranks) != 1 or resume.target.setup or lora_adapters.may_load_config(resume.target):
        return
    flag, in_pattern = passed_on.keywords_of(passed_on.LORA, command).get("r"), passed_on.pattern_ranks(command)
    others = frozenset[int]().union(*saved.ranks.values()) - (in_pattern or set())
    if flag and in_pattern and len(others) == 1 and flag.value.isdecimal() and int(flag.value) not in {0, *others}:
        message = f"it was trained at rank {min(others)} outside its rank_pattern, and the command has {flag.value}"
        yield message, f"pass {flag.spelling} {min(others)}"


def _of_whole_modules(resume: Resume) -> Iterator[Difference]:
    """Yield a difference if the script's `modules_to_save` are not those of PEFT's saved config."""
    config, target = peft_files.config_of(resume.checkpoint)[1], resume.target
    if target.setup or config.get("peft_type") != "LORA" or lora_adapters.may_load_config(target):
        return
    built, saved = passed_on.modules_to_save(target.command), config.get("modules_to_save") or []
    if built is not None and isinstance(saved, list) and (differing := (built ^ set(map(str, saved))) - _HEADS):
        message = f"the run and the command differ on whether {listed(sorted(differing))} is among modules_to_save"
        yield message, "resume with the flags of the original run"


def _of_start(resume: Resume) -> Iterator[Difference]:
    """Yield a difference if only one of the run and the script starts its adapter in a way that changes the base."""
    saved, target = peft_files.config_of(resume.checkpoint)[1].get("init_lora_weights"), resume.target
    if saved is None or target.setup or lora_adapters.may_load_config(target):
        return
    if (built := passed_on.adapter_start(target.command)) and change_of_base(built) != change_of_base(saved):
        message = f"it was trained with init_lora_weights={saved}, and with {built} the base model's weights differ"
        yield message, "resume with the flags of the original run"


def _of_groups(resume: Resume) -> Iterator[Difference]:
    """Yield a difference if a script of the user's own spells out another number of parameter groups."""
    optimizers, target = list(resume.checkpoint.optimizers.items()), resume.target
    if len(optimizers) != 1 or not choice.is_for_plain_load_state(resume):
        return
    (file, saved), built = optimizers[0], optimizer_groups.count(target.command)
    if built and built != len(saved.groups):
        message = f"{file} has {count(len(saved.groups), 'parameter group')}, and the script makes {built}"
        rebuilding = f"delete {file}, which holds no history, and resume under `ckptfix run`"
        yield message, "resume with the script of the original run" if saved.state else rebuilding
