"""Word the hook's reports on a repair and on a load."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ckptfix.core.checkpoint import Certainty, Optimizer, OptimizerKind
from ckptfix.core.findings import Finding, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.core.wording import count
from ckptfix.live.guard.preparation import ReadyCheckpoint
from ckptfix.rules import unchecked
from ckptfix.rules.adapters import alpha_differs
from ckptfix.rules.command import command_differs
from ckptfix.rules.files import script_files
from ckptfix.rules.optimizer import order_unconfirmed
from ckptfix.rules.run import folder_name
from ckptfix.rules.steps import counters
from ckptfix.saves import lora_files
from ckptfix.targets import choice
from ckptfix.trainers.diffusers.rules import script_broken
from ckptfix.trainers.transformers.rules import keys_unconverted

# These warnings only predict what the process has now shown, or repeat what the report on the load says.
_SUPERSEDED = {
    rule.CODE for rule in (alpha_differs, command_differs, script_broken, order_unconfirmed, keys_unconverted)
}


def of_repair(folder: Path, ready: ReadyCheckpoint) -> list[str]:
    """Return the message that lists the applied fixes, or an empty list if there were none."""
    fixes: dict[str, Finding] = {finding.fix.description: finding for finding in ready.fixes if finding.fix}
    lines = [
        f"  {finding.code}: {finding.message} [{finding.fix.safety.value}: {finding.fix.description}]"
        for finding in ready.fixes
        if finding.fix and (finding.is_error or finding.fix.safety is not Safety.EXACT or finding in fixes.values())
    ]
    if ready.folder != folder:
        head = f"{folder} is read-only, so a temporary copy of it was repaired"
    else:
        head = f"repaired {folder} (to take that back: ckptfix undo {shlex.quote(str(folder))})"
    return ["\n".join([head, *lines])] if lines else []


def of_load(
    ready: ReadyCheckpoint,
    resume: Resume,
    differences: Sequence[Finding],
    notes: Sequence[str],
    *,
    are_weights_compared: bool = True,
) -> list[str]:
    """Return the lines that report a load: the notes, the warnings, and a summary of what was restored.

    `differences` are those between the process and the files that are no reason to stop.
    """
    found = ready.inspection.findings if ready.inspection else ()
    hidden_codes = _SUPERSEDED | ({folder_name.CODE} if choice.is_own_script(resume.target) else set())
    warnings = [
        finding for finding in found if finding.severity is Severity.WARNING and finding.code not in hidden_codes
    ]
    # The process can't show what a script does without a file of its own.
    absent = (finding for finding in found if finding.code == unchecked.CODE and finding.severity is Severity.INFO)
    warnings += [finding for finding in absent if _is_lost(ready.folder, finding.file)]
    summary = _restored_summary(resume, are_weights_compared)
    if choice.is_own_script(resume.target) and lora_files.lacks_alpha(resume.checkpoint):
        summary += "; no file records the LoRA's alpha, so the script's is taken to be the same"
    return [*notes, *map(_warning, [*warnings, *differences]), summary]


def _is_lost(folder: Path, file: str | None) -> bool:
    return file is not None and script_files.is_in_every_save(file) and not (folder / file).exists()


def _warning(finding: Finding) -> str:
    needs = f"; {finding.needs}" if finding.needs else ""
    offer = f" (to change the checkpoint: {finding.command})" if finding.command else ""
    return f"warning: {finding.message}{needs}{offer}"


def _restored_summary(resume: Resume, are_weights_compared: bool) -> str:
    checkpoint, wanted = resume.checkpoint, resume.loader.optimizers
    counts = {counters.steps_taken(checkpoint, optimizer) for optimizer in wanted} or {checkpoint.step}
    step = checkpoint.step if checkpoint.step is not None or len(counts) > 1 else counts.pop()
    where, number = checkpoint.path.name if step is None else f"step {step}", len(checkpoint.model_tensors)
    if not are_weights_compared:
        return f"{where}: the weights were NOT compared with the files, since the Trainer has a loader of its own"
    line = f"{where}: {number} of {number} tensors"
    loaded = [checkpoint.optimizers[optimizer.file] for optimizer in wanted if optimizer.file in checkpoint.optimizers]
    if checkpoint.optimizers and not wanted:
        return f"{line} restored; no optimizer has been prepared, so its state was NOT loaded"
    empty = [saved for saved in loaded if not saved.state and _keeps_state(saved)]
    if not any(saved.state for saved in loaded):
        warm_start = "; the optimizer has no history, so this is a warm start" if empty else ""
        return f"{line} restored{warm_start}"
    if empty:
        return f"{line} restored; {len(empty)} of the {len(loaded)} optimizers had no history"
    if all(saved.certainty is Certainty.DECIDED for saved in loaded):
        return f"{line} and their optimizer state restored"
    return f"{line} and their optimizer state restored (in the saved order, which nothing confirms)"


def _keeps_state(saved: Optimizer) -> bool:
    """Return whether an optimizer has state once it has stepped. SGD without momentum has none."""
    return saved.kind is not OptimizerKind.SGD or bool(saved.groups[0].settings.get("momentum"))


def of_differences(resume: Resume, failures: Sequence[Finding]) -> str:
    """Return the message of the stop for a process that differs from its checkpoint."""
    lines = [f"the process doesn't hold what {resume.checkpoint.path} holds, so no step was taken."]
    for finding in failures:
        found = f" ({finding.found})" if finding.found else ""
        lines.append(f"  {finding.code}: {finding.message}{found}")
        if finding.needs:
            lines.append(f"    needs: {finding.needs}")
    return "\n".join(lines)


def rebound(number: int) -> str:
    """Return the message for parameters that a load replaced and that the hook put back."""
    return f"loading had replaced {count(number, 'parameter')} that the optimizer holds; those took the loaded values"
