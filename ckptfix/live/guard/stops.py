"""Stop a run, and keep the hook's own failures from stopping one."""

import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptfix.core.errors import CkptfixError, ResumeError, UnsupportedError
from ckptfix.live.guard import deletions, messages
from ckptfix.live.guard.preparation import DamagedCheckpointError
from ckptfix.live.process import diagnoses
from ckptfix.saves.folder import Folder
from ckptfix.store import disk
from ckptfix.targets import secrets

_MAX_REPEATS = 20  # A loop that skips each batch that raises would otherwise run to its end, and save at last.


class Stop:
    """The stop, if any, of one Accelerator's run. A script that catches it may load again, but may not train on."""

    def __init__(self) -> None:
        self.last_good: Path | None = None  # This checkpoint was the last to be loaded or saved.
        self._message: str | None = None
        self._has_recovered: Callable[[], bool] | None = None
        self._repeats = 0

    def repeat(self) -> None:
        """Raise the stop again, if there is one."""
        if self._message is None:
            return
        if self._has_recovered and self._has_recovered():
            self.lift()
            deletions.release()
            return
        self._repeats += 1
        if self._repeats > _MAX_REPEATS:
            messages.say("the script keeps catching the stop, so the process ends here", on_any_rank=True)
            raise SystemExit(1)
        raise ResumeError(self._message)

    def hold(self, stop: Exception) -> None:
        """Keep the run stopped by an error that has been printed already."""
        self.lift()
        self._message = str(stop)

    def lift(self) -> None:
        """Let the run go on."""
        self._message, self._has_recovered, self._repeats = None, None, 0

    @contextmanager
    def catching(self, near: Path | None = None, has_recovered: Callable[[], bool] | None = None) -> Iterator[None]:
        """Stop the run on an error of ckptfix's inside the block. `near` is one of the checkpoints to protect."""
        self.repeat()
        try:
            yield
        except (CkptfixError, OSError) as error:
            stop = messages.stopping(error)
            self._message, self._has_recovered = str(stop), has_recovered
            if folder := self.last_good or near:
                deletions.keep(stop, folder, is_refused=False)
            raise stop from error.__cause__

    @contextmanager
    def loading(self, folder: Path, *, is_final: bool = True) -> Iterator[None]:
        """Stop the run on an error in a load. Unlike `catching`, this does not first raise an earlier stop again.

        Without `is_final` the error is raised, but a run that was not stopped before may go on.
        """
        try:
            yield
        except (CkptfixError, OSError) as error:
            is_damaged = isinstance(error, DamagedCheckpointError) or bool(
                error.__cause__ and _has_damaged_file(folder)
            )
            stop = messages.stopping(error)
            deletions.keep(stop, folder, is_refused=True, damaged=[folder] if is_damaged else [], lift=self.lift)
            if is_final or self._message:
                self.hold(stop)
            else:
                deletions.release()
            raise as_loaders_error(stop, error.__cause__, is_damaged=is_damaged) from error.__cause__

    def loaded(self, folder: Path) -> None:
        self.lift()
        self.last_good = folder.resolve()
        deletions.release(folder)


def _has_damaged_file(folder: Path) -> bool:
    """Return whether a checkpoint that the script's own loader refused is damaged, whatever its layout."""
    files = Folder(folder, disk.listing(folder) if folder.is_dir() else {}, reads_values=False)
    for name in files.names(r".*\.(safetensors|pt|pth|ckpt)"):
        with suppress(CkptfixError, OSError):
            if files.peek(name).damage:
                return True
    return False


def as_loaders_error(stop: ResumeError, cause: BaseException | None, *, is_damaged: bool) -> ResumeError:
    """Return the stop as an instance of what the loader would have raised too, so that the same `except` takes it."""
    kinds: list[type] = [RuntimeError, ValueError]  # torch raises these for other shapes and other groups.
    if cause:
        kinds = [type(cause)]
    elif is_damaged:
        kinds += [FileNotFoundError, EOFError, pickle.UnpicklingError]
        if safetensors := getattr(sys.modules.get("safetensors"), "SafetensorError", None):
            kinds.append(safetensors)
    members = {
        "__module__": ResumeError.__module__,
        "__init__": Exception.__init__,
        "__str__": Exception.__str__,
        "__reduce__": lambda self: (ResumeError, self.args),
    }
    with suppress(TypeError):  # Not every exception can be derived from.
        combined: ResumeError = type(ResumeError.__name__, (ResumeError, *kinds), members)(str(stop))
        combined.args = stop.args
        return combined
    return stop


@contextmanager
def attempting(what: str) -> Iterator[None]:
    """If ckptfix's own code can't cope with the script's objects, say so and go on after the block."""
    try:
        yield
    except Exception as error:
        is_stop = isinstance(error, CkptfixError | OSError) and not isinstance(error, UnsupportedError)
        if is_stop or diagnoses.is_out_of_memory(error):
            raise
        messages.say(f"{what} is NOT guarded: ckptfix could not check it ({secrets.summary(error)})", on_any_rank=True)
