"""Check that each of ZeRO's files is from the rank that it is named for.

The files all have the same size, and their contents record no rank.
"""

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
_NAME_AT = 30  # This is the offset of the file name in a zip's first header.
_SHARES, _NUMBERS = 16, 256  # These set how many of a rank's shares are sampled, and how many numbers of each.
_MOST_RIVALS = 8
# A sample is a vector's index, an offset in one rank's part of it, and what a whole copy has at that offset.
Sample = tuple[int, int, Tensor]


@dataclass(frozen=True)
class Evidence:
    """What one check has found out about whether the files are under the right ranks' names."""

    # This is a file that doesn't belong where it is, with a message that says what shows that.
    mix: tuple[str, str] | None = None
    is_confirmed: bool = False


def of_names(folder: Folder, files: Mapping[str, int]) -> Evidence:
    """Compare each file's rank with the rank in the name that it was first saved under.

    `torch.save` names the folder inside its zip after the file, and renaming the file doesn't change that.
    """
    original_ranks = {file: _first_rank(folder, file) for file in files}
    for file, rank in original_ranks.items():
        if rank not in (None, files[file]):
            return Evidence((file, f"{file} was saved by rank {rank}, and has been renamed or copied since"))
    return Evidence(is_confirmed=None not in original_ranks.values())


def _first_rank(folder: Folder, file: str) -> int | None:
    """Return the rank in the name that the file was first saved under, or None if that name has none."""
    with folder.files[file].open("rb") as stream:
        stream.seek(_NAME_AT)
        match = re.match(rb"(?:bf16_)?" + _RANK, stream.read(80))
    return int(match[1]) if match else None


def of_numbers(
    folder: Folder, model: zero.ModelStates, gate: str, parts: Sequence[zero.Partition], files: Sequence[str]
) -> Evidence:
    """Compare samples of each rank's weights with a whole copy, or failing that look for duplicate files.

    `parts` must fit the model. They and the `files` that hold them are in the order of the ranks.
    """
    is_own_copy = parts[0].stage < 3
    copies = {gate: model.module} if is_own_copy else sharded_state.copies(folder)
    for source, tensors in copies.items():
        samples = _samples(model, parts, tensors)
        shares = {
            rank: _agreement(rank_samples, parts[rank]) for rank, rank_samples in enumerate(samples) if rank_samples
        }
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
    """Return, for each rank, samples of the whole copy that its partition should hold.

    Norms and biases are left out, because they may be alike in every rank.
    """
    tensors = {
        sharded_state.plain_key(key): tensor
        for key, tensor in copy.items()
        if tensor.dtype in sharded_state.FLOATS and tensor.in_file
    }
    shapes = {key: shape for vector in model.vectors for key, shape in vector.items() if len(shape) > 1}
    flats = {
        key: replace(tensor, shape=(tensor.numel,), strides=(1,))
        for key, shape in shapes.items()
        if (tensor := tensors.get(sharded_state.plain_key(key))) and tensor.shape == shape
    }
    samples = []
    for rank_shares in zero.shares(model.vectors, parts):
        known = [share for share in rank_shares if share.key in flats]
        rank_samples: list[Sample] = []
        for share in known[:: max(len(known) // _SHARES, 1)]:
            numbers = joined.stretch(flats[share.key], share.start, share.start + min(share.size, _NUMBERS))
            rank_samples.append((share.vector, share.place, numbers))
        samples.append(rank_samples)
    return samples


def _agreement(samples: Sequence[Sample], part: zero.Partition) -> float:
    """Return the fraction of the sampled numbers that the partition has too."""
    same = 0
    for vector, place, wanted in samples:
        actual = joined.stretch(part.weights[vector], place, place + wanted.numel)
        if actual.numel == wanted.numel:
            same += int(sharded_state.are_rounded(values.to_array(actual), values.to_array(wanted)).sum())
    return same / sum(wanted.numel for _, _, wanted in samples)


def _duplicates(parts: Sequence[zero.Partition], files: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each file that holds the same weights as another rank's, with a message that says so."""
    alike: dict[bytes, list[int]] = {}
    for rank, part in enumerate(parts):
        largest = max(part.weights, key=lambda vector: vector.numel)
        head = values.to_array(joined.stretch(largest, 0, _NUMBERS))
        if len(np.unique(head)) > 2:  # Ranks may well share weights that are all zeros and ones.
            alike.setdefault(head.tobytes(), []).append(rank)
    for first, second in (pair for ranks in alike.values() for pair in combinations(ranks, 2)):
        if all(map(values.identical, parts[first].weights, parts[second].weights)):
            yield files[second], f"{files[first]} and {files[second]} hold the same weights"
