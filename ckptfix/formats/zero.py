"""Whole tensors from the files of DeepSpeed's ZeRO, in which each rank holds a part of a few flat vectors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.core.tensor import InMemory, Tensor
from ckptfix.formats import joined, rebuilding, values
from ckptfix.formats.dcp_index import size_of
from ckptfix.formats.inert import Call, Global
from ckptfix.formats.joined import Shape

_WITH_ATTRIBUTES = Global("torch._tensor", "_rebuild_from_type_v2")
_MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError)
Vector = Mapping[str, Shape]  # This lists the parameters that lie in one flat vector, in order.


@dataclass(frozen=True)
class ModelStates:
    """The content of one rank's model states file."""

    module: Mapping[str, Tensor]  # Under ZeRO-3, the parameters in it are empty.
    vectors: tuple[Vector, ...]
    frozen: Mapping[str, tuple[Shape, Tensor]]  # Each frozen parameter has its full shape and this rank's part.
    ties: Mapping[str, str]
    ranks: int
    step: int
    scheduler: Any


@dataclass(frozen=True)
class Partition:
    """The part of each flat vector, and of the optimizer's state for it, that one rank holds."""

    stage: int
    ranks: int
    weights: tuple[Tensor, ...]  # These are in fp32.
    states: tuple[Mapping[str, Any], ...]
    groups: tuple[Mapping[str, Any], ...]  # These are the optimizer's groups, whose `params` are indices of vectors.
    gaps: Sequence[Sequence[int]] | None  # This is the padding after each parameter of each vector.
    loss_scale: float | None  # This is None unless the loss scale is dynamic.

    @property
    def step(self) -> int | None:
        """Return the highest valid step in the optimizer's states and groups, or None if there is none."""
        numbers = (values.number(entries.get("step")) for entries in (*self.states, *self.groups))
        return max((int(n) for n in numbers if n is not None and 0 <= n < 2**53), default=None)


@dataclass(frozen=True)
class Share:
    """The range of one parameter that a rank holds."""

    key: str
    start: int  # This is the range's offset in the flattened parameter.
    size: int
    vector: int
    place: int  # This is the range's offset in the rank's part of that vector.


def model_states(saved: Mapping[str, Any]) -> ModelStates:
    """Return the model states in an unpickled file. Raise an error if they are malformed or of an unsupported kind."""
    try:
        if saved["mp_world_size"] != 1 or saved.get("num_experts") or saved["module"] is None:
            raise UnknownFormatError("is of a model that is split by layers, tensors or experts")
        if saved.get("optimizer") is not None or not saved.get("param_shapes"):
            raise UnknownFormatError("is of a run without ZeRO")
        fragments = saved.get("frozen_param_fragments") or {}
        return ModelStates(
            {
                _checked_text(key): _tensor(value)
                for key, value in saved["module"].items()
                if isinstance(value, Tensor | Call)
            },
            tuple(
                {_checked_text(key): size_of(size) for key, size in vector.items()} for vector in saved["param_shapes"]
            ),
            {key: (size_of(saved["frozen_param_shapes"][key]), _tensor(part)) for key, part in fragments.items()},
            {_checked_text(key): _checked_text(owner) for key, owner in dict(saved.get("shared_params") or {}).items()},
            _checked_int(saved["dp_world_size"], 1, 1 << 17),
            _checked_int(saved["global_steps"], 0, 1 << 53),
            saved.get("lr_scheduler"),
        )
    except _MALFORMED as error:
        raise DamagedFileError("doesn't hold DeepSpeed's model states") from error


