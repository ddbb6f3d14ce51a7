"""Handle each of an Accelerator's calls. Between the first step and a save, the hook only follows the data."""

import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ckptfix.core.errors import CkptfixError
from ckptfix.live.frameworks import accelerate as accelerate_api
from ckptfix.live.guard import (
    deletions,
    fallback,
    latest,
    messages,
    preparation,
    renames,
    reports,
    rotation,
    saving,
    stops,
)
from ckptfix.live.guard.data_position import DataPosition
from ckptfix.live.guard.first_step import FirstStep
from ckptfix.live.guard.health import Health
from ckptfix.live.guard.latest import CHOICE
from ckptfix.live.guard.loading import Load, Loaded, attempt
from ckptfix.live.process import describing
from ckptfix.live.process.objects import Process
from ckptfix.saves.accelerate_state import OPTIMIZER
from ckptfix.trainers import recognition


class Guard:
    """The hook's state for one Accelerator, with the wrappers around that Accelerator's calls."""

    def __init__(self, accelerator: Any, *, lossy: bool, on_end: Callable[[], object]) -> None:
        self.lossy, self.began_at = lossy, time.time()
        self.stop, self.health = stops.Stop(), Health()
        self.has_used_state = False  # The script has loaded or saved through this Accelerator, or its Trainer.
        self._accelerator = weakref.proxy(accelerator)  # A notebook frees its models by dropping it.
        self._is_busy = False
        self._is_untouched = True  # It has not trained, loaded or saved.
        self._resumed_from: Path | None = None  # It is None again after the first save.
        self._unprepared: list[weakref.ref[torch.nn.Module]] = []
        self._rotation, self._is_saving = rotation.Rotation(), False
        self.data = DataPosition(accelerator)
        self._first_step = FirstStep(self._accelerator, self._process, self.stop)
        for action in (on_end, self._first_step.disarm, self.data.turn_off):
            weakref.finalize(accelerator, action).atexit = False
        weakref.finalize(accelerator, self._end)
        self._widen(accelerate_api.optimizers(accelerator))
        self._note_prepared()

    @property
    def has_prepared(self) -> bool:
        return bool(accelerate_api.models(self._accelerator) or accelerate_api.optimizers(self._accelerator))

    def backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wrap `backward`: raise again if the run is stopped, and otherwise note that it trains."""
        self.stop.repeat()  # The script may have caught a stop, and would train on.
        self._is_untouched = False
        self.data.backward(args[0] if args else kwargs.get("loss"))
        self._rotation.training()
        if self._rotation.is_awaiting_save:  # It trains on, so nothing more is to be saved for that deletion.
            self._release_deletions()
        return backward(*args, **kwargs)

    def has(self, optimizer: Any) -> bool:
        """Return whether this Accelerator made this wrapper of an optimizer."""
        return any(optimizer is prepared for prepared in accelerate_api.optimizers(self._accelerator))

    def may_train_with(self, optimizer: Any) -> bool:
        """Return whether this Accelerator has prepared this optimizer, or a model and no optimizer at all."""
        prepared = [describing.bare(wrapper) for wrapper in accelerate_api.optimizers(self._accelerator)]
        return any(optimizer is each for each in prepared) if prepared else self.has_prepared

    def preparing(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wrap `prepare`: cast trained fp16 parameters to fp32 first, before DDP takes hold of them."""
        if self._is_busy:
            return prepare(*args, **kwargs)
        self._widen([given for given in args if isinstance(given, torch.optim.Optimizer)])
        with self._busy():
            result = prepare(*args, **kwargs)
        self._note_prepared()
        return result

    def loading(self, load_state: Callable[..., Any], input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Wrap `load_state`: repair the checkpoint, load it, and compare the process with its files."""
        accelerator, self.has_used_state = self._accelerator, True
        if input_dir is None and accelerator.project_configuration.automatic_checkpoint_naming:
            input_dir = self._pick(Path(accelerator.project_dir, "checkpoints"))
        if input_dir is None or not Path(input_dir).expanduser().is_dir():
            return load_state(input_dir, *args, **kwargs)
        folder = Path(input_dir).expanduser().absolute()
        is_first, self._is_untouched = self._is_untouched and not self._first_step.has_stepped, False
        with self._busy(), ExitStack() as lock:
            load = self._begin_load(folder, lock)
            with self.stop.loading(folder):
                if load is None:
                    result = attempt(f"loading {folder}", lambda: load_state(input_dir, *args, **kwargs))
                else:
                    result = load.run(lambda path: load_state(path, *args, **kwargs))
                    with stops.attempting(f"the comparison with {folder}"):
                        load.check(is_first=is_first, is_strict=bool(kwargs.get("strict", True)))
        self.loaded(load.loaded if load else Loaded(folder))
        self._resumed_from = folder if is_first else None
        self.data.loaded(folder, load.loaded.resume if load else None)
        return result

    def loaded(self, load: Loaded) -> None:
        """Note a successful load, which ends any stop and starts the wait for the first step."""
        self.has_used_state = True
        self.stop.loaded(load.folder)
        with stops.attempting("the first step"):
            self._first_step.loaded(load)

    def saving(self, save_state: Callable[..., Any], output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Wrap `save_state`: check the run's health, make room, save, and then do any deletions that were put off."""
        accelerator, settings = self._accelerator, self._accelerator.project_configuration
        on_each_node = getattr(settings, "save_on_each_node", False)
        writes = accelerator.is_local_main_process if on_each_node else accelerator.is_main_process
        folder = Path(output_dir) if output_dir else None
        if settings.automatic_checkpoint_naming:
            folder = Path(accelerator.project_dir, "checkpoints", f"checkpoint_{settings.iteration}")
        self.before_save(folder)
        if writes and folder:
            with self.stop.catching(folder), stops.attempting(f"the save to {folder}"):
                self._warn_if_counted_anew(folder)
                self._rotation.saving(folder)
                self._rotation.warn_if_unguarded(self.stop.last_good, folder)
                if settings.automatic_checkpoint_naming:
                    saving.set_aside_if_skipped(folder)  # accelerate refuses to save under such a name twice.
                else:
                    saving.make_room(folder, self.began_at)
        if settings.automatic_checkpoint_naming:
            accelerator.wait_for_everyone()  # As accelerate's own naming does.
        location = self._save(partial(save_state, output_dir, *args, **kwargs), folder)
        if writes and folder:
            self.after_save(folder, self._process)
        with self._busy():
            self._rotation.saved(folder or Path(location))
        return location

    def _warn_if_counted_anew(self, folder: Path) -> None:
        """Warn at the first save after a resume if the script has evidently not restored its step."""
        resumed, self._resumed_from = self._resumed_from, None
        if resumed and saving.is_counted_anew(folder, resumed):
            messages.say(
                f"warning: the script saves {folder.name} after a resume from {resumed.name}. Unless it uses its names "
                "in turn, it has not restored its step: it will train for too long, and save over the run's checkpoints"
            )

    def _save(self, save: Callable[[], Any], folder: Path | None) -> Any:
        """Run the real save. If the checkpoint that is held for it has used up a quota, delete that and save again."""
        self._is_saving = True
        try:
            return save()
        except Exception:
            is_named_by_script = not self._accelerator.project_configuration.automatic_checkpoint_naming
            if not (folder and is_named_by_script and self._rotation.is_holding and rotation.is_out_of_quota(folder)):
                raise
            messages.say("warning: there was no room for a second checkpoint, so the last is deleted before this save")
            self._release_deletions()
            return save()
        finally:
            self._is_saving = False

    def _end(self) -> None:
        """Do the deletions that wait for the script's own files, if it has written those."""
        with self._busy(), suppress(OSError):
            self._rotation.release_if_whole()

    def _release_deletions(self) -> None:
        with self._busy():
            self._rotation.release()

    def before_save(self, folder: Path | None) -> None:
        """Raise if the run has gone bad, or if it would save among checkpoints that a stop protects."""
        self._is_untouched, self.has_used_state = False, True
        self._require_health(folder)
        if folder:
            deletions.refuse_saving_beside(folder)

    def after_save(self, folder: Path, process: Callable[[], Process]) -> None:
        """Write ckptfix's record into `folder`, and note it as the last good checkpoint."""
        saving.note_save(folder, self._accelerator, process, self.data.at_save(folder))
        self.stop.last_good = folder.resolve()
        if CHOICE.skipped:
            renames.watch()

    def deleting(self, delete: Callable[[], None], folder: Path) -> None:
        """Let the script delete a checkpoint only if the run is healthy, and its last good one only after a save."""
        if self._is_busy or not os.path.isfile(folder / OPTIMIZER):  # noqa: PTH113
            return delete()
        if deletions.was_shown() and folder.resolve() != self.stop.last_good:  # A notebook may go on to other runs.
            return delete()
        self._require_health(folder)
        return self._rotation.deleting(delete, folder, is_saving=self._is_saving)

    def _require_health(self, near: Path | None) -> None:
        accelerator = self._accelerator
        with self.stop.catching(near, lambda: self.health.is_good(accelerator)), stops.attempting("the run's health"):
            self.health.require(accelerator)

    def _widen(self, optimizers: list[Any]) -> None:
        """Cast trained fp16 parameters to fp32, or raise a stop that does not stay in force.

        A script that catches this stop may prepare other parameters. The first forward pass checks them again.
        """
        try:
            with stops.attempting("the precision of the trained parameters"):
                self._first_step.widen(optimizers)
        except CkptfixError as error:
            raise messages.stopping(error) from None

    def _note_prepared(self) -> None:
        self.data.prepared()
        with stops.attempting("the first step"):
            self.health.note_as_built(
                accelerate_api.models(self._accelerator), accelerate_api.optimizers(self._accelerator)
            )
            self._first_step.arm()

    def _pick(self, run: Path) -> Path | None:
        """Choose the checkpoint for a `load_state` that names no folder.

        Any choice is safe, since the script can't have taken its step from a name that it never saw.
        """
        try:
            return latest.pick(run, lossy=self.lossy)
        except CkptfixError as error:
            self.stop.hold(error)
            raise

    def _begin_load(self, folder: Path, lock: ExitStack) -> Load | None:
        """Repair the folder for this process, and lock it. Return None if ckptfix can't describe the process."""
        accelerator, job = self._accelerator, preparation.job_of(self._accelerator.num_processes)
        # Nothing has been loaded yet, so a run that is under way can go on as it was.
        with (
            self.stop.loading(folder, is_final=not self._first_step.has_stepped),
            stops.attempting(f"the load of {folder}"),
        ):
            self._first_step.loading()
            process = self._process()
            target = describing.target(accelerator, process, self.health.masks(process.models))
            with fallback.naming_another(folder, target, lossy=self.lossy):
                if process.optimizers:
                    _refuse_unfinished(folder)
                ready = lock.enter_context(preparation.made_ready(folder, target, lossy=self.lossy, job=job))
            for line in reports.of_repair(folder, ready):
                messages.say(line, on_any_rank=True)
            return Load(accelerator, process, folder, ready)
        return None

    def _process(self) -> Process:
        known = [model for reference in self._unprepared if (model := reference()) is not None]
        process = describing.process(self._accelerator, known)
        self._unprepared = [
            weakref.ref(model) for model in process.models[len(accelerate_api.models(self._accelerator)) :]
        ]
        return process

    @contextmanager
    def _busy(self) -> Iterator[None]:
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was_busy


def _refuse_unfinished(folder: Path) -> None:
    """Raise if the save never finished, unless the user named it or the hook chose it, which gives a warm start."""
    is_wanted = latest.is_typed(folder) or folder.resolve() == CHOICE.picked
    if not is_wanted and recognition.is_unfinished(folder, fallback.before(folder)):
        message = f"the save of {folder} never finished; `ckptfix inspect` says what it lacks."
        raise preparation.DamagedCheckpointError(message)
