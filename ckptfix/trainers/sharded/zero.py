"""Read DeepSpeed ZeRO checkpoints.

Each save has a folder named after its tag, with files for each rank. The file `latest` names the tag to load.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from ckptfix.core.checkpoint import Optimizer, Weight
from ckptfix.core.errors import UnsupportedError
from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.core.sharding import Caller, Engine, Fault, Sharding, Tags
from ckptfix.core.target import Resume, Target
from ckptfix.core.tensor import Tensor
from ckptfix.formats import zero
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import step_counts
from ckptfix.saves.folder import Folder
from ckptfix.targets import choice
from ckptfix.trainers.interface import Trainer
from ckptfix.trainers.sharded import lost_engine, sharded_state, zero_ranks
from ckptfix.trainers.sharded.sharded_state import Notes
from ckptfix.trainers.transformers import trainer_state

T = TypeVar("T")
SCRIPT = choice.generic("deepspeed")
LATEST = "latest"
_STATES = r"(?:([^/]+)/)?[^/.][^/]*_(?:model|optim)_states\.pt"
_BY_ACCELERATE = r"pytorch_model(?:_(\d{1,3}))?"
_OWN_IMPORTS = (
    r"deepspeed\.(runtime\.(fp16\.loss_scaler\.(Dynamic)?LossScaler|zero\.config\.ZeroStageEnum)"
    r"|utils\.tensor_fragment\.fragment_address)|torch\._utils\._rebuild_parameter_with_state"
)


@dataclass
class _Save:
    """The contents of one tag's folder."""

    gate: str = ""
    notes: Notes = field(default_factory=Notes)
    stage: int | None = None
    ranks: int | None = None
    model: zero.ModelStates | None = None
    loss_scale: float | None = None
    weights: tuple[Weight, ...] = ()
    optimizers: dict[str, Optimizer] = field(default_factory=dict)
    evidence: list[zero_ranks.Evidence] = field(default_factory=list)


def read(folder: Folder, target: Target) -> Resume | None:
    """Read a ZeRO checkpoint, or return None if the folder is of another kind."""
    tagged = {name: match[1] or "" for name in folder.files if (match := re.fullmatch(_STATES, name))}
    present = sorted(
        set(tagged.values()), key=lambda tag: [(len(digits), digits) for digits in re.findall(r"\d+", tag)] + [(0, tag)]
    )
    named = _tag_in_latest(folder)
    is_named = re.fullmatch(rf"global_step\d+|{_BY_ACCELERATE}", named or "")
    if not (present or is_named or lost_engine.of(folder, target) is Engine.ZERO):
        return None
    numbers = [int(match[1] or 0) for tag in present or [named] if (match := re.fullmatch(_BY_ACCELERATE, tag or ""))]
    trainer = sharded_state.caller_of(folder, has_accelerates_names=bool(numbers))
    tags: Tags | None
    if trainer is Caller.ACCELERATE:
        expected_tags = [f"pytorch_model_{index}" if index else "pytorch_model" for index in range(max(numbers) + 1)]
        saves = [_read_save(folder, tag, index) for index, tag in enumerate(expected_tags)]
        tags = Tags(
            named, named if named and named in expected_tags else expected_tags[-1], tuple(present), is_used=False
        )
    elif "" in present:  # The path is the folder of a single tag.
        saves, tags = [_read_save(folder, "", 0)], None
    else:
        recorded = folder.again().use_json(trainer_state.STATE) or {}
        save, tags = _choose_tag(folder, named, tuple(present), step_counts.count_in(recorded, trainer_state.STEP))
        saves = [save]
    first = saves[0]
    scaler = first.loss_scale and {**state.UNUSED_SCALER, "scale": first.loss_scale, "_growth_tracker": 1}
    sharding = Sharding(
        Engine.ZERO,
        trainer,
        first.ranks,
        frozenset([*tagged, *folder.names(lost_engine.CONVERTERS)]),
        tuple(fault for save in saves for fault in save.notes.faults),
        tuple(steps for save in saves for steps in save.notes.steps),
        {file: names for save in saves for file, names in save.notes.imports.items()},
        tags=tags,
        zero_stage=first.stage,
        ties={key: owner for save in saves if save.model for key, owner in save.model.ties.items()},
        inner={state.SCALER: scaler} if scaler else {},
        has_own_scheduler=bool(first.model and first.model.scheduler is not None),
        mixes=tuple(evidence.mix for save in saves for evidence in save.evidence if evidence.mix),
        trusts_names=any(
            save.evidence and not any(evidence.is_confirmed for evidence in save.evidence) for save in saves
        ),
    )
    return sharded_state.resume(
        folder,
        target,
        SCRIPT,
        sharding,
        kind=f"ZeRO-{first.stage}" if first.stage else "ZeRO",
        gate=LATEST if tags and tags.is_used else first.gate,
        weights=tuple(w for save in saves for w in save.weights) if all(save.weights for save in saves) else (),
        optimizers={file: optimizer for save in saves for file, optimizer in save.optimizers.items()},
        step=first.model.step if first.model else None,
    )


