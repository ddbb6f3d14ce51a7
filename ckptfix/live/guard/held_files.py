"""Keep files open while a script deletes them, so that they can be written back."""

import os
import shutil
from pathlib import Path
from typing import BinaryIO


class HeldFiles:
    """Deleted files whose contents are still at hand. They have no name on the disk, so the script sees no change."""

    def __init__(self) -> None:
        self._open: dict[Path, BinaryIO] = {}

    def __bool__(self) -> bool:
        return bool(self._open)

    def hold(self, path: Path) -> None:
        """Open this file, or each file of this folder."""
        for file in (path.absolute(), *path.absolute().rglob("*")):
            if file.is_file() and file not in self._open:
                self._open[file] = file.open("rb")

    def put_back(self) -> None:
        """Write each file again that is gone, with the time that it had."""
        held, self._open = self._open, {}
        for file, stream in held.items():
            with stream:
                if not file.exists():
                    status = os.fstat(stream.fileno())
                    file.parent.mkdir(parents=True, exist_ok=True)
                    with file.open("xb") as copy:
                        shutil.copyfileobj(stream, copy)
                    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))

    def release(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
