"""The steps that FSDP and DeepSpeed share: reading optimizers by name, and the trainer's files beside the shards."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptfix.core.behavior import Part, Reaction
from ckptfix.core.checkpoint import Certainty, Checkpoint, File, Name, Optimizer, Weight
from ckptfix.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ckptfix.core.errors import UnsupportedError
from ckptfix.core.file_errors import DamagedFileError
from ckptfix.core.sharding import Caller, Engine, Fault, Sharding
from ckptfix.core.sources import Fact
from ckptfix.core.target import (
    Choice,
    Loader,
    Method,
    Resume,
    Script,
    Target,
    WantedOptimizer,
    WantedProgress,
    WantedWeight,
)
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count
from ckptfix.formats.detect import state_dict
from ckptfix.formats.inert import Global
from ckptfix.formats.torchzip import TorchZip
from ckptfix.models import model_keys
from ckptfix.models.lora import leaks
from ckptfix.models.optimizers import moments
from ckptfix.models.optimizers.decide import SlotOrder
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import model_files, script_flags
from ckptfix.saves.folder import Folder
from ckptfix.targets import choice
from ckptfix.trainers.transformers import trainer_schedule, trainer_state
from ckptfix.trainers.transformers.behavior import BEHAVIOR

# A trainer or a hook may save whole weights in these files beside the shards, for other uses than resuming.
COPIES = r"(adapter_model|pytorch_lora_weights|model|pytorch_model)\.(safetensors|bin)"
_PARTED_COPY = r"(pytorch_)?model-\d+-of-\d+\.(safetensors|bin)"
FLOATS = (FLOAT32, BFLOAT16, FLOAT16)
TRUSTED_NAMES = "Each of ZeRO's files is from the rank that it is named for; nothing in these confirms that."
EVIDENCE = "the names that it records"
_OF_TRAINER = rf"trainer_state\.json|training_args\.bin|{trainer_state.RANDOM_STATES}"
_FOR_DATA = (
    r"collections\.(OrderedDict|Counter|defaultdict)|_codecs\.encode|(builtins|__builtin__)\.(set|slice|dict|list)"
    r"|torch\.(Size|Tensor|device|\w+Storage|storage\.UntypedStorage|b?float\w+|u?int\d+|bool|complex\d+)"
    r"|torch\._utils\._rebuild_(tensor(_v[23])?|parameter)|torch\._tensor\._rebuild_from_type_v2"
    r"|numpy\.(ndarray|dtype|_?core\.multiarray\.(_reconstruct|scalar))"
)


@dataclass
class Notes:
    """The faults, step counts and unusual pickle imports that have been found in an engine's files so far."""

    faults: list[Fault] = field(default_factory=list)
    steps: list[Mapping[str, int]] = field(default_factory=list)
    imports: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def note_imports(self, file: str, names: Iterable[Global], engine_imports: str) -> None:
        """Record what a pickle imports besides plain data types and the names that match `engine_imports`."""
        if foreign := sorted(
            name for name in map(str, names) if not re.fullmatch(f"{_FOR_DATA}|{engine_imports}", name)
        ):
            self.imports[file] = tuple(foreign)

    def saved_value(self, folder: Folder, name: str, engine_imports: str, rank: int | None = None) -> Any:
        """Return the dict that a `torch.save` file holds. If the file can't be used, record a fault and return None."""
        if name not in folder.files:
            self.faults.append(Fault(name, rank=rank))
            return None
        fresh_folder = folder.again()
        fresh_folder.use_all(re.escape(name), lambda value: value)
        file = fresh_folder.used[name]
        if not isinstance(file.content, TorchZip) or not isinstance(file.content.value, dict):
            self.faults.append(Fault(name, file.damage or "holds something other than a state", file.remedy, rank))
            return None
        self.note_imports(name, file.content.globals, engine_imports)
        return file.content.value


def caller_of(folder: Folder, *, has_accelerates_names: bool) -> Caller:
    """Return what called the engine: transformers' Trainer, accelerate or the script itself."""
    if folder.names(_OF_TRAINER):
        return Caller.TRANSFORMERS
    return Caller.ACCELERATE if has_accelerates_names else Caller.SCRIPT


def component(index: int) -> str:
    """Return accelerate's name for the model at this index."""
    return f"model_{index}" if index else "model"


def weights_of(file: str, index: int, tensors: Mapping[str, Tensor]) -> tuple[Weight, ...]:
    """Return the tensors of a state dict as the named weights of the model at this index."""
    names = model_keys.names(component(index), tensors)
    return tuple(Weight(file, key, tensor, names[key]) for key, tensor in tensors.items())


def plain_key(key: str) -> str:
    """Return the key without wrappers' prefixes or the adapter's name.

    PEFT saves weights without their adapter's name, but the optimizer keeps it.
    """
    return leaks.unnamed(leaks.stripped(key))


