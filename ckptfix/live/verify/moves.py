"""Measure how far a step moves the weights, without a second copy of the model."""

from dataclasses import dataclass

import torch

_SAMPLE_SIZE = 1 << 16  # This many values of each parameter are sampled, which is the whole of most LoRA matrices.


@dataclass(frozen=True)
class Sample:
    """A sample of a parameter's values, as they were before the step."""

    parameter: torch.Tensor
    places: slice
    before: torch.Tensor

    @classmethod
    def of(cls, parameter: torch.Tensor) -> "Sample":
        places = _places(parameter)
        return cls(parameter, places, _flat(parameter)[places].to("cpu", copy=True))

    def largest_move(self) -> float:
        """Return the largest change of a sampled value since the sample was taken.

        NaN counts as no change, because a mask of -inf stays as it is and its difference is then NaN.
        """
        return float((_flat(self.parameter)[self.places].cpu() - self.before).nan_to_num().abs().max())


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1)


def _places(parameter: torch.Tensor) -> slice:
    """Return the slice of the flattened parameter to sample.

    It is spread evenly, unless it would then miss the few rows of an embedding that have a gradient.
    """
    size, gradient = parameter.numel(), parameter.grad
    spread = slice(None, None, (size // _SAMPLE_SIZE) | 1)  # An odd stride meets every column of the usual widths.
    if size <= _SAMPLE_SIZE or gradient is None:
        return spread
    if gradient.is_sparse:
        rows = gradient.coalesce().indices()[0]
        start = int(rows[0]) * (size // len(parameter)) if len(rows) else 0
    elif _flat(gradient)[spread].any():
        return spread
    else:
        start = int(_flat(gradient).argmax())
    return slice(start, start + _SAMPLE_SIZE)
