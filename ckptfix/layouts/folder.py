"""A folder as layouts see it: files are opened once, and damage is noted instead of raised."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from ckptfix.checkpoint import File
from ckptfix.errors import UnsupportedError
from ckptfix.formats import detect
from ckptfix.formats.errors import DamagedFileError, UnknownFormatError
from ckptfix.formats.tensor import Tensor
from ckptfix.formats.torchzip import TorchZip

T = TypeVar("T")
TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".pkl", ".ckpt", ".distcp")


def step_in_name(path: Path) -> int | None:
    """As the diffusers scripts find it: the number after the first hyphen."""
    match = re.match(r"[^-]*-([0-9]+)(-|$)", path.name or path.resolve().name)
    return int(match[1]) if match else None


def state_dict(content: detect.Content | None) -> Mapping[str, Tensor] | None:
    value = content and (content.value if isinstance(content, TorchZip) else content.tensors)
    if isinstance(value, dict) and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in value.items()):
        return value
    return None


class Folder:
    def __init__(self, path: Path, files: Mapping[str, Path], reads_values: bool) -> None:
        self.path, self.files, self.reads_values = path, files, reads_values
        self.used: dict[str, File] = {}
        self._headers: dict[str, File] = {}

    def names(self, pattern: str) -> list[str]:
        return sorted(name for name in self.files if re.fullmatch(pattern, name))

    def peek(self, name: str) -> File:
        """Read only the header, of a file that may turn out not to matter."""
        if name not in self._headers:
            self._headers[name] = self._attempt(name, lambda: self._read_header(self.files[name]))
        return self._headers[name]

    def use(self, name: str, interpret: Callable[[detect.Content], T]) -> T | None:
        """Check a file that matters, and make sense of it. None if it is damaged, which `interpret` may find too."""
        meaning: list[T] = []

        def check() -> detect.Content:
            file = self.peek(name)
            if file.content is None:
                raise DamagedFileError(file.damage)
            if self.reads_values and isinstance(file.content, TorchZip):
                file.content.check_crcs()
            meaning.append(interpret(file.content))
            return file.content

        self.used[name] = self._attempt(name, check)
        return meaning[0] if meaning else None

    def use_all(self, pattern: str, interpret: Callable[[Any], T]) -> dict[str, T]:
        """The sound files among those of `torch.save` whose names match."""

        def of_value(content: detect.Content) -> T:
            if not isinstance(content, TorchZip):
                raise DamagedFileError("is a safetensors file, where its loader needs one that torch.save wrote")
            return interpret(content.value)

        meanings = {name: self.use(name, of_value) for name in self.names(pattern)}
        return {name: cast(T, meaning) for name, meaning in meanings.items() if not self.used[name].damage}

    def _attempt(self, name: str, read: Callable[[], detect.Content]) -> File:
        try:
            return File(name, read())
        except DamagedFileError as error:
            return File(name, None, str(error))
        except UnknownFormatError as error:
            raise UnsupportedError(f"{self.path / name} {error}") from error

    @staticmethod
    def _read_header(path: Path) -> detect.Content:
        if not path.is_file():
            raise DamagedFileError("is a link to no file" if path.is_symlink() else "is not a plain file")
        return detect.read(path)