def optimizer_of(value: Any, weights: Sequence[Weight]) -> Optimizer:
    """Read an optimizer from a state dict that has parameter names where torch's own has positions."""
    try:
        listed = [group["params"] for group in value["param_groups"]]
        states = {str(key): parameter_state for key, parameter_state in value.get("state", {}).items()}
        keys = [key for group in listed for key in group]
        slots = {str(key): slot for slot, key in enumerate(keys)}
        has_names = all(isinstance(key, str) for key in keys)
        groups = [
            {
                **group,
                "params": [slots[str(key)] for key in params],
                **({"param_names": list(params)} if has_names else {}),
            }
            for group, params in zip(value["param_groups"], listed, strict=True)
        ]
        by_slot = {slots.get(key, -1): parameter_state for key, parameter_state in states.items()}
    except (KeyError, TypeError, AttributeError) as error:
        raise DamagedFileError("doesn't hold an optimizer") from error
    saved = state.optimizer({"state": by_slot, "param_groups": groups})
    if not (has_names and weights):
        reason = "the weights can't be read" if has_names else "it was saved by position, without names"
        return saved.named(SlotOrder(Certainty.UNCHECKED, reason))
    by_key = {plain_key(weight.key): weight for weight in weights} | {weight.key: weight for weight in weights}
    owners = [by_key.get(key) or by_key.get(plain_key(key)) for key in keys]
    strays = [
        key
        for key, owner, slot in zip(keys, owners, saved.slots, strict=True)
        if slot.state and (owner is None or moments.shape(slot.state) not in (None, owner.tensor.shape))
    ]
    if strays:
        reason = f"no weight has the name and shape of {count(len(strays), 'state')} in it, such as {strays[0]}"
        return saved.named(SlotOrder(Certainty.UNKNOWN, reason))
    order = tuple((owner and owner.name) or Name("", key, "") for key, owner in zip(keys, owners, strict=True))
    return saved.named(SlotOrder(Certainty.DECIDED, EVIDENCE, order))


def empty_copies(folder: Folder) -> dict[str, int]:
    """Return the number of keys in each weights file that has no tensors, or has empty ones.

    Under ZeRO-3 a parameter is empty until it is gathered, and that is what a plain save writes.
    """
    state_dicts = {name: state_dict(folder.peek(name).content) for name in folder.names(COPIES)}
    return {
        name: len(tensors)
        for name, tensors in state_dicts.items()
        if tensors is not None and (not tensors or any(tensor.shape == (0,) for tensor in tensors.values()))
    }


def copies(folder: Folder) -> dict[str, Mapping[str, Tensor]]:
    """Return the state dict of each file of whole weights beside the shards, reading only its header."""
    state_dicts = {}
    for name in folder.names(f"{COPIES}|{_PARTED_COPY}"):
        with suppress(UnsupportedError):
            if tensors := state_dict(folder.peek(name).content):
                state_dicts[name] = tensors
    return dict(state_dicts)


def are_rounded(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.bool_]:
    """Return where two arrays are equal but for rounding to bf16 or fp16.

    NaN counts as equal, because it has a finding of its own.
    """
    first64, second64 = first.astype(np.float64), second.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return np.asarray(~(np.abs(first64 - second64) > np.abs(first64) * 2**-7 + 2**-24))


def copied_weights(folder: Folder, sharding: Sharding) -> tuple[Weight, ...]:
    """Return the weights from a whole copy beside the shards, for use when those in the shards are lost."""
    for name in folder.names(COPIES):
        if (
            name not in sharding.empty_files
            and "pytorch_lora" not in name
            and (tensors := folder.use(name, state_dict))
        ):
            return weights_of(name, 0, tensors)
    if folder.names(_PARTED_COPY):
        fresh_folder = folder.again()
        model = model_files.read(fresh_folder, component(0), ("model.safetensors", "pytorch_model.bin"))
        is_sound = not any(file.damage for file in fresh_folder.used.values())
        if model and is_sound and all(weight.tensor.shape != (0,) for weight in model.weights):
            return model.weights
    return ()


