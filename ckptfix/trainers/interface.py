"""The interface that each trainer's module provides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckptfix.core.target import Resume, Script, Target
from ckptfix.rules.rule import Rule
from ckptfix.saves.folder import Folder
from ckptfix.saves.run_names import Listing


@dataclass(frozen=True)
class Trainer:
    """A way of saving and loading checkpoints.

    The `Resume` that `read` returns describes what this trainer does when it loads a checkpoint.
    """

    # The title is empty for a trainer that is only another target for another trainer's folders.
    title: str
    scripts: tuple[Script, ...]  # Each script has a name for --layout.
    read: Callable[[Folder, Target], Resume | None]  # It returns None for a folder of another kind.
    rules: tuple[Rule, ...] = ()  # They are run on every checkpoint, and find nothing in those of other trainers.
    marker: str | None = None  # A folder that has this file is a checkpoint, whatever its name.
    names: str | None = None  # So is a folder whose name matches this pattern.
    last_file: str | None = None  # A save writes this last, so without it the save never finished.
    # This lists a run's saves as the trainer would. It returns None for a run of another trainer.
    saves: Callable[[Path], Listing | None] | None = None
    # This tells whether a folder has a name that the trainer gives again to a later step, after a resume.
    reuses_name: Callable[[Path], bool] | None = None
    # For a trainer that resumes from its newest file, this lists a folder's saves in the order of age that they need.
    by_age: Callable[[Path], Sequence[Path]] | None = None
    reads_lone_files: bool = False  # Its checkpoints may be single files.
    can_set: bool = False  # `set` knows every place where it keeps its learning rates and counters.

    @property
    def layouts(self) -> tuple[str, ...]:
        """Return the values of --layout that select this trainer."""
        return tuple(script.layout for script in self.scripts)
