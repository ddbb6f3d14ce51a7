"""Read the checkpoints of transformers' Trainer, with or without PEFT.

The Trainer loads whatever it finds, and says little about the rest.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckptfix.core.checkpoint import Certainty, Checkpoint, Weight
from ckptfix.core.errors import UnsupportedError
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import (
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
from ckptfix.core.wording import count, listed
from ckptfix.models import old_keys
from ckptfix.models.lora import leaks
from ckptfix.rules import rule
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import lora_adapters, model_files, peft_files, run_names, script_flags
from ckptfix.saves.folder import Folder
from ckptfix.saves.peft_files import CONFIG, FILES, PREFIX
from ckptfix.saves.run_names import Listing
from ckptfix.store import record
from ckptfix.targets.scripts import passed_on
from ckptfix.trainers.interface import Trainer
from ckptfix.trainers.transformers import (
    trainer_optimizer,
    trainer_order,
    trainer_schedule,
    trainer_siblings,
    trainer_weights,
)
from ckptfix.trainers.transformers import trainer_state as files
from ckptfix.trainers.transformers.behavior import BEHAVIOR
from ckptfix.trainers.transformers.trainer_optimizer import ExpectedOptimizer
from ckptfix.trainers.transformers.trainer_state import SCRIPT
from ckptfix.trainers.transformers.trainer_weights import MODEL_CONFIG, WHOLE, SavedWeights

NAME = SCRIPT.layout
_OWN_LOOP = "{} was saved by a script with its own way of loading, which ckptfix can't judge"
_SHARDED = r".*\.distcp|pytorch_model_fsdp.*|zero_to_fp32\.py|.*_(model|optim)_states\.pt"


def read(folder: Folder, target: Target) -> Resume | None:
    """Read a Trainer's checkpoint, or return None if the folder is of another kind."""
    if not _is_trainer_checkpoint(folder, target):
        return None
    checkpoint, saved = _best_reading(folder, target)
    expected = None
    if saved.weights:
        expected = trainer_optimizer.expected(checkpoint, saved, SCRIPT, target, reads_values=folder.reads_values)
    # A numbered RNG state file means 2 or more processes.
    ranks = 2 if files.FIRST_RANDOM_STATE in folder.files else int(files.RANDOM_STATE in folder.files)
    processes = (target.command and target.command.launch.processes) or ranks or checkpoint.processes or 1
    adapter_config = [saved.config_file] if saved.is_adapter else []
    reception = {w: _reception(w, key, saved, target) for w, key in saved.keys.items() if w.key != key}
    loader = Loader(
        choice=Choice(SCRIPT, is_custom=True),
        gate=files.STATE,
        method=Method.BY_MODEL,
        behavior=BEHAVIOR,
        weights={w.name: WantedWeight(w.file, key) for w, key in saved.keys.items() if w.name},
        trained=frozenset(saved.trainable),
        reception=reception | dict.fromkeys(_unconverted(checkpoint, saved, target), Reception.UNCONVERTED),
        required=frozenset([*saved.files, *saved.other_adapters, *saved.other_files, *adapter_config]),
        unread=frozenset([files.ARGUMENTS, *adapter_config]),
        lacking=() if _saved_only_what_it_trains(checkpoint, saved) else saved.lacking,
        shadows=saved.rivals,
        adapters=_adapters(saved, target),
        optimizers=(expected.wanted,) if expected else (),
        precision=files.precision(checkpoint, target),
        progress=_progress(checkpoint, target),
        scaler_file=state.SCALER if target.libraries.at_least("transformers", 4, 49) else None,
        random_state_file=files.FIRST_RANDOM_STATE if processes > 1 else files.RANDOM_STATE,
        assumptions=tuple(_assumptions(checkpoint, saved, expected, target)),
        sources=_sources(checkpoint, saved, expected, target),
        unchecked=tuple(_unchecked(checkpoint, saved, target)),
    )
    return Resume(checkpoint, target, loader, folder.reads_values)


def _best_reading(folder: Folder, target: Target) -> tuple[Checkpoint, SavedWeights]:
    """Read the checkpoint. If it has several adapters, use the one that the optimizer belongs to."""
    readings = []
    for subfolder in trainer_weights.adapter_homes(folder):
        checkpoint, saved = _reading(folder.again(), target, subfolder)
        optimizer = checkpoint.optimizers.get(files.OPTIMIZER)
        if optimizer is None or optimizer.certainty.has_names:
            return checkpoint, saved
        is_foreign = optimizer.certainty is Certainty.UNKNOWN
        readings.append(((is_foreign, trainer_order.unmatched(optimizer, saved.weights)), checkpoint, saved))
    return min(readings, key=lambda reading: reading[0])[1:]


