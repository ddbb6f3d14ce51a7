"""Read the files that transformers' Trainer writes beside the weights, and the arguments that it was given."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptfix.core.checkpoint import Checkpoint, Optimizer, OptimizerKind, State, Weight
from ckptfix.core.errors import UnsupportedError
from ckptfix.core.target import Precision, Target
from ckptfix.formats import jsonfile
from ckptfix.formats.inert import Call
from ckptfix.formats.torchzip import TorchZip
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import step_counts
from ckptfix.saves.folder import Folder
from ckptfix.targets import choice
from ckptfix.targets.scripts.flag_values import TRUE_WORDS

STATE, ARGUMENTS, STEP = "trainer_state.json", "training_args.bin", "global_step"
OPTIMIZER, SCHEDULER, RANDOM_STATE = "optimizer.pt", "scheduler.pt", "rng_state.pth"
# The RNG state files are numbered if there are several processes.
RANDOM_STATES, FIRST_RANDOM_STATE = r"rng_state(_\d+)?\.pth", "rng_state_0.pth"
BATCH, CALLBACKS = "per_device_train_batch_size", "stateful_callbacks"
BEST = "best_model_checkpoint"
OF_BEST = (BEST, "best_metric", "best_global_step")
_OF_ITS_STATE = ("is_world_process_zero", "total_flos", CALLBACKS)
ADAM_ARGUMENTS = ("adam_beta1", "adam_beta2", "adam_epsilon")
SCRIPT = replace(
    choice.generic("trainer"),
    file="transformers' Trainer",
    family="trainer",
    options=frozenset(),
    defaults={"learning_rate": 5e-5, "adam_weight_decay": 0.0},
    spellings={"rank": "lora_r"},
)
_INTERVALS = ("logging_steps", "eval_steps", "save_steps")
# The Trainer's names for the optimizers that ckptfix has no kind for.
_OTHER_OPTIMIZERS = (
    r"(paged_)?(lion|ademamix|rmsprop|adagrad|galore|apollo|(ada)?lomo|grokadamw|schedule_free|stable_adamw)\w*"
    r"|adamw_(torch|apex|anyprecision)\w*"
)


def is_in_run(run: Path) -> bool:
    """Return whether any checkpoint in this run's folder has the Trainer's state or arguments."""
    return any(run.glob(f"checkpoint-*/{ARGUMENTS}")) or any(map(is_its_state, run.glob(f"checkpoint-*/{STATE}")))


def is_its_state(file: Path | None) -> bool:
    """Return whether a trainer_state.json may be the Trainer's. Other loops borrow the name for a few counters."""
    saved = jsonfile.read_or_empty(file)
    return file is not None and not (saved and saved.keys().isdisjoint(_OF_ITS_STATE))


def read(
    folder: Folder, kind: str, weights: tuple[Weight, ...], naming: state.Naming, sharded: Mapping[str, Optimizer] = {}
) -> Checkpoint:
    """Return the checkpoint with these weights and the Trainer's other files.

    `sharded` has the optimizers that an engine saved in place of the Trainer's own file.
    """
    optimizers = {file: naming(saved) for file, saved in folder.use_all(OPTIMIZER, state.optimizer).items()}
    read_rng_state = state.holding("random states", python=tuple, numpy=tuple, cpu=object)
    checkpoint = Checkpoint(
        path=folder.path,
        kind=kind,
        step=None,
        listing=frozenset(folder.files),
        files=folder.used,
        weights=weights,
        optimizers=sharded or optimizers,
        schedulers=folder.use_all(SCHEDULER, state.scheduler),
        scalers=folder.use_all(state.SCALER, state.scaler),
        random_states=folder.use_all(RANDOM_STATES, read_rng_state),
        settings=arguments_in(folder),
    )
    if STATE in folder.files and (saved := folder.use_json(STATE)) is not None:
        checkpoint = replace(checkpoint, settings={**checkpoint.settings, STATE: saved})
    match = re.match(r"checkpoint-([0-9]{1,18})\b", folder.path.name or folder.path.resolve().name)
    arguments = checkpoint.settings.get(ARGUMENTS, {})
    step = step_counts.decide(
        step_counts.count_in(checkpoint.settings.get(STATE, {}), STEP),
        int(match[1]) if match else None,
        step_counts.optimizer_steps(checkpoint),
        step_counts.scheduler_steps(checkpoint),
        is_fp16=state.SCALER in folder.files or arguments.get("fp16") is True,
    )
    return replace(checkpoint, step=step, processes=_processes(folder, arguments))


