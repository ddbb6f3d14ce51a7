"""Count the backward passes on each batch, to tell a save that comes before the script has done with its batch."""


class Passes:
    """The backward passes of one run. A script may take several on a batch, as when it splits it or repeats it."""

    def __init__(self) -> None:
        self.is_last_batch = False  # An epoch's last batch may be short, and so have fewer.
        self.was_saved_too_early = False  # A pass on the same batch has followed the last save.
        self._on_this_batch = self._fewest = 0
        self._is_on_saved_batch = False

    def note(self, *, is_new_batch: bool) -> None:
        if is_new_batch:
            if self._on_this_batch and not self.is_last_batch:
                self._fewest = min(self._fewest or self._on_this_batch, self._on_this_batch)
            self._on_this_batch, self._is_on_saved_batch = 0, False
        self._on_this_batch += 1
        self.was_saved_too_early |= self._is_on_saved_batch

    def saved(self) -> None:
        self._is_on_saved_batch, self.was_saved_too_early = True, False

    @property
    def are_unfinished(self) -> bool:
        """Whether this batch has had fewer passes than any earlier one."""
        return self._on_this_batch < self._fewest and not self.is_last_batch
