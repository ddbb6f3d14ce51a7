"""Configs and indexes, read as strictly as diffusers and transformers read them."""

import codecs
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.formats import impostors, limits


def read(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or raise DamagedFileError with the reason that it can't be loaded."""
    if path.stat().st_size > limits.HEADER:
        raise DamagedFileError("is far too large to be a config")
    with path.open("rb") as stream:
        data = stream.read()
    impostors.check(data[:256])
    if data.startswith(codecs.BOM_UTF8):
        raise DamagedFileError("starts with a byte-order mark, which its loader refuses; save it as plain UTF-8")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise DamagedFileError("is in UTF-16, with a byte-order mark, which its loader refuses; save it as plain UTF-8")
    if data.endswith(b"\0"):
        raise DamagedFileError("ends in zeros, as after a crash or a download that stopped")
    try:
        value = limits.parse_json(data)
    except UnknownFormatError as error:
        raise DamagedFileError(f"is no config: it {error}") from error
    except ValueError as error:
        raise DamagedFileError(f"is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise DamagedFileError("is JSON, but not a table of settings")
    return value


def read_or_empty(path: Path | None) -> dict[str, Any]:
    """Return what a JSON file holds, or nothing if it is absent or damaged."""
    with suppress(OSError, DamagedFileError):
        return read(path) if path else {}
    return {}
