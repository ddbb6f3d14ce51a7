"""Which of a folder's files go up, and what is taken out of them: nothing that tells of this machine may."""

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
from ckptfix.hub.finding import is_nested
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.store import disk
from ckptfix.trainers.transformers import trainer_state

# The JSON files that some loader reads.
SETTINGS = re.compile(r"(.*/)?((.*_)?config|model_index|.*\.index(\.\w+)?|train(er)?_state)\.json")
_LOGS = re.compile(r"(.*/)?((logs|runs|wandb)/.*|.*\.tfevents\..*|.*\.log|nohup\.out)")
_LOCAL = r"(?:/|~[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\)"
_KEY = r"(?:_path|_file|_dir|_checkpoint)"
_RECORDED = re.compile(rf'("[\w.]*{_KEY}"\s*:\s*)("(?:[^"\\]|\\.)*")')
_IN_A_CARD = re.compile(rf"^((?:- )?['\"]?base_model:(?: |adapter:)['\"]?)({_LOCAL}[^'\"\r\n]*)", re.MULTILINE)
_LARGEST_TEXT = 16 << 20


@dataclass(frozen=True)
class Outgoing:
    files: Mapping[str, Content]
    left_out: tuple[str, ...]
    scrubbed: tuple[str, ...]  # They go up with a path cut down to its last name.


def may_go(name: str) -> bool:
    """Logs hold the machine's name and the run's flags."""
    return not (is_hidden(name) or is_nested(name) or _LOGS.fullmatch(name))


def select(folder: Path, files: Mapping[str, Path], read: Collection[str], scratch: Path) -> Outgoing:
    """`read` are the files that were found to be sound parts of the checkpoint. Altered copies go in `scratch`."""
    kept = {name: path for name, path in files.items() if may_go(name)}
    contents, scrubbed = {}, []
    for name, path in kept.items():
        _check(folder, name, path, is_read=name in read)
        altered = _weights(path, scratch / name) if name.endswith(".safetensors") else _text(name, path)
        altered = _arguments(path, scratch / name) if path.name == trainer_state.ARGUMENTS else altered
        contents[name] = Content(altered or path)
        scrubbed += [name] * bool(altered)
    if not any(name.endswith(TENSOR_SUFFIXES) for name in kept):
        raise CkptfixError(f"{folder} has no weights and no optimizer to upload")
    return Outgoing(contents, tuple(name for name in files if name not in kept), tuple(scrubbed))


def _check(folder: Path, name: str, path: Path, *, is_read: bool) -> None:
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


def _weights(path: Path, copy: Path) -> Path | None:
    """A text encoder's LoRA has PEFT's config in its header, and with it the base model's path."""
    try:
        content = detect.read(path)
    except (DamagedFileError, UnknownFormatError):
        return None
    if not (isinstance(content, safetensors.Safetensors) and content.metadata):
        return None
    metadata = {
        key: _last_name(text)
        if re.search(f"{_KEY}$", key) and re.match(_LOCAL, text)
        else _RECORDED.sub(_setting, text)
        for key, text in content.metadata.items()
    }
    if metadata == content.metadata:
        return None
    disk.create(copy, lambda stream: safetensors.write(stream, replace(content, metadata=metadata)))
    return copy


def _arguments(path: Path, copy: Path) -> Path | None:
    """transformers' Trainer pickles its arguments, with the Hub token if it was given one. It never loads them."""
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
        return _last_name(value) if isinstance(value, str) and re.match(_LOCAL, value) else value

    state = {key: scrubbed(key, value) for key, value in saved.state.items()}
    if all(state[key] is value for key, value in saved.state.items()):
        return None
    disk.create(copy, lambda stream: torchzip.write(stream, replace(saved, state=state)))
    return copy


def _text(name: str, path: Path) -> bytes | None:
    """diffusers, transformers and PEFT note where the base model was loaded from. No resume reads that."""
    is_card = path.name == "README.md"
    if not (is_card or SETTINGS.fullmatch(name)) or path.stat().st_size > _LARGEST_TEXT:
        return None
    text = path.read_bytes().decode(errors="surrogateescape")
    new = _IN_A_CARD.sub(lambda m: m[1] + _last_name(m[2]), text) if is_card else _RECORDED.sub(_setting, text)
    return None if new == text else new.encode(errors="surrogateescape")


def _setting(match: re.Match[str]) -> str:
    try:
        value = json.loads(match[2])
    except ValueError:
        return match[0]
    return match[1] + json.dumps(_last_name(value)) if re.match(_LOCAL, value) else match[0]


def _last_name(path: str) -> str:
    """A folder in the Hub's cache is better known by its repo."""
    cached = re.search(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots", path)
    return f"{cached[1]}/{cached[2]}" if cached else re.split(r"[/\\]", path.rstrip("/\\"))[-1]
