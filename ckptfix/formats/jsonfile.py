"""Configs and indexes, read as strictly as diffusers and transformers read them."""

import codecs
import json
from pathlib import Path
from typing import Any

from ckptfix.formats.errors import DamagedFileError

_LARGEST = 100_000_000


def read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _LARGEST:
        raise DamagedFileError("is far too large to be a config")
    data = path.read_bytes()
    if not data:
        raise DamagedFileError("is empty")
    if data.startswith(codecs.BOM_UTF8):
        raise DamagedFileError("starts with a byte-order mark, which its loader refuses; save it as plain UTF-8")
    try:
        value = json.loads(data.decode())
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise DamagedFileError("is JSON, but not a table of settings")
    return value
