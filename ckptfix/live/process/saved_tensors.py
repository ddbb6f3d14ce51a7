"""A file that a script has loaded by itself, and an index that finds saved tensors by their values."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ckptfix.core.checkpoint import Address
from ckptfix.core.tensor import Tensor
from ckptfix.formats.detect import Content, value_of
from ckptfix.formats.safetensors import Safetensors
from ckptfix.live.process import tensors
from ckptfix.trainers.one_file import parts as in_file

_LEAST_SIMILARITY = 0.5  # A weight that was initialised again has less, and one that was clipped or rescaled has more.
_HEAD = 8  # A live tensor is looked up among the saved ones by this many of its first values.


@dataclass(frozen=True)
class ReadFile:
    path: Path
    content: Content
    began: float  # The process began at this time.

    @property
    def value(self) -> Any:
        return value_of(self.content)

    def having(self, *keys: str) -> dict[str, dict[str, Any]]:
        """Return the dicts with these keys, at the top of the file or just below it, by their names."""
        found = [((), self.value), *in_file.dicts_in(self.value)]
        fitting = ((place, item) for place, item in found if isinstance(item, dict) and item.keys() >= set(keys))
        return {Address(self.path.name, place).name: item for place, item in fitting}

    @property
    def is_of_a_save(self) -> bool:
        """Return whether this is a part of a training run's save, as opposed to a base model or data."""
        parts = in_file.of(self.content)
        if isinstance(self.content, Safetensors) and "training_info" in (self.content.metadata or {}):
            # ai-toolkit may also start from another job's LoRA. It has just written its config into its own folder.
            return any(config.stat().st_mtime >= self.began for config in self.path.parent.glob("config.yaml"))
        if self.having("state", "param_groups") or (parts.models and (parts.step or parts.epoch)):
            return True
        is_backup = (self.path.parent.parent / "meta.json").exists() and self.path.parent.name == self.path.stem
        return is_backup or any(self.path.parent.glob("optimizer*.*"))


def head_of(live: torch.Tensor) -> str:
    return tensors.digest([live], _HEAD)


class Index:
    """Saved tensors, to be found by their shape and their first values. Those are read when a shape is asked for."""

    def __init__(self, saved: Sequence[Tensor]) -> None:
        self._by_shape: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        self._by_head: dict[tuple[tuple[int, ...], torch.dtype], dict[str, list[Tensor]]] = {}
        for tensor in saved:
            self._by_shape[tensor.shape].append(tensor)

    def equal_to(self, live: torch.Tensor) -> Iterator[Tensor]:
        """Yield the saved tensors that equal this one, once they are cast to its dtype as loading does."""
        return (saved for saved in self._with_head(live, head_of(live)) if tensors.equals(live, saved))

    def was_source_of(self, live: torch.Tensor, head: str | None) -> bool:
        """Return whether a weight was loaded from a saved tensor and still resembles it, as a clipped one does."""
        for saved in self._with_head(live, head) if head else ():
            then = next(tensors.pieces(saved)).double()
            now = live.detach().reshape(-1)[: len(then)].to("cpu", torch.float64)
            if torch.cosine_similarity(now, then, dim=0) > _LEAST_SIMILARITY:
                return True
        return False

    def beginning_as(self, live: torch.Tensor, heads: Collection[str]) -> list[Tensor]:
        """Return the saved tensors of this one's shape that have one of these heads."""
        return [saved for head, alike in self._heads_of(live).items() if head in heads for saved in alike]

    def _with_head(self, live: torch.Tensor, wanted: str) -> list[Tensor]:
        return self._heads_of(live).get(wanted, [])

    def _heads_of(self, live: torch.Tensor) -> dict[str, list[Tensor]]:
        kind = tuple(live.shape), live.dtype
        if kind not in self._by_head:
            self._by_head[kind] = defaultdict(list)
            for tensor in self._by_shape[kind[0]]:
                head = next(tensors.pieces(tensor))[:_HEAD].to(live.dtype) if tensor.numel else live
                self._by_head[kind][tensors.digest([head])].append(tensor)
        return self._by_head[kind]