def _reading(folder: Folder, target: Target, subfolder: str) -> tuple[Checkpoint, SavedWeights]:
    """Read the checkpoint, taking the adapter in `subfolder` as the trained one."""
    saved = trainer_weights.read(folder, target, subfolder)
    if not target.setup and _was_wrapped_by_script(folder, saved):
        saved = replace(saved, keys={weight: weight.key for weight in saved.weights})
    arguments = files.arguments_in(folder).get(files.ARGUMENTS, {})
    is_scripts = trainer_order.script_builds_optimizer(target)
    checkpoint = files.read(
        folder,
        saved.kind,
        saved.weights,
        lambda optimizer: trainer_order.with_names(
            optimizer, saved, arguments, use_numbers=folder.reads_values, is_scripts=is_scripts
        ),
    )
    config = {} if saved.config is None else {saved.config_file: saved.config}
    settings = {**checkpoint.settings, **config}
    return replace(checkpoint, adapter=saved.adapter, indexes=saved.indexes, settings=settings), saved


def _is_trainer_checkpoint(folder: Folder, target: Target) -> bool:
    """Return whether the folder is an unsharded checkpoint of the Trainer."""
    if folder.names(_SHARDED):
        return False
    if not target.layout and _is_by_own_loop(folder, target):
        raise UnsupportedError(_OWN_LOOP.format(folder.path))
    has_state = files.OPTIMIZER in folder.files or files.SCHEDULER in folder.files
    is_by_accelerate = bool(folder.names(rf"{state.OPTIMIZERS}|{state.SCHEDULERS}|random_states_\d+\.pkl"))
    if target.layout or (_has_later_files(folder) and (has_state or not is_by_accelerate)):
        return True
    if is_by_accelerate:
        return False
    is_named = folder.path.name.startswith("checkpoint-")
    if files.ARGUMENTS in folder.files:  # `save_model` writes that too, with a model that is only to be loaded.
        return has_state or is_named or MODEL_CONFIG not in folder.files
    if has_state and not (files.SCHEDULER in folder.files and any(name in folder.files for name in WHOLE + FILES)):
        raise UnsupportedError(_OWN_LOOP.format(folder.path))
    if has_state:
        return True
    if not is_named or files.is_in_run(folder.path.parent):
        return is_named
    return _is_by_transformers(folder.again()) and not _may_be_accelerates(folder, target)


def _may_be_accelerates(folder: Folder, target: Target) -> bool:
    """Return whether the script or another save shows that a loop on accelerate has begun this one."""
    others = folder.path.parent.glob(f"checkpoint-*/{state.RANDOM_STATE}")
    return _calls_without_trainer(target, "load_state") or any(others)


def has_its_signs(folder: Folder, target: Target) -> bool:
    """Return whether the folder has a file that speaks for the Trainer, and the script doesn't speak against it."""
    if files.has_its_arguments(folder.again()):
        return True
    return _has_later_files(folder) and not _loads_by_hand(target)


def _has_later_files(folder: Folder) -> bool:
    """Return whether the folder has the Trainer's step or its RNG state, which it writes last."""
    if files.STATE in folder.files and not files.has_its_arguments(folder.again()):
        return files.is_its_state(folder.files[files.STATE])
    return bool(files.STATE in folder.files or folder.names(files.RANDOM_STATES))


def _loads_by_hand(target: Target) -> bool:
    return _calls_without_trainer(target, "load_state_dict")


def _calls_without_trainer(target: Target, function: str) -> bool:
    """Return whether the script's source uses this function, and no Trainer."""
    names = target.script_text.names if target.script_text else frozenset()
    return function in names and not any(re.search("Trainer|TrainingArguments", name) for name in names)


def _is_by_own_loop(folder: Folder, target: Target) -> bool:
    """Return whether a training loop has borrowed the Trainer's names for its files.

    The Trainer writes its arguments before its optimizer, and its RNG state and its step after that.
    """
    has_state = files.OPTIMIZER in folder.files or files.SCHEDULER in folder.files
    if not has_state or target.setup or files.has_its_arguments(folder.again()):
        return False
    if _loads_by_hand(target):
        return True
    others = folder.path.parent.glob(f"checkpoint-*/{files.STATE}")
    return not (_has_later_files(folder) or any(map(files.is_its_state, others)))


def _is_by_transformers(folder: Folder) -> bool:
    """Return whether the folder's configs show that transformers saved it.

    A save that was stopped early has nothing else to show which trainer wrote it.
    """
    with suppress(UnsupportedError):
        model, adapter = (folder.use_json(name) or {} for name in (MODEL_CONFIG, CONFIG))
        return model_files.is_by_transformers(model) or bool(adapter.get("task_type"))
    return False


