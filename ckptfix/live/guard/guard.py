"""What the hook does at each of an accelerator's calls. Between the first step and a save, that is nothing."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from ckptfix.errors import CkptfixError, ResumeError
from ckptfix.hook import latest, reports, voice
from ckptfix.hook.latest import INTENT
from ckptfix.layouts import run_folder
from ckptfix.layouts.accelerate_state import OPTIMIZER
from ckptfix.live.compare import Process
from ckptfix.live.guard import describing, loading, saving
from ckptfix.live.guard.first_step import FirstStep
from ckptfix.operations import fallback, settling
from ckptfix.operations.settling import Settled
from ckptfix.store import activity


class Guard:
    def __init__(self, accelerator: Any, *, lossy: bool, on_end: Callable[[], object]) -> None:
        self.lossy = lossy
        self._accelerator = weakref.proxy(accelerator)  # A notebook frees its models by dropping it.
        self._stop: str | None = None
        self._last_good: Path | None = None  # The checkpoint that was last loaded or saved.
        self._is_busy = False
        self._unprepared: list[weakref.ref[torch.nn.Module]] = []
        self._deferred: list[Callable[[], None]] = []
        self._first = FirstStep(self._accelerator, self._process, self._stopping)
        for action in (on_end, self._first.disarm):
            weakref.finalize(accelerator, action).atexit = False
        with self._stopping():
            self._first.widen(accelerator._optimizers)
            self._first.arm()

    def passing(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._stop:  # The script caught it, and would train on.
            raise ResumeError(self._stop)
        return call(*args, **kwargs)

    def preparing(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Dtypes change before DDP takes hold of the parameters."""
        if self._is_busy:
            return prepare(*args, **kwargs)
        with self._stopping():
            self._first.widen([own for own in args if isinstance(own, torch.optim.Optimizer)])
        with self._busy():
            result = prepare(*args, **kwargs)
        self._first.arm()
        return result

    def loading(self, load_state: Callable[..., Any], input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        accelerator = self._accelerator
        if input_dir is None and accelerator.project_configuration.automatic_checkpoint_naming:
            # The script can't have taken its step from a name that it never saw.
            input_dir = latest.pick(Path(accelerator.project_dir, "checkpoints"), lossy=self.lossy)
        if input_dir is None or not Path(input_dir).expanduser().is_dir():
            return load_state(input_dir, *args, **kwargs)
        folder = Path(input_dir).expanduser().absolute()
        job = settling.job_of(accelerator.num_processes)
        with self._stopping(), self._busy():
            self._first.secure()
            process = self._process()
            target = describing.target(accelerator, process)
            with ExitStack() as stack:
                with fallback.naming_another(folder, target, lossy=self.lossy):
                    self._refuse_unfinished(folder)
                    own = stack.enter_context(settling.settled(folder, target, lossy=self.lossy, job=job))
                for line in reports.of_repair(folder, own):
                    voice.say(line, on_any_rank=True)
                result = loading.load(accelerator, process, own, lambda path: load_state(path, *args, **kwargs))
            self._first.loaded(own, is_copy=own.folder != folder, initial=process.initial)
        self._last_good = folder.resolve()
        return result

    def loaded(self, settled: Settled, *, is_copy: bool) -> None:
        """For a trainer that loads without `load_state`."""
        self._first.loaded(settled, is_copy=is_copy)

    def saving(self, save_state: Callable[..., Any], output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        accelerator, settings = self._accelerator, self._accelerator.project_configuration
        on_each_node = getattr(settings, "save_on_each_node", False)
        writes = accelerator.is_local_main_process if on_each_node else accelerator.is_main_process
        with self._stopping():
            saving.require_health(accelerator)
            if writes and output_dir and not settings.automatic_checkpoint_naming:
                self._make_room(Path(output_dir))
            if settings.automatic_checkpoint_naming:
                if writes:
                    _vacate(Path(accelerator.project_dir, "checkpoints", f"checkpoint_{settings.iteration}"))
                accelerator.wait_for_everyone()  # As accelerate's own naming does.
        location = save_state(output_dir, *args, **kwargs)
        if writes and (location or output_dir):
            saving.note_save(Path(location or output_dir), accelerator, self._process())
            self._last_good = Path(location or output_dir).resolve()
        with self._busy():
            while self._deferred:
                self._deferred.pop()()
        return location

    def deleting(self, delete: Callable[[], None], path: Any) -> None:
        """The scripts rotate before they save, and count the checkpoints that were skipped as good ones."""
        folder = Path(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else None
        if self._is_busy or folder is None or not (folder / OPTIMIZER).exists():
            return delete()
        if self._stop and folder.resolve() != self._last_good:  # A notebook may go on to other runs.
            return delete()
        with self._stopping():
            saving.require_health(self._accelerator)
        others = [own.resolve() for own in run_folder.read(folder.parent).checkpoints if own.name != folder.name]
        if others and all(own in INTENT.skipped for own in others) and folder.resolve() not in INTENT.skipped:
            return self._deferred.append(lambda: delete() if folder.exists() else None)
        return delete()

    def _make_room(self, folder: Path) -> None:
        if INTENT.skipped.pop(folder.resolve(), False) and folder.is_dir():
            saving.set_aside(folder)
            folder.mkdir(exist_ok=True)
        saving.note_overwriting(folder)

    def _refuse_unfinished(self, folder: Path) -> None:
        """Unless the user named it, who then gets a warm start."""
        if (
            not latest.is_typed(folder)
            and folder.resolve() != INTENT.picked
            and fallback.is_unfinished(folder, fallback.before(folder))
        ):
            raise ResumeError(f"the save of {folder} never finished; `ckptfix repair` can make a warm start of it.")

    def _process(self) -> Process:
        process = describing.process(self._accelerator, [model for own in self._unprepared if (model := own())])
        self._unprepared = [weakref.ref(model) for model in process.models[len(self._accelerator._models) :]]
        return process

    @contextmanager
    def _stopping(self) -> Iterator[None]:
        if self._stop:
            raise ResumeError(self._stop)
        try:
            yield
        except (CkptfixError, OSError) as error:
            self._stop = self._stop or str(voice.stopping(error))
            raise ResumeError(self._stop) from error.__cause__

    @contextmanager
    def _busy(self) -> Iterator[None]:
        was, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was


def _vacate(folder: Path) -> None:
    """accelerate refuses to save under one of its own names twice."""
    if folder.resolve() in INTENT.skipped and folder.is_dir() and not activity.is_being_written(folder):
        del INTENT.skipped[folder.resolve()]
        saving.set_aside(folder)