def _processes(folder: Folder, arguments: State) -> int | None:
    """Return the number of processes that the checkpoint is for, or None if nothing tells.

    `set` changes the RNG state files and not the arguments. If there are too few of those files, the rest may be lost
    or on another machine.
    """
    ranks = len(folder.names(r"rng_state_\d+\.pth"))
    if not ranks and RANDOM_STATE in folder.files:
        return 1
    return max(ranks, step_counts.count_in(arguments, "world_size") or 0) or None


def arguments_in(folder: Folder) -> dict[str, State]:
    """Return the saved arguments that are plain values, under the name of their file, or an empty dict.

    The Trainer never loads this file, so it doesn't matter what its pickle imports.
    """
    with suppress(UnsupportedError):
        file = folder.peek(ARGUMENTS)
        if file.damage and ARGUMENTS in folder.files:
            folder.used[ARGUMENTS] = file
        saved = file.content.value if isinstance(file.content, TorchZip) else None
        if isinstance(saved, Call) and isinstance(saved.state, dict):
            plain = {key: _plain(value) for key, value in saved.state.items() if "_token" not in str(key)}
            launch = getattr(saved.state.get("distributed_state"), "state", None)
            return {
                ARGUMENTS: plain | {"world_size": launch.get("num_processes") if isinstance(launch, dict) else None}
            }
    return {}


def has_its_arguments(folder: Folder) -> bool:
    """Return whether the folder has arguments that may be the Trainer's. A loop of one's own saves argparse's."""
    with suppress(UnsupportedError):
        if ARGUMENTS in folder.files and isinstance(content := folder.peek(ARGUMENTS).content, TorchZip):
            return isinstance(content.value, Call) and "Namespace" not in str(content.value.function)
    return ARGUMENTS in folder.files


def saved_processes(folder: Folder) -> int | None:
    """Return the number of processes in the saved arguments, or None if it is missing or implausible."""
    number = step_counts.count_in(arguments_in(folder.again()).get(ARGUMENTS, {}), "world_size")
    return number if number and number < 1 << 17 else None


def _plain(value: Any) -> Any:
    """Return a saved argument as a plain value, or None if it can't be one."""
    value = value.args[0] if isinstance(value, Call) and len(value.args) == 1 else value  # This unwraps an enum.
    if isinstance(value, dict):  # For a dict such as `lr_scheduler_kwargs`, only its presence matters.
        return bool(value) or None
    return value if isinstance(value, int | float | str) else None


def stated(target: Target, argument: str) -> str | None:
    """Return the command's value for one of the Trainer's arguments, or None if it gives none."""
    return target.command.flags.get(argument) if target.command else None


def stated_optimizer(target: Target) -> str | None:
    """Return the command's `--optim`. A script's own `--optimizer` counts only with one of the Trainer's values."""
    name = stated(target, "optim") or stated(target, "optimizer")
    if name and (optimizer_kind(name) is not OptimizerKind.OTHER or re.fullmatch(_OTHER_OPTIMIZERS, name)):
        return name
    return None


def stated_switch(target: Target, argument: str) -> bool | None:
    """Return whether the command turns a switch on, as `HfArgumentParser` reads it, or None if it doesn't say."""
    if target.command is None or argument not in target.command.flags:
        return None
    return (target.command.flags[argument] or "true").lower() in TRUE_WORDS


def is_on(checkpoint: Checkpoint, target: Target, argument: str) -> bool:
    """Return whether a switch is on in the command, or else was in the saved run."""
    given = stated_switch(target, argument)
    return checkpoint.settings.get(ARGUMENTS, {}).get(argument) is True if given is None else given


def number(checkpoint: Checkpoint, target: Target, argument: str) -> float | None:
    """Return a numeric argument from the command, or else from the saved run."""
    if target.command and stated(target, argument) is not None:
        return target.command.number(argument, 0)
    value = checkpoint.settings.get(ARGUMENTS, {}).get(argument)
    return value if isinstance(value, int | float) and 0 <= value < 2**53 else None


