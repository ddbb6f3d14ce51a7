"""Choosing which of a folder's files to upload, and removing local paths and tokens from them.

Nothing that gives away details of this machine may be uploaded.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ckptfix.core.errors import CkptfixError
from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.formats import detect, safetensors, torchzip
from ckptfix.formats.inert import Call
from ckptfix.hub.address import is_hidden, is_plain
from ckptfix.hub.entries import Content
from ckptfix.hub.lookup import is_nested
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.store import disk, record
from ckptfix.trainers.transformers import trainer_state

# The JSON files that some loader reads.
SETTINGS = re.compile(r"(.*/)?((.*_)?config|model_index|.*\.index(\.\w+)?|train(er)?_state)\.json")
_LOGS = re.compile(r"(.*/)?((logs|runs|wandb)/.*|.*\.tfevents\..*|.*\.log|nohup\.out)")
_LOCAL_PATH = r"(?:/|~[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\)"
_PATH_KEY = r"(?:_path|_file|_dir|_checkpoint)"
_PATH_SETTING = re.compile(rf'("[\w.]*{_PATH_KEY}"\s*:\s*)("(?:[^"\\]|\\.)*")')
_BASE_MODEL_IN_CARD = re.compile(
    rf"^((?:- )?['\"]?base_model:(?: |adapter:)['\"]?)({_LOCAL_PATH}[^'\"\r\n]*)", re.MULTILINE
)
_LARGEST_TEXT = 16 << 20


@dataclass(frozen=True)
class Outgoing:
    """The files to upload, and the names of those that were left out or altered."""

    files: Mapping[str, Content]
    left_out: tuple[str, ...]
    scrubbed: tuple[str, ...]  # These are uploaded with local paths cut down to their last name, or without a token.


def may_go(name: str) -> bool:
    """Return whether a file may be uploaded: it is not hidden, not in another checkpoint and not a log.

    Logs hold the machine's name and the run's flags.
    """
    return not (is_hidden(name) or is_nested(name) or _LOGS.fullmatch(name))


def select(folder: Path, files: Mapping[str, Path], read: Collection[str], scratch: Path) -> Outgoing:
    """Return the files to upload, without local paths and tokens. Altered copies are written in `scratch`.

    `read` names the files that were found to be sound parts of the checkpoint.
    """
    kept = {name: path for name, path in files.items() if may_go(name)}
    contents, scrubbed = {}, []
    for name, path in kept.items():
        _check_uploadable(folder, name, path, is_read=name in read)
        altered = (
            _scrubbed_weights(path, scratch / name) if name.endswith(".safetensors") else _scrubbed_text(name, path)
        )
        altered = _scrubbed_arguments(path, scratch / name) if path.name == trainer_state.ARGUMENTS else altered
        contents[name] = Content(altered or path)
        if altered:
            scrubbed.append(name)
    if not any(name.endswith(TENSOR_SUFFIXES) for name in kept):
        raise CkptfixError(f"{folder} has no weights and no optimizer to upload")
    return Outgoing(contents, tuple(name for name in files if name not in kept), tuple(scrubbed))


def with_record(outgoing: Outgoing, folder: Path, files: Mapping[str, Path]) -> Outgoing:
    """Add the hook's record, if the folder has one. It is written anew, since an old one may hold a local path."""
    if (recorded := record.read(folder)) is None:
        return outgoing
    sources = {name: outgoing.files[name].source for name in outgoing.scrubbed}
    altered = {
        name: record.fingerprint(source)
        for name, source in sources.items()
        if isinstance(source, Path) and record.is_unchanged(recorded, name, files)
    }
    uploaded = {name: value for name, value in recorded.files.items() if name in outgoing.files} | altered
    content = Content(record.encoded(replace(recorded, files=uploaded)))
    return replace(outgoing, files={**outgoing.files, record.FILE: content})


