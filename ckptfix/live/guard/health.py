"""Tell whether a run has gone bad. A tensor that the script built with NaN or infinity, such as a mask, is no sign."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ckptfix.core.errors import ResumeError
from ckptfix.core.wording import count
from ckptfix.live.frameworks import accelerate as accelerate_api
from ckptfix.live.guard import messages
from ckptfix.live.process import describing
from ckptfix.live.process.tensors import has_nan, has_numbers, is_finite
from ckptfix.rules.state import scaler_collapsed
from ckptfix.rules.weights import weights_not_finite

_KEPT = "Nothing was saved or deleted, so the last good checkpoint is still there."


class Health:
    """The check of one run for NaN, infinity and a collapsed loss scale."""

    def __init__(self) -> None:
        # A parameter is known by its id. A buffer is known by its module and name, since scripts assign new ones.
        self._seen: set[object] = set()
        self._built_non_finite: set[object] = set()
        self._reported: set[object] = set()

    def note_as_built(self, models: Sequence[torch.nn.Module], optimizers: Sequence[Any]) -> None:
        """Note which tensors start out with NaN or infinity. Each is looked at once, when it is first prepared."""
        tensors: dict[object, torch.Tensor] = {id(tensor): tensor for tensor in _trained_parameters(models, optimizers)}
        for key, tensor in [*tensors.items(), *_saved_buffers(models)]:
            if key not in self._seen and not _is_finite(tensor):
                self._built_non_finite.add(key)
            self._seen.add(key)

    def masks(self, models: Sequence[torch.nn.Module]) -> set[int]:
        """Return the ids of the tensors that were built with NaN or infinity."""
        buffers = {id(buffer) for key, buffer in _saved_buffers(models) if key in self._built_non_finite}
        return buffers | {key for key in self._built_non_finite if isinstance(key, int)}

    def require(self, accelerator: Any) -> None:
        """Raise if trained weights have diverged, a layer's buffers hold NaN, or the loss scale has collapsed."""
        trained = _trained_parameters(accelerate_api.models(accelerator), accelerate_api.optimizers(accelerator))
        if spoiled := sum(map(self._has_diverged, trained)):
            weights = count(len(trained), "trained weight")
            raise ResumeError(f"{spoiled:,} of {weights} have become NaN or infinite. {_KEPT}")
        self._require_sound_buffers(accelerator)
        if accelerator.scaler and scaler_collapsed.is_collapsed(scale := accelerator.scaler.get_scale()):
            raise ResumeError(
                f"the fp16 loss scale has fallen to {scale:.3g}: step after step overflows and is skipped. {_KEPT} "
                "Try --mixed_precision bf16."
            )

    def _require_sound_buffers(self, accelerator: Any) -> None:
        """Raise if a layer's buffers hold NaN. A mask may get its infinities only in the first forward pass."""
        excused = self._built_non_finite | self._reported
        spoiled = [
            (module, name)
            for (module, name), buffer in _saved_buffers(accelerate_api.models(accelerator))
            if weights_not_finite.is_part_of_layer(name) and (module, name) not in excused and has_nan(buffer)
        ]
        if not spoiled:
            return
        message = f"NaN has got into {count(len(spoiled), 'buffer')}, such as a batch norm's statistics"
        optimizers = len(accelerate_api.optimizers(accelerator))
        if not all(weights_not_finite.may_be_unused(name, optimizers) for _, name in spoiled):
            raise ResumeError(f"{message}. {_KEPT}")
        self._reported.update(spoiled)
        messages.say(f"warning: {message}. {weights_not_finite.ONLY_IN_EVAL}")

    def is_good(self, accelerator: Any) -> bool:
        try:
            self.require(accelerator)
        except ResumeError:
            return False
        return True

    def _has_diverged(self, parameter: torch.Tensor) -> bool:
        if id(parameter) not in self._built_non_finite:
            return not _is_finite(parameter)
        return parameter.requires_grad and has_nan(parameter)


def _trained_parameters(models: Iterable[torch.nn.Module], optimizers: Iterable[Any]) -> list[torch.Tensor]:
    """Return the optimizers' parameters or, if there are none, the models' trainable ones.

    A script may prepare its model and keep its optimizer to itself.
    """
    held = describing.parameters(optimizers)
    return held or [parameter for model in models for parameter in model.parameters() if parameter.requires_grad]


def _saved_buffers(models: Iterable[torch.nn.Module]) -> Iterator[tuple[tuple[int, str], torch.Tensor]]:
    for module in (module for model in models for module in model.modules()):
        unsaved = getattr(module, "_non_persistent_buffers_set", ())
        for name, buffer in module.named_buffers(recurse=False):
            if name not in unsaved:
                yield (id(module), name), buffer


def _is_finite(tensor: torch.Tensor) -> bool:
    return not has_numbers(tensor) or is_finite(tensor)