def _was_wrapped_by_script(folder: Folder, saved: SavedWeights) -> bool:
    """Return whether the hook's record shows that the saved keys, with their prefixes, were the model's own."""
    leaked = {weight.key for weight, key in saved.keys.items() if weight.key != key}
    save_record = record.read(folder.path) if leaked else None
    if save_record is None or not all(record.is_unchanged(save_record, file, folder.files) for file in saved.files):
        return False
    live = (leaks.unnamed(key) for model in save_record.setup.models for key in model.tensors)
    return any(key in leaked or key.removeprefix("module.") in leaked for key in live)


def _reception(weight: Weight, wanted: str, saved: SavedWeights, target: Target) -> Reception:
    """Return what the Trainer does with a weight that is saved under another key than the wanted one."""
    if saved.is_adapter:
        if weight.key.replace(".default.", ".") == wanted and target.libraries.at_least("peft", 0, 21):
            return Reception.OUTDATED  # It is the live model's own key, which is let through.
        return Reception.IGNORED if target.setup else peft_files.reception(weight.key)
    # The Trainer saves and loads the keys of whatever it is given, so a prefix may be that of the script's own wrapper.
    has_prefix = weight.key.endswith(f".{wanted}") and not weight.key.startswith((PREFIX, "text_model."))
    is_wrapped = has_prefix or weight.key.replace("_orig_mod.", "") == wanted
    return Reception.LEAKED if is_wrapped and not target.setup else Reception.IGNORED


def _unconverted(checkpoint: Checkpoint, saved: SavedWeights, target: Target) -> list[Weight]:
    """Return the weights that `from_pretrained` would convert, but the Trainer doesn't."""
    if saved.old.keys:
        old = set(saved.old.keys)
        return [weight for weight in saved.weights if weight.key in old] if saved.old.is_certain else []
    # The optimizer shows fused experts in a model that ckptfix has no table for.
    states = (state for optimizer in checkpoint.optimizers.values() for state in optimizer.state.values())
    is_converted = target.libraries.at_least("transformers", 5) and trainer_order.has_fused_experts(states, saved)
    return [
        weight for weight in saved.weights if is_converted and not saved.has_own_loader and ".experts." in weight.key
    ]


def _saved_only_what_it_trains(checkpoint: Checkpoint, saved: SavedWeights) -> bool:
    """Return whether the optimizer has exactly one slot for each saved trainable weight.

    That is the case when a script leaves its frozen weights out of the file.
    """
    optimizer = checkpoint.optimizers.get(files.OPTIMIZER)
    if optimizer is None or optimizer.certainty is Certainty.UNKNOWN:
        return False
    return len(optimizer.names) == len(saved.trainable)


def _adapters(saved: SavedWeights, target: Target) -> dict[str, WantedAdapter]:
    """Return the LoRA adapter that the script will build, by component.

    The script adds its adapter before the Trainer loads, so the command's rank and alpha win over the saved ones.
    """
    adapter, command, wanted = saved.adapter, target.command, {}
    if adapter is None:
        return {}
    for component, ranks in adapter.ranks.items():
        rank = max(ranks)
        alpha = adapter.alphas.get(component, target.lora_alpha) or rank
        # Where the config's numbers are not those of each layer, `arguments-differ` compares the flags with the config.
        is_built = saved.is_adapter or lora_adapters.has_one_rank_for_all(adapter, target)
        if command and is_built and peft_files.is_uniform(adapter, saved.config or {}):
            rank = int(command.number("lora_r", command.number("rank", 0))) or rank  # Launchers pass a rank of 0.
            if fixed := _alpha_in_source(target):
                alpha = fixed
            elif "lora_alpha" in command.flags:
                alpha = command.number("lora_alpha", alpha) * (max(rank, 0) ** 0.5 if adapter.is_stabilized else 1)
        wanted[component] = WantedAdapter(
            rank, alpha, adapter.is_dora, adapter.modules[component], adapter.is_stabilized
        )
    return wanted


def _alpha_in_source(target: Target) -> float | None:
    """Return the alpha that is written into the script's `LoraConfig`, if nothing else can change the strength."""
    text = target.script_text
    if text is None or target.setup or text.names & {"use_rslora", "alpha_pattern", "scaling"}:
        return None
    fixed = {} if lora_adapters.may_build_otherwise(target) else passed_on.fixed_numbers(passed_on.LORA, target.command)
    return fixed.get("lora_alpha")