def resume(
    folder: Folder,
    target: Target,
    script: Script,
    sharding: Sharding,
    *,
    kind: str,
    gate: str,
    weights: tuple[Weight, ...],
    optimizers: Mapping[str, Optimizer],
    step: int | None = None,
) -> Resume:
    """Combine what was read from the shards with the trainer's files beside them.

    `step` is the engine's own count, which is used for a folder that has no other.
    """
    sharding = replace(sharding, empty_files=empty_copies(folder))
    weights = weights or copied_weights(folder, sharding)
    beside = Folder(
        folder.path,
        {name: path for name, path in folder.files.items() if name not in sharding.files},
        folder.reads_values,
    )
    is_lora = any("lora_" in weight.key for weight in weights)
    caller_labels = {Caller.TRANSFORMERS: " from transformers' Trainer", Caller.ACCELERATE: " from accelerate"}
    if is_lora:
        kind += " LoRA"
    kind += f" on {count(sharding.ranks, 'rank')}" if sharding.ranks else " state"
    kind += caller_labels.get(sharding.trainer, "")
    is_trainers = sharding.trainer is Caller.TRANSFORMERS
    is_counted = folder.path.name.startswith("checkpoint-") and sharding.trainer is Caller.ACCELERATE
    if is_trainers:
        checkpoint = trainer_state.read(beside, kind, weights, _unnamed, optimizers)
    else:
        checkpoint = state.read(beside, kind, weights, _unnamed)
    anchors = {name: File(name, None) for name in (*sharding.files, *(weight.file for weight in weights))}
    checkpoint = replace(
        checkpoint,
        step=checkpoint.step if is_counted or is_trainers else step,
        listing=frozenset(folder.files),
        files={**anchors, **folder.used, **beside.used},
        optimizers=optimizers,
        processes=None if sharding.trainer is Caller.SCRIPT else sharding.ranks,
        sharding=sharding,
    )
    file = target.command.script if target.command else choice.UNNAMED
    chosen = Choice(replace(script, file=file, options=frozenset()), is_custom=True)
    places = {weight.name: WantedWeight(weight.file, weight.key) for weight in weights if weight.name}
    trained = frozenset(name for optimizer in optimizers.values() for name in optimizer.state if name in places)
    has_scaler = sharding.trainer is Caller.ACCELERATE and sharding.engine is Engine.FSDP
    loader = Loader(
        choice=chosen,
        gate=gate,
        weights=places,
        trained=trained or frozenset(places),
        is_strict=True,
        required=sharding.files,
        registered=frozenset(checkpoint.custom_objects),
        optimizers=tuple(_wanted(checkpoint, sharding, chosen, target)) if weights else (),
        precision=script_flags.precision(checkpoint, target),
        counts_steps=is_counted,
        scaler_file=state.SCALER if has_scaler else None,
        random_state_file=state.RANDOM_STATE if sharding.trainer is Caller.ACCELERATE else None,
        assumptions=(
            *_assumptions(sharding, target),
            *(script_flags.precision_assumption(checkpoint, target) if has_scaler else ()),
        ),
    )
    if is_trainers:
        loader = replace(
            loader,
            method=Method.BY_MODEL,
            behavior=replace(BEHAVIOR, scheduler=Part(Reaction.STOPS)) if sharding.engine is Engine.ZERO else BEHAVIOR,
            unread=frozenset([trainer_state.ARGUMENTS]),
            precision=trainer_state.precision(checkpoint, target),
            progress=WantedProgress(
                trainer_state.STATE, trainer_state.STEP, trainer_state.new_state(checkpoint, target)
            ),
            scaler_file=state.SCALER if sharding.engine is Engine.FSDP else None,
            sources={Fact.SCHEDULE: trainer_schedule.source(checkpoint, target)},
        )
    return Resume(checkpoint, target, loader, folder.reads_values)


def _unnamed(saved: state.SavedOptimizer) -> Optimizer:
    return saved.named(SlotOrder(Certainty.UNCHECKED, "the engine doesn't load it"))


def _wanted(checkpoint: Checkpoint, sharding: Sharding, chosen: Choice, target: Target) -> Iterator[WantedOptimizer]:
    """Yield the optimizers that the script will load.

    The engine finds each state by its name, so whatever order was saved is the right one.
    """
    is_registered = any(isinstance(value, dict) and "_last_lr" in value for value in checkpoint.custom_objects.values())
    for index, (file, saved) in enumerate(checkpoint.optimizers.items()):
        scheduler = None
        if sharding.trainer is Caller.TRANSFORMERS:
            scheduler = trainer_state.SCHEDULER
        elif sharding.trainer is Caller.ACCELERATE:
            scheduler_file = state.numbered("scheduler", index)
            # torch marks the groups of an optimizer that has a scheduler.
            is_marked = "initial_lr" in saved.groups[0].settings and not (is_registered or checkpoint.schedulers)
            scheduler = scheduler_file if scheduler_file in checkpoint.listing or is_marked else None
        if sharding.has_own_scheduler and scheduler not in checkpoint.listing:
            scheduler = None
        groups = tuple(
            tuple(name for name in group.names if name in checkpoint.tensors or not saved.certainty.has_names)
            for group in saved.groups
        )
        wanted = script_flags.wanted_optimizer(checkpoint, (), chosen, target, file, scheduler)
        yield replace(wanted, kind=saved.kind, groups=() if saved.certainty is Certainty.UNKNOWN else groups)


def _assumptions(sharding: Sharding, target: Target) -> Iterator[str]:
    """Yield a sentence for each assumption that the verdict rests on."""
    engine = sharding.engine.value
    if target.command:
        yield f"{target.command.script} builds the model and optimizer that were saved, under {engine}."
    elif sharding.engine is Engine.ZERO and sharding.ranks:
        ranks = count(sharding.ranks, "rank")
        yield f"It is resumed by {choice.UNNAMED}, under {engine} on {ranks} (to check yours, add -- COMMAND)."
    else:
        yield f"It is resumed by {choice.UNNAMED}, under {engine} (to check yours, add -- COMMAND)."
    if sharding.trusts_names and not sharding.mixes:
        yield TRUSTED_NAMES
    if any(file.endswith(".distcp") for file in sharding.files):
        yield "Each shard of weights is from this save and under its own name; nothing in one tells its step or rank."
