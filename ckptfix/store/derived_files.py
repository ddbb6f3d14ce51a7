"""Track the files that `set` made from those in the hook's record, so that the record still applies to them.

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
FILE = f"{disk.HOME}/record-v1/heirs.json"  # It serves every version of the record.
_MAX_BYTES = 1_000_000


def is_derived(folder: Path, hook_record: Record, name: str, files: Mapping[str, Path]) -> bool:
    """Return whether the named file is the recorded one, apart from what `set` has changed."""
    if name not in hook_record.files or name not in files or not files[name].is_file():
        return False
    current_fingerprint = record.fingerprint(files[name])
    return hook_record.files[name] in (current_fingerprint, _read(folder).get(current_fingerprint))


def add_to_record(hook_record: Record, source: Path, result: Path, names: Collection[str]) -> None:
    """Store that the named files in `result` are derived from the recorded ones.

    `names` are files that the record applied to before the change.
    """
    derived = _read(source) | {record.fingerprint(result / name): hook_record.files[name] for name in names}
    if (result / FILE).parent.resolve() == result.resolve() / Path(FILE).parent:
        (result / FILE).unlink(missing_ok=True)
        data = json.dumps({"version": VERSION, "files": derived}).encode()
        disk.create(result / FILE, lambda stream: stream.write(data))


def _read(folder: Path) -> dict[str, str]:
    """Return the stored map from derived to recorded fingerprints, which is empty if it can't be read."""
    path = folder / FILE
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        if path.is_file() and path.stat().st_size < _MAX_BYTES:
            value = json.loads(path.read_bytes())
            return dict(value["files"]) if value["version"] == VERSION else {}
    return {}
