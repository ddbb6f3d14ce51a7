"""Read the files of a checkpoint folder for a trainer. Each is opened once, and damage is noted instead of raised."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, TypeVar

from ckptfix.core.checkpoint import Address, File
from ckptfix.core.errors import UnsupportedError
from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.formats import detect, jsonfile, plain, safe_loading, scan, torchzip
from ckptfix.formats.torchzip import TorchZip

T = TypeVar("T")
TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".pkl", ".ckpt", ".distcp", ".pth.tar", ".pt.tar")


@dataclass(frozen=True)
class UncheckedFile(File):
    """A file whose bytes are sound as far as can be told, and that ckptfix doesn't fully understand."""

    reason: str = ""  # It continues a sentence that starts with the file's name.


def step_in_name(path: Path) -> int | None:
    """Return the step in a folder's name as the diffusers scripts find it: the number after the first hyphen."""
    match = re.match(r"[^-]*-([0-9]+)(-|$)", path.name or path.resolve().name)
    return int(match[1]) if match else None


class Folder:
    """The files of a checkpoint, with a cache of what was read. `used` records the files that matter."""

    def __init__(self, path: Path, files: Mapping[str, Path], reads_values: bool, is_lone: bool = False) -> None:
        self.path, self.files, self.reads_values, self.is_lone = path, files, reads_values, is_lone
        self.used: dict[str, File] = {}
        self.addresses: dict[str, Address] = {}
        self._headers: dict[str, File] = {}
        self._checked: dict[str, File] = {}

    def again(self) -> "Folder":
        """Return a copy with no files marked as used, for another reading in which other files may matter.

        The copy shares this folder's cache, so nothing is read twice.
        """
        folder = Folder(self.path, self.files, self.reads_values, self.is_lone)
        folder._headers, folder._checked = self._headers, self._checked
        return folder

    def expose(self, address: Address) -> str:
        """Let a part of a `torch.save` file be read like a file of its own, and return its name.

        If the file is sound and lacks the part, the folder has no such name. If the file is damaged, so is the part.
        """
        name = address.name
        self.addresses[name] = address
        whole = self.use(address.file, lambda content: content)
        if isinstance(whole, TorchZip):
            try:
                value = reduce(getitem, address.path, whole.value)
            except (LookupError, TypeError):
                return name
            # What the pickle imports is judged once, for the whole file.
            part = File(name, replace(whole, value=value, globals=frozenset(), has_safe_opcodes=True))
        else:
            part = File(name, None, f"can't be read from {address.file}")
        self.files = {**self.files, name: self.files[address.file]}
        self._headers[name] = self._checked[name] = part
        return name

    def names(self, pattern: str) -> list[str]:
        """Return the sorted names of the files that match a regular expression."""
        return sorted(name for name in self.files if re.fullmatch(pattern, name))

    def peek(self, name: str) -> File:
        """Return a file with only its header read, without marking it as used.

        The result has no content if the file is damaged or its pickle is not understood.
        """
        if name not in self._headers:
            try:
                self._headers[name] = self._attempt(name, lambda: self._header(name))
            except UnsupportedError as error:
                if torchzip.unparsed(self.files[name]) is None:
                    raise
                self._headers[name] = UncheckedFile(name, None, reason=str(error.__cause__))
        return self._headers[name]

    def use(self, name: str, interpret: Callable[[detect.Content], T]) -> T | None:
        """Check a file, mark it as used, and return what `interpret` makes of it.

        The result is None if the file is damaged, which `interpret` may find too.
        """
        results: list[T] = []

        def check(content: detect.Content) -> detect.Content:
            results.append(interpret(content))
            return content

        file = self._checked_file(name)
        if isinstance(file, UncheckedFile):
            raise self._unsupported(name, file.reason) from UnknownFormatError(file.reason)
        content = file.content
        self.used[name] = self._attempt(name, lambda: check(content)) if content else file
        return results[0] if results else None

    def use_all(self, pattern: str, interpret: Callable[[Any], T], *, as_saved: bool = False) -> dict[str, T]:
        """Return what `interpret` makes of each sound `torch.save` file that matches. These hold state, not weights.

        A file that is not understood is left out, and noted as unchecked. Unless it is wanted `as_saved`, `interpret`
        gets plain numbers and dicts in place of numpy's numbers and the like.
        """

        def of_value(content: detect.Content) -> tuple[T]:
            if not isinstance(content, TorchZip):
                raise DamagedFileError("is a safetensors file, where its loader needs one that torch.save wrote")
            is_plain = as_saved or all(map(safe_loading.is_accepted, content.globals))
            return (interpret(content.value if is_plain else plain.converted(content.value)),)

        results = {}
        for name in self.names(pattern):
            try:
                if result := self.use(name, of_value):
                    (results[name],) = result
            except UnsupportedError as error:
                if name not in self._headers:  # It is no file of `torch.save` at all.
                    raise
                self.used[name] = UncheckedFile(name, self.peek(name).content, reason=str(error.__cause__))
        return results

    def use_json(self, name: str, check: Callable[[dict[str, Any]], None] = lambda _: None) -> dict[str, Any] | None:
        """Mark a JSON file as used and return its value, or None if it is damaged, which `check` may find too."""
        try:
            value = jsonfile.read(self.plain_file(name))
            check(value)
        except DamagedFileError as error:
            self.used[name] = File(name, None, str(error), error.remedy)
            return None
        self.used[name] = File(name, None)
        return value

    def _header(self, name: str) -> detect.Content:
        return detect.read(self.plain_file(name))

    def _checked_file(self, name: str) -> File:
        """Return the file with any damage noted. Its data is scanned only if this folder reads values."""

        def check(content: detect.Content) -> detect.Content:
            scan.check(self.files[name], content)
            return content

        if name not in self._checked and self.reads_values:
            file = self.peek(name)
            content = torchzip.unparsed(self.files[name]) if isinstance(file, UncheckedFile) else file.content
            checked = self._attempt(name, lambda: check(content)) if content else file
            self._checked[name] = checked if checked.damage else file
        return self._checked.get(name) or self.peek(name)

    def _attempt(self, name: str, read: Callable[[], detect.Content]) -> File:
        try:
            return File(name, read())
        except DamagedFileError as error:
            return File(name, None, str(error), error.remedy)
        except UnknownFormatError as error:
            raise self._unsupported(name, str(error)) from error

    def _unsupported(self, name: str, reason: str) -> UnsupportedError:
        return UnsupportedError(f"{self.path if self.is_lone else self.path / name} {reason}")

    def plain_file(self, name: str) -> Path:
        """Return a file's path. Raise if the file is missing, is a broken link or is not a regular file."""
        path = self.files.get(name)
        if path is None:
            raise DamagedFileError("is missing")
        if path.is_symlink() and not path.exists():
            raise DamagedFileError(
                "is a link to no file", f"put back the file that {name} links to, or delete the link"
            )
        if not path.is_file():
            raise DamagedFileError("is not a plain file")
        return path
