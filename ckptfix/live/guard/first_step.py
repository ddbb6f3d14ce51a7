"""From `prepare` or a load until the first optimizer step: catch what the script does to its parameters in between."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ckptfix.errors import ResumeError
from ckptfix.hook import reports, voice
from ckptfix.hook.latest import INTENT
from ckptfix.layouts import run_folder
from ckptfix.live import naming, tensors
from ckptfix.live.compare import GLANCE, Process
from ckptfix.live.guard import binding, describing, loading, mending, suspicions
from ckptfix.live.guard.binding import Snapshot
from ckptfix.operations import settling
from ckptfix.operations.settling import Settled
from ckptfix.proof import Proof
from ckptfix.target import Resume
from ckptfix.wording import count


class FirstStep:
    def __init__(
        self, accelerator: Any, process: Callable[[], Process], stopping: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._accelerator, self._process, self._stopping = accelerator, process, stopping
        self._handles: list[Any] = []
        self._snapshot: Snapshot | None = None
        self._parameters: set[int] = set()
        self._resume: Resume | None = None
        self._loaded: list[weakref.ref[torch.nn.Module]] = []  # The models that it was loaded into.
        self._initial: dict[int, str] = {}
        self._copy: Path | None = None
        self._as_loaded: str | None = None  # None until something has been loaded or compared.
        self._has_run = self._has_stepped = False

    def arm(self) -> None:
        self.disarm()
        if not self._accelerator._optimizers:
            return
        process, self._has_run = self._process(), False
        self._parameters = {id(parameter) for model in process.models for parameter in model.parameters()}
        if self._loaded and not any(model() in process.models for model in self._loaded):  # As after `free_memory`.
            self._resume = None
        self._snapshot = Snapshot(process.models, process.held.values())

        # A function, since a copy of a model would copy a method's object too.
        def forward(*_: Any) -> None:
            if torch.is_grad_enabled() and not self._has_run:
                self._has_run = True
                with self._stopping():
                    self._before_forward()

        eager = getattr(getattr(torch, "compiler", None), "disable", lambda function: function)
        wrappers = binding.wrappers(process.models)
        models = [model for model in process.models if all(model is not own.module for own in wrappers)]
        self._handles = [model.register_forward_pre_hook(eager(forward)) for model in (*wrappers, *models)]
        _armed.add(self)
        _watch_steps()

    def stepping(self, optimizer: Any) -> None:
        with self._stopping():
            self._before_step(optimizer)

    def has(self, optimizer: Any) -> bool:
        return any(describing.bare(own) is optimizer for own in self._accelerator._optimizers)

    def is_trained_by(self, optimizer: Any) -> bool:
        return not self._parameters.isdisjoint(map(id, describing.parameters([optimizer])))

    def disarm(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._snapshot, self._parameters = [], None, set()
        _armed.discard(self)

    def widen(self, optimizers: Sequence[Any]) -> int:
        widened = binding.widen(optimizers, has_autocast=bool(self._accelerator.native_amp))
        if widened:
            voice.say(f"keeping {count(widened, 'trained parameter')} in fp32, which fp16 training needs")
        return widened

    def secure(self) -> bool:
        """True if it had to change a parameter."""
        if rebound := self._snapshot.rebind() if self._snapshot else 0:
            voice.say(reports.rebound(rebound))
        return bool(self.widen(self._accelerator._optimizers) or rebound)

    def loaded(self, settled: Settled, *, is_copy: bool, initial: dict[int, str] | None = None) -> None:
        """A run that goes back to a checkpoint after it has trained is no resume, and may do what it likes next."""
        process = self._process()
        self._resume, self._initial = None if self._has_stepped else settled.resume, initial or {}
        self._loaded = [weakref.ref(model) for model in process.models]
        self._copy = settled.folder if is_copy else None
        self._as_loaded = _glance(process)
        self.arm()

    def _before_forward(self) -> None:
        was_changed, process = self.secure(), self._process()
        if any([binding.resync(wrapper) for wrapper in binding.wrappers(process.models)]):  # noqa: C419
            voice.say("the parameters had changed since `prepare`, so DDP was made to share their gradients again")
        if binding.has_idle_adapter(process.models, process.held):
            raise ResumeError(
                "the model runs another adapter than the one that the optimizer holds, so it would learn nothing. "
                "Load by copying into the existing adapter, as PEFT's set_peft_model_state_dict does."
            )
        self._compare(process, may_mend=was_changed)

    def _before_step(self, optimizer: Any) -> None:
        process, own = self._process(), describing.parameters([optimizer])
        has_gradients = any(parameter.grad is not None for parameter in own)
        if not has_gradients and not self._has_stepped and suspicions.others_got_the_gradients(own):
            raise ResumeError(
                "none of the optimizer's parameters got a gradient, so the run would stop learning without a word. "
                "Load by copying into the existing parameters."
            )
        if not self._has_run and has_gradients:  # The script calls its models' parts itself.
            self._compare(process, may_mend=False)
        elif not self._has_run:  # The step's closure has yet to call them.
            self._before_forward()
        if self._resume:
            suspicions.of_optimizer(optimizer, process, self._resume)
        self._has_stepped, self._resume = True, None
        INTENT.asked = INTENT.picked = None  # A notebook's next run may well start afresh.
        self.disarm()
        if self._copy:
            settling.discard_copy(self._copy)

    def _compare(self, process: Process, *, may_mend: bool) -> None:
        if self._as_loaded is None and not self._has_stepped:
            self._as_loaded = ""
            self._compare_unloaded(process)
        elif self._resume and self._as_loaded != _glance(process):
            process.optimizers = process.optimizers[: len(self._resume.loader.optimizers)]
            process.schedulers, process.scaler = [], None  # A script may well move those on.
            process.average = naming.average() if self._resume.checkpoint.average else None
            if may_mend:
                mending.weights(process, self._resume, trusts_script=True)
            adjusted = mending.adjusted(replace(process, initial=self._initial), self._resume)
            loading.require_equal(process, self._resume, Proof(), "weights-not-restored" if adjusted else None)
            if adjusted:
                voice.say(f"warning: the script has altered {count(adjusted, 'restored weight')} before its first step")

    def _compare_unloaded(self, process: Process) -> None:
        """The script never called `load_state`. It may have loaded some other way, or not at all."""
        asked, run = INTENT.asked, INTENT.run
        named = [Path(asked), *([run / Path(asked).name] if run else [])] if asked and asked != "latest" else []
        folder = INTENT.picked or next((path for path in named if path.is_dir()), None)
        if folder is None:
            older = run_folder.read(run).checkpoints if run and run.is_dir() else ()
            if older:
                voice.say(f"nothing was resumed: training starts at step 0, although there is a {older[-1]}")
            return
        with settling.reading(folder):
            inspection = settling.judged(folder, describing.target(self._accelerator, process))
            resume = inspection and inspection.resume
            if not (inspection and resume and resume.checkpoint.weights):
                voice.say(
                    f"{folder} was NOT compared with the process: the script loads it by its own means, if at all"
                )
                return
            process.average, proof = naming.average() if resume.checkpoint.average else None, Proof()
            loading.require_equal(process, resume, proof)
        for line in reports.of_load(Settled(folder, inspection), resume, proof, []):
            voice.say(line)


_armed: set[FirstStep] = set()


@cache
def _watch_steps() -> None:
    """torch's hook can't be removed while it runs, so it stays, with nothing to do."""

    def step(optimizer: Any, *_: Any) -> None:
        if _armed:
            armed, bare = list(_armed), describing.bare(optimizer)
            for own in [own for own in armed if own.has(bare)] or [own for own in armed if own.is_trained_by(bare)]:
                own.stepping(bare)

    register_optimizer_step_pre_hook(step)


def _glance(process: Process) -> str:
    """Changes with the weights or the optimizers' state. Schedule-free optimizers move their weights by design."""
    own = [optimizer for optimizer in process.optimizers if "train_mode" not in optimizer.param_groups[0]]
    states = (value for optimizer in own for state in optimizer.state.values() for value in state.values())
    return tensors.digest([*describing.parameters(own), *(t for t in states if isinstance(t, torch.Tensor))], GLANCE)