def _check_uploadable(folder: Path, name: str, path: Path, *, is_read: bool) -> None:
    """Raise if a file has an unsafe name, is not a regular file, or links to something outside the checkpoint."""
    if not is_plain(name):
        raise CkptfixError(f"{path} has a name that can't be downloaded on every system; rename it or move it away")
    if not path.is_file():
        raise CkptfixError(f"{path} is not a plain file or a link to one, so it can't be uploaded; move it away")
    if path.is_symlink() and not is_read:
        real, home = path.resolve(), folder.resolve()
        is_inside = real.is_relative_to(home) and not is_hidden(real.relative_to(home).as_posix())
        is_cached = "snapshots" in home.parts and "blobs" in real.parts and re.fullmatch(r"[0-9a-f]{40,}", real.name)
        if not (is_inside or is_cached):
            raise CkptfixError(
                f"{path} is a link to {real}, which is no part of the checkpoint; move it away, or copy the file in"
            )


def _scrubbed_weights(path: Path, copy: Path) -> Path | None:
    """Write a copy of a safetensors file without local paths in its header. Return it, or None if none is needed.

    A text encoder's LoRA has PEFT's config in its header, and with it the base model's path.
    """
    try:
        content = detect.read(path)
    except (DamagedFileError, UnknownFormatError):
        return None
    if not (isinstance(content, safetensors.Safetensors) and content.metadata):
        return None
    metadata = {
        key: _last_name(text)
        if re.search(f"{_PATH_KEY}$", key) and re.match(_LOCAL_PATH, text)
        else _PATH_SETTING.sub(_scrubbed_setting, text)
        for key, text in content.metadata.items()
    }
    if metadata == content.metadata:
        return None
    disk.create(copy, lambda stream: safetensors.write(stream, replace(content, metadata=metadata)))
    return copy


def _scrubbed_arguments(path: Path, copy: Path) -> Path | None:
    """Write a copy of the Trainer's arguments without tokens and local paths. Return it, or None if none is needed.

    transformers' Trainer pickles its arguments, with the Hub token if it was given one. It never loads them.
    """
    try:
        content = detect.read(path)
    except (DamagedFileError, UnknownFormatError) as error:
        raise CkptfixError(f"{path} {error}, and may hold a token; move it away, since no resume needs it") from error
    saved = content.value if isinstance(content, torchzip.TorchZip) else None
    if not (isinstance(saved, Call) and isinstance(saved.state, dict)):
        return None

    def scrubbed(key: object, value: object) -> object:
        if isinstance(value, str) and re.search(r"(hub|auth|access|api|hf)_(token|key)$|^token$", str(key)):
            return None
        return _last_name(value) if isinstance(value, str) and re.match(_LOCAL_PATH, value) else value

    state = {key: scrubbed(key, value) for key, value in saved.state.items()}
    if all(state[key] is value for key, value in saved.state.items()):
        return None
    disk.create(copy, lambda stream: torchzip.write(stream, replace(saved, state=state)))
    return copy


def _scrubbed_text(name: str, path: Path) -> bytes | None:
    """Return the bytes of a README or a JSON config without local paths, or None if nothing changes.

    diffusers, transformers and PEFT note where the base model was loaded from. No resume reads that.
    """
    is_card = path.name == "README.md"
    if not (is_card or SETTINGS.fullmatch(name)) or path.stat().st_size > _LARGEST_TEXT:
        return None
    text = path.read_bytes().decode(errors="surrogateescape")
    new = (
        _BASE_MODEL_IN_CARD.sub(lambda m: m[1] + _last_name(m[2]), text)
        if is_card
        else _PATH_SETTING.sub(_scrubbed_setting, text)
    )
    return None if new == text else new.encode(errors="surrogateescape")


def _scrubbed_setting(match: re.Match[str]) -> str:
    """Return a matched JSON entry, with its value cut down to the last name if that is a local path."""
    try:
        value = json.loads(match[2])
    except ValueError:
        return match[0]
    return match[1] + json.dumps(_last_name(value)) if re.match(_LOCAL_PATH, value) else match[0]


def _last_name(path: str) -> str:
    """Return the last name of a path, or the repo's name for a folder in the Hub's cache."""
    cached = re.search(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots", path)
    return f"{cached[1]}/{cached[2]}" if cached else re.split(r"[/\\]", path.rstrip("/\\"))[-1]
