"""The files of a repo, and the comparison of local bytes with them by hash."""

import hashlib
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ckptfix.hub.failures import HubError


@dataclass(frozen=True)
class RepoEntry:
    """A file in a repo, as the Hub lists it."""

    path: str  # The path starts at the top of the repo.
    size: int
    oid: str
    is_large: bool  # A large file is kept in LFS or Xet, and its `oid` is its SHA-256. Any other has git's id.


@dataclass(frozen=True)
class Tree:
    """The files and folders below one folder of a repo, named relative to that folder."""

    files: Mapping[str, RepoEntry] = field(default_factory=dict)
    folders: tuple[str, ...] = ()


class Content:
    """Bytes in a file or in memory. Each kind of hash is computed once."""

    def __init__(self, source: Path | bytes) -> None:
        self.source = source
        self.size = len(source) if isinstance(source, bytes) else source.stat().st_size
        self._digests: dict[tuple[str, bytes], str] = {}

    def is_at(self, entry: RepoEntry | None) -> bool:
        """Return whether the repo's file has exactly these bytes, judged by its size and its hash."""
        if entry is None or entry.size != self.size:
            return False
        check_hash(entry)
        if entry.is_large:
            return self.digest() == entry.oid
        return self.digest("sha1" if len(entry.oid) == 40 else "sha256", b"blob %d\0" % self.size) == entry.oid

    def digest(self, algorithm: str = "sha256", prefix: bytes = b"") -> str:
        """Return the hexadecimal hash of `prefix` followed by these bytes."""
        if (algorithm, prefix) not in self._digests:
            digest = hashlib.new(algorithm, prefix)
            with io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source.open("rb") as stream:
                while chunk := stream.read(1 << 20):
                    digest.update(chunk)
            self._digests[algorithm, prefix] = digest.hexdigest()
        return self._digests[algorithm, prefix]


def check_hash(entry: RepoEntry) -> None:
    """Raise `HubError` if the Hub listed no usable hash for this file."""
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", entry.oid):
        raise HubError(f"the Hub gives no hash to check {entry.path} by; if the repo is gated, ask for access first")
