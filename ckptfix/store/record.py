"""The hook's record of a save, in `.ckptfix/record-v2/`. docs/hook.md describes the format, and version 1."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar
from urllib.parse import urlsplit

from ckptfix import __version__
from ckptfix.core.process import LiveGroup, LiveModel, LiveOptimizer, Parameter, Record, Setup
from ckptfix.store import disk, position_json

T = TypeVar("T")
VERSION = 2
_FILES = {version: f"{disk.HOME}/record-v{version}/record.json" for version in (VERSION, 1)}
FILE = _FILES[VERSION]
_MAX_BYTES = 100_000_000
_END, _SAMPLE, _SAMPLES = 1 << 20, 4096, 256


def fingerprint(path: Path) -> str:
    """Return a file's size and a hash of both its ends and of samples in between. A small file is hashed whole.

    It only samples, since a save must not wait for a second pass over its files. A zip ends with its CRCs, so the hash
    covers those.
    """
    size, digest = path.stat().st_size, hashlib.sha256()
    pieces = [(0, _END), *((size * n // _SAMPLES, _SAMPLE) for n in range(_SAMPLES)), (size - _END, _END)]
    with path.open("rb") as stream:
        for start, length in pieces if size > 4 * _END else [(0, size)]:
            stream.seek(start)
            digest.update(stream.read(length))
    return f"{size}:{digest.hexdigest()}"


def is_unchanged(record: Record, name: str, files: Mapping[str, Path]) -> bool:
    """Return whether the named file still has the fingerprint that the record gives for it."""
    return (
        name in record.files
        and name in files
        and files[name].is_file()
        and fingerprint(files[name]) == record.files[name]
    )


def last_part(location: str) -> str:
    """Return the name that ends a path with either kind of slash, a Hub id, or a URL without its query."""
    is_url = "://" in location
    return PureWindowsPath(urlsplit(location).path if is_url else location).name


def _publishable(base: str | None) -> str | None:
    """Return the base model's name in a form that is safe to publish: a Hub id whole, or else only the last part.

    A script's --push_to_hub uploads the record.
    """
    if base is None:
        return None
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", base) and not os.path.lexists(base.partition("/")[0])
    return base if is_hub_id else last_part(base) or None


def encoded(record: Record) -> bytes:
    """Return the record's file, which holds no local path."""
    setup = record.setup
    value = {
        "version": VERSION,
        "written_by": f"ckptfix {__version__}",
        "script": last_part(record.script),
        "base": _publishable(record.base),
        "libraries": record.libraries,
        "processes": record.processes,
        "models": [{"class": model.kind, "lora": model.lora, "alpha": model.alpha} for model in setup.models],
        "optimizers": [
            [
                [{"model": p.model, "key": p.key, "shape": p.shape} for p in group.parameters]
                for group in optimizer.groups
            ]
            for optimizer in setup.optimizers
        ],
        "files": record.files,
        "overwritten": record.is_overwritten,
        "position": record.position and position_json.encoded(record.position),
    }
    text = json.dumps(value)
    return (text if len(text) < _MAX_BYTES else json.dumps(value | {"position": None})).encode()


def write(folder: Path, record: Record) -> None:
    """Write the record in place of any that the folder has, of whichever version."""
    for name in _FILES.values():
        if (folder / name).parent.resolve() != folder.resolve() / Path(name).parent:
            raise OSError(f"{(folder / name).parent} is a link")
    data = encoded(record)
    for name in _FILES.values():
        (folder / name).unlink(missing_ok=True)  # A truncated record is read as no record, so no rename is needed.
    disk.create(folder / FILE, lambda stream: stream.write(data))


def rewrite(folder: Path, record: Record) -> None:
    """Replace the record of a finished save in one rename, so that a kill leaves the old one or the new."""
    staged = (folder / FILE).with_suffix(".new")
    try:
        disk.create(staged, lambda stream: stream.write(encoded(record)))
        staged.replace(folder / FILE)
    finally:
        staged.unlink(missing_ok=True)


def read(folder: Path) -> Record | None:
    """Return the folder's record, or None if it has no valid one. A checkpoint is complete without a record."""
    for version, name in _FILES.items():
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            if (folder / name).is_file() and (folder / name).stat().st_size < _MAX_BYTES:
                value = json.loads((folder / name).read_bytes())
                return _parsed(value) if value["version"] == version else None
    return None


def files_in(folder: Path) -> dict[str, Path]:
    """Return the record's files, and those that extend it, by their names in the folder. A copy takes them along."""
    paths = (path for name in _FILES.values() for path in (folder / name).parent.glob("*.json"))
    return {path.relative_to(folder).as_posix(): path for path in paths if path.is_file() and not path.is_symlink()}


def _parsed(value: Any) -> Record:
    """Return the record that a JSON value describes, checking the types of its fields."""

    def parameter(slot: Any) -> Parameter:
        model = None if slot["model"] is None else _as(int, slot["model"])
        return Parameter(model, _as(str, slot["key"]), tuple(_as(int, size) for size in slot["shape"]), is_trained=True)

    optimizers = tuple(
        LiveOptimizer(tuple(LiveGroup({}, tuple(map(parameter, group))) for group in groups))
        for groups in value["optimizers"]
    )
    parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters]
    models = tuple(
        LiveModel(
            _as(str, model["class"]),
            {parameter.key: parameter for parameter in parameters if parameter.model == index},
            _as(dict, model["lora"]),
            model["alpha"] if isinstance(model["alpha"], int | float) and 0 < model["alpha"] < 1e18 else None,
        )
        for index, model in enumerate(value["models"])
    )
    libraries, files = ({k: _as(str, v) for k, v in _as(dict, value[key]).items()} for key in ("libraries", "files"))
    base = None if value["base"] is None else _as(str, value["base"])
    processes, is_overwritten = max(_as(int, value["processes"]), 1), _as(bool, value["overwritten"])
    position = position_json.decoded(value["position"]) if value.get("position") else None
    script = _as(str, value["script"])
    return Record(Setup(models, optimizers), script, base, libraries, processes, files, is_overwritten, position)


def _as(kind: type[T], value: Any) -> T:
    """Return the value, or raise `TypeError` if it is not of this type."""
    if not isinstance(value, kind):
        raise TypeError(value)
    return value
