"""One `load_state`: run the script's own hooks where they can do no harm, mend what they left, and compare."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ckptfix.errors import ResumeError
from ckptfix.hook import reports, voice
from ckptfix.layouts import accelerate_state as state
from ckptfix.layouts import choice
from ckptfix.live import compare, diagnoses, naming
from ckptfix.live.compare import Process
from ckptfix.live.guard import mending
from ckptfix.live.guard.binding import Snapshot
from ckptfix.operations.settling import Settled
from ckptfix.proof import Proof
from ckptfix.target import Resume
from ckptfix.wording import count, listed


@dataclass
class _Mishaps:
    crash: str | None = None
    rebound: int = 0
    was_restored: bool = False


def load(accelerator: Any, process: Process, settled: Settled, load_state: Callable[[str], Any]) -> Any:
    resume, mishaps = settled.resume, _Mishaps()
    mending.note_initial_values(process, resume)
    with _contained_hooks(accelerator, process, resume, mishaps):
        try:
            result = load_state(str(settled.folder))
        except ResumeError:
            raise
        except Exception as error:
            raise ResumeError(f"loading {settled.folder} stopped with {diagnoses.summary(error)}") from error
    if resume is None:
        _check_blindly(process, settled)
        return result

    if resume.checkpoint.average:
        gc.collect()  # A hook's temporary copy must not be taken for the real one.
        process.average = naming.average()
    trusts_script = choice.is_own_script(resume.target) and not (mishaps.crash or mishaps.was_restored)
    mended = mending.weights(process, resume, trusts_script=trusts_script)
    mending.random_state(resume, accelerator.process_index)
    proof, told = Proof(), [*_told(mishaps, mended), *_of_unsaved(accelerator, process, resume)]
    compare.just_loaded(proof, process, resume, accelerator.process_index)
    require_equal(process, resume, proof)
    for line in reports.of_load(settled, resume, proof, told):
        voice.say(line)
    return result


def require_equal(process: Process, resume: Resume, proof: Proof, excused: str | None = None) -> None:
    if not process.optimizers:  # It only evaluates, or has yet to make one.
        resume = replace(resume, checkpoint=replace(resume.checkpoint, optimizers={}))
    compare.before_step(proof, process, resume)
    has_average = bool(process.average)
    failures = [f for f in proof.failures if f.code != excused and reports.is_fatal(f, has_average=has_average)]
    if failures:
        raise ResumeError(reports.of_differences(resume, failures))


@contextmanager
def _contained_hooks(accelerator: Any, process: Process, resume: Resume | None, mishaps: _Mishaps) -> Iterator[None]:
    """They run before accelerate loads the optimizer, which casts its state to whatever dtype they leave."""
    table = accelerator._load_model_state_pre_hook
    hooks, is_own_script = dict(table), resume is None or choice.is_own_script(resume.target)

    def contained(models: list[Any], folder: str) -> None:
        snapshot = Snapshot(process.models, process.held.values())
        try:
            for hook in hooks.values():
                hook(models, folder)
        except Exception as error:
            unread = state.unread(resume.checkpoint) if resume else ["its files"]
            # A file that such a script misses may hold its step counter.
            if isinstance(error, MemoryError) or (isinstance(error, OSError) and is_own_script):
                raise ResumeError(f"the script's load hook stopped with {diagnoses.summary(error)}") from error
            if unread:
                raise ResumeError(
                    f"the script's load hook stopped with {diagnoses.summary(error)}. ckptfix can't load in its place, "
                    f"since it doesn't know what to do with {listed(unread)}"
                ) from error
            mishaps.crash = diagnoses.summary(error)
            models.clear()
        mishaps.rebound = snapshot.rebind()
        if snapshot.was_rebuilt():
            snapshot.restore()
            mishaps.was_restored = True
        snapshot.restore_dtypes()

    table.clear()
    table[next(iter(hooks), -1)] = contained
    try:
        yield
    finally:
        table.clear()
        table.update(hooks)


def _of_unsaved(accelerator: Any, process: Process, resume: Resume) -> list[str]:
    """Trained weights that are in no prepared model and in no known file. The script may load those before or after."""
    checkpoint = resume.checkpoint
    known = set(map(id, naming.match(process.models, checkpoint.model_tensors, process.held).values()))
    known.update(id(parameter) for model in accelerator._models for parameter in model.parameters())
    unsaved = [own for own in process.held.values() if id(own) not in known and own.requires_grad]
    if not unsaved:
        return []
    weights, places = count(len(unsaved), "trained weight"), [*state.unread(checkpoint), *checkpoint.custom_objects]
    if not places and any(map(process.is_initial, unsaved)):
        raise ResumeError(
            f"{checkpoint.path} lacks {weights} outside the prepared models, and training would start there again. "
            "Keep all that is trained in a model that is given to `prepare`."
        )
    for parameter in unsaved:
        process.initial.pop(id(parameter), None)
    return [f"warning: NOT compared: {weights} outside the prepared models, which only the script can load"]


def _check_blindly(process: Process, settled: Settled) -> None:
    trained = [parameter for parameter in process.held.values() if parameter.requires_grad]
    changed = sum(not process.is_initial(parameter) for parameter in trained)
    if trained and not changed:
        raise ResumeError(f"loading {settled.folder} left all {count(len(trained), 'trained weight')} as they began")
    voice.say(
        f"{settled.folder} was NOT compared with the process, since ckptfix can't read this kind of checkpoint. "
        f"Loading it changed {changed:,} of {count(len(trained), 'trained weight')}"
    )


def _told(mishaps: _Mishaps, mended: int) -> list[str]:
    told = []
    if mishaps.crash:
        told.append(f"the script's load hook stopped with {mishaps.crash}, so ckptfix loads in its place")
    if mishaps.was_restored:
        told.append("the script's load hook added parameters that the optimizer doesn't hold; that was undone")
    if mishaps.rebound:
        told.append(reports.rebound(mishaps.rebound))
    return told + [f"loaded {count(mended, 'tensor')} that the script had dropped or misplaced"] * bool(mended)
