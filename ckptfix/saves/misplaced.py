"""Detect what browsers, file managers and archives do to a checkpoint's names and folders when it is moved."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

ARCHIVE = r"\.(zip|tar|tgz|7z|rar|(tar\.)?(gz|zst|xz|bz2))"
_LOADED_NAME = re.compile(
    r"((optimizer|scheduler|sampler)(_\d+)?\.bin|scaler\.pt|(random_states|custom_checkpoint)_\d+\.pkl"
    r"|(optimizer|scheduler)\.pt|rng_state(_\d+)?\.pth|train(er)?_state\.json"
    r"|(adapter_)?config\.json|model_index\.json"
    r"|(pytorch_lora_weights|(adapter_|(diffusion_)?pytorch_)?model(_\d+)?(-\d+-of-\d+)?)\.(safetensors|bin)(\.index\.json)?)"
)
_CHECKPOINT_MARKERS = ("optimizer.bin", "trainer_state.json", "model_index.json", "pytorch_model_fsdp_0", "latest")
_MAX_DEPTH = 12


class Cause(Enum):
    """The reason why a file doesn't have the name that a loader opens."""

    RENAMED = "renamed"
    PACKED = "packed"
    UNPACKED = "unpacked"  # A file of `torch.save` is a zip, and something has extracted it.
    UNFINISHED = "unfinished"


# Removing one of these patterns restores a name. Google Drive numbers the large files of a folder that it zips.
_MARKS = (
    (Cause.RENAMED, r"^Copy of |( ?\(\d+\)|( -)? [Cc]opy( \(?\d+\)?)?| \d)(?=\.\w+$)|\.\d$"),
    (Cause.RENAMED, r"(?:(?<=optimizer)|(?<=pytorch_model))-0\d\d(?=\.\w+$)"),
    (Cause.PACKED, rf"{ARCHIVE}$"),
    (Cause.UNFINISHED, r"\.(crdownload|part|partial|download|incomplete)$"),
)


@dataclass(frozen=True)
class Stray:
    """A checkpoint's file that is present under the wrong name."""

    name: str
    meant: str  # This is the name that a loader opens.
    cause: Cause


def strays(names: Collection[str]) -> Iterator[Stray]:
    """Yield the files that are a checkpoint's, but were renamed, packed, unpacked or only partly downloaded."""
    optimizer = "optimizer.pt" if "trainer_state.json" in names else "optimizer.bin"
    for name in sorted(names):
        if match := re.fullmatch(r"(optimizer(?:\.bin|\.pt)?)/(?:[^/]+/)?data\.pkl", name):
            yield Stray(match[1], optimizer, Cause.UNPACKED)
        elif name == "optimizer.zip":
            yield Stray(name, optimizer, Cause.PACKED)
        elif name.count("/") < 2 and not name.startswith((".", "__MACOSX", "checkpoint")):
            parent, slash, file_name = name.rpartition("/")
            for cause, mark in _MARKS:
                if (meant := re.sub(mark, "", file_name)) != file_name and _LOADED_NAME.fullmatch(meant):
                    yield Stray(name, parent + slash + meant, cause)


def only_way_down(folder: Path) -> Iterator[Path]:
    """Yield the folder's only subfolder, then that one's, and so on, for as long as each holds nothing else.

    Archives, hidden files and `__MACOSX` don't count.
    """
    for _ in range(_MAX_DEPTH):
        entries = [entry for entry in _entries(folder) if not is_archive(entry)]
        if len(entries) != 1 or entries[0].is_symlink() or not entries[0].is_dir():
            return
        yield (folder := entries[0])


def nested(folder: Path) -> Path | None:
    """Return the folder further down that holds what this one should, if there is one."""
    chain = list(only_way_down(folder))
    same_named = [inner for inner in chain if inner.name == folder.resolve().name and _entries(inner)]
    return (
        chain[-1]
        if chain and any((chain[-1] / marker).exists() for marker in _CHECKPOINT_MARKERS)
        else next(reversed(same_named), None)
    )


def packed(folder: Path) -> Path | None:
    """Return the first archive in the folder, if the folder holds only archives."""
    entries = _entries(folder)
    return entries[0] if entries and all(map(is_archive, entries)) else None


def is_archive(path: Path) -> bool:
    """Return whether a file is named like an archive. PyTorch's examples call their checkpoints `.pth.tar`."""
    return bool(re.search(rf"(?<!\.pth)(?<!\.pt){ARCHIVE}$", path.name)) and path.is_file()


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
