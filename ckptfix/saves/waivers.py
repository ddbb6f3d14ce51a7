"""The note that a run goes on without some of its files. docs/safety.md describes the format."""

from collections.abc import Mapping

from ckptfix.core.checkpoint import State
from ckptfix.saves import step_counts
from ckptfix.saves.folder import Folder

FILE = ".ckptfix-without.json"
_VERSION = 1


def settings(folder: Folder) -> dict[str, State]:
    """Return the folder's note as an entry of a checkpoint's `settings`, if it has one."""
    note = folder.use_json(FILE) if FILE in folder.files else None
    return {FILE: note} if note and note.get("version") == _VERSION else {}


def step_of(settings: Mapping[str, State], file: str) -> int | None:
    """Return the step at which the run went on without this file, if it did."""
    return step_counts.count_in(settings.get(FILE, {}), file)


def entries(file: str, step: int) -> State:
    return {"version": _VERSION, file: step}
