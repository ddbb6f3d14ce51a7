"""Find and read the other checkpoints of the same run, which lie beside the one that is being read."""

import filecmp
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from ckptfix.core.checkpoint import Address, Checkpoint
from ckptfix.core.errors import CkptfixError, UnsupportedError
from ckptfix.core.tensor import Tensor
from ckptfix.formats.detect import Content, state_dict
from ckptfix.saves import save_order
from ckptfix.saves.file_times import SAME_TIME_SECONDS, is_far_from_its_save
from ckptfix.saves.folder import Folder
from ckptfix.store import disk, journal
from ckptfix.store.record import fingerprint

T = TypeVar("T")
_NEAREST = 3  # Only this many on each side are compared, since a run may have hundreds of checkpoints.
_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)")


@dataclass(frozen=True)
class Sibling:
    """A folder beside a checkpoint whose name differs only in its number."""

    path: Path
    number: int  # This is the number in its name, which may count steps, epochs or saves.

    def read(self, file: str, interpret: Callable[[Any], T]) -> T | None:
        """Return what one of its `torch.save` files holds, or None if that is absent or damaged."""
        with suppress(UnsupportedError, OSError):
            return _holding(self.path, file).use_all(re.escape(file), interpret).get(file)
        return None

    def tensors_in(self, file: str) -> Mapping[str, Tensor]:
        """Return the tensors in one of its weights files, or none if that is absent or damaged."""
        return state_dict(content_of(self.path, file)) or {}

    def has_copy(self, checkpoint: Checkpoint, file: str | None) -> bool:
        """Return whether this sibling has an identical copy of the checkpoint's file.

        Large files that are mostly frozen differ only late, so a sample of each is compared first.
        """
        file = Address.named(file or "").file
        checkpoint_file, sibling_file = checkpoint.path / file, self.path / file
        with suppress(OSError):
            are_files = checkpoint_file.is_file() and sibling_file.is_file()
            return (
                are_files
                and fingerprint(checkpoint_file) == fingerprint(sibling_file)
                and filecmp.cmp(checkpoint_file, sibling_file, shallow=False)
            )
        return False

    def has_original(self, checkpoint: Checkpoint, file: str) -> bool:
        """Return whether the checkpoint's file is a copy of this sibling's, and not the other way round.

        The copy is the one whose time is far from those of its neighbours. If neither is, the earlier save has the
        original.
        """
        file = Address.named(file).file
        if not self.has_copy(checkpoint, file):
            return False
        if is_far_from_its_save(checkpoint.path, self.path, file):
            return True
        is_earlier = self.number < (number_in_name(checkpoint.path) or 0)
        return is_earlier and not is_far_from_its_save(self.path, checkpoint.path, file)


def content_of(folder: Path, file: str) -> Content | None:
    """Return a file's header, or None if it is absent, damaged or of no known format."""
    with suppress(UnsupportedError, OSError):
        return _holding(folder, file).peek(file).content
    return None


def _holding(path: Path, name: str) -> Folder:
    """Return a folder from which this one file, or this part of a file, can be read."""
    address = Address.named(name)
    folder = Folder(path, {address.file: path / address.file}, reads_values=False)
    if address.path:
        folder.expose(address)
    return folder


def number_in_name(path: Path) -> int | None:
    """Return the last number in a folder's name, or None if it has none."""
    match = _NUMBERED.fullmatch(path.absolute().name)
    return int(match[2]) if match else None


def named_alike(checkpoint: Checkpoint) -> list[Sibling]:
    """Return the folders whose names differ from this one's only in their number, the nearest earlier one first."""
    return _siblings_of(checkpoint.path.absolute())


def lost_model(path: Path, files: Collection[str]) -> str | None:
    """Return the model file of accelerate's that the nearest other save has, if this one has no file in its place."""
    for nearest in _siblings_of(path.absolute())[:1]:
        with suppress(OSError):
            sibling_files = set(disk.listing(nearest.path))
            if files and sibling_files.issuperset(files):
                return min(sibling_files.difference(files) & {"model.safetensors", "pytorch_model.bin"}, default=None)
    return None


def _siblings_of(path: Path) -> list[Sibling]:
    """Return the siblings of a folder: the earlier ones and then the later ones, each nearest first."""
    name = _NUMBERED.fullmatch(path.name)
    if name is None:
        return []
    found = []
    with suppress(OSError):
        for entry in path.parent.iterdir():
            other = _NUMBERED.fullmatch(entry.name)
            if other and (other[1], other[3]) == (name[1], name[3]) and other[2] != name[2] and entry.is_dir():
                found.append(Sibling(entry, int(other[2])))
    return sorted(found, key=lambda sibling: (sibling.number > int(name[2]), abs(sibling.number - int(name[2]))))


