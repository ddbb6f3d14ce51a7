"""The hook around transformers' Trainer, which loads and saves by itself, and never calls accelerate for that.

Its accelerator has a `Guard` as well, which keeps trained parameters in fp32 and watches the first step.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptfix.errors import CkptfixError, ResumeError
from ckptfix.hook import latest, reports, voice
from ckptfix.hook.latest import INTENT
from ckptfix.layouts import run_folder
from ckptfix.layouts.trainer_state import STATE
from ckptfix.live import compare, conversions, diagnoses
from ckptfix.live.guard import loading, mending, patches, saving, trainer_process
from ckptfix.operations import fallback, settling
from ckptfix.operations.settling import Settled
from ckptfix.proof import Proof
from ckptfix.target import Resume
from ckptfix.wording import count

if TYPE_CHECKING:
    from ckptfix.live.guard.guard import Guard

Call = Callable[..., Any]


@cache
def patch(kind: type, *, lossy: bool | None = None) -> None:
    """With `lossy`, every Trainer is guarded. Without it, those that have ckptfix's callback."""
    real: Call = kind.train  # type: ignore[attr-defined]

    @wraps(real)
    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        def call(path: Any) -> Any:
            return real(self, path, *args, **kwargs)

        asked = [getattr(own, "ckptfix_lossy", None) for own in self.callback_handler.callbacks]
        modes = [mode for mode in (lossy, *asked) if mode is not None]
        if not modes or id(self) in _training:
            return call(resume_from_checkpoint)
        guard = patches.guard(self.accelerator, lossy=any(modes))
        if guard is None:
            return call(resume_from_checkpoint)
        _training.add(id(self))
        try:
            return _Training(self, guard).run(resume_from_checkpoint, call)
        finally:
            _training.discard(id(self))

    kind.train = train  # type: ignore[attr-defined]


_training: set[int] = set()  # So that a Trainer with the callback, under `ckptfix run`, is guarded once.