def _tag_in_latest(folder: Folder) -> str | None:
    """Return the tag in `latest`, or None if there is no such file.

    It is read as DeepSpeed reads it, so a byte order mark is part of the tag.
    """
    path = folder.files.get(LATEST)
    if path is None or not path.is_file():
        return None
    with path.open("rb") as stream:
        return stream.read(256).decode(errors="replace").strip()


def _choose_tag(folder: Folder, named: str | None, present: tuple[str, ...], step: int | None) -> tuple[_Save, Tags]:
    """Choose the tag to judge, and return its save with a description of all the tags.

    `step` comes from the trainer's own files, which belong to only one tag.
    """
    step_tag = f"global_step{step}"
    if step_tag in present or len(present) < 2:
        if step_tag in present:
            tag = step_tag
        elif present:
            tag = present[0]
        else:
            tag = named or (step_tag if step else "global_stepN")
        return _read_save(folder, tag, 0), Tags(named, tag, present)
    named_save = _read_save(folder, named, 0) if named and named in present else None
    later = present[present.index(named) + 1 :] if named_save and not named_save.notes.faults else present
    others = ((tag, _read_save(folder, tag, 0)) for tag in reversed(later) if tag != named)
    sound = next(((tag, save) for tag, save in others if not save.notes.faults), None)
    if named_save and named and not (named_save.notes.faults and sound):
        is_newer = sound and sound[1].model and named_save.model and sound[1].model.step > named_save.model.step
        return named_save, Tags(named, named, present, newer=sound[0] if sound and is_newer else None)
    tag, save = sound or (present[-1], _read_save(folder, present[-1], 0))
    return save, Tags(
        named, tag, present, is_certain=False, passed_over=named_save.notes.faults[0] if named_save else None
    )


def _read_save(folder: Folder, tag: str, index: int) -> _Save:
    """Read and join the ranks' files under one tag, noting each fault. `index` is the number of the model."""
    save, tag_folder = _Save(), f"{tag}/" if tag else ""
    names = [name[len(tag_folder) :] for name in folder.names(rf"{re.escape(tag_folder)}[^/]*_states\.pt")]
    if not names:
        save.gate = tag_folder
        save.notes.faults.append(Fault(tag_folder))
        return save
    if any(re.search(r"mp_rank_(?!00_)|^layer_|expp?_rank|expert", name) for name in names):
        raise UnsupportedError(f"{folder.path} is of a model that is split by layers, tensors or experts")

    def load(name: str, rank: int | None, interpret: Callable[[Mapping[str, Any]], T]) -> T | None:
        value = save.notes.saved_value(folder, name, _OWN_IMPORTS, rank)
        return None if value is None else _attempt(folder, save, name, lambda: interpret(value))

    prefix = "bf16_" if any(name.startswith("bf16_") for name in names) else ""
    seen = sorted(int(match[1]) for name in names if (match := re.match(r"(?:bf16_)?zero_pp_rank_(\d{1,6})_", name)))
    models: dict[int, zero.ModelStates | None] = {}
    parts: dict[int, zero.Partition | None] = {}

    def part_file(rank: int) -> str:
        return f"{tag_folder}{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"

    def model_file(rank: int) -> str:
        rank_prefix = f"zero_pp_rank_{rank}_" if is_split else ""
        return f"{tag_folder}{rank_prefix}mp_rank_00_model_states.pt"

    # Read one partition and the first model file, which tell the stage and the number of ranks.
    if ranks_present := [rank for rank in seen if part_file(rank) in folder.files]:
        parts[ranks_present[0]] = load(part_file(ranks_present[0]), ranks_present[0], zero.partition)
    sample = next(iter(parts.values()), None)
    is_split = sample.stage == 3 if sample else any(re.match(r"zero_pp.*model_states", name) for name in names)
    models[0] = save.model = load(model_file(0), 0 if is_split else None, zero.model_states)
    save.gate, save.stage = model_file(0), sample.stage if sample else 3 if is_split else None
    save.ranks = save.model.ranks if save.model else sample.ranks if sample else seen[-1] + 1 if seen else None
    if sample and save.model and sample.ranks != save.model.ranks:
        save.notes.faults.append(Fault(part_file(ranks_present[0]), _of_other_run(sample.ranks, save.model.ranks)))
        parts[ranks_present[0]] = None
    # Read the other ranks' files.
    for rank in range(save.ranks or 0):
        if rank not in parts:
            parts[rank] = load(part_file(rank), rank, zero.partition)
            if (part := parts[rank]) and part.ranks != save.ranks:
                save.notes.faults.append(Fault(part_file(rank), _of_other_run(part.ranks, save.ranks), rank=rank))
                parts[rank] = None
        if rank and is_split:
            models[rank] = load(model_file(rank), rank, zero.model_states)
    save.notes.steps += [
        {model_file(rank): model.step for rank, model in models.items() if model},
        {part_file(rank): part.step for rank, part in sorted(parts.items()) if part and part.step is not None},
    ]
    sound = [part for rank in range(save.ranks or 0) if (part := parts[rank])]
    whole_models = [model for model in models.values() if model]
    if save.model and len(sound) == save.ranks:
        _attempt(folder, save, save.gate, lambda: _join(save, whole_models, sound, index, part_file(0)))
    # Check that each file is from the rank that it is named for.
    if (save.ranks or 0) > 1:
        ranked = {part_file(rank): rank for rank, part in parts.items() if part}
        ranked |= {model_file(rank): rank for rank, model in models.items() if model and is_split}
        save.evidence.append(zero_ranks.of_names(folder, ranked))
        if save.model and save.optimizers and folder.reads_values and not save.evidence[0].mix:
            files = [part_file(rank) for rank in range(len(sound))]
            save.evidence.append(zero_ranks.of_numbers(folder, save.model, save.gate, sound, files))
    # Below stage 3, one file has all the weights, as the model held them.
    if save.model and not (is_split or save.weights):
        save.weights = sharded_state.weights_of(save.gate, index, save.model.module)
    return save


