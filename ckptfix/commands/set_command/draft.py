"""Collect the edits of `ckptfix set`. Several settings may change one file, which is then written once."""

from dataclasses import dataclass, field
from typing import Any

from ckptfix.core.checkpoint import State
from ckptfix.core.edits import Edit, PutFile
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.formats.torchzip import TorchZip
from ckptfix.rules.command.settings_changed import CODE

Value = float | int | None


class RefusedError(Exception):
    """A setting can't be changed in this checkpoint. `finding` says why, and what to do instead."""

    def __init__(self, message: str, needs: str, file: str | None = None) -> None:
        self.finding = Finding(CODE, Severity.ERROR, message, file, needs=needs)


@dataclass(frozen=True)
class Row:
    """One number in the report, before and after the change. A value is None where the files don't hold it."""

    setting: str
    before: Value
    after: Value
    file: str | None = None


@dataclass
class Draft:
    """The edits that are planned so far, with the rows and notes that report them."""

    resume: Resume
    edits: dict[str, Edit] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)

    def value(self, file: str) -> Any:
        """Return what a `torch.save` file will hold after the edits so far."""
        if isinstance(edit := self.edits.get(file), PutFile):
            return edit.value
        content = self.resume.checkpoint.files[file].content
        assert isinstance(content, TorchZip)
        return content.value

    def update(self, file: str, entries: State) -> None:
        """Set these top-level entries in a `torch.save` file, unless it already has them."""
        if any(self.value(file).get(key) != entry for key, entry in entries.items()):
            self.edits[file] = PutFile(file, {**self.value(file), **entries})

    def show(self, setting: str, before: Value, after: Value, file: str | None = None) -> None:
        """Add a row to the report."""
        self.rows.append(Row(setting, before, after, file))

    def note(self, message: str, severity: Severity = Severity.INFO) -> None:
        """Add a note to the report, unless it already has one with this message."""
        if all(note.message != message for note in self.notes):
            self.notes.append(Finding(CODE, severity, message))

    def schedulers(self) -> list[str]:
        """Return the files that hold a scheduler.

        Those that a script registered by hand are included, since they are loaded last.
        """
        checkpoint = self.resume.checkpoint
        registered = [
            file
            for file, value in checkpoint.custom_objects.items()
            if isinstance(value, dict) and isinstance(value.get("last_epoch"), int) and "_last_lr" in value
        ]
        return [*checkpoint.schedulers, *registered]
