"""Work out the plain form of a sharded checkpoint: the files that its trainer would have saved in one process."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

from ckptfix.core.checkpoint import Checkpoint, Group, Optimizer, State, Weight
from ckptfix.core.sharding import Caller, Engine, Sharding
from ckptfix.core.target import Libraries
from ckptfix.core.wording import count
from ckptfix.formats import values
from ckptfix.models import decoders
from ckptfix.models.lora import peft_keys
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import model_files
from ckptfix.trainers.sharded import sharded_state, zero
from ckptfix.trainers.transformers import trainer_state

ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_ADAPTER_NAME = re.compile(
    r"\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector|modules_to_save|ia3_l)\.(?!weight$|bias$)([^.]+)"
)


@dataclass
class Plain:
    """The contents of the plain checkpoint that is to be written."""

    gate: str
    weights: list[Weight] = field(default_factory=list)
    saved: dict[str, Any] = field(default_factory=dict)  # This maps each file to the value that `torch.save` writes.
    kept: dict[str, str] = field(default_factory=dict)  # This maps each copied file to its original.
    caveats: list[str] = field(default_factory=list)


def of(checkpoint: Checkpoint, optimizers: Mapping[str, Optimizer], libraries: Libraries) -> Plain:
    """Return the plain form of a sharded checkpoint. `optimizers` are those of its optimizers that are to be kept."""
    sharding = checkpoint.sharding
    assert sharding
    is_trainers = sharding.trainer is Caller.TRANSFORMERS
    plain = Plain(trainer_state.OPTIMIZER if is_trainers else state.OPTIMIZER, saved=dict(sharding.inner))
    components = list(dict.fromkeys(weight.name.component for weight in checkpoint.weights if weight.name))
    for component in components:
        weights = [weight for weight in checkpoint.weights if weight.name and weight.name.component == component]
        plain.weights += placed(checkpoint, sharding, component, weights)
    for file, optimizer in optimizers.items():
        groups = _in_model_order(checkpoint, optimizer, plain)
        if is_trainers and sharding.engine is Engine.ZERO:
            groups = _as_trainer_groups(checkpoint, groups, plain, libraries)
        plain.saved[optimizer_file(sharding, file)] = _by_position(optimizer, groups)

    written = {weight.file for weight in plain.weights}
    stale = rf"{zero.LATEST}|{model_files.BY_ACCELERATE}"
    if ADAPTER in written:
        stale += r"|adapter_model\.\w+"
    shard_folders = tuple({f"{file.partition('/')[0]}/" for file in sharding.files if "/" in file})
    for name in sorted(checkpoint.listing - sharding.files - sharding.empty_files.keys()):
        if not (re.fullmatch(stale, name) or name.startswith(shard_folders)):
            plain.kept[name] = name
    if is_trainers and "rng_state_0.pth" in checkpoint.listing:  # One process looks for it under another name.
        plain.kept.setdefault(trainer_state.RANDOM_STATE, "rng_state_0.pth")
    plain.caveats += _caveats(checkpoint, sharding, written)
    return plain


def optimizer_file(sharding: Sharding, file: str) -> str:
    """Return the name of the plain file for the optimizer that the engine saved in `file`."""
    if sharding.trainer is Caller.TRANSFORMERS:
        return trainer_state.OPTIMIZER
    match = re.match(r"(?:optimizer|pytorch_model)_(\d+)\b", file)
    return state.numbered("optimizer", int(match[1]) if match else 0)


def placed(checkpoint: Checkpoint, sharding: Sharding, component: str, weights: Sequence[Weight]) -> Iterator[Weight]:
    """Yield one component's weights with the files and keys that they have in a plain checkpoint."""
    is_trainers = sharding.trainer is Caller.TRANSFORMERS
    adapter = _adapter(weights) if component == "model" else []
    has_base_weights = any(".base_layer." in weight.key for weight in weights)
    was_saved = any(name.startswith("adapter_") for name in checkpoint.listing)
    if adapter and (is_trainers or was_saved or not has_base_weights):
        yield from adapter
        if is_trainers or not has_base_weights:
            return
    # accelerate refuses a safetensors file that has both keys of a tied weight, and no file says which FSDP tied.
    is_pickled = not is_trainers and (bool(sharding.ties) or _may_be_tied(checkpoint, weights))
    file = f"pytorch_{component}.bin" if is_pickled else f"{component}.safetensors"
    yield from (replace(w, file=file) for w in weights if not (is_trainers and _is_tied_head(checkpoint, w)))


def _is_tied_head(checkpoint: Checkpoint, weight: Weight) -> bool:
    """Return whether this is an `lm_head` that is tied to the embeddings. transformers saves only the embeddings."""
    if weight.key != "lm_head.weight":
        return False
    trained = [name for saved in checkpoint.optimizers.values() for name in saved.state if name in checkpoint.tensors]
    return weight.name not in trained and any(
        values.identical(weight.tensor, checkpoint.tensors[name]) for name in trained
    )


def _adapter(weights: Sequence[Weight]) -> list[Weight]:
    """Return the adapter's weights as PEFT would save them, or none unless this is a PEFT model with one adapter."""
    if not all(sharded_state.plain_key(weight.key).startswith(peft_keys.PREFIX) for weight in weights):
        return []
    named = {weight: match for weight in weights if (match := _ADAPTER_NAME.search(weight.key))}
    if len({match[2] for match in named.values()}) > 1:
        return []
    keys = {w: sharded_state.plain_key(w.key.replace(m[0], f".{m[1]}.default", 1)) for w, m in named.items()}
    return [replace(w, file=ADAPTER, key=keys.get(w, w.key)) for w in weights if w in named or not named]


