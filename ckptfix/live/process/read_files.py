"""Follow the files that a script loads by itself, until its first step."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from ckptfix.live.process import describing, file_comparison, naming, plain_values, schedules, tensors
from ckptfix.live.process.file_comparison import Comparison
from ckptfix.live.process.saved_tensors import ReadFile, head_of
from ckptfix.saves import siblings
from ckptfix.targets import secrets
from ckptfix.trainers.one_file.parts import LIGHTNING

_MOST_FILES = 256  # A dataset may load a file for each sample, before the first step too.
_CACHE = re.compile(r"(?i)cache|latent|embed|feature")


class ReadFiles:
    """The files that this process has loaded, or failed to load. `is_of_save` picks those that it resumes from."""

    def __init__(self, is_of_save: Callable[[ReadFile], bool], began: float = 0) -> None:
        self._is_of_save, self._began = is_of_save, began
        self._earlier: dict[int, Comparison] = {}  # These were made before a write, by the id of their optimizer.
        self.failed: dict[Path, str] = {}  # This has a summary of the error of each.
        self._stamps: dict[Path, tuple[int, int]] = {}
        self._heads: dict[int, str] = {}  # These identify the values that each weight was last loaded with, by its id.
        self._loaded_sizes: set[int] = set()  # Optimizers with so many parameters have been loaded.
        self._schedules: list[tuple[dict[tuple[int, str], str], Any]] = []  # Each has its arguments from before a load.

    def __bool__(self) -> bool:
        return bool(self._stamps or self.failed)

    def note(self, path: Path, error: BaseException | None) -> None:
        """Note the outcome of a load. A file that isn't there is no failure, since a first start finds none."""
        if _CACHE.search(path.name) or isinstance(error, FileNotFoundError):
            return
        self.failed.pop(path, None)  # A script may try the safe loader first.
        if error:
            self.failed[path] = secrets.summary(error)
        elif len(self._stamps) < _MOST_FILES:
            with suppress(OSError):
                self._stamps[path] = _stamp(path)

    @contextmanager
    def loading(self, owner: Any) -> Iterator[None]:
        """Note what a load does to a scheduler's arguments, or to a module's weights, which may change again."""
        if isinstance(owner, torch.optim.Optimizer):
            yield
            self._loaded_sizes.add(len(describing.parameters([owner])))
            return
        is_module = isinstance(owner, torch.nn.Module)
        built = {} if is_module else schedules.arguments([owner])
        yield
        with suppress(Exception):  # The script's load has succeeded, and must not see an error.
            if not is_module:
                self._schedules.append((built, owner))
            elif self._stamps:
                trained = (each for each in torch.nn.Module.parameters(owner) if each.requires_grad)
                loaded = filter(tensors.is_plain, (*trained, *torch.nn.Module.buffers(owner)))
                self._heads |= {id(each): head_of(each) for each in loaded}

    @property
    def paths(self) -> list[Path]:
        return list(self._stamps)

    def files(self) -> list[ReadFile]:
        """Return the files that were loaded, without those that have changed since or that ckptfix can't read."""
        found = []
        for path, stamp in self._stamps.items():
            with suppress(OSError):
                if _stamp(path) == stamp and (content := siblings.content_of(path.parent, path.name)):
                    found.append(ReadFile(path, content, self._began))
        return found

    def writing(self, value: Any) -> None:
        """Compare at once if a write may replace what was loaded, as in a loop that saves at its top."""
        if self._stamps and is_checkpoint(value):
            self.compare_now()

    def compare_now(self) -> None:
        """Compare every optimizer with the files that are still as they were loaded, and keep the results."""
        for optimizer in naming.instances(torch.optim.Optimizer):
            if comparison := self.compare(optimizer):
                self._earlier[id(optimizer)] = comparison

    def is_auxiliary(self, optimizer: Any) -> bool:
        """Return whether this optimizer has nothing to do with the save that was loaded."""
        return file_comparison.is_auxiliary(optimizer, list(filter(self._is_of_save, self.files())))

    def _begins_a_phase(self, optimizer: Any, saves: list[ReadFile]) -> bool:
        """Return whether a new optimizer has taken the place of the loaded ones, with other parameters than those."""
        size, is_new = len(describing.parameters([optimizer])), not any(optimizer.state.values())
        saved = sum(len(file.having("state", "param_groups")) for file in saves)
        return is_new and saved == len(self._loaded_sizes) == 1 and size not in self._loaded_sizes

    def compare(self, optimizer: Any, *, is_first: bool = True) -> Comparison | None:
        """Compare an optimizer and what goes with it with the save that was loaded. Return None if none was."""
        files, earlier = self.files(), self._earlier.get(id(optimizer))
        saves = list(filter(self._is_of_save, files))
        if earlier and not set(earlier.paths) <= {file.path for file in saves}:
            return earlier
        if not saves:
            return None
        result = file_comparison.compare(optimizer, files, saves, self._heads, is_first=is_first)
        if self._begins_a_phase(optimizer, saves):
            result.differences = [each for each in result.differences if each.code != "moments-not-restored"]
            result.not_compared.append("the optimizer, since the script has loaded one and then built another")
        for built, scheduler in self._schedules if is_first else ():  # The script may have corrected it since.
            if ending := schedules.early_end(built, [scheduler]):
                result.differences.append(file_comparison.Difference("state-not-restored", ending))
            else:
                result.not_compared += [
                    f"the schedule, since {text}" for text in schedules.replaced(built, [scheduler])
                ]
        return result


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def is_checkpoint(value: Any) -> bool:
    """Return whether a value that is being saved is a whole checkpoint."""
    dicts = [item for item in plain_values.nested(value, 2) if isinstance(item, Mapping)]
    return any(LIGHTNING in item or ("param_groups" in item and item is not value) for item in dicts)
