"""Free the name of a skipped checkpoint for a script that saves under a temporary name and then renames its save."""

import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from ckptfix.live.guard import saving
from ckptfix.live.guard.latest import CHOICE
from ckptfix.store import record


@cache
def watch() -> None:
    """Install an audit hook, once. `os.rename` would fail on the old folder, and `shutil.move` would move into it."""

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event in ("os.rename", "shutil.move") and CHOICE.skipped:
            source, destination = (Path(os.fsdecode(path)) for path in args[:2])
            if source.is_dir() and destination.resolve() in CHOICE.skipped and _is_save(source):
                saving.set_aside_if_skipped(destination)

    sys.addaudithook(audit)


def _is_save(folder: Path) -> bool:
    """Return whether the hook has recorded this folder. Another may be a part that belongs inside the destination."""
    return record.read(folder) is not None
