"""What the hook says of a repair and of a load."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ckptfix.checkpoint import Certainty, OptimizerKind
from ckptfix.findings import Finding, Safety, Severity
from ckptfix.hook import voice
from ckptfix.layouts import choice
from ckptfix.operations.settling import Settled
from ckptfix.proof import Proof
from ckptfix.rules import (
    alpha_differs,
    command_differs,
    counters,
    folder_name,
    keys_unconverted,
    order_unconfirmed,
    script_broken,
)
from ckptfix.target import Resume
from ckptfix.wording import count

# The first two only foretell what the process has now shown, and the lines on the load tell the others.
_SUPERSEDED = {command_differs.CODE, script_broken.CODE, order_unconfirmed.CODE, keys_unconverted.CODE}


def of_repair(folder: Path, settled: Settled) -> list[str]:
    fixes: dict[str, Finding] = {finding.fix.description: finding for finding in settled.fixes if finding.fix}
    lines = [
        f"  {finding.code}: {finding.message} [{finding.fix.safety.value}: {finding.fix.description}]"
        for finding in settled.fixes
        if finding.fix and (finding.is_error or finding.fix.safety is not Safety.EXACT or finding in fixes.values())
    ]
    if settled.folder != folder:
        head = f"{folder} is read-only, so a temporary copy of it was repaired"
    else:
        head = f"repaired {folder} (to take that back: ckptfix undo {shlex.quote(str(folder))})"
    return ["\n".join([head, *lines])] if lines else []


def of_load(settled: Settled, resume: Resume, proof: Proof, mishaps: Sequence[str]) -> list[str]:
    found = [*(settled.inspection.findings if settled.inspection else ())]
    # A repair ends the record that the alpha may be known from.
    found += [
        own for own in settled.before if own.code == alpha_differs.CODE and all(own.code != f.code for f in found)
    ]
    unheard = _SUPERSEDED | ({folder_name.CODE} if choice.is_own_script(resume.target) else set())
    warnings = [own for own in found if own.severity is Severity.WARNING and own.code not in unheard]
    warnings += [own for own in proof.failures if not own.code.startswith("strength")]
    told = (f"warning: {own.message}" + f"; {own.needs}" * bool(own.needs) + _offer(own) for own in warnings)
    return [*mishaps, *told, _restored(resume)]


def _offer(finding: Finding) -> str:
    return f" (to change the checkpoint: {finding.command})" * bool(finding.command)


def _restored(resume: Resume) -> str:
    checkpoint, wanted = resume.checkpoint, resume.loader.optimizers
    step = checkpoint.step if checkpoint.step is not None or not wanted else counters.steps_taken(checkpoint, wanted[0])
    number = len(checkpoint.model_tensors)
    line = f"{checkpoint.path.name if step is None else f'step {step}'}: {number} of {number} tensors"
    loaded = [checkpoint.optimizers[own.file] for own in wanted if own.file in checkpoint.optimizers]
    if checkpoint.optimizers and not wanted:
        return f"{line} restored; no optimizer has been prepared, so its state was NOT loaded"
    if not any(saved.state for saved in loaded):
        keeps_any = any(own.kind is not OptimizerKind.SGD or own.groups[0].settings.get("momentum") for own in loaded)
        return f"{line} restored" + "; the optimizer has no history, so this is a warm start" * keeps_any
    is_confirmed = all(saved.certainty is Certainty.DECIDED for saved in loaded)
    return f"{line} and their optimizer state restored" + " (in the saved order, which nothing confirms)" * (
        not is_confirmed
    )


def is_fatal(finding: Finding, *, has_average: bool) -> bool:
    """Another alpha or other noise is said, and is the user's to decide. Only the main process may have an EMA."""
    is_spare_average = finding.code == "ema-not-restored" and not (has_average or voice.is_main())
    return not (finding.code == "strength-not-restored" or "random state" in finding.message or is_spare_average)


def of_differences(resume: Resume, failures: Sequence[Finding]) -> str:
    lines = [f"  {own.code}: {own.message}" + f" ({own.found})" * bool(own.found) for own in failures]
    return "\n".join([f"the process doesn't hold what {resume.checkpoint.path} holds, so no step was taken.", *lines])


def rebound(number: int) -> str:
    return f"loading had replaced {count(number, 'parameter')} that the optimizer holds; those took the loaded values"
