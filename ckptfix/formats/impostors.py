"""Checks for files that are not what their name says, as left behind by failed downloads, copies and crashes."""

import re
from typing import IO

from ckptfix.core.file_errors import DamagedFileError

_DOWNLOAD_AGAIN = "download it again"
_UNPACK = "unpack it, and put the file that is inside in its place"
_SIGNATURES = (
    (rb"version https://git-lfs", "is a Git LFS pointer, not the file itself", "run `git lfs pull` in its repository"),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|!--)",
        "is a web page, probably from a failed download",
        _DOWNLOAD_AGAIN,
    ),
    (
        rb'\s*(<\?xml|<Error>|\{\s*"error"\s*:|Entry not found|Repository not found|Invalid username or password'
        rb"|Access to model |(404: )?Not Found)",
        "is a server's error message, from a failed download",
        _DOWNLOAD_AGAIN,
    ),
    (rb"\x00\x05\x16\x07", "is macOS's record of another file's attributes", "take the file without `._` in its name"),
    (rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a", "is a compressed archive", _UNPACK),
)
_LONGEST_TAIL = 1 << 24


def check(head: bytes) -> None:
    """Raise DamagedFileError if a file's first bytes show what went wrong with it."""
    if not head:
        raise DamagedFileError("is empty")
    if not any(head):
        raise DamagedFileError("starts with zeros where its header should be, as after a crash in mid-save")
    for pattern, cause, remedy in _SIGNATURES:
        if re.match(pattern, head):
            raise DamagedFileError(cause, remedy)


def packed(name: str) -> DamagedFileError:
    """Return the error for a zip archive that `torch.save` didn't write, which holds the file `name`."""
    return DamagedFileError(f"is a zip archive that holds {name}, and not one that torch.save wrote", _UNPACK)


def zero_tail(stream: IO[bytes], size: int) -> DamagedFileError | None:
    """Return an error if the file ends in at least 64 zero bytes, and None otherwise.

    Use it for a file that can't end in zeros. They then mean that its space was reserved and the data never came.
    """
    count, step = 0, 1 << 12
    while count < min(size, _LONGEST_TAIL):
        step = min(2 * step, size - count)
        stream.seek(size - count - step)
        if rest := len(stream.read(step).rstrip(b"\0")):
            count += step - rest
            break
        count += step
    if count < 64:
        return None
    qualifier = "at least " if count >= _LONGEST_TAIL else ""
    length = f"{qualifier}{count:,} of its {size:,} bytes"
    return DamagedFileError(f"ends in zeros, {length}, as after a crash or a download that stopped")


def cut_short(size: int, whole: int, qualifier: str = "") -> DamagedFileError:
    """Return the error for a file that has `size` bytes and should have `whole`."""
    return DamagedFileError(f"is cut short: {qualifier}{whole - size:,} of its {whole:,} bytes are missing")
