"""Find what may be a save of a trainer that `latest` can't choose for, so that its run never looks like a new one."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from ckptfix.saves.folder import TENSOR_SUFFIXES

_MAX_DEPTH = 5
_SUFFIXES = (*TENSOR_SUFFIXES, ".msgpack", ".h5", ".keras", ".nemo", ".pdparams", ".sft")
_NAMED_SAVE = r"(?i)(checkpoint|ckpt|step|epoch|iter|backup|snapshot)\w*?[-_=]?[0-9]|\.ckpt"
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".zst", ".7z")
# A run may write these before its first checkpoint, or without ever saving one.
_NOT_STATE = r"(?i).*(cache|latent|embed|class_images|precomput).*|training_args\.bin|wandb|__MACOSX"
_FINAL_WEIGHTS = r"(pytorch_lora_weights|(diffusion_)?pytorch_model|adapter_model|model)([-.].*)?\.(safetensors|bin)"


def find(run: Path) -> Iterator[Path]:
    """Yield the files that may hold a save, nearest first. Finished models, pipelines, caches and logs don't count."""
    folders = [run]
    for _ in range(_MAX_DEPTH):
        entries = [entry for folder in folders for entry in _entries(folder)]
        folders = [Path(entry) for entry in entries if entry.is_dir()]
        yield from (Path(entry) for entry in entries if not entry.is_dir() and _is_save(Path(entry), run))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if not entry.name.startswith(".") and entry.name != "lost+found"]
    except (FileNotFoundError, PermissionError):
        return []
    return sorted((entry for entry in kept if not re.fullmatch(_NOT_STATE, entry.name)), key=lambda entry: entry.name)


def _is_save(file: Path, run: Path) -> bool:
    if not file.name.endswith(_SUFFIXES):
        is_packed_or_gone = file.name.endswith(_ARCHIVES) or not file.exists()
        return is_packed_or_gone and bool(re.search(_NAMED_SAVE, file.name))
    is_numbered = bool(re.search(_NAMED_SAVE, file.relative_to(run).as_posix()))
    return is_numbered or not re.fullmatch(_FINAL_WEIGHTS, file.name)