def _sources(
    checkpoint: Checkpoint, saved: SavedWeights, expected: ExpectedOptimizer | None, target: Target
) -> dict[Fact, Source]:
    """Return the source of each fact that is known about the target."""
    sources = {Fact.SCHEDULE: trainer_schedule.source(checkpoint, target)}
    if not saved.has_own_loader:
        sources[Fact.KEYS] = Source.FILES  # They are the files that the Trainer itself writes.
    reception = {_reception(weight, key, saved, target) for weight, key in saved.keys.items() if weight.key != key}
    # A script that has the Trainer compile its model hands that model over bare.
    is_only_compiled = all(key in (w.key, w.key.removeprefix("_orig_mod.")) for w, key in saved.keys.items())
    if is_only_compiled and files.is_on(checkpoint, target, "torch_compile"):
        sources[Fact.WRAPPERS] = Source.USER if files.stated_switch(target, "torch_compile") else Source.RUN
    elif Reception.LEAKED not in reception:
        sources[Fact.WRAPPERS] = Source.FILES  # No wrapper that a script could add would give its model these keys.
    if files.stated(target, "lora_alpha") is not None or _alpha_in_source(target):
        sources[Fact.ALPHA] = Source.USER
    elif saved.adapter and saved.adapter.alphas:
        sources[Fact.ALPHA] = Source.RUN
    if expected:
        sources |= {Fact.OPTIMIZER: expected.source, Fact.ORDER: expected.order_source}
        optimizer = checkpoint.optimizers.get(files.OPTIMIZER)
        has_own_groups = optimizer and optimizer.certainty.has_names and expected.order_source is Source.GUESS
        if not (has_own_groups or saved.has_own_loader or saved.other_files):
            sources[Fact.SCRIPT] = Source.FILES  # Nothing in the folder departs from what the Trainer does itself.
    return sources


def _unchecked(checkpoint: Checkpoint, saved: SavedWeights, target: Target) -> Iterator[str]:
    """Yield a sentence for each part of the checkpoint that ckptfix can't check."""
    if saved.has_own_loader:
        yield "a subclass of the Trainer loads these weights in its own way, so their keys are left as they are"
    elif saved.other_files:
        yield f"the Trainer itself doesn't load {listed(saved.other_files)}"
    if saved.lacking and _saved_only_what_it_trains(checkpoint, saved):
        yield f"{count(len(saved.lacking), 'tensor')} of the model were neither trained nor saved"
    if target.setup or saved.is_adapter or saved.has_own_loader:
        return
    if not saved.old.is_certain or (not saved.old.keys and old_keys.is_unknown(saved.config or {}, target.libraries)):
        release = target.libraries.describe("transformers")
        yield f"{release} may save this model under keys that its Trainer doesn't load; `ckptfix verify` tells"


def _progress(checkpoint: Checkpoint, target: Target) -> WantedProgress:
    sibling_state = {} if files.STATE in checkpoint.settings else trainer_siblings.trainer_state(checkpoint)
    fresh, lacks = files.new_state(checkpoint, target, sibling_state), None
    if fresh and files.BEST in fresh:
        lacks = (
            "it keeps the best checkpoint so far, so this one can't be chosen as best, and early stopping counts anew"
        )
    elif checkpoint.settings.get(files.ARGUMENTS, {}).get("metric_for_best_model"):
        lacks = "it names no best checkpoint, so copy yours elsewhere before rotation deletes it"
    return WantedProgress(files.STATE, files.STEP, fresh, lacks=lacks)


def _assumptions(
    checkpoint: Checkpoint, saved: SavedWeights, expected: ExpectedOptimizer | None, target: Target
) -> Iterator[str]:
    """Yield a sentence for each assumption that the verdict rests on."""
    model = "the same adapter" if saved.is_adapter else "the same model"
    yield (
        f"It is resumed by transformers' Trainer, with {model} and arguments, "
        "and the script doesn't compile or wrap the model itself."
    )
    if checkpoint.adapter and target.command and not target.setup:
        unread = [*script_flags.unread_of_adapter(checkpoint, Choice(SCRIPT, is_custom=True), target), "other settings"]
        yield f"The adapter's {listed(unread, 6)} are as before, which only `verify` and `run` can check."
    has_history = any(optimizer.state for optimizer in checkpoint.optimizers.values())
    if expected and expected.wanted.groups and not saved.is_adapter and not has_history:
        yield "Every floating-point tensor is trained; if the script freezes some, resume with `ckptfix run`."


def _saves(run: Path) -> Listing | None:
    """List a run as the Trainer does, which sees only folders that have just a number after `checkpoint-`."""
    if not files.is_in_run(run):
        return None
    checkpoints = tuple(path for path in run_names.numbered(run) if re.fullmatch(r"checkpoint-[0-9]+", path.name))
    return Listing(checkpoints, checkpoints[-1:], (), is_automatic=False)


TRAINER = Trainer(
    "transformers' Trainer",
    (SCRIPT,),
    read,
    rules=rule.in_package("ckptfix.trainers.transformers.rules"),
    marker=files.OPTIMIZER,
    last_file=files.STATE,
    saves=_saves,
    can_set=True,
)
