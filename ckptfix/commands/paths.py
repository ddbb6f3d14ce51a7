"""From the path that the user typed to one checkpoint folder, or one file."""

import re
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from ckptfix.core.errors import CkptfixError
from ckptfix.core.wording import listed
from ckptfix.saves import misplaced
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.store import disk, journal
from ckptfix.store.journal import Journal
from ckptfix.trainers import run_folder
from ckptfix.trainers.pipeline import INDEX
from ckptfix.trainers.recognition import is_checkpoint_folder

_CONFIGS = ("config.json", "adapter_config.json", "tokenizer_config.json", "scheduler_config.json")


@dataclass(frozen=True)
class Place:
    folder: Path
    file: str | None = None  # The one that was typed.
    is_lone: bool = False  # The rest of its folder has nothing to do with it, and is never even listed.

    @property
    def path(self) -> Path:
        return self.folder / self.file if self.is_lone and self.file else self.folder

    def files(self) -> dict[str, Path]:
        if self.is_lone:
            return {self.path.name: self.path} if disk.exists(self.path) else {}
        files = disk.listing(self.folder)
        # A model's folder may be a link, as a pipeline's shared VAE is. The store won't write through it.
        for name, path in list(files.items()):
            if "/" not in name and path.is_symlink() and any((path / config).is_file() for config in _CONFIGS):
                del files[name]
                files |= {f"{name}/{file.name}": file for file in sorted(path.iterdir()) if not file.is_dir()}
        return files

    def journals(self) -> list[Journal]:
        """A lone file is its own gate, which tells its records from those of its neighbours."""
        return [record for record in journal.read_all(self.folder) if not self.is_lone or record.gate == self.file]


def is_run(path: Path, layout: str | None = None) -> bool:
    """A finished run's folder holds its pipeline too, which `--layout pipeline` asks for."""
    return layout != "pipeline" and run_folder.is_run(path)


def locate(path: Path) -> Place:
    if not path.exists():
        lone = Place(path.parent, path.name, is_lone=True)
        if path.parent.is_dir() and not is_checkpoint_folder(path.parent) and lone.journals():
            return lone  # A change to it was interrupted.
        raise CkptfixError(f"{path} is a link to nothing" if path.is_symlink() else f"{path} doesn't exist")
    if owner := _owner_of_shards(path):
        return Place(owner)
    if not path.is_dir():
        if misplaced.is_archive(path):
            raise CkptfixError(f"{path} is an archive; unpack it, and name the folder that comes out")
        if not path.name.endswith(TENSOR_SUFFIXES):
            raise CkptfixError(f"{path} is neither a checkpoint folder nor a weights file")
        if is_checkpoint_folder(path.parent):
            return Place(path.parent, path.name)
        if (path.parent / "config.json").exists():
            home = path.parent.absolute()
            if is_checkpoint_folder(home.parent) or (home.parent / INDEX).exists():
                return Place(path.parent.parent if path.parent.name else home.parent, f"{home.name}/{path.name}")
        return Place(path.parent, path.name, is_lone=True)
    if run_folder.is_run(path) and not (path / INDEX).exists():
        names = listed(reversed(run_folder.read(path).checkpoints), conjunction="or")
        raise CkptfixError(f"{path} is a folder of checkpoints; name one of them: {names}")
    if not is_checkpoint_folder(path) and (states := run_folder.kohya_states(path)):
        names = listed(reversed(states), conjunction="or")
        raise CkptfixError(f"{path} is a folder of kohya's states; name one of them: {names}")
    run = next(filter(run_folder.is_run, misplaced.only_way_down(path)), None)
    if run and not is_checkpoint_folder(path):
        raise CkptfixError(f"{path} is nested: its checkpoints are further down, in {run}")
    if misplaced.nested(path) or misplaced.packed(path):
        return Place(path)
    nearby = chain(path.iterdir(), path.glob("*/*"))  # Look before walking all of what may be a home folder.
    if not any(file.name.endswith(TENSOR_SUFFIXES) or file.name == disk.HOME for file in nearby):
        raise CkptfixError(f"{path} is not a checkpoint: it holds no weights and no optimizer")
    return Place(path)


def _owner_of_shards(path: Path) -> Path | None:
    """One rank's file, or one folder of shards, stands for the checkpoint that it is part of."""
    is_shard = path.is_file() and bool(re.fullmatch(r".*(\.distcp|_(model|optim)_states\.pt)|\.metadata", path.name))
    home = path.parent if is_shard else path
    name, above = home.absolute().name, home.parent if home.name else home.absolute().parent
    is_part = re.fullmatch(r"(pytorch_model_fsdp|optimizer)_\d+", name) or (
        re.fullmatch(r"global_step\d+|pytorch_model(_\d+)?", name) and is_checkpoint_folder(above)
    )
    return above if is_part and home.is_dir() else home if is_shard else None
