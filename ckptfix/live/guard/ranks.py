"""Check that all ranks go on from the same step.

They compare notes in the process group's store. No rank waits for another, so a rank that never trains holds nobody
up. A rank that finds another's note to differ from its own stops, and that ends the job.
"""

import json
import os
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ckptfix.core.errors import ResumeError
from ckptfix.live.process import tensors
from ckptfix.live.process.objects import SAMPLE_SIZE
from ckptfix.saves import run_names

_rounds = count()


class Note(NamedTuple):
    """The state that one rank goes on from."""

    rank: int
    checkpoint: str | None  # This is the name of the folder that it resumed from.
    optimizer_steps: int | None
    weights: str | None  # This is a digest of the weights that DDP takes to be equal on all ranks.


def require_agreement(folder: Path | None, optimizers: Sequence[Any] = (), wrappers: Sequence[Any] = ()) -> None:
    """Raise if this rank's state differs from that of the first rank to leave a note."""
    distributed: Any = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1):
        return
    shared = [
        parameter
        for wrapper in wrappers
        for key, parameter in wrapper.module.named_parameters()
        if parameter.requires_grad and key not in wrapper.parameters_to_ignore
    ]
    weights = tensors.digest(shared, SAMPLE_SIZE) if shared else None
    steps = _steps(optimizers)
    if folder and not steps:  # An optimizer may keep each parameter's state on one rank only.
        steps = None
    note = Note(distributed.get_rank(), folder.name if folder else None, steps, weights)

    store = distributed.distributed_c10d._get_default_store()
    key = f"ckptfix/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{next(_rounds)}"
    first = Note(*json.loads(store.compare_set(key, "", json.dumps(note))))
    if store.add(f"{key}/readers", 1) == distributed.get_world_size():  # A launcher's store outlasts a restart.
        store.delete_key(key)
        store.delete_key(f"{key}/readers")
    if _differ(note, first):
        raise ResumeError(
            f"the ranks would go on from different states: {_describe(first)}, and {_describe(note)}. "
            "Resume from a checkpoint that is whole on every node, and give its name in place of `latest`."
        )


def _differ(note: Note, other: Note) -> bool:
    """Return whether two ranks disagree on something that both of them know.

    A script may load on one rank and share what it loaded, and may keep a folder for each rank.
    """
    if not (note.checkpoint or other.checkpoint):
        return False
    pairs = [
        (_position(note), _position(other)),
        (note.optimizer_steps, other.optimizer_steps),
        (note.weights, other.weights),
    ]
    return any(first is not None and second is not None and first != second for first, second in pairs)


def _position(note: Note) -> int | None:
    is_by_rank = note.checkpoint is None or "rank" in note.checkpoint.lower()
    return None if is_by_rank else run_names.position(Path(note.checkpoint or ""))


def _steps(optimizers: Sequence[Any]) -> int | None:
    """Return the highest step count in the optimizers' state.

    It is None for optimizers that don't count their steps, and 0 for those that have no state yet.
    """
    states = [state for optimizer in optimizers for state in optimizer.state.values() if isinstance(state, dict)]
    steps = [int(state["step"]) for state in states if isinstance(state.get("step"), int | float | torch.Tensor)]
    if steps:
        return max(steps)
    return None if any(states) or not optimizers else 0


def _describe(note: Note) -> str:
    return f"rank {note.rank} resumed from {note.checkpoint}" if note.checkpoint else f"rank {note.rank} loaded nothing"
