"""Notice when a script writes its trained state without `save_state`, where the hook guards nothing."""

import linecache
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ckptfix.live.guard import messages

_DEPTH = 4  # A state dict is looked for this deep in dicts and lists.


class ManualSaves:
    """The warning that one Accelerator's script saves by itself.

    It is given once, and not at all once the script has used `save_state`.
    """

    def __init__(self) -> None:
        self.is_settled = False
        self._pending: str | None = None

    def writing(self, value: Any, file: str, trained: list[torch.Tensor]) -> None:
        """Note a write of trained state, and warn at once if no running source file mentions `save_state`."""
        if self.is_settled or self._pending or not _holds_state(value, {tuple(tensor.shape) for tensor in trained}):
            return
        self._pending = file
        if not _may_call_save_state():
            self.training_goes_on()

    def training_goes_on(self) -> None:
        """Warn about the write that was noted, if there is one.

        Until training goes on, the file may be a final export, or the first part of a save that uses `save_state`.
        """
        if self._pending and not self.is_settled:
            self.is_settled = True
            messages.say(
                f"this script's saves are NOT guarded: it writes {self._pending} by itself, and not with accelerate's "
                "save_state. Nothing keeps it from saving a run that has gone NaN, or from deleting the last good file",
                on_any_rank=True,
            )


def _holds_state(value: Any, shapes: set[tuple[int, ...]]) -> bool:
    """Return whether `value` holds a model's or an optimizer's state, as opposed to cached latents or samples."""
    return any(
        isinstance(item, torch.nn.Module | torch.optim.Optimizer)
        or (isinstance(item, Mapping) and "param_groups" in item)
        or (isinstance(item, torch.Tensor) and item is not value and tuple(item.shape) in shapes)
        for item in _nested(value, _DEPTH)
    )


def _nested(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _nested(item, depth - 1)


def _may_call_save_state() -> bool:
    """Return whether any source file on the stack, other than accelerate's and ckptfix's, mentions `save_state`."""
    files = {
        frame.f_code.co_filename
        for frame, _ in traceback.walk_stack(sys._getframe())
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("accelerate", "ckptfix")
    }
    return any("save_state" in line for file in files for line in linecache.getlines(file))