def _of_other_run(ranks: int, wanted: int | None) -> str:
    return f"is from a run on {ranks} ranks, and the rest from one on {wanted}"


def _attempt(folder: Folder, save: _Save, file: str, interpret: Callable[[], T]) -> T | None:
    """Return the result of `interpret`. If it finds damage, record a fault for the file and return None."""
    try:
        return interpret()
    except DamagedFileError as error:
        save.notes.faults.append(Fault(file, str(error)))
        return None
    except UnknownFormatError as error:
        raise UnsupportedError(f"{folder.path / file} {error}, which ckptfix can't judge") from error


def _join(save: _Save, models: list[zero.ModelStates], parts: list[zero.Partition], index: int, file: str) -> None:
    """Join the ranks' partitions into whole weights and one optimizer, and store them in `save`."""
    model = models[0]
    if not zero.fits(model.vectors, parts):
        raise DamagedFileError("lists parameters that the ranks' partitions don't add up to: one is from another run")
    split: dict[str, Tensor] = zero.weights(model.vectors, parts)
    if parts[0].stage == 3 and model.frozen:
        if len(models) < len(parts):
            return
        split |= zero.frozen(models)
    split |= {key: split[owner] for key, owner in model.ties.items() if owner in split}
    tensors = {key: tensor for key, tensor in {**model.module, **split}.items() if key in split or tensor.shape != (0,)}
    save.weights, save.loss_scale = sharded_state.weights_of(save.gate, index, tensors), parts[0].loss_scale
    value = zero.optimizer(model.vectors, parts)
    optimizer = sharded_state.optimizer_of(_as_torch_adam(value), save.weights)
    save.optimizers[file] = replace(optimizer, evidence="the names in its model states")


def _as_torch_adam(value: dict[str, Any]) -> dict[str, Any]:
    """Give the state dict of a DeepSpeed Adam the form of torch's, in place, and return it.

    DeepSpeed's Adams keep the same moments as torch's, with fewer settings, and may count steps by group.
    """
    for group in value["param_groups"]:
        states = [value["state"][key] for key in group["params"] if key in value["state"]]
        if group.get("bias_correction") is True and all(
            {"exp_avg", "exp_avg_sq"} <= adam_state.keys() for adam_state in states
        ):
            group.setdefault("amsgrad", False)
            for adam_state in states if "step" in group else ():
                adam_state.setdefault("step", group["step"])
    return value


TRAINER = Trainer("DeepSpeed's shards", (SCRIPT,), read)
