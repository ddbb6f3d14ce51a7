"""What browsers, file managers and archives do to a checkpoint's names and folders on its way between machines."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

ARCHIVE = r"\.(zip|tar|tgz|7z|rar|(tar\.)?(gz|zst|xz|bz2))"
_LOADED = re.compile(
    r"((optimizer|scheduler|sampler)(_\d+)?\.bin|scaler\.pt|(random_states|custom_checkpoint)_\d+\.pkl"
    r"|(optimizer|scheduler)\.pt|rng_state(_\d+)?\.pth|train(er)?_state\.json"
    r"|(adapter_)?config\.json|model_index\.json"
    r"|(pytorch_lora_weights|(adapter_|(diffusion_)?pytorch_)?model(_\d+)?(-\d+-of-\d+)?)\.(safetensors|bin)(\.index\.json)?)"
)
_GATES = ("optimizer.bin", "trainer_state.json", "model_index.json", "pytorch_model_fsdp_0", "latest")
_DEEPEST = 12


class Cause(Enum):
    RENAMED = "renamed"
    PACKED = "packed"
    UNPACKED = "unpacked"  # A file of `torch.save` is a zip, and something has extracted it.
    UNFINISHED = "unfinished"


# Each is taken out of a name. Google Drive numbers the large files of a folder that it zips.
_MARKS = (
    (Cause.RENAMED, r"^Copy of |( ?\(\d+\)|( -)? [Cc]opy( \(?\d+\)?)?| \d)(?=\.\w+$)|\.\d$"),
    (Cause.RENAMED, r"(?:(?<=optimizer)|(?<=pytorch_model))-0\d\d(?=\.\w+$)"),
    (Cause.PACKED, rf"{ARCHIVE}$"),
    (Cause.UNFINISHED, r"\.(crdownload|part|partial|download|incomplete)$"),
)


@dataclass(frozen=True)
class Stray:
    name: str
    meant: str  # The name that a loader opens.
    cause: Cause


def strays(names: Collection[str]) -> Iterator[Stray]:
    optimizer = "optimizer.pt" if "trainer_state.json" in names else "optimizer.bin"
    for name in sorted(names):
        if match := re.fullmatch(r"(optimizer(?:\.bin|\.pt)?)/(?:[^/]+/)?data\.pkl", name):
            yield Stray(match[1], optimizer, Cause.UNPACKED)
        elif name == "optimizer.zip":
            yield Stray(name, optimizer, Cause.PACKED)
        elif name.count("/") < 2 and not name.startswith((".", "__MACOSX", "checkpoint")):
            home, slash, own = name.rpartition("/")
            for cause, mark in _MARKS:
                if (meant := re.sub(mark, "", own)) != own and _LOADED.fullmatch(meant):
                    yield Stray(name, home + slash + meant, cause)


def only_way_down(folder: Path) -> Iterator[Path]:
    """The folder's one subfolder, that one's, and so on, for as long as there is nothing else but litter."""
    for _ in range(_DEEPEST):
        entries = [entry for entry in _entries(folder) if not is_archive(entry)]
        if len(entries) != 1 or entries[0].is_symlink() or not entries[0].is_dir():
            return
        yield (folder := entries[0])


def nested(folder: Path) -> Path | None:
    """The folder further down that holds what this one should."""
    way = list(only_way_down(folder))
    named = [inner for inner in way if inner.name == folder.resolve().name and _entries(inner)]
    return way[-1] if way and any((way[-1] / gate).exists() for gate in _GATES) else next(reversed(named), None)


def packed(folder: Path) -> Path | None:
    """The archive, if that is all that the folder holds."""
    entries = _entries(folder)
    return entries[0] if entries and all(map(is_archive, entries)) else None


def is_archive(path: Path) -> bool:
    return bool(re.search(rf"{ARCHIVE}$", path.name)) and path.is_file()


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
