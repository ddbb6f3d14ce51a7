"""Resolve the path that the user typed to one checkpoint folder, or to one file."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from ckptfix.core.errors import CkptfixError
from ckptfix.core.wording import listed
from ckptfix.rules.files import save_unfinished
from ckptfix.saves import misplaced, run_names
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.store import aside, disk, journal
from ckptfix.store.journal import Journal
from ckptfix.trainers import diffusion_pipe, run_folder
from ckptfix.trainers.one_file.run_files import BACKUPS
from ckptfix.trainers.pipeline import INDEX
from ckptfix.trainers.recognition import by_age, held_back, is_checkpoint_folder, is_one_save

_CONFIGS = ("config.json", "adapter_config.json", "tokenizer_config.json", "scheduler_config.json")


@dataclass(frozen=True)
class Place:
    """The checkpoint folder, or the lone file, that a command works on."""

    folder: Path
    file: str | None = None  # The file that the user named, relative to the folder.
    is_lone: bool = False  # The file is unrelated to the rest of its folder, which is never even listed.

    @classmethod
    def of_save(cls, path: Path) -> "Place":
        """Return the place of one of a run's saves, which may be a folder or a file."""
        is_file = path.name.endswith(TENSOR_SUFFIXES + BACKUPS) and not path.is_dir()
        return cls(path.parent, path.name, is_lone=True) if is_file else cls(path)

    @property
    def path(self) -> Path:
        return self.folder / self.file if self.is_lone and self.file else self.folder

    def files(self) -> dict[str, Path]:
        """Return the path of each file, by its name relative to the folder."""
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
        """Return the journals of the changes that were made here.

        A lone file is the gate of its own journals, which tells them from those of the files beside it.
        """
        return [record for record in journal.read_all(self.folder) if not self.is_lone or record.gate == self.file]


def below_project(path: Path) -> Path:
    """Return the subfolder that is saved into, such as `checkpoints` or `last`, if `path` holds nothing else to judge.

    Any other path is returned as it is.
    """
    with suppress(OSError):
        if path.is_dir() and (save := _only_save(path)):
            return save
        if path.is_dir() and (home := run_folder.home_in(path)) and not run_folder.is_run(path):
            # OneTrainer keeps exports and samples beside its backups.
            others = (file for file in path.glob("*/*") if file.parent != home and home.name != "backup")
            if not any(file.name.endswith(TENSOR_SUFFIXES) for file in chain(path.iterdir(), others)):
                return home
    return path


def _only_save(path: Path) -> Path | None:
    """Return the one save, such as `last`, in a folder that is not named like a save and holds nothing else."""
    inner = misplaced.nested(path)
    if inner is None or inner.parent != path or inner.name == path.resolve().name or run_folder.is_run(path):
        return None
    is_named_like_save = is_checkpoint_folder(path) or run_names.position(path.resolve()) is not None
    # What the hook has set aside is kept in the outer folder, and `undo` must find it there.
    return None if is_named_like_save or aside.listing(path) else inner


def is_run(path: Path, layout: str | None = None) -> bool:
    """Return whether to treat the path as a run's folder of checkpoints.

    A finished run's folder holds its pipeline too, and `--layout pipeline` asks for that instead.
    """
    return layout != "pipeline" and run_folder.is_run(path)


def locate(path: Path) -> Place:
    """Return the checkpoint folder or lone file that `path` stands for. Raise CkptfixError if there is none."""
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
        if not path.name.endswith(TENSOR_SUFFIXES + BACKUPS):
            raise CkptfixError(f"{path} is neither a checkpoint folder nor a weights file")
        if is_one_save(path.parent):
            return Place(path.parent, path.name)
        if (path.parent / "config.json").exists():
            model_folder = path.parent.absolute()
            if is_checkpoint_folder(model_folder.parent) or (model_folder.parent / INDEX).exists():
                return Place(
                    path.parent.parent if path.parent.name else model_folder.parent, f"{model_folder.name}/{path.name}"
                )
        return Place(path.parent, path.name, is_lone=True)
    if run_folder.is_run(path) and not (path / INDEX).exists():
        names = listed(reversed(run_folder.read(path).checkpoints), conjunction="or")
        raise CkptfixError(f"{path} is a folder of checkpoints; name one of them: {names}")
    if not is_checkpoint_folder(path) and (states := run_folder.renumbered_saves(path)):
        names = listed(reversed(states), conjunction="or")
        raise CkptfixError(f"{path} holds the states of several runs; name one of them: {names}")
    diffusion_pipe.refuse_output_folder(path)
    run = next(filter(run_folder.is_run, misplaced.only_way_down(path)), None)
    if run and not is_checkpoint_folder(path):
        raise CkptfixError(f"{path} is nested: its checkpoints are further down, in {run}")
    if misplaced.nested(path) or misplaced.packed(path):
        return Place(path)
    if not is_checkpoint_folder(path) and (kept := held_back(path)):
        raise CkptfixError(save_unfinished.advice_for_held_back(path, kept))
    may_hold_others = not (is_checkpoint_folder(path) or journal.read_all(path))
    if may_hold_others and (saves := run_folder.unordered_saves(path)):
        raise CkptfixError(f"{path} is a folder of saves; name one of them: {listed(saves, conjunction='or')}")
    if may_hold_others and (runs := run_folder.runs_in(path)):
        raise CkptfixError(f"{path} holds several runs; name one of them: {listed(runs, conjunction='or')}")
    nearby = chain(path.iterdir(), path.glob("*/*"))  # Look before walking all of what may be a home folder.
    if not any(file.name.endswith(TENSOR_SUFFIXES) or file.name == disk.HOME for file in nearby):
        homes = sorted({version.parent for version in path.glob("*/version_*")})  # Lightning makes one for each start.
        if runs := [run for home in homes for run in run_folder.runs_in(home)]:
            raise CkptfixError(f"{path} holds several runs; name one of them: {listed(runs, conjunction='or')}")
        raise CkptfixError(f"{path} is not a checkpoint: it holds no weights and no optimizer")
    return Place(path)


def locate_resumed(path: Path) -> Place:
    """Return what `locate` does, but the job's folder for the file that a job of ai-toolkit's goes on from."""
    place = locate(path)
    return Place(place.folder) if place.is_lone and place.path in by_age(place.folder)[-1:] else place


def _owner_of_shards(path: Path) -> Path | None:
    """Return the checkpoint that one rank's file or one folder of shards is part of, or None for any other path."""
    is_shard = path.is_file() and bool(re.fullmatch(r".*(\.distcp|_(model|optim)_states\.pt)|\.metadata", path.name))
    folder = path.parent if is_shard else path
    name, parent = folder.absolute().name, folder.parent if folder.name else folder.absolute().parent
    is_part = re.fullmatch(r"(pytorch_model_fsdp|optimizer)_\d+", name) or (
        re.fullmatch(r"global_step\d+|pytorch_model(_\d+)?", name) and is_checkpoint_folder(parent)
    )
    return parent if is_part and folder.is_dir() else folder if is_shard else None
