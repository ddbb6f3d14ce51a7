"""Follow each pass over a data loader: the state that it began with, the indices drawn and the batches fetched."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ckptfix.core.position import Place, States
from ckptfix.live.data import digests, generators, loops, sample_state, samplers
from ckptfix.live.data.generators import Handle
from ckptfix.live.frameworks import accelerate as accelerate_api
from ckptfix.live.process import frames

_HEAD = 64  # The digest of the indices covers this many of the first batches.


@dataclass
class History:
    """What the earlier passes over a loader have shown about its samplers' attributes."""

    passes: int = 0  # This many have begun, those that didn't train included.
    first_values: dict[str, int] = field(default_factory=dict)  # These are hashes.
    changing: set[str] = field(default_factory=set)  # These are state. The others are settings, and are never restored.
    dataset: list[int] | None = None  # This stands for the start of each of the dataset's lists, as it was first seen.
    numbers: dict[str, str] = field(default_factory=dict)  # These are digests of its arrays' starts and its floats.
    weights: str | None = None  # This is a digest of its samplers' weights, as they were first seen.


_histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()


def history(loader: Any) -> History:
    return _histories.setdefault(loader, History())


def has_dataset_changed(loader: Any) -> bool:
    """Return whether the dataset's lists, arrays, floats or switches are other than when this was first asked."""
    attributes = {**vars(type(loader.dataset)), **generators.attributes(loader.dataset)}
    lists = (value for value in attributes.values() if type(value) is list)
    now, known = [id(item) for items in lists for item in items[:_HEAD]], history(loader)
    known.dataset = now if known.dataset is None else known.dataset
    is_cache = len(now) != len(known.dataset) or id(None) in known.dataset
    if is_cache:  # What has been filled in, such as an epoch's negative samples, may be drawn anew in the next.
        known.dataset = now
    numbers = {
        name: digests.of_batch(value[:_HEAD] if np.ndim(value) else value)
        for name, value in attributes.items()
        if type(value) in (float, bool, torch.Tensor, np.ndarray)
    }
    known.numbers = numbers | known.numbers
    return (now != known.dataset and not is_cache) or not numbers.items() <= known.numbers.items()


def have_weights_changed(loader: Any) -> bool:
    """Return whether the weights by which a sampler draws are other than when this was first asked."""
    weights = [generators.attributes(sampler).get("weights") for sampler in samplers.chain(loader).values()]
    now, known = digests.of_batch(weights), history(loader)
    known.weights = known.weights or now
    return now != known.weights


def _counts(loader: Any) -> dict[str, int]:
    """Return the whole numbers among the attributes of the dataset and of the collate function."""
    owners = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
    attributes = ((owner, item) for owner, value in owners.items() for item in generators.attributes(value).items())
    return {f"{owner}.{name}": value for owner, (name, value) in attributes if type(value) is int}


def run_generators(loader: Any, device: torch.device) -> dict[str, Handle]:
    """Return the generators that fetching and training may draw from: the process's, the script's and the dataset's."""
    found = generators.of_process(device) | generators.of_own_modules()
    for frame in reversed(frames.of_script()):
        found |= generators.of_script(frames.variables(frame))
    if loader is not None:
        found |= generators.inside("dataset", loader.dataset) | generators.inside("collate", loader.collate_fn)
    return found


def sampler_state(loader: Any) -> dict[str, Handle]:
    return samplers.generators_of(loader) | samplers.numbers_of(loader)


