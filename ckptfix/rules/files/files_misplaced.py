"""The checkpoint's files are further down, as in `checkpoint-500/checkpoint-500/`, or are still in an archive.

Unpacking an archive into a folder of its own name does that. The script looks only in the folder itself.
"""

from pathlib import Path

from ckptfix.core.findings import Finding, Severity

CODE = "files-misplaced"


def nested(folder: Path, inner: Path) -> Finding:
    """Return the error for a folder whose checkpoint files are further down, in `inner`."""
    below = inner.relative_to(folder).as_posix()
    message = f"the folder is nested: its files are in {below}/, where the script doesn't look"
    return Finding(CODE, Severity.ERROR, message, below, needs=f"move everything in {inner} up into {folder}")


def packed(archive: Path) -> Finding:
    """Return the error for a folder that holds only an archive."""
    message = f"the folder holds only {archive.name}, an archive that has not been unpacked"
    return Finding(CODE, Severity.ERROR, message, archive.name, needs=f"unpack {archive}")
