"""Write a result to a new folder and leave the source alone. Nothing is renamed, since some mounts can't."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ckptfix.core import progress
from ckptfix.core.errors import CkptfixError
from ckptfix.store import disk, writing
from ckptfix.store.changes import Changes, Review

MARKER = f"{disk.HOME}/incomplete-copy"


def is_incomplete(folder: Path) -> bool:
    """Return whether the folder is a copy that ckptfix has begun and not finished."""
    return (folder / MARKER).exists()


def check_destination(source: Path, output: Path) -> None:
    """Raise unless `output` is outside `source`, and is an empty folder or one that can be created."""
    if output.resolve().is_relative_to(source.resolve()):
        raise CkptfixError(f"--output {output} is inside {source}; leave the option out to work in place")
    if blocking := next((parent for parent in output.parents if parent.is_file()), None):
        raise CkptfixError(f"--output {output} can't be made, since {blocking} is a file")
    if disk.exists(output) and not (output.is_dir() and not any(output.iterdir())):
        raise CkptfixError(f"--output {output} already exists; name a new or empty folder")


def write_copy(files: Mapping[str, Path], changes: Changes, output: Path, review: Review | None = None) -> None:
    """Write `files` to `output` with the changes applied, the gate last. On any error, remove what was written."""
    kept = {name: path for name, path in files.items() if name not in changes.removals and name not in changes.writes}
    for path in kept.values():
        if not path.is_file():
            raise CkptfixError(f"{path} is not a plain file or a link to one, so it can't be copied")
    needed = sum(path.stat().st_size for path in kept.values()) + sum(new.size for new in changes.writes.values())
    created = [folder for folder in (output, *output.parents) if not folder.exists()]
    disk.require_space(created[-1].parent if created else output, needed)
    names = sorted({*kept, *changes.writes}, key=lambda name: name == changes.gate)

    for name in names:
        disk.check_inside(output, output / name)
    disk.create(output / MARKER, lambda _: None)  # Only one process can create this, so the folder is now ours.
    try:
        with progress.task("Writing", needed) as advance:
            for name in names:
                if name in kept:
                    disk.create(output / name, writing.copy_of(kept[name]), kept[name], advance)
                else:
                    new = changes.writes[name]
                    disk.create(output / name, new.write, files.get(new.like), advance)
        if review:
            review(disk.listing(output))
    except BaseException:
        with suppress(OSError):
            for name in reversed(names):
                (output / name).unlink(missing_ok=True)
            disk.delete(output / MARKER)
            for folder in [*sorted(output.rglob("*"), reverse=True), *created]:
                folder.rmdir()
        raise
    disk.delete(output / MARKER)
    with suppress(OSError):  # It may still hold a record, and an object store removes it with its last file.
        (output / disk.HOME).rmdir()