class Epoch:
    """One pass over a data loader. It outlives the pass, and holds neither the loader nor its workers."""

    def __init__(self, loader: Any, device: torch.device) -> None:
        self.obstacle: str | None = None  # This says why the pass has no position that can be recorded.
        self.drawn = self.fetched = 0
        self.is_exhausted = self.was_dataset_changed = False
        self.generators: dict[str, Handle] = {}
        self.at_start: States = {}
        self.before_fetch: Callable[[], States] = dict
        self.at_next_request: Callable[[], States] | None = None  # This is the first `before_fetch` since it was None.
        self.when_left: States = {}  # The script broke out of the pass with these.
        self.loop: loops.Loop | None = None
        self.loop_at_start: dict[str, int] = {}
        self.is_ahead, self.epochs_before = False, 0
        self.first_batch = self.counting = ""
        self._counts: dict[str, int] = {}
        # A resume sets these. Only the first batch and those from `first_wanted` on are fetched.
        self.first_wanted = 0
        self.before_wanted: States = {}
        self.states_by_fetch: dict[int, States] = {}
        self._ahead: Any = None
        self._head: list[Any] = []
        self._recent: deque[Any] = deque(maxlen=(loader.prefetch_factor or 0) * loader.num_workers + 2)
        self._workers, self._is_persistent = loader.num_workers, bool(loader.persistent_workers and loader.num_workers)
        self._has_new_workers = not self._is_persistent or loader._iterator is None
        self._samples = self._batches = 0
        self.number = 0  # This counts the passes over its loader in this process, from 1.
        with self._following():
            self.number = history(loader).passes = history(loader).passes + 1
            self.obstacle = obstacle_in(loader)
            if not self.obstacle:
                self.was_dataset_changed, self._counts = has_dataset_changed(loader), _counts(loader)
                have_weights_changed(loader)
                self.generators = run_generators(loader, device)
                self.at_start = generators.snapshot(self.generators | sampler_state(loader))

    @property
    def taken(self) -> int:
        """The number of batches that the script has had."""
        return self.fetched - (self.is_ahead and not self.is_exhausted)

    @property
    def is_over(self) -> bool:
        return self.is_exhausted or (not self.is_ahead and self.fetched == self._batches)

    @property
    def batch_size(self) -> int:
        return len(self._head[0]) if self._head and isinstance(self._head[0], list | tuple) else 1

    def drawing(self, indices: Iterator[Any]) -> Iterator[Any]:
        """Yield the sampler's indices for each batch that is to be fetched, and take note of them all."""
        for index in indices:
            number, self.drawn = self.drawn, self.drawn + 1
            if number < _HEAD:
                self._head.append(index)
            self._recent.append(index)
            if number == 0 or number >= self.first_wanted:
                yield index
            if self.drawn == self.first_wanted and self.before_wanted:
                generators.restore(self.generators, self.before_wanted)
                self.before_fetch = partial(dict, self.before_wanted)

    def fetch(self, batches: Iterator[Any]) -> Any:
        """Return the next batch of torch's iterator."""
        if self.states_by_fetch:
            generators.restore(self.generators, self.states_by_fetch.pop(self.fetched, {}))
        self._ahead = None
        if not self.obstacle:
            self.before_fetch = generators.deferred_snapshot(self.generators)
            self.at_next_request = self.at_next_request or self.before_fetch
        try:
            batch = next(batches)
        except StopIteration:
            self.is_exhausted = True
            raise
        except BaseException:
            self.obstacle = "the data loader had raised an error in this epoch"
            raise
        self.fetched = max(self.fetched, self.first_wanted) + 1 if self.fetched else 1
        self._ahead = batch if self.is_ahead else None
        if self.fetched == 1 and not self.obstacle:
            with self._following():
                self.first_batch = digests.of_batch(batch)
        return batch

    def find_loop(self, iterator_type: type) -> None:
        """Note which loop asks for the first batch, and whether accelerate fetches ahead of it."""
        with self._following():
            wrapper = accelerate_api.asking_loader()
            self.is_ahead, self.epochs_before = wrapper is not None, wrapper.iteration if wrapper is not None else 0
            if wrapper is not None and not accelerate_api.reads_on_each_rank(wrapper):
                self.obstacle = self.obstacle or "one process reads the data for all of them"
            if not self.obstacle:
                self.loop = loops.find(iterator_type)
                self.loop_at_start = self.loop.values() or {}

    def measure(self, loader: Any) -> None:
        """Note the loader's size, and keep of the samplers' first state only what changes. Call it once it trains."""
        if self.obstacle:
            return
        with self._following():
            numbers = samplers.numbers_of(loader)
            handles = self.generators | samplers.generators_of(loader) | numbers
            now, known = generators.snapshot(handles), history(loader)
            self._samples = sample_count(loader)
            self.counting = min((name for name, _ in self._counts.items() - _counts(loader).items()), default="")
            self.counting = self.counting or sample_state.changed_by(loader)
            with suppress(TypeError, NotImplementedError):
                self._batches = len(loader)
            generators.restore(handles, now)  # A sampler may find its length by going through an epoch.
            for name in numbers.keys() & self.at_start.keys():
                state = self.at_start[name]
                if state != now[name] or known.first_values.setdefault(name, hash(state)) != hash(state):
                    known.changing.add(name)
            kept = self.at_start.keys() - (numbers.keys() - known.changing)
            self.at_start = {name: state for name, state in self.at_start.items() if name in kept}

    def note_left(self) -> None:
        """Note the generators' states if the script has dropped the pass before its end."""
        if not (self.is_over or self.obstacle):
            with self._following():
                self.when_left = generators.snapshot(self.generators)

    def indices(self) -> str:
        """Return a digest of the indices of the first batches and of the one that was fetched last."""
        last = self._recent[self.fetched - self.drawn - 1]
        return digests.of_indices([*self._head[: self.fetched], last])

    def next_batch(self) -> str:
        """Return a digest of the batch that accelerate holds for the script's next step, if there is one."""
        return "" if self._ahead is None else digests.of_batch(self._ahead)

    def place(self, *, digests_next_batch: bool) -> Place:
        return Place(
            samples=self._samples,
            batch_size=self.batch_size,
            batches=self._batches,
            workers=self._workers,
            has_persistent_workers=self._is_persistent,
            has_new_workers=self._has_new_workers,
            epochs_before=self.epochs_before,
            taken=self.taken,
            fetched=self.fetched,
            is_over=self.is_over,
            is_exhausted=self.is_exhausted,
            indices=self.indices(),
            first_batch=self.first_batch,
            next_batch=self.next_batch() if digests_next_batch else "",
            at_start=self.at_start,
            before_fetch=self.before_fetch(),
        )

    @contextmanager
    def _following(self) -> Iterator[None]:
        """Give up this pass's position, and not the script, if the block fails."""
        try:
            yield
        except loops.UnknownLoopError as error:
            self.obstacle = str(error)
        except Exception as error:  # Only its type goes in the record, since its message may hold a path.
            self.obstacle = f"ckptfix could not follow the data loader ({type(error).__name__})"


def sample_count(loader: Any) -> int:
    return len(loader.dataset) if hasattr(loader.dataset, "__len__") else 0


def obstacle_in(loader: Any) -> str | None:
    """Return why no position can be kept for this loader, or None."""
    parts = list(samplers.chain(loader).values())
    if isinstance(loader.dataset, IterableDataset):
        return "an IterableDataset can't be wound forward"
    if any(map(accelerate_api.is_skipping, parts)):
        return "the script skips batches itself, with skip_first_batches"
    if any(hasattr(type(part), "load_state_dict") for part in (loader, *parts)):
        return "the script's sampler keeps its own position"
    holders = (part for part in generators.own_parts_of(loader) if not issubclass(type(part), torch.nn.Module))
    if any(hasattr(type(part), "load_state_dict") for part in holders):
        return "the script's dataset or collate function keeps its own state"
    if loader.num_workers and not getattr(loader, "in_order", True):
        return "the workers give their batches in no fixed order"
    return None
