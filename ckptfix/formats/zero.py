"""The files of DeepSpeed's ZeRO, in which each rank holds a part of a few flat vectors, to whole tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.core.tensor import Held, Tensor
from ckptfix.formats import joined, rebuilding, values
from ckptfix.formats.dcp_index import size_of
from ckptfix.formats.inert import Call, Global
from ckptfix.formats.joined import Shape

_WITH_ATTRIBUTES = Global("torch._tensor", "_rebuild_from_type_v2")
_MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError)
Vector = Mapping[str, Shape]  # The parameters that lie in one flat vector, in order.


@dataclass(frozen=True)
class ModelStates:
    module: Mapping[str, Tensor]  # Under ZeRO-3, the parameters in it are empty.
    vectors: tuple[Vector, ...]
    frozen: Mapping[str, tuple[Shape, Tensor]]  # With this rank's part of each.
    ties: Mapping[str, str]
    ranks: int
    step: int
    scheduler: Any


@dataclass(frozen=True)
class Partition:
    """What one rank holds of each vector."""

    stage: int
    ranks: int
    weights: tuple[Tensor, ...]  # In fp32.
    states: tuple[Mapping[str, Any], ...]
    groups: tuple[Mapping[str, Any], ...]  # The optimizer's, whose `params` are the vectors' numbers.
    gaps: Sequence[Sequence[int]] | None  # After each parameter of each vector.
    loss_scale: float | None  # None unless it is dynamic.

    @property
    def step(self) -> int | None:
        numbers = (values.number(own.get("step")) for own in (*self.states, *self.groups))
        return max((int(n) for n in numbers if n is not None and 0 <= n < 2**53), default=None)


@dataclass(frozen=True)
class Share:
    """The stretch of one parameter that a rank holds."""

    key: str
    start: int  # In the parameter.
    size: int
    vector: int
    place: int  # In the rank's part of that vector.


def model_states(saved: Mapping[str, Any]) -> ModelStates:
    try:
        if saved["mp_world_size"] != 1 or saved.get("num_experts") or saved["module"] is None:
            raise UnknownFormatError("is of a model that is split by layers, tensors or experts")
        if saved.get("optimizer") is not None or not saved.get("param_shapes"):
            raise UnknownFormatError("is of a run without ZeRO")
        fragments = saved.get("frozen_param_fragments") or {}
        return ModelStates(
            {_text(key): _tensor(own) for key, own in saved["module"].items() if isinstance(own, Tensor | Call)},
            tuple({_text(key): size_of(own) for key, own in vector.items()} for vector in saved["param_shapes"]),
            {key: (size_of(saved["frozen_param_shapes"][key]), _tensor(own)) for key, own in fragments.items()},
            {_text(key): _text(own) for key, own in dict(saved.get("shared_params") or {}).items()},
            _count(saved["dp_world_size"], 1, 1 << 17),
            _count(saved["global_steps"], 0, 1 << 53),
            saved.get("lr_scheduler"),
        )
    except _MALFORMED as error:
        raise DamagedFileError("doesn't hold DeepSpeed's model states") from error


def partition(saved: Mapping[str, Any]) -> Partition:
    try:
        own = saved["optimizer_state_dict"]
        stage = own.get("zero_stage", 1)  # The bf16 optimizer's files are laid out as ZeRO-1's.
        stage = _count(stage.args[0] if isinstance(stage, Call) else stage, 0, 4)
        flat = own["fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"]
        optimizer = own["optimizer_state_dict" if stage == 3 else "base_optimizer_state"]
        if isinstance(optimizer, list) or any(vector is None or not _tensor(vector).shape for vector in flat):
            raise UnknownFormatError("is an elastic checkpoint, or one that was offloaded to NVMe")
        ranks, scaler = own["partition_count"], own.get("loss_scaler")
        is_dynamic = own.get("dynamic_loss_scale") and isinstance(scaler, Call)
        states = (optimizer["state"].get(index, {}) for index in range(len(flat)))
        gaps = own.get("param_alignment_paddings")
        return Partition(
            stage,
            _count(max(ranks) if isinstance(ranks, list) else ranks, 1, 1 << 17),
            tuple(map(_tensor, flat)),
            tuple({key: _tensor(x) if isinstance(x, Call) else x for key, x in state.items()} for state in states),
            tuple({**group, "params": size_of(group["params"])} for group in optimizer["param_groups"]),
            gaps and [[_count(gap, 0, 1 << 32) for gap in vector] for vector in gaps],
            values.number(scaler.state["cur_scale"]) if is_dynamic else None,
        )
    except _MALFORMED as error:
        raise DamagedFileError("doesn't hold a partition of ZeRO's optimizer") from error


def fits(vectors: Sequence[Vector], parts: Sequence[Partition]) -> bool:
    """Whether the ranks' parts add up to these vectors."""
    first = parts[0]
    if any(len(part.weights) != len(vectors) or part.stage != first.stage for part in parts):
        return False
    if sorted(index for group in first.groups for index in group["params"]) != list(range(len(vectors))):
        return False
    if first.gaps and [len(own) for own in first.gaps] != [len(vector) for vector in vectors]:
        return False
    for index, vector in enumerate(vectors):
        sizes, wanted = [part.weights[index].numel for part in parts], _starts(vector, parts, index)[-1]
        if first.stage == 3 and set(sizes) != {wanted}:
            return False
        # Only the last ranks' parts are shorter, by the padding that makes the vector divide evenly.
        if first.stage < 3 and (not 0 <= sum(sizes) - wanted < 2 * len(parts) or sizes != sorted(sizes, reverse=True)):
            return False
        for part, size in zip(parts, sizes, strict=True):
            flats = [own for own in part.states[index].values() if isinstance(own, Tensor) and own.shape]
            if part.states[index].keys() != first.states[index].keys() or any(len(own.shape) > 1 for own in flats):
                return False
            if any(own.numel < size for own in flats):
                raise UnknownFormatError("holds an optimizer whose state is not one number for each weight")
    return True


