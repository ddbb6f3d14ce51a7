"""transformers' Trainer, with or without PEFT. It loads whatever it finds, and says little about the rest."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ckptfix.checkpoint import Checkpoint, Weight
from ckptfix.errors import UnsupportedError
from ckptfix.identity import decoders
from ckptfix.layouts import accelerate_state as state
from ckptfix.layouts import choice, trainer_order, trainer_weights
from ckptfix.layouts import trainer_state as files
from ckptfix.layouts.folder import Folder
from ckptfix.layouts.layout import Layout
from ckptfix.layouts.peft_adapter import CONFIG, FILES
from ckptfix.layouts.trainer_weights import MODEL_CONFIG, WHOLE, Saved
from ckptfix.lora import leaks
from ckptfix.store import record
from ckptfix.target import (
    Choice,
    Loader,
    Method,
    Reception,
    Resume,
    Target,
    WantedAdapter,
    WantedProgress,
    WantedWeight,
)

NAME = "trainer"
SCRIPT = replace(
    choice.generic(NAME),
    file="transformers' Trainer",
    family=NAME,
    options=frozenset(),
    defaults={"learning_rate": 5e-5, "adam_weight_decay": 0.0},
    spellings={"rank": "lora_r"},
)
_SHARDED = r".*\.distcp|pytorch_model_fsdp.*|zero_to_fp32\.py|.*_(model|optim)_states\.pt"


def read(folder: Folder, target: Target) -> Resume | None:
    if not _is_own(folder, target):
        return None
    saved = trainer_weights.read(folder, target)
    if not target.setup and _was_wrapped_by_script(folder, saved):
        saved = replace(saved, keys={weight: weight.key for weight in saved.weights})
    others = set(folder.names(r"[^.].*\.(safetensors|bin)")) - {*saved.files, *saved.rivals, files.ARGUMENTS}
    checkpoint = files.read(
        folder,
        saved.kind,
        saved.weights,
        lambda own: trainer_order.with_names(own, saved, use_numbers=folder.reads_values, is_whole=not others),
    )
    config = {} if saved.config is None else {saved.config_file: saved.config}
    checkpoint = replace(
        checkpoint, adapter=saved.adapter, indexes=saved.indexes, settings={**checkpoint.settings, **config}
    )
    ranks = 2 if "rng_state_0.pth" in folder.files else int(files.RANDOM_STATE in folder.files)  # 2 or more.
    processes = (target.command and target.command.launch.processes) or ranks or checkpoint.processes or 1
    loader = Loader(
        choice=Choice(SCRIPT, is_custom=True),
        gate=files.STATE,
        method=Method.TRAINER,
        weights={w.name: WantedWeight(w.file, key) for w, key in saved.keys.items() if w.name},
        trained=frozenset(saved.trainable),
        reception={w: _reception(w, key, saved, target) for w, key in saved.keys.items() if w.key != key}
        | dict.fromkeys(_unconverted(checkpoint, saved, target), Reception.UNCONVERTED),
        vital=frozenset([*saved.files, *[saved.config_file] * saved.is_adapter]),
        unread=frozenset([files.ARGUMENTS, *[saved.config_file] * saved.is_adapter]),
        lacking=saved.lacking,
        shadows=saved.rivals,
        adapters=_adapters(saved, target),
        optimizers=(trainer_order.wanted(checkpoint, saved, SCRIPT, target),) if saved.weights else (),
        precision=files.precision(checkpoint, target),
        progress=WantedProgress(files.STATE, files.STEP, files.fresh(checkpoint, target)),
        scaler_file=state.SCALER if target.libraries.at_least("transformers", 4, 49) else None,
        random_state_file=files.FIRST_RANDOM_STATE if processes > 1 else files.RANDOM_STATE,
        assumptions=tuple(_assumptions(checkpoint, saved, target)),
    )
    return Resume(checkpoint, target, loader, folder.reads_values)


def _is_own(folder: Folder, target: Target) -> bool:
    if folder.names(_SHARDED):
        return False
    if target.layout or files.STATE in folder.files or folder.names(files.RANDOM_STATES):
        return True
    if folder.names(rf"{state.OPTIMIZERS}|{state.SCHEDULERS}|random_states_\d+\.pkl"):
        return False
    has_state = files.OPTIMIZER in folder.files or files.SCHEDULER in folder.files
    is_named = folder.path.name.startswith("checkpoint-")
    if files.ARGUMENTS in folder.files:  # `save_model` writes that too, with a model that is only to be loaded.
        return has_state or is_named or MODEL_CONFIG not in folder.files
    if has_state and not (files.SCHEDULER in folder.files and any(name in folder.files for name in WHOLE + FILES)):
        raise UnsupportedError(
            f"{folder.path} was saved by a script with its own way of loading, which ckptfix can't judge"
        )
    if has_state:
        return True
    return is_named and (files.is_in_run(folder.path.parent) or _is_by_transformers(folder.again()))


def _is_by_transformers(folder: Folder) -> bool:
    """A save that was stopped early has nothing else to show whose it is."""
    with suppress(UnsupportedError):
        model, adapter = (folder.use_json(name) or {} for name in (MODEL_CONFIG, CONFIG))
        return bool(("transformers_version" in model and "_class_name" not in model) or adapter.get("task_type"))
    return False


def _was_wrapped_by_script(folder: Folder, saved: Saved) -> bool:
    """The hook's record shows that the saved keys, prefixes and all, were the model's own."""
    leaked = {weight.key for weight, key in saved.keys.items() if weight.key != key}
    own = record.read(folder.path) if leaked else None
    if own is None or not all(record.is_unchanged(own, file, folder.files) for file in saved.files):
        return False
    return any(
        leaks.unnamed(key).removeprefix("module.") in leaked for model in own.setup.models for key in model.tensors
    )


def _reception(weight: Weight, wanted: str, saved: Saved, target: Target) -> Reception:
    if saved.is_adapter and weight.key.replace(".default.", ".") == wanted and target.libraries.at_least("peft", 0, 21):
        return Reception.OUTDATED  # It is the live model's own key, which is let through.
    is_wrapped = re.search(r"\b(_orig_mod|module)\.", weight.key) and target.command and not target.setup
    return Reception.LEAKED if is_wrapped else Reception.IGNORED


def _unconverted(checkpoint: Checkpoint, saved: Saved, target: Target) -> list[Weight]:
    states = (state for own in checkpoint.optimizers.values() for state in own.state.values())
    if target.libraries.at_least("transformers", 5) and trainer_order.has_fused_experts(states, saved):
        return [weight for weight in saved.weights if ".experts." in weight.key]
    if target.libraries.at_least("transformers", 5, 9) and saved.model_type in ("vit", "deit", "beit"):
        return [weight for weight in saved.weights if "encoder.layer." in weight.key]
    return []


def _adapters(saved: Saved, target: Target) -> dict[str, WantedAdapter]:
    """The script adds its adapter before the Trainer loads, so the saved rank and alpha count for nothing."""
    own, command, wanted = saved.adapter, target.command, {}
    for component, ranks in own.ranks.items() if own else ():
        assert own
        rank = int(command.number("lora_r", command.number("rank", max(ranks)))) if command else max(ranks)
        alpha = own.alphas.get(component, target.lora_alpha) or rank
        if command and "lora_alpha" in command.flags:
            alpha = command.number("lora_alpha", alpha) * (max(rank, 0) ** 0.5 if own.is_stabilized else 1)
        wanted[component] = WantedAdapter(rank, alpha, own.is_dora, own.modules[component])
    return wanted


def _assumptions(checkpoint: Checkpoint, saved: Saved, target: Target) -> Iterator[str]:
    model = "the same adapter" if saved.is_adapter else "the same model"
    yield (
        f"It is resumed by transformers' Trainer, with {model} and arguments, "
        "and the script doesn't compile or wrap the model itself."
    )
    if not saved.weights:
        return
    if (
        not saved.is_adapter
        and saved.model_type not in decoders.BY_TYPE
        and target.libraries.at_least("transformers", 5)
    ):
        yield (
            "Its keys are the model's own. transformers 5 saves some models under older names, which its Trainer "
            "then doesn't load; `verify` tells."
        )
    if not saved.is_adapter and not any(own.state for own in checkpoint.optimizers.values()):
        yield "Every floating-point tensor is trained; if the script freezes some, resume with `ckptfix run`."


LAYOUT = Layout("transformers' Trainer", (SCRIPT,), read)
