"""From the path that the user typed to one checkpoint folder."""

import re
from itertools import chain
from pathlib import Path

from ckptfix.errors import CkptfixError
from ckptfix.layouts.folder import TENSOR_SUFFIXES, step_in_name
from ckptfix.store import disk
from ckptfix.wording import listed


def checkpoint_folder(path: Path) -> Path:
    if not path.exists():
        raise CkptfixError(f"{path} is a link to nothing" if path.is_symlink() else f"{path} doesn't exist")
    if not path.is_dir():
        if not path.name.endswith(TENSOR_SUFFIXES):
            raise CkptfixError(f"{path} is neither a checkpoint folder nor a weights file")
        if not _is_checkpoint(path.parent.resolve()):
            raise CkptfixError(
                f"{path} is a file outside any checkpoint. To train on from it, copy it into a new folder named "
                "checkpoint-N, where N is its step, and repair that folder"
            )
        return path.parent
    if inside := sorted(filter(_is_checkpoint, path.iterdir()), key=lambda child: -(step_in_name(child) or 0)):
        raise CkptfixError(f"{path} is a folder of checkpoints; name one of them: {listed(inside, conjunction='or')}")
    nearby = chain(path.iterdir(), path.glob("*/*"))  # Look before walking all of what may be a home folder.
    if not any(file.name.endswith(TENSOR_SUFFIXES) or file.name == disk.HOME for file in nearby):
        raise CkptfixError(f"{path} is not a checkpoint: it holds no weights and no optimizer")
    return path


def _is_checkpoint(path: Path) -> bool:
    return bool(re.match(r"checkpoint-[0-9]", path.name)) and path.is_dir()
