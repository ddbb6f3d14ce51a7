"""The hook's part in an exact resume: put the position in each record, and say how a resume goes on."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptfix.core.position import Position
from ckptfix.core.target import Resume
from ckptfix.live.data.continuing import Outcome
from ckptfix.live.data.tracker import Tracker
from ckptfix.live.guard import messages
from ckptfix.store import record
from ckptfix.targets import choice, secrets

_NOT_COMPARED = "No later step is recorded to compare with, so any state that the script never saves is unchecked"


class DataPosition:
    """The data position of one Accelerator's run. A failure here ends the tracking, and never the run."""

    def __init__(self, accelerator: Any) -> None:
        self._tracker: Tracker | None = None
        self._loaded = ""  # This names the checkpoint in messages.
        self._knows_script = False  # It is a stock script, whose checkpoints are known to hold all of its state.
        self._saves: list[tuple[Path, Position]] = []  # These were made since the last step.
        try:
            self._tracker = Tracker(accelerator)
        except Exception as error:
            self._give_up(error)

    def turn_off(self) -> None:
        """Stop tracking, as for a trainer that finds its own place in the data."""
        if self._tracker:
            self._tracker.close()
        self._tracker = None

    def prepared(self) -> None:
        try:
            if self._tracker:
                self._tracker.prepared()
        except Exception as error:
            self._give_up(error)

    def loaded(self, folder: Path, resume: Resume | None) -> None:
        step = resume and resume.checkpoint.step
        self._loaded = folder.name if step is None else f"step {step}"
        self._knows_script = resume is not None and choice.knows_script(resume.target)
        try:
            if self._tracker:
                self._tracker.loaded(folder, resume)
        except Exception as error:
            self._give_up(error)

    def backward(self, loss: Any) -> None:
        try:
            outcome = self._tracker and self._tracker.backward(loss)
            if outcome and (text := _report(outcome, knows_script=self._knows_script)):
                messages.say(f"{self._loaded}: {text}")
        except Exception as error:
            self._give_up(error)

    def stepped(self, *, was_taken: bool) -> None:
        try:
            if self._tracker:
                self._tracker.recorder.stepped(was_taken=was_taken)
            if difference := self._tracker and self._tracker.first_step_difference():
                messages.say(f"{self._loaded}: {difference}")
            while self._tracker and self._saves:
                folder, saved = self._saves.pop()
                if (later := self._tracker.one_step_later(saved)) != saved:
                    _rewrite(folder, saved, later)
        except Exception as error:
            self._give_up(error)

    def at_save(self, folder: Path) -> Position | None:
        """Return the position to record in this folder."""
        if self._tracker is None:
            return None
        try:
            position = self._tracker.position()
        except Exception as error:
            self._give_up(error)
            return None
        self._saves = [*self._saves[-1:], (folder.absolute(), position)]  # A script may save `best` and `last`.
        return position

    def _give_up(self, error: Exception) -> None:
        self.turn_off()
        messages.say(f"the data position is NOT guarded: ckptfix could not follow it ({secrets.summary(error)})")


def _report(outcome: Outcome, *, knows_script: bool) -> str:
    """Return how the resume goes on. It is empty for a script with no data loader, unless something differs."""
    if outcome.obstacle:
        left = f"the data is left as the script has it, since {outcome.obstacle}"
        if outcome.caveats:
            return "; ".join([left, *outcome.caveats])
        if outcome.was_step_compared:
            return f"{left}. This step has the loss that it had in the run that saved, but later ones are unchecked"
        return f"{left}. The resume may not be exact"
    text = "; ".join(filter(None, [outcome.where and f"continuing {outcome.where}", *outcome.caveats]))
    is_unchecked = outcome.where and not (outcome.caveats or outcome.was_step_compared or knows_script)
    return f"{text}. {_NOT_COMPARED}" if is_unchecked else text


def _rewrite(folder: Path, saved: Position, later: Position) -> None:
    """Replace the position in a record, unless the folder has been moved or saved over."""
    with suppress(OSError):
        if (old := record.read(folder)) and old.position == saved:
            record.rewrite(folder, replace(old, position=later))
