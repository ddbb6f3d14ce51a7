"""What a file is when it is not what its name says: the things that downloads, copies and crashes leave behind."""

import re
from typing import IO

from ckptfix.core.file_errors import DamagedFileError

_AGAIN = "download it again"
_UNPACK = "unpack it, and put the file that is inside in its place"
_SIGNS = (
    (rb"version https://git-lfs", "is a Git LFS pointer, not the file itself", "run `git lfs pull` in its repository"),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|!--)",
        "is a web page, probably from a failed download",
        _AGAIN,
    ),
    (
        rb'\s*(<\?xml|<Error>|\{\s*"error"\s*:|Entry not found|Repository not found|Invalid username or password'
        rb"|Access to model |(404: )?Not Found)",
        "is a server's error message, from a failed download",
        _AGAIN,
    ),
    (rb"\x00\x05\x16\x07", "is macOS's record of another file's attributes", "take the file without `._` in its name"),
    (rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a", "is a compressed archive", _UNPACK),
)
_LONGEST_LOOK = 1 << 24


def check(head: bytes) -> None:
    """Raises if these first bytes tell what went wrong."""
    if not head:
        raise DamagedFileError("is empty")
    if not any(head):
        raise DamagedFileError("starts with zeros where its header should be, as after a crash in mid-save")
    for pattern, cause, remedy in _SIGNS:
        if re.match(pattern, head):
            raise DamagedFileError(cause, remedy)


def packed(name: str) -> DamagedFileError:
    return DamagedFileError(f"is a zip archive that holds {name}, and not one that torch.save wrote", _UNPACK)


def zero_tail(stream: IO[bytes], size: int) -> DamagedFileError | None:
    """For a file that can't end in zeros: its space was reserved, and the data never came."""
    count, step = 0, 1 << 12
    while count < min(size, _LONGEST_LOOK):
        step = min(2 * step, size - count)
        stream.seek(size - count - step)
        if rest := len(stream.read(step).rstrip(b"\0")):
            count += step - rest
            break
        count += step
    if count < 64:
        return None
    length = f"{'at least ' * (count >= _LONGEST_LOOK)}{count:,} of its {size:,} bytes"
    return DamagedFileError(f"ends in zeros, {length}, as after a crash or a download that stopped")


def cut_short(size: int, whole: int, qualifier: str = "") -> DamagedFileError:
    return DamagedFileError(f"is cut short: {qualifier}{whole - size:,} of its {whole:,} bytes are missing")
