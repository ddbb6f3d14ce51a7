"""Bring a pass over a data loader to a recorded place, and check on the way that the data is the recorded data."""

from contextlib import suppress

from ckptfix.core.position import Place, States
from ckptfix.live.data import attributes, epochs, generators, samplers
from ckptfix.live.data.batches import Batches
from ckptfix.live.data.counters import LeftAloneError
from ckptfix.live.data.epochs import Epoch
from ckptfix.live.frameworks import accelerate as accelerate_api
from ckptfix.live.frameworks import torch as torch_api


class Replay:
    """An attempt to move one pass. It can be taken back until the script gets a batch."""

    def __init__(self, batches: Batches, place: Place) -> None:
        self._batches, self._place, loader = batches, place, batches.loader
        self.handles = epochs.run_generators(loader, batches.device) | epochs.sampler_state(loader)
        self.entry = generators.snapshot(self.handles)
        self._attributes = attributes.Kept(generators.own_parts_of(loader))
        self._of_samplers = attributes.Kept(
            [each for each in samplers.chain(loader).values() if generators.is_own(str(type(each).__module__))]
        )
        self._earlier = batches.epoch if batches.has_begun else None  # The script called `iter` before its load.
        self._wrapper = accelerate_api.asking_loader()
        self._entry_epoch = 0 if self._wrapper is None else self._wrapper.iteration
        self._had_workers = torch_api.has_waiting_workers(loader) and not self._earlier
        self.has_same_workers = (loader.num_workers, bool(loader.num_workers and loader.persistent_workers)) == (
            place.workers,
            place.has_persistent_workers,
        )

    def wind(self, *, decodes_all: bool, compares_values: bool) -> None:
        """Fetch up to the recorded batch, and hold it if accelerate is to have it. Raise if the data has changed.

        Without `decodes_all`, only the first batch and the last are decoded.
        """
        place, batches = self._place, self._batches
        epoch = self.begin(first_wanted=0 if decodes_all else place.fetched - 1)
        epoch.states_by_fetch = {place.fetched - 1: place.before_fetch} if decodes_all and place.fetched > 1 else {}
        last = batches.fetch()
        if epoch.batch_size != place.batch_size:
            raise LeftAloneError(f"the first batch's size is {epoch.batch_size}, and was {place.batch_size}")
        is_same = epoch.first_batch == place.first_batch
        with suppress(StopIteration):
            while epoch.fetched < place.fetched:
                last = batches.fetch()
        if epoch.fetched != place.fetched or epoch.indices() != place.indices:
            raise LeftAloneError("the sampler doesn't give the recorded order again")
        if not is_same and compares_values and self.has_same_workers and place.has_new_workers:
            raise LeftAloneError(
                "the same indices give other values, as when the dataset is built in another order, or it has changed"
            )
        if not place.is_over and epoch.is_ahead != (place.fetched > place.taken):
            raise LeftAloneError("the data loader is not prepared as it was")
        if epoch.is_ahead and not place.is_over:
            batches.held.append(last)

    def go_on_with(self, states: States) -> None:
        """Set the generators to their states at the save, and end the pass if it was over by then."""
        if self._place.is_exhausted:
            self._exhaust()
        generators.restore(self.handles, states)
        if self._place.is_over and not self._place.is_exhausted:
            self._exhaust()

    def _exhaust(self) -> None:
        with suppress(StopIteration):
            self._batches.fetch()

    def begin(self, first_wanted: int = 0) -> Epoch:
        """Begin the recorded pass again, with its workers as new or as old as they were."""
        place, batches, loader = self._place, self._batches, self._batches.loader
        batches.end()
        if place.has_new_workers:
            torch_api.stop_waiting_workers(loader)
        elif self.has_same_workers and not torch_api.has_waiting_workers(loader):
            batches.start(lambda _: iter(()))  # Starting the workers draws a number, which that pass didn't.
        self._set_epoch(place.epochs_before)
        generators.restore(self.handles, place.at_start)
        epochs.history(loader).changing.update(place.at_start)

        def prepare(epoch: Epoch) -> None:
            epoch.first_wanted = first_wanted
            if not loader.num_workers and not place.is_over:  # Workers have generators of their own.
                epoch.before_wanted = place.before_fetch

        return batches.begin(prepare)

    def begin_next(self, states: States) -> None:
        """Begin the pass after the recorded one, with these states in place of those that it ended with."""
        self._batches.end()
        self._attributes.empty_caches()
        self._set_epoch(self._place.epochs_before + 1)
        generators.restore(self.handles, states)
        if self._wrapper is not None:
            accelerate_api.share_sampler_state(self._wrapper)
        self._batches.begin()

    def take_back(self) -> None:
        """Begin the pass as the script would have."""
        self._batches.end()
        if not self._had_workers:
            torch_api.stop_waiting_workers(self._batches.loader)
        self._set_epoch(self._entry_epoch)
        self._attributes.put_back()
        self._of_samplers.put_back()
        generators.restore(self.handles, self._earlier.at_start if self._earlier else self.entry)
        epoch = self._batches.begin()
        if self._earlier:
            generators.restore(epoch.generators, self.entry)

    def _set_epoch(self, number: int) -> None:
        if self._wrapper is not None:
            self._wrapper.set_epoch(number)
