"""Find the models, optimizers, schedulers and counters in the dict that a script gave to `torch.save`.

Scripts call these parts what they like, so each is known by its form. Only a counter is known by its name.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ckptfix.core.tensor import Tensor
from ckptfix.formats.detect import Content
from ckptfix.formats.torchzip import TorchZip
from ckptfix.saves import step_counts

Keys = tuple[str | int, ...]  # These keys and indices lead from the top of the file to a part.

LIGHTNING = "pytorch-lightning_version"
# Lightning's `global_step` is only a copy. It counts by these, for automatic and for manual optimization.
LOOP_STEPS: tuple[Keys, ...] = (
    ("loops", "fit_loop", "epoch_loop.automatic_optimization.optim_progress", "optimizer", "step", "total"),
    ("loops", "fit_loop", "epoch_loop.manual_optimization.optim_step_progress", "total"),
)
_DEPTH = 2  # This reaches {"models": {"unet": ...}} and {"optimizers": [...]}.
_MODEL = re.compile(r"(?i)model|state_dict|net|weights|ema|lora|adapter")
_LAYER_KEY = re.compile(r"(^|[._])(weight|bias|lora)")
_STEP = re.compile(r"(global_|train_|current_|cur_|num_|n_)?(step|iter|iteration|update)s?(_num|_count)?")
_EPOCH = re.compile(r"(start_|last_|current_|cur_)?epoch")


@dataclass(frozen=True)
class Parts:
    """Where each part of the training state is in one file."""

    value: Any = None
    models: tuple[Keys, ...] = ()
    optimizers: tuple[Keys, ...] = ()
    schedulers: tuple[Keys, ...] = ()
    scalers: tuple[Keys, ...] = ()
    step: Keys | None = None
    epoch: Keys | None = None

    @property
    def is_lightning(self) -> bool:
        return bool(self.models) and LIGHTNING in self.value

    @property
    def is_whole_state(self) -> bool:
        """Return whether the file was meant to hold both the weights and their optimizer."""
        return bool(self.models and (self.optimizers or "optimizer_states" in self.value))

    @property
    def steps(self) -> int | None:
        """Return the step that a resume goes on from, if the file records one."""
        counts = [self.count((*keys, "completed")) for keys in LOOP_STEPS] if self.is_lightning else []
        return max((count for count in counts if count is not None), default=self.count(self.step))

    @property
    def optimizer_steps(self) -> int | None:
        saved = [self.at(keys) for keys in self.optimizers]
        states = [state for each in saved for state in each["state"].values() if isinstance(state, dict)]
        return step_counts.steps_in(states, ())

    def at(self, keys: Keys) -> Any:
        """Return what these keys lead to, or None if the file has no such part."""
        value = self.value
        for key in keys:
            value = dict(_children(value)).get(key)
        return value

    def count(self, keys: Keys | None) -> int | None:
        return step_counts.count_in({"count": self.at(keys)}, "count") if keys else None


def of(content: Content | None) -> Parts:
    """Return the parts of a file. It has none if it is a bare state dict, or no dict at all."""
    value = content.value if isinstance(content, TorchZip) else None
    if not isinstance(value, dict):
        return Parts()
    return _among(value, list(dicts_in(value)))


def with_bare(content: Content | None) -> Parts:
    """Return the parts of one of a save's several files. A bare state dict is one part, to which no keys lead."""
    parts = of(content)
    if parts.value is None:
        return parts
    bare = _among(parts.value, [((), parts.value)])
    return bare if bare.models or bare.optimizers or bare.schedulers or bare.scalers else parts


def _among(value: dict[Any, Any], found: Sequence[tuple[Keys, dict[Any, Any]]]) -> Parts:
    """Return the parts that these dicts of a file are."""

    def having(*names: str) -> tuple[Keys, ...]:
        return tuple(keys for keys, item in found if item.keys() >= set(names))

    return Parts(
        value,
        models=tuple(keys for keys, item in found if _is_model(keys, item)),
        optimizers=tuple(
            keys for keys, item in found if isinstance(item.get("state"), dict) and "param_groups" in item
        ),
        schedulers=having("last_epoch", "_last_lr"),
        scalers=having("scale", "growth_factor"),
        step=_counter(value, _STEP),
        epoch=_counter(value, _EPOCH),
    )


def _children(value: Any) -> Iterator[tuple[str | int, Any]]:
    """Yield the entries of a dict or a list. A tuple's are left out, since no edit can replace one of them."""
    if isinstance(value, dict):
        yield from ((key, item) for key, item in value.items() if isinstance(key, str | int))
    elif isinstance(value, list):
        yield from enumerate(value)


def dicts_in(value: Any, above: Keys = ()) -> Iterator[tuple[Keys, dict[Any, Any]]]:
    """Yield the dicts near the top of a value, without those inside an optimizer's state dict."""
    for key, item in _children(value):
        if isinstance(item, dict):
            yield (*above, key), item
        if len(above) + 1 < _DEPTH and not (isinstance(item, dict) and "param_groups" in item):
            yield from dicts_in(item, (*above, key))


def _is_model(keys: Keys, item: dict[Any, Any]) -> bool:
    """Return whether a dict is a model's state dict, and not one of metrics or RNG states."""
    if not all(isinstance(key, str) for key in item):
        return False
    names = [key for key, tensor in item.items() if isinstance(tensor, Tensor) and tensor.shape]
    is_named = bool(names and keys and _MODEL.search(str(keys[-1])))
    has_only_tensors = all(
        isinstance(entry, Tensor | None) or "." in key or key[:1] == "_" for key, entry in item.items()
    )
    return has_only_tensors and (is_named or any(map(_LAYER_KEY.search, names)))


def _counter(value: dict[Any, Any], name: re.Pattern[str]) -> Keys | None:
    """Return the place of a counter. A script that has both `step` and `global_step` counts batches with the first."""
    keys = [key for key in value if name.fullmatch(str(key)) and step_counts.count_in(value, key) is not None]
    return (min(keys, key=lambda key: (not key.startswith("global_"), key.endswith("s"))),) if keys else None
