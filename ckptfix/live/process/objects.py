"""The models, optimizers and other objects of a training process, whoever built it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch

from ckptfix.core.checkpoint import State
from ckptfix.live.process import schedules
from ckptfix.live.process.tensors import digest

SAMPLE_SIZE = 4096  # This many values of a parameter tell whether loading has touched it.


@dataclass
class Process:
    """The objects of a training process, without accelerate's wrappers."""

    models: Sequence[torch.nn.Module]
    optimizers: Sequence[Any]
    schedulers: Sequence[Any]
    scaler: Any = None
    average: Any = None  # The EMA may be any object with `shadow_params`.
    is_from_script: bool = False  # A script built it, and may have models besides these.
    has_true_order: bool = True  # Its optimizers' order is the script's, and not one that ckptfix made up.
    initial: dict[int, str] = field(default_factory=dict)
    # Where a script has run on since the load, these keep what each optimizer and scheduler held then, by its id.
    loaded_groups: Mapping[int, Sequence[State]] = field(default_factory=dict)
    loaded_schedules: Mapping[int, State] = field(default_factory=dict)
    built_schedules: Mapping[tuple[int, str], str] = field(default_factory=dict)  # These are from before the load.

    @property
    def held(self) -> dict[int, torch.Tensor]:
        """Return the optimizers' parameters by their ids."""
        return {id(p): p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]}

    @property
    def device(self) -> torch.device:
        """Return the device that the process trains on, and so draws its noise on."""
        parameters = chain(self.held.values(), *(model.parameters() for model in self.models))
        return next((p.device for p in parameters if p.device.type not in ("cpu", "meta")), torch.device("cpu"))

    def note_initial_values(self) -> None:
        """Record a digest of the first values of each of the optimizers' parameters, for `is_initial`."""
        self.built_schedules = schedules.arguments(self.schedulers)
        self.initial = {id(parameter): digest([parameter], SAMPLE_SIZE) for parameter in self.held.values()}

    def is_initial(self, tensor: torch.Tensor) -> bool:
        """Return whether a parameter's first values are still those that were recorded before the load."""
        return self.initial.get(id(tensor)) == digest([tensor], SAMPLE_SIZE)
