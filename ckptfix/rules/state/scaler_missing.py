"""An fp16 run can't be loaded without `scaler.pt`.

A default scaler serves, and a spare one is harmless. So one is also added to a folder that has lost its random states
and its optimizer or scheduler, where the absence of a scaler says nothing about the precision, unless the save
before is whole without one.
"""

from collections.abc import Iterator

from ckptfix.core.behavior import Reaction
from ckptfix.core.checkpoint import Checkpoint
from ckptfix.core.findings import Finding, Safety, Severity
from ckptfix.core.target import Precision, Resume
from ckptfix.rules.optimizer import state_fixes
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import siblings
from ckptfix.saves.siblings import Sibling

CODE = "scaler-missing"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, loader = resume.checkpoint, resume.loader
    if loader.scaler_file is None or loader.scaler_file in checkpoint.listing or not checkpoint.weights:
        return
    if loader.behavior.scaler.if_missing is Reaction.HARMLESS:
        return
    fix = state_fixes.new_scaler(loader.scaler_file, Safety.REBUILT, is_spare=loader.precision is not Precision.FP16)
    # accelerate writes the scaler before the random states, so with those in place none was lost.
    may_be_lost = not checkpoint.random_states and not (checkpoint.optimizers and checkpoint.schedulers)
    before = siblings.previous(checkpoint) if may_be_lost else None
    if before and (before.path / state.RANDOM_STATE).is_file() and not (before.path / loader.scaler_file).exists():
        may_be_lost = False  # The run's last whole save shows that it has none.
    if loader.precision is Precision.FP16:
        yield Finding(
            CODE, Severity.ERROR, f"there is no {loader.scaler_file}, which fp16 needs", loader.scaler_file, fix
        )
    elif may_be_lost and resume.target.precision is None and loader.precision is Precision.NO:
        message = f"there is no {loader.scaler_file}, which it needs if the run is fp16"
        yield Finding(CODE, Severity.WARNING, message, loader.scaler_file, fix)
    elif resume.target.precision is None and (previous := _with_scaler(checkpoint, loader.scaler_file)):
        message = f"there is no {loader.scaler_file}, which {previous.path.name} has"
        needs = "if the run is still fp16, repair it with --mixed-precision fp16"
        yield Finding(CODE, Severity.WARNING, message, loader.scaler_file, needs=needs)


def _with_scaler(checkpoint: Checkpoint, file: str) -> Sibling | None:
    """Return the checkpoint before this one, if that was fp16. People do change a run's precision."""
    previous = siblings.previous(checkpoint)
    has_scaler = previous and (previous.path / file).is_file()
    return previous if previous and has_scaler and previous.read(file, state.scaler) != state.UNUSED_SCALER else None
