"""Whether each of ZeRO's files is from the rank that it is named for. They have one size, and record no rank."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from ckptfix.core.tensor import Tensor
from ckptfix.formats import joined, values, zero
from ckptfix.saves.folder import Folder
from ckptfix.trainers.sharded import sharded_state

_RANK = rb"zero_pp_rank_(\d{1,6})_mp_rank_00_(?:optim|model)_states"
_NAME_AT = 30  # In a zip's first header.
_SHARES, _NUMBERS = 16, 256  # How many of each rank's shares are sampled, and how much of each.
_MOST_RIVALS = 8
Sample = tuple[int, int, Tensor]  # A vector, a place in one rank's part of it, and what a copy has for that place.


@dataclass(frozen=True)
class Evidence:
    mix: tuple[str, str] | None = None  # A file that doesn't belong where it is, and what shows that.
    is_confirmed: bool = False


def of_names(folder: Folder, files: Mapping[str, int]) -> Evidence:
    """`torch.save` names the folder inside its zip after the file, and no renaming changes that."""
    first = {file: _first_rank(folder, file) for file in files}
    for file, rank in first.items():
        if rank not in (None, files[file]):
            return Evidence((file, f"{file} was saved by rank {rank}, and has been renamed or copied since"))
    return Evidence(is_confirmed=None not in first.values())


def _first_rank(folder: Folder, file: str) -> int | None:
    with folder.files[file].open("rb") as stream:
        stream.seek(_NAME_AT)
        match = re.match(rb"(?:bf16_)?" + _RANK, stream.read(80))
    return int(match[1]) if match else None


def of_numbers(
    folder: Folder, model: zero.ModelStates, gate: str, parts: Sequence[zero.Partition], files: Sequence[str]
) -> Evidence:
    """`parts` fit the model, and are in `files`, by rank."""
    is_own_copy = parts[0].stage < 3
    copies = {gate: model.module} if is_own_copy else sharded_state.copies(folder)
    for source, tensors in copies.items():
        samples = _samples(model, parts, tensors)
        shares = {rank: _agreement(own, parts[rank]) for rank, own in enumerate(samples) if own}
        suspects = [rank for rank, share in shares.items() if share < 0.75]
        for rank in suspects[:_MOST_RIVALS]:
            for other, part in enumerate(parts):
                if _agreement(samples[rank], part) == 1:
                    return Evidence(
                        (files[other], f"{files[other]} holds rank {rank}'s part of the weights in {source}")
                    )
        # A file beside the shards may be of another step, or an average. Then it differs from every rank alike.
        if suspects and (is_own_copy or (max(shares.values()) == 1 and shares[suspects[0]] < 0.5)):
            file = files[suspects[0]]
            return Evidence((file, f"{file} holds other weights than its rank's part of those in {source}"))
        if len(shares) == len(parts) and min(shares.values()) == 1:
            return Evidence(is_confirmed=True)
    return Evidence(next(_duplicates(parts, files), None))


def _samples(
    model: zero.ModelStates, parts: Sequence[zero.Partition], copy: Mapping[str, Tensor]
) -> list[list[Sample]]:
    """By rank. Norms and biases are left out, since they may be alike in every rank."""
    tensors = {
        sharded_state.plain_key(key): own
        for key, own in copy.items()
        if own.dtype in sharded_state.FLOATS and own.in_file
    }
    shapes = {key: shape for vector in model.vectors for key, shape in vector.items() if len(shape) > 1}
    flats = {
        key: replace(own, shape=(own.numel,), strides=(1,))
        for key, shape in shapes.items()
        if (own := tensors.get(sharded_state.plain_key(key))) and own.shape == shape
    }
    samples = []
    for own_shares in zero.shares(model.vectors, parts):
        known = [share for share in own_shares if share.key in flats]
        samples.append(
            [
                (own.vector, own.place, joined.stretch(flats[own.key], own.start, own.start + min(own.size, _NUMBERS)))
                for own in known[:: max(len(known) // _SHARES, 1)]
            ]
        )
    return samples


def _agreement(samples: Sequence[Sample], part: zero.Partition) -> float:
    """The share of the numbers that the part has too."""
    same = 0
    for vector, place, wanted in samples:
        held = joined.stretch(part.weights[vector], place, place + wanted.numel)
        if held.numel == wanted.numel:
            same += int(sharded_state.are_rounded(values.to_array(held), values.to_array(wanted)).sum())
    return same / sum(wanted.numel for _, _, wanted in samples)


def _duplicates(parts: Sequence[zero.Partition], files: Sequence[str]) -> Iterator[tuple[str, str]]:
    alike: dict[bytes, list[int]] = {}
    for rank, part in enumerate(parts):
        largest = max(part.weights, key=lambda vector: vector.numel)
        head = values.to_array(joined.stretch(largest, 0, _NUMBERS))
        if len(np.unique(head)) > 2:  # Zeros and ones are no coincidence.
            alike.setdefault(head.tobytes(), []).append(rank)
    for one, other in (pair for ranks in alike.values() for pair in combinations(ranks, 2)):
        if all(map(values.identical, parts[one].weights, parts[other].weights)):
            yield files[other], f"{files[one]} and {files[other]} hold the same weights"