def weights(vectors: Sequence[Vector], parts: Sequence[Partition]) -> dict[str, Tensor]:
    return {
        key: tensor
        for index, vector in enumerate(vectors)
        for key, tensor in _split(vector, parts, index, [part.weights[index] for part in parts]).items()
    }


def optimizer(vectors: Sequence[Vector], parts: Sequence[Partition]) -> dict[str, Any]:
    """A state dict with names in place of positions."""
    state: dict[str, dict[str, Any]] = {}
    for index, vector in enumerate(vectors):
        for entry, value in parts[0].states[index].items():
            if isinstance(value, Tensor) and value.shape:
                flats = [joined.stretch(part.states[index][entry], 0, part.weights[index].numel) for part in parts]
                own: Mapping[str, Any] = _split(vector, parts, index, flats)
            else:  # Each gets its own step: torch adds to them in place, and so would count a shared one many times.
                own = {key: _copy(value) for key in vector}
            for key, item in own.items():
                state.setdefault(key, {})[entry] = item
    groups = [{**own, "params": [key for index in own["params"] for key in vectors[index]]} for own in parts[0].groups]
    return {"state": state, "param_groups": groups}


def frozen(models: Sequence[ModelStates]) -> dict[str, Tensor]:
    """ZeRO-3 splits these too, and keeps the parts in each rank's model states."""
    whole = {}
    for key, (shape, first) in models[0].frozen.items():
        parts, left = [], math.prod(shape)
        for model in models:
            part = model.frozen.get(key, (shape, None))[1]
            if part is None or len(part.shape) != 1 or part.dtype != first.dtype:
                break
            parts.append(joined.stretch(part, 0, left))
            left -= parts[-1].numel
        if left:
            raise DamagedFileError(f"and the other ranks' files don't add up to {key}")
        whole[key] = joined.end_to_end(first.dtype, shape, parts)
    return whole


def shares(vectors: Sequence[Vector], parts: Sequence[Partition]) -> list[list[Share]]:
    """By rank."""
    held: list[list[Share]] = [[] for _ in parts]
    for index, vector in enumerate(vectors):
        firsts = [0, *accumulate(part.weights[index].numel for part in parts)]
        for (key, shape), start in zip(vector.items(), _starts(vector, parts, index), strict=False):
            size = math.prod(shape)
            each = -(-size // len(parts))
            for rank, own in enumerate(held):
                if parts[0].stage == 3:
                    first, stop, place = rank * each, (rank + 1) * each, start
                else:
                    first, stop = max(firsts[rank] - start, 0), firsts[rank + 1] - start
                    place = max(start - firsts[rank], 0)
                if first < min(stop, size):
                    own.append(Share(key, first, min(stop, size) - first, index, place))
    return held


def _starts(vector: Vector, parts: Sequence[Partition], index: int) -> list[int]:
    """ZeRO-3 splits each parameter among the ranks. Before it, the whole vector is split, wherever that falls."""
    sizes = [math.prod(shape) for shape in vector.values()]
    if parts[0].stage == 3:
        return [0, *accumulate(-(-size // len(parts)) for size in sizes)]
    gaps = parts[0].gaps[index] if parts[0].gaps else [0] * len(sizes)
    return [0, *accumulate(size + gap for size, gap in zip(sizes, gaps, strict=True))]


def _split(vector: Vector, parts: Sequence[Partition], index: int, flats: Sequence[Tensor]) -> dict[str, Tensor]:
    whole, firsts = {}, [0, *accumulate(flat.numel for flat in flats)]
    for (key, shape), start in zip(vector.items(), _starts(vector, parts, index), strict=False):
        size, pieces = math.prod(shape), []
        share = -(-size // len(flats))
        for rank, flat in enumerate(flats):
            if parts[0].stage == 3:
                pieces.append(joined.stretch(flat, start, start + min(share, size - rank * share)))
            else:
                pieces.append(joined.stretch(flat, max(start - firsts[rank], 0), start + size - firsts[rank]))
        whole[key] = joined.end_to_end(flats[0].dtype, shape, [piece for piece in pieces if piece.numel])
    return whole


def _copy(value: Any) -> Any:
    return Tensor.dense(value.dtype, (), Held(b"".join(value.chunks()))) if isinstance(value, Tensor) else value


def _tensor(value: Any) -> Tensor:
    """DeepSpeed sets attributes on its tensors, which are then pickled through another call."""
    if isinstance(value, Call) and value.function == _WITH_ATTRIBUTES:
        value = rebuilding.Rebuilder(lambda *_: Held(b"")).tensor(Call(value.args[0], value.args[2]))
    elif isinstance(value, Call) and value.function == Global("torch._utils", "_rebuild_parameter_with_state"):
        value = value.args[0]
    if not isinstance(value, Tensor):
        raise UnknownFormatError("holds tensors of a special kind, such as quantized ones")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _count(value: Any, lowest: int, limit: int) -> int:
    if type(value) is not int or not lowest <= value < limit:
        raise ValueError
    return value
