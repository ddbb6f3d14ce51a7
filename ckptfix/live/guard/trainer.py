"""Guard transformers' Trainer, which loads and saves by itself, and never calls accelerate for that.

Its accelerator has a `Guard` as well, which keeps trained parameters in fp32 and watches the first step.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptfix.core.errors import CkptfixError, ResumeError
from ckptfix.core.proof import Proof
from ckptfix.core.target import Resume
from ckptfix.core.wording import count
from ckptfix.live.frameworks import transformers as trainer_api
from ckptfix.live.guard import (
    comparing,
    deletions,
    fallback,
    latest,
    loading,
    messages,
    patches,
    preparation,
    reloading,
    reports,
    saving,
    stops,
)
from ckptfix.live.guard.binding import Snapshot
from ckptfix.live.guard.latest import CHOICE
from ckptfix.live.guard.preparation import ReadyCheckpoint
from ckptfix.live.process import compare, conversions, custom_loader, describing, naming, tensors, trainer_process
from ckptfix.live.process.objects import Process
from ckptfix.trainers import run_folder
from ckptfix.trainers.transformers.rules import arguments_differ
from ckptfix.trainers.transformers.trainer_state import STATE

if TYPE_CHECKING:
    from ckptfix.live.guard.guard import Guard

Call = Callable[..., Any]


@cache
def patch(kind: type, *, lossy: bool | None = None) -> None:
    """Wrap `train` of this Trainer class.

    If `lossy` is given, every Trainer is guarded. Otherwise only those that have ckptfix's callback are.
    """

    def train(self: Any, real: Call, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        def call(path: Any) -> Any:
            return real(path, *args, **kwargs)

        asked = [getattr(callback, "ckptfix_lossy", None) for callback in self.callback_handler.callbacks]
        modes = [mode for mode in (lossy, *asked) if mode is not None]
        if not modes or id(self) in _training:
            return call(resume_from_checkpoint)
        guard = patches.guard(self.accelerator, lossy=any(modes))
        if guard is None:
            return call(resume_from_checkpoint)
        guard.data.turn_off()
        _training.add(id(self))
        try:
            return _Training(self, guard).run(resume_from_checkpoint, call)
        finally:
            _training.discard(id(self))

    trainer_api.install(kind, trainer_api.Listener(train=train))


# These are the ids of the Trainers inside `train`, so that one with the callback is guarded once under `ckptfix run`.
_training: set[int] = set()


class _Training:
    """One guarded call of `train`."""

    def __init__(self, trainer: Any, guard: "Guard") -> None:
        self._trainer, self._guard = trainer, guard
        self._lock = ExitStack()  # This holds the checkpoint's lock until it has been loaded.
        self._loads_weights_itself = custom_loader.overrides(trainer, "_load_from_checkpoint")
        self._folder = Path()
        self._ready: ReadyCheckpoint | None = None
        self._initial: dict[int, str] = {}
        self._as_loaded: list[str] | None = None
        self._was_converted = False

    def run(self, asked: Any, train: Call) -> Any:
        output = Path(self._trainer.args.output_dir).absolute()
        CHOICE.run, CHOICE.picked, CHOICE.was_loaded = output, None, False
        if deletions.was_shown():  # The user of a notebook has read the stop, and calls `train` again.
            self._guard.stop.lift()
        listener = trainer_api.Listener(save=_without_trainer(self._saving))
        with self._lock:
            if folder := self._choose_folder(asked, output):
                asked = str(self._make_ready(folder))
                listener = replace(
                    listener,
                    load_weights=_without_trainer(self._loading_weights),
                    load_optimizer=_without_trainer(self._guarded_load),
                    load_random_state=_without_trainer(self._loading_random_state),
                )
            elif asked == "latest":
                asked = CHOICE.asked = None
            with trainer_api.listening(self._trainer, listener):
                return train(asked)

    def _choose_folder(self, asked: Any, output: Path) -> Path | None:
        """Return the folder to resume from, or None if there is none.

        The Trainer takes its step from the folder, so another folder can simply take the place of the one asked for.
        """
        if not asked:
            return None
        saved = run_folder.read(output).checkpoints if output.is_dir() else ()
        if asked is not True and asked != "latest":
            folder = Path(asked).absolute()
            if not folder.is_dir():
                self._refuse_missing(asked, saved)
                return None
            # Many scripts call `get_last_checkpoint` themselves. One that the user has typed is wanted as it is.
            is_ours = folder.parent.resolve() == output.resolve()
            if latest.is_typed(folder) or not is_ours or saved[-1:] != (output / folder.name,):
                return folder
        is_scripts_choice = asked is not True and asked != "latest"
        with stops.attempting(f"the choice among the checkpoints in {output}"):
            reports_none = asked == "latest" and output not in CHOICE.chosen
            return self._pick(output, reports_none=reports_none, is_scripts_choice=is_scripts_choice)
        return saved[-1] if saved else None

    def _refuse_missing(self, asked: Any, saved: tuple[Path, ...]) -> None:
        """Raise for a checkpoint folder that doesn't exist, and keep the run stopped if it has other checkpoints.

        A script may catch the Trainer's own error and start at step 0, which is right only for a new run.
        """
        if self._loads_weights_itself:  # It may know where else to look.
            return
        stop = messages.stopping(ResumeError(f"there is no folder {asked} to resume from"))
        if saved:
            self._guard.stop.hold(stop)
            deletions.keep(stop, saved[-1], is_refused=False)
        raise stops.as_loaders_error(stop, None, is_damaged=True)

    def _pick(self, output: Path, *, reports_none: bool, is_scripts_choice: bool) -> Path | None:
        try:
            target = trainer_process.target(self._trainer)
            found = fallback.pick(output, target, lossy=self._guard.lossy)
            if is_scripts_choice and not self._loads_weights_itself:
                fallback.require_no_files_of_script(found, target)
        except (CkptfixError, OSError) as error:
            stop = messages.stopping(error)
            self._guard.stop.hold(stop)
            latest.keep_all(stop, output)
            raise stops.as_loaders_error(stop, None, is_damaged=True) from None
        if found.path is None and reports_none:
            messages.say(f"{output} has no checkpoint yet, so training starts at step 0")
        for line in found.told():
            messages.say(line)
        CHOICE.skipped |= {skip.path.resolve(): skip.is_whole for skip in found.skipped}
        return found.path

    def _make_ready(self, folder: Path) -> Path:
        """Repair and lock the checkpoint, and return the folder that the Trainer is to load."""
        trainer, guard = self._trainer, self._guard
        self._folder, self._ready = folder, ReadyCheckpoint(folder, None)
        with guard.stop.loading(folder), stops.attempting(f"the load of {folder}"):
            guard.health.note_as_built([trainer.model], [])
            setup = trainer_process.expected_setup(trainer, guard.health.masks([trainer.model]))
            target, job = trainer_process.target(trainer, setup), preparation.job_of(trainer.args.world_size)
            with fallback.naming_another(folder, target, lossy=guard.lossy):
                self._ready = self._lock.enter_context(
                    preparation.made_ready(folder, target, lossy=guard.lossy, job=job)
                )
            for line in reports.of_repair(folder, self._ready):
                messages.say(line, on_any_rank=True)
            _require_same_arguments(self._ready)
        guard.stop.lift()  # An earlier stop must not keep the Trainer from getting as far as this load.
        return self._ready.folder

    def _guarded_load(self, load: Call, *args: Any, **kwargs: Any) -> Any:
        with self._guard.stop.loading(self._folder):
            return loading.attempt("the Trainer's load", lambda: load(*args, **kwargs))

    def _loading_weights(self, load: Call, *args: Any, **kwargs: Any) -> None:
        model, resume = self._trainer.model, self._ready.resume if self._ready else None
        with stops.attempting(f"the comparison with {self._folder}"):
            self._initial = trainer_process.initial_values(model)
        if resume is None or self._loads_weights_itself:
            self._guarded_load(load, *args, **kwargs)
            return
        # The Trainer can't load an adapter that `add_adapter` put on. That is then loaded by name, as if dropped.
        if not (resume.checkpoint.adapter and vars(model).get("_hf_peft_config_loaded")):
            with self._keeping_parameters():
                self._guarded_load(load, *args, **kwargs)
        with stops.attempting(f"the conversion of the keys in {self._folder}"):
            if conversions.are_needed(model, resume.checkpoint):
                self._guarded_load(conversions.load, model, resume.checkpoint.path)
                self._was_converted = True
            self._as_loaded = reloading.digests(model)

    @contextmanager
    def _keeping_parameters(self) -> Iterator[None]:
        """Put back the optimizer's parameters if the load inside the block replaces them.

        PEFT loads a 16-bit adapter into new parameters, which an optimizer from the script doesn't hold.
        """
        optimizer, snapshot = self._trainer.optimizer, None
        with stops.attempting(f"the load of {self._folder}"):
            if optimizer is not None:
                snapshot = Snapshot([self._trainer.model], describing.parameters([optimizer]))
        yield
        with stops.attempting(f"the load of {self._folder}"):
            if snapshot and (rebound := snapshot.rebind()):
                messages.say(reports.rebound(rebound))

    def _loading_random_state(self, load_random_state: Call, *args: Any, **kwargs: Any) -> None:
        """Load the RNG state, then compare the process with the checkpoint.

        The Trainer loads it last, after the data has been skipped, and just before the first forward pass.
        """
        self._guarded_load(load_random_state, *args, **kwargs)
        ready, self._ready = self._ready, None
        if ready is None:  # `auto_find_batch_size` is trying again.
            return
        with (
            self._guard.stop.loading(self._folder),
            self._lock,
            stops.attempting(f"the comparison with {self._folder}"),
        ):
            if ready.resume is None:
                messages.say(f"{ready.folder} was NOT compared with the process: ckptfix can't read this kind")
            else:
                self._compare(ready, ready.resume)
        self._guard.loaded(loading.Loaded(self._folder, ready.folder if ready.folder != self._folder else None))

    def _compare(self, ready: ReadyCheckpoint, whole: Resume) -> None:
        trainer, proof, notes, resume = self._trainer, Proof(), [], whole
        process, are_weights_compared = trainer_process.process(trainer, resume, self._initial), True
        if self._was_converted:
            conversions.compare(proof, trainer.model, resume.checkpoint)
            resume, process.initial = comparing.with_only(resume, ()), {}
            notes.append("transformers saves this model under other names than the Trainer loads; they were converted")
        elif self._loads_weights_itself:
            resume = _narrowed_to_saved_part(process, resume)
            are_weights_compared = bool(resume.checkpoint.weights)
        # A callback may have changed the weights since the Trainer loaded them.
        is_altered = self._as_loaded is not None and self._as_loaded != reloading.digests(trainer.model)
        if reloaded := reloading.weights(process, resume, trusts_script=self._loads_weights_itself or is_altered):
            notes.append(f"loaded {count(reloaded, 'tensor')} that the Trainer had dropped or rounded")
        compare.at_step(proof, trainer.state.global_step, resume)
        excused = {"weights-not-restored"} if is_altered and reloading.adjusted(process, resume) else set()
        differences = comparing.after_load(process, resume, trainer.args.process_index, proof, excused)
        if self._loads_weights_itself and not self._was_converted:  # What it left out is in the rest of the model.
            process, resume = trainer_process.process(trainer, whole, self._initial), whole
        comparing.require_side_weights(process, resume)
        for line in reports.of_load(ready, whole, differences, notes, are_weights_compared=are_weights_compared):
            messages.say(line)

    def _saving(self, save: Call, model: Any, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        trainer, guard = self._trainer, self._guard
        folder = Path(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")
        guard.before_save(folder)
        if trainer.args.should_save:
            with guard.stop.catching(folder), stops.attempting(f"the save to {folder}"):
                saving.make_room(folder, guard.began_at, STATE)
        if trainer.args.world_size > 1:  # No rank may write into the folder before that is done.
            trainer.accelerator.wait_for_everyone()
        result = save(model, trial, *args, **kwargs)
        if trainer.args.should_save and folder.is_dir():
            guard.after_save(folder, lambda: trainer_process.process(trainer))
        return result


def _without_trainer(action: Call) -> Call:
    """Return an `Around` for a method of `_Training`, which has its Trainer already."""
    return lambda _, *args, **kwargs: action(*args, **kwargs)


def _require_same_arguments(ready: ReadyCheckpoint) -> None:
    """Raise if the Trainer's arguments differ from the saved run's in a way that matters.

    It may otherwise lose its place in the data without a word.
    """
    for finding in ready.inspection.findings if ready.inspection else ():
        if finding.code == arguments_differ.CODE and finding.needs and finding.is_silent:
            raise ResumeError(
                f"{ready.folder} would not resume correctly.\n"
                f"  {finding.code}: {finding.message}\n    needs: {finding.needs}"
            )


def _narrowed_to_saved_part(process: Process, resume: Resume) -> Resume:
    """Compare only the part of the model that the files plainly hold. The Trainer's loader knows where the rest is."""
    saved = resume.checkpoint.model_tensors
    part = custom_loader.saved_part(process.models[0], saved) if saved else None
    live = naming.match([part], saved) if part is not None else {}
    # Values that are neither the file's nor the initial ones were made by the loader, on purpose.
    if not all(process.is_initial(t) or tensors.equals(t, saved[name]) for name, t in live.items() if t.requires_grad):
        part, live = None, {}
    process.models = [] if part is None else [part]
    process.initial = {id(t): process.initial[id(t)] for t in live.values() if id(t) in process.initial}
    return comparing.with_only(resume, live)
