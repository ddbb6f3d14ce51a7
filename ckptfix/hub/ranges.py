"""A file on the Hub that the readers in `formats/` take for a local one. Only the bytes that they read are fetched."""

import io
import os
import stat
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any

from ckptfix.core.file_errors import UnknownFormatError
from ckptfix.hub.client import Repo
from ckptfix.hub.entries import RepoEntry
from ckptfix.hub.failures import HubError

_PAGE = 512
_GAP = 4  # Pages this close are fetched together, since the few between them cost less than another request.
_LONGEST_CACHED_READ = 1 << 20  # A longer read is not cached.
_RECORD_HEAD = 192  # This covers a zip record's header less its name, torch's padding, and a scalar like Adam's step.
_PARALLEL_REQUESTS = 16


class RemoteFile:
    """A file on the Hub with the methods of `Path` that the readers use. Short reads are cached in pages."""

    def __init__(self, repo: Repo, commit: str, entry: RepoEntry) -> None:
        self._repo, self._commit, self.entry = repo, commit, entry
        self.name = entry.path.rpartition("/")[2]
        self.fetched = 0  # This counts bytes.
        self._pages: dict[int, bytes] = {}
        self._is_prepared = False

    def exists(self) -> bool:
        return True

    def is_file(self) -> bool:
        return True

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> os.stat_result:
        return os.stat_result((stat.S_IFREG | 0o444, 0, 0, 1, 0, 0, self.entry.size, 0, 0, 0))

    def open(self, mode: str = "rb") -> io.RawIOBase:
        if not self._is_prepared:
            self._is_prepared = True
            self._fetch_record_heads()
        return _Stream(self)

    def read_bytes(self) -> bytes:
        return self.read(0, self.entry.size)

    def __fspath__(self) -> str:
        raise UnknownFormatError("can't be read in parts; download it instead")

    def read(self, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        if stop - start > _LONGEST_CACHED_READ:
            self.fetched += stop - start
            return self._range(start, stop)
        pages = self._pages_of(start, stop)
        self._fetch(pages)
        return b"".join(self._pages[page] for page in pages)[start % _PAGE :][: stop - start]

    def _fetch_record_heads(self) -> None:
        """Fetch the headers of all records in parallel, if this is a zip file.

        torch's zip has a header before every tensor. Fetched one after another, thousands would take minutes.
        """
        if self.read(0, min(4, self.entry.size)) == b"PK\x03\x04":
            with suppress(zipfile.BadZipFile, ValueError, OSError, NotImplementedError):  # Its reader names the damage.
                members = zipfile.ZipFile(_Stream(self)).infolist()
                spans = ((m.header_offset, m.header_offset + len(m.filename) + _RECORD_HEAD) for m in members)
                self._fetch(page for span in spans for page in self._pages_of(*span))

    def _pages_of(self, start: int, stop: int) -> range:
        return range(max(start, 0) // _PAGE, -(-min(stop, self.entry.size) // _PAGE))

    def _fetch(self, pages: Iterable[int]) -> None:
        runs = list(_runs(sorted({page for page in pages if page not in self._pages})))

        def fetch(run: range) -> bytes:
            return self._range(run.start * _PAGE, min(run.stop * _PAGE, self.entry.size))

        pool = ThreadPoolExecutor(_PARALLEL_REQUESTS)
        try:
            for run, data in zip(runs, (pool.map if len(runs) > 1 else map)(fetch, runs), strict=True):
                self.fetched += len(data)
                self._pages |= {page: data[i * _PAGE : (i + 1) * _PAGE] for i, page in enumerate(run)}
        finally:
            pool.shutdown(cancel_futures=True)

    @cached_property
    def _storage_url(self) -> str | None:
        repo = self._repo
        return repo.retried(lambda: repo.storage_url(self._commit, self.entry)) if self.entry.is_large else None

    def _range(self, start: int, stop: int) -> bytes:
        url = self._storage_url
        try:
            return self._repo.retried(lambda: self._repo.read(self._commit, self.entry, start, stop, url))
        except HubError as error:
            if url is None or error.status not in (401, 403):
                raise
        self._storage_url = None  # It has expired, or is signed for one kind of request.
        return self._range(start, stop)


def _runs(pages: list[int]) -> Iterator[range]:
    """Yield a range for each group of sorted page numbers that lie close enough to be fetched in one request."""
    first = 0
    for index, page in enumerate(pages):
        if index + 1 == len(pages) or pages[index + 1] - page > _GAP:
            yield range(pages[first], page + 1)
            first = index + 1


class _Stream(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.entry.size)[whence]
        if position < 0:
            raise OSError("can't seek to before the start")  # As a real file does, which zipfile relies on.
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        end = self._file.entry.size
        data = self._file.read(self._position, end if size is None or size < 0 else min(self._position + size, end))
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        memoryview(buffer)[: len(data)] = data
        return len(data)