def _may_be_tied(checkpoint: Checkpoint, weights: Sequence[Weight]) -> bool:
    """Return whether two weights are identical and don't both have optimizer state, which suggests they are tied."""
    alike: dict[tuple[object, ...], list[Weight]] = {}
    for weight in weights:
        if weight.tensor.numel and weight.tensor.dtype.can_be_trained:
            alike.setdefault((weight.tensor.shape, hash(next(weight.tensor.chunks()))), []).append(weight)
    states = {name: moments for saved in checkpoint.optimizers.values() for name, moments in saved.state.items()}
    pairs = (pair for same_start in alike.values() for pair in combinations(same_start, 2))
    return any(not (a.name in states and b.name in states) and values.identical(a.tensor, b.tensor) for a, b in pairs)


def _in_model_order(checkpoint: Checkpoint, optimizer: Optimizer, plain: Plain) -> list[Group]:
    """Return the optimizer's groups with their parameters in the model's order, adding a caveat if any moved.

    An engine may list a group in the order of its own buffers, but a plain optimizer loads by position.
    """
    position = {name: index for index, name in enumerate(checkpoint.tensors)}
    if not position.keys() >= set(optimizer.names):
        return list(optimizer.groups)
    groups = []
    for group in optimizer.groups:
        pairs = sorted(zip(group.names, group.labels, strict=True), key=lambda pair: position[pair[0]])
        groups.append(Group(group.settings, tuple(name for name, _ in pairs), tuple(label for _, label in pairs)))
    if [group.names for group in groups] != [group.names for group in optimizer.groups]:
        plain.caveats.append(
            "the shards list the optimizer's parameters in another order than the model's; they are now in "
            "the model's, which is right unless the script chooses an order of its own"
        )
    return groups


def _as_trainer_groups(checkpoint: Checkpoint, groups: list[Group], plain: Plain, libraries: Libraries) -> list[Group]:
    """Return the groups as the Trainer would make them, and put a scheduler that fits them in `plain` if needed.

    The Trainer makes one group with weight decay and one without. DeepSpeed drops an empty group, or makes its own.
    """
    if len(groups) == 1 and checkpoint.tensors.keys() >= set(groups[0].names):
        (only,) = groups
        labels = dict(zip(only.names, only.labels, strict=True))
        groups = [
            Group(
                only.settings if names else {**only.settings, "weight_decay": 0.0},
                names,
                tuple(labels[name] for name in names),
            )
            for names in decoders.grouped(only.names, checkpoint.tensors, None, libraries)
        ]
        if groups[1].names:
            plain.caveats.append("DeepSpeed's one optimizer group is split into the Trainer's two, by the names")
    saved: State = checkpoint.schedulers.get(trainer_state.SCHEDULER, {})
    doubled = {
        key: value * 2 for key, value in saved.items() if isinstance(value, list) and len(value) == 1 < len(groups)
    }
    if doubled:
        by_group = {key: doubled[key] for key in ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs") if key in doubled}
        plain.saved[trainer_state.SCHEDULER] = {**saved, **by_group}
    elif trainer_state.SCHEDULER not in checkpoint.listing and (step := checkpoint.step) is not None:
        # Without the file, the Trainer would skip the optimizer too.
        plain.saved[trainer_state.SCHEDULER] = {
            "last_epoch": step,
            "_step_count": step + 1,
            "lr_lambdas": [None] * len(groups),
        }
        plain.caveats.append(
            f"{trainer_state.SCHEDULER} is new, at step {step}: the Trainer's own schedule goes on from there"
        )
    return groups


def _by_position(optimizer: Optimizer, groups: Sequence[Group]) -> State:
    """Return the optimizer as torch's own state dict, which has positions in place of names."""
    slots = {name: slot for slot, name in enumerate(name for group in groups for name in group.names)}
    has_labels = any(group.labels for group in groups)
    return {
        "state": {slot: dict(optimizer.state[name]) for name, slot in slots.items() if name in optimizer.state},
        "param_groups": [
            {**group.settings, "params": [slots[name] for name in group.names]}
            | ({"param_names": list(group.labels)} if has_labels else {})
            for group in groups
        ],
    }


def _caveats(checkpoint: Checkpoint, sharding: Sharding, written: set[str]) -> Iterator[str]:
    """Yield a sentence for each thing that the user should know about the plain checkpoint."""
    if sharding.trusts_names:
        yield "nothing confirms that each of ZeRO's files is from the rank that it is named for, so that is assumed"
    # For a Trainer's checkpoint, the check of the plain result reports a missing config.
    if ADAPTER in written and ADAPTER_CONFIG not in checkpoint.listing and sharding.trainer is not Caller.TRANSFORMERS:
        yield f"there is no {ADAPTER_CONFIG}: resuming doesn't need it, but from_pretrained does"
    replaced = ("model.", "pytorch_model.", "adapter_") if ADAPTER in written else ("model.", "pytorch_model.")
    for name in sorted(sharding.empty_files.keys() - written):
        if not name.startswith(replaced):
            yield f"{name} was empty, and is left out; its weights are in {min(written)}"
    if sharding.trainer is Caller.ACCELERATE and checkpoint.schedulers and (sharding.ranks or 1) > 1:
        ranks = count(sharding.ranks or 1, "rank")
        yield (
            f"accelerate advanced the scheduler once for each of {ranks}; "
            "to resume on another number, run `ckptfix set --num-processes N` on the result"
        )