def partition(saved: Mapping[str, Any]) -> Partition:
    """Return the partition in an unpickled optimizer file. Raise an error if it is malformed or unsupported."""
    try:
        zero_state = saved["optimizer_state_dict"]
        stage = zero_state.get("zero_stage", 1)  # The bf16 optimizer's files are laid out as ZeRO-1's.
        stage = _checked_int(stage.args[0] if isinstance(stage, Call) else stage, 0, 4)
        flat = zero_state["fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"]
        optimizer = zero_state["optimizer_state_dict" if stage == 3 else "base_optimizer_state"]
        if isinstance(optimizer, list) or any(vector is None or not _tensor(vector).shape for vector in flat):
            raise UnknownFormatError("is an elastic checkpoint, or one that was offloaded to NVMe")
        ranks, scaler = zero_state["partition_count"], zero_state.get("loss_scaler")
        is_dynamic = zero_state.get("dynamic_loss_scale") and isinstance(scaler, Call)
        states = (optimizer["state"].get(index, {}) for index in range(len(flat)))
        gaps = zero_state.get("param_alignment_paddings")
        return Partition(
            stage,
            _checked_int(max(ranks) if isinstance(ranks, list) else ranks, 1, 1 << 17),
            tuple(map(_tensor, flat)),
            tuple({key: _tensor(x) if isinstance(x, Call) else x for key, x in state.items()} for state in states),
            tuple({**group, "params": size_of(group["params"])} for group in optimizer["param_groups"]),
            gaps and [[_checked_int(gap, 0, 1 << 32) for gap in vector] for vector in gaps],
            values.number(scaler.state["cur_scale"]) if is_dynamic else None,
        )
    except _MALFORMED as error:
        raise DamagedFileError("doesn't hold a partition of ZeRO's optimizer") from error


def fits(vectors: Sequence[Vector], parts: Sequence[Partition]) -> bool:
    """Return whether the ranks' parts add up to these vectors."""
    first = parts[0]
    if any(len(part.weights) != len(vectors) or part.stage != first.stage for part in parts):
        return False
    if sorted(index for group in first.groups for index in group["params"]) != list(range(len(vectors))):
        return False
    if first.gaps and [len(gaps) for gaps in first.gaps] != [len(vector) for vector in vectors]:
        return False
    for index, vector in enumerate(vectors):
        sizes, wanted = [part.weights[index].numel for part in parts], _starts(vector, parts, index)[-1]
        if first.stage == 3 and set(sizes) != {wanted}:
            return False
        # Only the last ranks' parts are shorter, by the padding that makes the vector divide evenly.
        if first.stage < 3 and (not 0 <= sum(sizes) - wanted < 2 * len(parts) or sizes != sorted(sizes, reverse=True)):
            return False
        for part, size in zip(parts, sizes, strict=True):
            flats = [value for value in part.states[index].values() if isinstance(value, Tensor) and value.shape]
            if part.states[index].keys() != first.states[index].keys() or any(len(flat.shape) > 1 for flat in flats):
                return False
            if any(flat.numel < size for flat in flats):
                raise UnknownFormatError("holds an optimizer whose state is not one number for each weight")
    return True


def weights(vectors: Sequence[Vector], parts: Sequence[Partition]) -> dict[str, Tensor]:
    """Return each parameter's whole fp32 tensor by its key, joined from the ranks' parts."""
    return {
        key: tensor
        for index, vector in enumerate(vectors)
        for key, tensor in _split(vector, parts, index, [part.weights[index] for part in parts]).items()
    }


def optimizer(vectors: Sequence[Vector], parts: Sequence[Partition]) -> dict[str, Any]:
    """Return the whole optimizer's state dict, with parameter names in place of positions."""
    state: dict[str, dict[str, Any]] = {}
    for index, vector in enumerate(vectors):
        for entry, value in parts[0].states[index].items():
            if isinstance(value, Tensor) and value.shape:
                flats = [joined.stretch(part.states[index][entry], 0, part.weights[index].numel) for part in parts]
                by_parameter: Mapping[str, Any] = _split(vector, parts, index, flats)
            else:
                # Each parameter gets a copy of the step. torch adds to it in place, so a shared one would overcount.
                by_parameter = {key: _copy(value) for key in vector}
            for key, item in by_parameter.items():
                state.setdefault(key, {})[entry] = item
    groups = [
        {**group, "params": [key for index in group["params"] for key in vectors[index]]} for group in parts[0].groups
    ]
    return {"state": state, "param_groups": groups}


