"""Download a checkpoint from the Hub, or inspect it there."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

from ckptfix.commands.inspect import Inspection, inspect_files, inspect_place
from ckptfix.commands.paths import Place
from ckptfix.core.errors import CkptfixError, UnsupportedError
from ckptfix.core.target import Target
from ckptfix.hub import entries, lookup
from ckptfix.hub.address import Address, is_hidden
from ckptfix.hub.client import Repo, Tell
from ckptfix.hub.entries import Content, RepoEntry
from ckptfix.hub.failures import HubError
from ckptfix.hub.lookup import Found
from ckptfix.hub.ranges import RemoteFile
from ckptfix.store import ages, arrival, disk, record
from ckptfix.trainers import recognition


@dataclass(frozen=True)
class Download:
    found: Found
    path: Path
    was_there: bool  # The same bytes were already on disk, so nothing was fetched.
    inspection: Inspection | None = None  # None in a dry run, and if it can't be judged.
    unjudged: str | None = None  # Why it can't be judged.


@dataclass(frozen=True)
class RemoteInspection:
    found: Found
    inspection: Inspection
    fetched: int  # How many bytes were fetched.


def download(
    address: Address, folder: Path, target: Target, tell: Tell, *, wanted: str | None = None, dry_run: bool = False
) -> Download:
    """Download a checkpoint into `folder`, unless it is already there, and inspect it."""
    if blocking := next((path for path in (folder, *folder.parents) if disk.exists(path) and not path.is_dir()), None):
        raise CkptfixError(f"{blocking} is not a folder")
    repo = Repo(address.repo, tell)
    found = lookup.find(repo, address, wanted)
    for entry in found.files.values():
        entries.check_hash(entry)
    place = Place(folder, found.name, is_lone=True) if found.is_lone else Place(folder / found.name)
    was_there = _is_downloaded(place, found)
    if dry_run:
        return Download(found, place.path, was_there)
    if not was_there:
        expected = {
            name: arrival.Expected(
                entry.size, partial(_fetch, repo, found.commit, entry), partial(_matches_entry, entry)
            )
            for name, entry in found.files.items()
        }
        try:
            arrival.receive(place.path, expected, is_lone=found.is_lone)
        except HubError as error:
            room = arrival.staging_folder(place.path)
            kept = f"; the files that did arrive wait in {room} for the next try" if room.exists() else ""
            raise HubError(f"{error}. {place.path} was not made{kept}") from error
        ages.put_in_order(recognition.by_age(place.folder))
    try:
        return Download(found, place.path, was_there, inspect_place(place, target))
    except UnsupportedError as error:
        return Download(found, place.path, was_there, unjudged=str(error))


def inspect(address: Address, target: Target, tell: Tell) -> RemoteInspection:
    """Inspect a checkpoint on the Hub with the quick check, fetching parts of its files as they are read."""
    repo = Repo(address.repo, tell)
    found = lookup.find(repo, address, takes_top=True)
    files = {name: RemoteFile(repo, found.commit, entry) for name, entry in _of_checkpoint(found).items()}
    label = found.address.label
    inspection = inspect_files(label, cast(dict[str, Path], files), target, quick=True, is_lone=found.is_lone)
    return RemoteInspection(found, inspection, sum(file.fetched for file in files.values()))


def _of_checkpoint(found: Found) -> dict[str, RepoEntry]:
    """Return the checkpoint's own files, without the hook's record."""
    return {name: entry for name, entry in found.files.items() if name != record.FILE}


def _is_downloaded(place: Place, found: Found) -> bool:
    """Return whether the same files are already on disk.

    Raise CkptfixError if something else is there, since that may be the only copy of it.
    """
    path = place.path
    if not disk.exists(path) or (path.is_dir() and not (path.is_symlink() or any(path.iterdir()))):
        return False
    local_files = place.files() if path.is_dir() != found.is_lone else {}
    local_files = {name: file for name, file in local_files.items() if not is_hidden(name)}
    if local_files.keys() == _of_checkpoint(found).keys() and all(
        _matches_entry(found.files[name], file) for name, file in local_files.items()
    ):
        return True
    raise CkptfixError(f"{path} already exists, with other contents; move it away, or name another folder")


def _matches_entry(entry: RepoEntry, file: Path) -> bool:
    return file.is_file() and Content(file).is_at(entry)


def _fetch(repo: Repo, commit: str, entry: RepoEntry, scratch: Path) -> Path:
    """Download one file and check its hash, trying once more without the cache if the hash is wrong.

    The Hub's client checks only sizes, and may copy from its cache.
    """
    for skips_cache in (False, True):
        file = repo.retried(partial(repo.download, commit, entry, scratch, skips_cache=skips_cache))
        if _matches_entry(entry, file):
            return file
        file.unlink()
    raise HubError(f"{entry.path} arrived twice with another hash than the Hub lists")