def optimizer_kind(name: str) -> OptimizerKind:
    """Return the kind of optimizer that a value of `optim` names."""
    if re.fullmatch(r"(paged_)?adamw(_bnb)?_(8|32)bit", name):
        return OptimizerKind.ADAMW_8BIT
    kinds: Mapping[str, OptimizerKind] = {
        **dict.fromkeys(("adamw_torch", "adamw_torch_fused"), OptimizerKind.ADAMW),
        "adafactor": OptimizerKind.ADAFACTOR,
        "sgd": OptimizerKind.SGD,
    }
    return kinds.get(name, OptimizerKind.OTHER)


def precision(checkpoint: Checkpoint, target: Target) -> Precision:
    """Return the mixed precision that the run will be resumed with.

    A command without a flag for it says nothing, because most scripts set it in their code.
    """
    command, halves = target.command, (Precision.FP16, Precision.BF16)
    if target.precision and (target.setup or command is None):
        return target.precision
    if target.precision in halves and target.precision and command and command.launch.precision is not target.precision:
        return target.precision  # The user gave it as an option.
    # The Trainer's own arguments outrank the launcher.
    if given := [half for half in halves if stated_switch(target, half.value)]:
        return given[0]
    if saved := [half for half in halves if is_on(checkpoint, target, half.value)]:
        return saved[0]
    if target.precision in halves and target.precision:
        return target.precision
    is_scaled = state.SCALER in checkpoint.listing and stated_switch(target, "fp16") is None
    return Precision.FP16 if is_scaled else Precision.NO


def new_state(checkpoint: Checkpoint, target: Target, sibling: State | None = None) -> State | None:
    """Return all that a new trainer_state.json needs but the step, or None if nothing tells the batch size.

    Its intervals override the arguments, so they must be the run's. `sibling` is another checkpoint's state.
    """
    sibling = sibling or {}
    saved: dict[str, Any] = {
        key: value for key in ("train_batch_size", *_INTERVALS) if (value := step_counts.count_in(sibling, key))
    }
    if batch := number(checkpoint, target, BATCH):
        devices = step_counts.count_in(checkpoint.settings.get(ARGUMENTS, {}), "_n_gpu") or 1
        saved["train_batch_size"] = int(batch) * devices
    if "train_batch_size" not in saved:
        return None
    total = number(checkpoint, target, "max_steps") or step_counts.count_in(sibling, "max_steps") or 0
    for key in _INTERVALS:
        interval = number(checkpoint, target, key) or 0
        if steps := math.ceil(interval if interval >= 1 else interval * total):  # Below 1 it is a share of the run.
            saved[key] = steps
    if target.libraries.at_least("transformers", 4, 41):
        saved[CALLBACKS] = fresh_callbacks(checkpoint)
    return saved | _best_so_far(sibling, checkpoint.step or 0)


def _best_so_far(sibling: State, step: int) -> dict[str, Any]:
    """Return a sibling's record of the best checkpoint, unless that came after this step. Rotation spares only it."""
    best = re.search(r"checkpoint-([0-9]{1,18})$", str(sibling.get(BEST)))
    return {key: sibling[key] for key in OF_BEST if key in sibling} if best and int(best[1]) <= step else {}


def fresh_callbacks(checkpoint: Checkpoint) -> State:
    """Return the `stateful_callbacks` for a new trainer_state.json.

    A save fails on any stateful callback that has no entry. Nothing is restored from an entry that is an empty list.
    """
    arguments = checkpoint.settings.get(ARGUMENTS, {})
    is_restored = arguments.get("restore_callback_states_from_checkpoint") is True
    names = ["TrainerControl"]
    if arguments.get("metric_for_best_model"):
        names.append("EarlyStoppingCallback")
    return {name: [] if is_restored else {"args": {}, "attributes": {}} for name in names}


def differs(saved: object, stated: str | None) -> bool:
    """Return whether a saved argument and a flag's value are both known, and are not the same."""
    if saved is None or stated is None:
        return False
    try:
        return float(str(saved)) != float(stated)
    except ValueError:
        return str(saved) != stated
