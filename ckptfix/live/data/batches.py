"""The iterator that a script gets from a data loader. It hands on torch's batches, and follows the pass."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch

from ckptfix.live.data.epochs import Epoch
from ckptfix.live.frameworks import torch as torch_api


@dataclass
class Following:
    """What this process wants of its data loaders."""

    devices: dict[int, torch.device] = field(default_factory=dict)  # Loaders are followed while a run is listed here.
    asked: "WeakSet[Batches]" = field(default_factory=WeakSet)  # These were asked since the last backward pass.
    # These have loaders with persistent workers by their ids: those that had a pass here, and before the resume.
    persistent: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)
    started_before: WeakValueDictionary[int, Any] = field(default_factory=WeakValueDictionary)
    # After a load, this is called before the first batch of each pass, and may move that pass to another place.
    before_first: "Callable[[Batches], None] | None" = None


FOLLOWING = Following()


@cache
def follow() -> None:
    """Patch torch's data loaders, once."""

    def iterate(loader: Any, start: torch_api.StartPass) -> Iterator[Any]:
        device = next(reversed(FOLLOWING.devices.values()), None)
        return start(iter) if device is None else Batches(loader, start, device)

    torch_api.around_passes(iterate)


class Batches:
    """One pass over a data loader, which a resume can begin again."""

    def __init__(self, loader: Any, start: torch_api.StartPass, device: torch.device) -> None:
        self.loader, self.start, self.device = loader, start, device
        self.held: list[Any] = []  # A resume has fetched this batch already.
        self.has_trained = False
        self.is_evaluating = False  # It was last asked for a batch while gradients were off.
        self.after_last: Callable[[Batches], None] | None = None
        self._epoch: Epoch | None = None
        self._real: Iterator[Any] | None = None
        self._was_asked = False
        if FOLLOWING.before_first is None:  # Otherwise the workers might be started for nothing.
            self.begin()

    @property
    def has_begun(self) -> bool:
        return self._epoch is not None

    @property
    def epoch(self) -> Epoch:
        return self._epoch or self.begin()

    def begin(self, prepare: Callable[[Epoch], None] | None = None) -> Epoch:
        """Begin the pass with the state that the process has now. `prepare` is called before any index is drawn."""
        self.end()
        self._note_workers()
        self._epoch = epoch = Epoch(self.loader, self.device)
        if self._was_asked:
            epoch.find_loop(Batches)
        if prepare:
            prepare(epoch)
        self._real = self.start(epoch.drawing)
        return epoch

    def _note_workers(self) -> None:
        """Note a loader with persistent workers. If the run had started them, their new start must draw no number."""
        loader = self.loader
        if not (loader.persistent_workers and loader.num_workers):
            return
        FOLLOWING.persistent[id(loader)] = loader
        if id(loader) in FOLLOWING.started_before and not torch_api.has_waiting_workers(loader):
            with torch.random.fork_rng(devices=[]):
                self.start(lambda _: iter(()))

    def end(self) -> None:
        """Drop torch's iterator, which stops its workers."""
        self._real = self._epoch = None
        self.held.clear()

    def fetch(self) -> Any:
        epoch = self.epoch
        assert self._real is not None
        return epoch.fetch(self._real)

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        if not self._was_asked:
            self._was_asked = True
            if self._epoch:
                self._epoch.find_loop(Batches)
            if FOLLOWING.before_first:
                FOLLOWING.before_first(self)
        FOLLOWING.asked.add(self)
        self.is_evaluating = not torch.is_grad_enabled()
        try:
            return self.held.pop() if self.held else self.fetch()
        except StopIteration:
            if self.after_last:
                self.after_last(self)
            raise

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        """Give the attributes of torch's iterator, as a script may use `_shutdown_workers`."""
        if name.startswith("__") or "_real" not in vars(self):
            raise AttributeError(name)
        return getattr(self.epoch and self._real, name)