def of_same_run(checkpoint: Checkpoint) -> Iterator[Sibling]:
    """Yield the siblings that may be of the same run.

    One with an earlier step and a later time is of a later attempt.
    """
    number, written = number_in_name(checkpoint.path) or 0, save_order.time_written(checkpoint.path)
    for sibling in named_alike(checkpoint):
        gap = save_order.time_written(sibling.path) - written
        is_out_of_turn = bool(written) and (
            gap > SAME_TIME_SECONDS if sibling.number < number else gap < -SAME_TIME_SECONDS
        )
        if not is_out_of_turn and is_of_same_run(sibling, checkpoint):
            yield sibling


def is_of_same_run(sibling: Sibling, checkpoint: Checkpoint) -> bool:
    """Return whether the sibling's weights have the checkpoint's keys and shapes.

    Another run may have used the same output folder.
    """
    weights = [weight for weight in checkpoint.weights if weight.file not in checkpoint.custom_objects]
    tensors_by_file = {file: sibling.tensors_in(file) for file in {weight.file for weight in weights}}
    return bool(tensors_by_file) and all(
        (tensor := tensors_by_file[weight.file].get(weight.key)) and tensor.shape == weight.tensor.shape
        for weight in weights
    )


def has_more_weights(sibling: Sibling, checkpoint: Checkpoint) -> bool:
    """Return whether the sibling's files hold further weights, as when the run has since stopped training some."""
    counts = Counter(weight.file for weight in checkpoint.weights if weight.file not in checkpoint.custom_objects)
    return any(len(sibling.tensors_in(file)) > number for file, number in counts.items())


def previous(checkpoint: Checkpoint, *, even_if_repaired: bool = False) -> Sibling | None:
    """Return the nearest earlier checkpoint, unless ckptfix has changed either, which would explain any difference."""
    return previous_of(checkpoint.path, even_if_repaired=even_if_repaired)


def previous_of(path: Path, *, even_if_repaired: bool = False) -> Sibling | None:
    """Return what `previous` does, for a folder that has yet to be read."""
    number, nearest = number_in_name(path), next(iter(_siblings_of(path.absolute())), None)
    if nearest is None or number is None or nearest.number > number:
        return None
    return nearest if even_if_repaired or not (_is_repaired(path) or _is_repaired(nearest.path)) else None


def nearest(checkpoint: Checkpoint) -> list[Sibling]:
    last = previous(checkpoint)
    earlier = [other for other in named_alike(checkpoint) if last and other.number <= last.number]
    return [*earlier[:_NEAREST], *following(checkpoint)[:_NEAREST]]


def with_like_weights(checkpoint: Checkpoint) -> list[Sibling]:
    """Return the nearest siblings, and any earlier one whose weights look the same where the previous save's don't."""
    last, found = previous(checkpoint), nearest(checkpoint)
    if last is None:
        return found
    far = [other for other in named_alike(checkpoint) if other.number < last.number and other not in found]
    for file in sorted({weight.file for weight in checkpoint.weights}) if far else ():
        if (mark := _fingerprint(checkpoint.path / file)) and mark != _fingerprint(last.path / file):
            found += [other for other in far if _fingerprint(other.path / file) == mark]
    return found


def _fingerprint(path: Path) -> str | None:
    try:
        status = path.stat()
        return _fingerprint_at(path, status.st_ino, status.st_ctime_ns)
    except OSError:
        return None


@lru_cache(maxsize=4096)  # The report on a run compares each save with all the others.
def _fingerprint_at(path: Path, inode: int, changed: int) -> str:
    """Return the fingerprint that a file has in this version of it."""
    return fingerprint(path)


def following(checkpoint: Checkpoint) -> list[Sibling]:
    """Return the later checkpoints, the nearest first, unless ckptfix has changed this one."""
    number = number_in_name(checkpoint.path) or 0
    later = [sibling for sibling in named_alike(checkpoint) if sibling.number > number]
    return [] if later and _is_repaired(checkpoint.path) else later


def before(checkpoint: Checkpoint, sibling: Sibling) -> Sibling | None:
    """Return the checkpoint that comes just before one of the earlier ones."""
    return next((other for other in named_alike(checkpoint) if other.number < sibling.number), None)


def was_rewritten(checkpoint: Checkpoint, file: str) -> bool:
    """Return whether ckptfix wrote this file, which then need not follow from that of the checkpoint before."""
    entries = (entry for change in journal.read_all(checkpoint.path) for entry in change.entries)
    return file in checkpoint.staged or any(entry.name == file for entry in entries)


def _is_repaired(path: Path) -> bool:
    """Return whether ckptfix has changed the folder. A journal that can't be read counts as a change."""
    try:
        return bool(journal.read_all(path))
    except (CkptfixError, OSError):
        return True
