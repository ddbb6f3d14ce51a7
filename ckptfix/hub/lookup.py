"""Finding the files of the one checkpoint that an address refers to, all at one commit."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ckptfix.core.errors import CkptfixError
from ckptfix.core.wording import listed
from ckptfix.hub.address import Address, is_hidden, is_plain
from ckptfix.hub.client import Repo
from ckptfix.hub.entries import RepoEntry, Tree
from ckptfix.saves import run_names
from ckptfix.saves.accelerate_state import OPTIMIZER
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.store import record
from ckptfix.trainers import pipeline, recognition


@dataclass(frozen=True)
class Found:
    """A checkpoint on the Hub, or a lone weights file, with its files at one commit."""

    address: Address  # This names the checkpoint itself, and not the folder that holds it.
    commit: str
    files: Mapping[str, RepoEntry]  # Every name is safe to join to a local folder.
    is_lone: bool = False

    @property
    def name(self) -> str:
        return (self.address.path or self.address.repo).rpartition("/")[2]


def find(repo: Repo, address: Address, wanted: str | None = None, *, takes_top: bool = False) -> Found:
    """Return the checkpoint at an address.

    In a folder of checkpoints this is the newest, unless one is `wanted` by its name or its step. A repo with none may
    hold a model of many gigabytes, which is taken only if the address asks for it or `takes_top` is set.
    """
    commit = repo.retried(lambda: repo.head(address.revision)).commit

    def tree(place: Address, recursive: bool = False) -> Tree:
        return repo.retried(lambda: repo.tree(commit, place.path or "", recursive=recursive))

    if address.path and address.path.endswith(TENSOR_SUFFIXES):
        parent, _, name = address.path.rpartition("/")
        siblings = tree(address.at(parent)).files
        if name in siblings and not recognition.is_checkpoint(Path(parent).name, siblings):
            return Found(address, commit, {name: siblings[name]}, is_lone=True)
        address = address.at(parent) if name in siblings else address
    top = tree(address)
    if not (top.files or top.folders) and address.path:
        others = _checkpoints(tree(address.at(address.path.rpartition("/")[0])))
        hint = f"; the repo has {listed(others, 5)}" if others else ""
        raise CkptfixError(f"{address.label} doesn't exist{hint}")
    checkpoints = _checkpoints(top)
    if wanted:
        named = [name for name in checkpoints if wanted in (name, str(run_names.number(Path(name))))]
        if not named:
            raise CkptfixError(f"{address.label} has no checkpoint {wanted}; it has {listed(checkpoints, 5) or 'none'}")
        address = address.at(address.child(wanted if wanted in named else named[0]))
    elif checkpoints and OPTIMIZER not in top.files and not (address.path == "" and pipeline.INDEX in top.files):
        address = address.at(address.child(checkpoints[0]))
    elif address.path is None and not (takes_top or recognition.is_checkpoint("", top.files)):
        holds = listed([*top.folders, *(name for name in top.files if not is_hidden(name))], 5) or "nothing"
        raise CkptfixError(
            f"{address.label} has no checkpoint-N folder (it holds {holds}). Add a folder or file to the address, "
            "or give --path-in-repo . for the whole repo"
        )
    files = {name: entry for name, entry in tree(address, recursive=True).files.items() if not is_nested(name)}
    if unsafe := [entry.path for name, entry in files.items() if not (is_plain(name) and is_plain(entry.path))]:
        raise CkptfixError(
            f"{address.repo} lists {unsafe[0]}, a name that could lead outside a folder; nothing was read"
        )
    files = {name: entry for name, entry in files.items() if name == record.FILE or not is_hidden(name)}
    if not any(name.endswith(TENSOR_SUFFIXES) for name in files):
        raise CkptfixError(f"{address.label} is not a checkpoint: it holds no weights and no optimizer")
    return Found(address, commit, files)


def is_nested(name: str) -> bool:
    """Return whether a file is inside another checkpoint, such as one that lies beside a run's finished pipeline."""
    return any(run_names.number(Path(part)) is not None for part in name.split("/")[:-1])


def _checkpoints(tree: Tree) -> list[str]:
    """Return the names of the checkpoint folders, newest first.

    Of two at one step, `checkpoint-500` comes before `checkpoint-500-old`.
    """
    steps = {name: step for name in tree.folders if (step := run_names.number(Path(name))) is not None}
    return sorted(steps, key=lambda name: (-steps[name], name))