def frozen(models: Sequence[ModelStates]) -> dict[str, Tensor]:
    """Return each frozen parameter's whole tensor by its key.

    ZeRO-3 splits frozen parameters too, and keeps the parts in each rank's model states.
    """
    tensors = {}
    for key, (shape, first) in models[0].frozen.items():
        parts, remaining = [], math.prod(shape)
        for model in models:
            part = model.frozen.get(key, (shape, None))[1]
            if part is None or len(part.shape) != 1 or part.dtype != first.dtype:
                break
            parts.append(joined.stretch(part, 0, remaining))
            remaining -= parts[-1].numel
        if remaining:
            raise DamagedFileError(f"and the other ranks' files don't add up to {key}")
        tensors[key] = joined.end_to_end(first.dtype, shape, parts)
    return tensors


def shares(vectors: Sequence[Vector], parts: Sequence[Partition]) -> list[list[Share]]:
    """Return, for each rank, the ranges of parameters that it holds."""
    by_rank: list[list[Share]] = [[] for _ in parts]
    for index, vector in enumerate(vectors):
        rank_starts = [0, *accumulate(part.weights[index].numel for part in parts)]
        for (key, shape), start in zip(vector.items(), _starts(vector, parts, index), strict=False):
            size = math.prod(shape)
            size_per_rank = -(-size // len(parts))
            for rank, rank_shares in enumerate(by_rank):
                if parts[0].stage == 3:
                    first, stop, place = rank * size_per_rank, (rank + 1) * size_per_rank, start
                else:
                    first, stop = max(rank_starts[rank] - start, 0), rank_starts[rank + 1] - start
                    place = max(start - rank_starts[rank], 0)
                if first < min(stop, size):
                    rank_shares.append(Share(key, first, min(stop, size) - first, index, place))
    return by_rank


def _starts(vector: Vector, parts: Sequence[Partition], index: int) -> list[int]:
    """Return the offset at which each parameter starts, followed by the total length.

    ZeRO-3 splits each parameter among the ranks, so the offsets are within one rank's part. Earlier stages split the
    whole vector wherever the boundaries fall, so the offsets are within the whole vector.
    """
    sizes = [math.prod(shape) for shape in vector.values()]
    if parts[0].stage == 3:
        return [0, *accumulate(-(-size // len(parts)) for size in sizes)]
    gaps = parts[0].gaps[index] if parts[0].gaps else [0] * len(sizes)
    return [0, *accumulate(size + gap for size, gap in zip(sizes, gaps, strict=True))]


def _split(vector: Vector, parts: Sequence[Partition], index: int, flats: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return each parameter of one vector as a whole tensor, given each rank's part of the vector in `flats`."""
    tensors, rank_starts = {}, [0, *accumulate(flat.numel for flat in flats)]
    for (key, shape), start in zip(vector.items(), _starts(vector, parts, index), strict=False):
        size, pieces = math.prod(shape), []
        size_per_rank = -(-size // len(flats))
        for rank, flat in enumerate(flats):
            if parts[0].stage == 3:
                pieces.append(joined.stretch(flat, start, start + min(size_per_rank, size - rank * size_per_rank)))
            else:
                pieces.append(joined.stretch(flat, max(start - rank_starts[rank], 0), start + size - rank_starts[rank]))
        tensors[key] = joined.end_to_end(flats[0].dtype, shape, [piece for piece in pieces if piece.numel])
    return tensors


def _copy(value: Any) -> Any:
    return Tensor.dense(value.dtype, (), InMemory(b"".join(value.chunks()))) if isinstance(value, Tensor) else value


def _tensor(value: Any) -> Tensor:
    """Return a saved value as a plain tensor, or raise UnknownFormatError if it is of another kind.

    DeepSpeed sets attributes on its tensors, which are then pickled through a different call.
    """
    if isinstance(value, Call) and value.function == _WITH_ATTRIBUTES:
        value = rebuilding.Rebuilder(lambda *_: InMemory(b"")).tensor(Call(value.args[0], value.args[2]))
    elif isinstance(value, Call) and value.function == Global("torch._utils", "_rebuild_parameter_with_state"):
        value = value.args[0]
    if not isinstance(value, Tensor):
        raise UnknownFormatError("holds tensors of a special kind, such as quantized ones")
    return value


def _checked_text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _checked_int(value: Any, lowest: int, limit: int) -> int:
    if type(value) is not int or not lowest <= value < limit:
        raise ValueError
    return value
