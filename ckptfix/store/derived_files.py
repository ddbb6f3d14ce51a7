"""Files that `set` made from those in the hook's record, and that the record still holds for.

`.ckptfix/record-v1/heirs.json` maps the fingerprint of each to that of the recorded file. That stays true whatever
happens to the folder, so it needs no journal, and losing it loses only the record's evidence.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from ckptfix.core.process import Record
from ckptfix.store import disk, record

VERSION = 1
FILE = str(Path(record.FILE).with_name("heirs.json"))
_LARGEST = 1_000_000


def is_derived(folder: Path, own: Record, name: str, files: Mapping[str, Path]) -> bool:
    """Whether this file is the recorded one, but for what `set` has changed."""
    if name not in own.files or name not in files or not files[name].is_file():
        return False
    present = record.fingerprint(files[name])
    return own.files[name] in (present, _read(folder).get(present))


def add_to_record(own: Record, source: Path, result: Path, names: Collection[str]) -> None:
    """`names` descended from the record before the change. A result in another folder gets the record too."""
    heirs = _read(source) | {record.fingerprint(result / name): own.files[name] for name in names}
    if result != source:
        record.write(result, own)
    if (result / FILE).parent.resolve() == result.resolve() / Path(FILE).parent:
        (result / FILE).unlink(missing_ok=True)
        data = json.dumps({"version": VERSION, "files": heirs}).encode()
        disk.create(result / FILE, lambda stream: stream.write(data))


def _read(folder: Path) -> dict[str, str]:
    path = folder / FILE
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        if path.is_file() and path.stat().st_size < _LARGEST:
            value = json.loads(path.read_bytes())
            return dict(value["files"]) if value["version"] == VERSION else {}
    return {}