class _Training:
    """One call of `train`."""

    def __init__(self, trainer: Any, guard: "Guard") -> None:
        self._trainer, self._guard = trainer, guard
        self._lock = ExitStack()  # On the checkpoint, until it has been loaded.
        self._skipped = {path for path, is_whole in INTENT.skipped.items() if is_whole}
        self._folder: Path | None = None
        self._settled: Settled | None = None
        self._initial: dict[int, str] = {}
        self._was_converted = False

    def run(self, asked: Any, train: Call) -> Any:
        output = Path(self._trainer.args.output_dir).absolute()
        INTENT.run, INTENT.picked = output, None
        with self._lock, ExitStack() as patched:
            with _stopping():
                folder = self._chosen(asked, output)
                asked = str(self._settle(folder)) if folder else asked
            if folder:
                patched.enter_context(self._around("_load_from_checkpoint", self._loading_weights))
                patched.enter_context(self._around("_load_optimizer_and_scheduler", _attempt))
                patched.enter_context(self._around("_load_rng_state", self._loaded))
            elif asked == "latest":
                asked = INTENT.asked = None
            patched.enter_context(self._around("_save_checkpoint", self._saving))
            return train(asked)

    def _chosen(self, asked: Any, output: Path) -> Path | None:
        """The Trainer takes its step from the folder, so another folder can simply take its place."""
        if not asked:
            return None
        if asked is not True and asked != "latest":
            folder = Path(asked).absolute()
            if not folder.is_dir():
                raise ResumeError(f"there is no folder {asked} to resume from")
            # Many scripts call `get_last_checkpoint` themselves. One that the user has typed is wanted as it is.
            is_typed = latest.is_typed(folder)
            is_ours = folder.parent.resolve() == output.resolve()
            if is_typed or not is_ours or run_folder.read(output).checkpoints[-1:] != (output / folder.name,):
                return folder
        found = fallback.pick(output, trainer_process.target(self._trainer), lossy=self._guard.lossy)
        if found.path is None and asked == "latest" and output not in INTENT.chosen:
            voice.say(f"{output} has no checkpoint yet, so training starts at step 0")
        for line in found.told():
            voice.say(line)
        self._skipped |= {skip.path.resolve() for skip in found.skipped if skip.is_whole}
        return found.path

    def _settle(self, folder: Path) -> Path:
        trainer, lossy = self._trainer, self._guard.lossy
        target = trainer_process.target(trainer, trainer_process.foreseen(trainer))
        job = settling.job_of(trainer.args.world_size)
        with fallback.naming_another(folder, target, lossy=lossy):
            settled = self._lock.enter_context(settling.settled(folder, target, lossy=lossy, job=job))
        for line in reports.of_repair(folder, settled):
            voice.say(line, on_any_rank=True)
        self._folder, self._settled = folder, settled
        return settled.folder

    def _loading_weights(self, load: Call, *args: Any, **kwargs: Any) -> None:
        model, resume = self._trainer.model, self._settled and self._settled.resume
        self._initial = trainer_process.initial_values(model)
        # The Trainer can't load an adapter that `add_adapter` put on. That is then loaded by name, as if dropped.
        if not (resume and resume.checkpoint.adapter and vars(model).get("_hf_peft_config_loaded")):
            _attempt(load, *args, **kwargs)
        if resume and conversions.are_needed(model, resume.checkpoint):
            _attempt(conversions.load, model, resume.checkpoint.path)
            self._was_converted = True

    def _loaded(self, load_random_state: Call, *args: Any, **kwargs: Any) -> None:
        """That comes last, after the data has been skipped, and just before the first forward pass."""
        _attempt(load_random_state, *args, **kwargs)
        settled, self._settled = self._settled, None
        if settled is None:  # `auto_find_batch_size` is trying again.
            return
        with _stopping(), self._lock:
            if settled.resume is None:
                voice.say(f"{settled.folder} was NOT compared with the process: ckptfix can't read this kind")
            else:
                self._compare(settled, settled.resume)
        self._guard.loaded(replace(settled, inspection=None), is_copy=settled.folder != self._folder)

    def _compare(self, settled: Settled, resume: Resume) -> None:
        trainer, proof, told, whole = self._trainer, Proof(), [], resume
        process = trainer_process.process(trainer, resume, self._initial)
        if self._was_converted:
            conversions.compare(proof, trainer.model, resume.checkpoint)
            resume = replace(resume, checkpoint=replace(resume.checkpoint, weights=()))
            process.initial = {}
            told.append("transformers saves this model under other names than the Trainer loads; they were converted")
        elif mended := mending.weights(process, resume, trusts_script=False):
            told.append(f"loaded {count(mended, 'tensor')} that the Trainer had dropped or rounded")
        compare.just_loaded(proof, process, resume, trainer.args.process_index)
        compare.at_step(proof, trainer.state.global_step, resume)
        loading.require_equal(process, resume, proof)
        for line in reports.of_load(settled, whole, proof, told):
            voice.say(line)

    def _saving(self, save: Call, model: Any, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        folder = Path(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")
        with _stopping():
            saving.require_health(trainer.accelerator)
            if trainer.args.should_save:
                if folder.resolve() in self._skipped and folder.is_dir():
                    self._skipped.discard(folder.resolve())
                    INTENT.skipped.pop(folder.resolve(), None)
                    saving.set_aside(folder)
                saving.note_overwriting(folder, STATE)
        if trainer.args.world_size > 1:  # No rank may write into the folder before that is done.
            trainer.accelerator.wait_for_everyone()
        result = save(model, trial, *args, **kwargs)
        if trainer.args.should_save and folder.is_dir():
            saving.note_save(folder, trainer.accelerator, trainer_process.process(trainer))
        return result

    @contextmanager
    def _around(self, name: str, action: Call) -> Iterator[None]:
        """On the object, so that it goes around a subclass's own method too."""
        attributes = vars(self._trainer)
        had = {name: attributes[name]} if name in attributes else {}
        attributes[name] = partial(action, getattr(self._trainer, name))
        try:
            yield
        finally:
            del attributes[name]
            attributes.update(had)


@contextmanager
def _stopping() -> Iterator[None]:
    try:
        yield
    except (CkptfixError, OSError) as error:
        raise voice.stopping(error) from error.__cause__


def _attempt(load: Call, *args: Any, **kwargs: Any) -> None:
    try:
        load(*args, **kwargs)
    except Exception as error:
        if "out of memory" in str(error):  # `auto_find_batch_size` waits for that.
            raise
        raise voice.stopping(ResumeError(f"the Trainer's load stopped with {diagnoses.summary(error)}")) from error
