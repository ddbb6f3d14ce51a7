"""Decide when it is right to go back to an older checkpoint, for `latest`, `repair RUN` and the hook alike.

Going back loses training, so only damage justifies it. A question about the script, or a wrong flag, does not.
"""

from ckptfix.commands.inspect import Inspection
from ckptfix.core.findings import Finding
from ckptfix.rules.files import file_damaged, state_skipped
from ckptfix.rules.optimizer import moments_not_finite, moments_underflowed, optimizer_missing
from ckptfix.rules.state import scaler_collapsed, state_mixed
from ckptfix.rules.weights import ema_missing, weights_missing, weights_not_finite, weights_zeroed
from ckptfix.targets.scripts.averaging import is_average
from ckptfix.trainers.sharded.rules import shards_damaged, shards_missing, shards_mixed

_DAMAGE = {
    rule.CODE
    for rule in (
        *(file_damaged, weights_missing, weights_not_finite, weights_zeroed),
        *(moments_not_finite, moments_underflowed, scaler_collapsed),
        *(shards_damaged, shards_missing, shards_mixed, state_mixed, state_skipped),
    )
}


def is_damage(finding: Finding) -> bool:
    """Return whether this is an error in the saved bytes or numbers, or one that nothing can fix."""
    return finding.is_error and (
        finding.code in _DAMAGE or finding.is_of_lost_file or not (finding.fix or finding.needs)
    )


def is_in_contents(finding: Finding) -> bool:
    """Return whether this is an error in a file's bytes or weights, for which no flag can be at fault."""
    return finding.is_error and (
        finding.is_of_lost_file or finding.code in (file_damaged.CODE, weights_not_finite.CODE)
    )


def lost_optimizer(inspection: Inspection | None) -> Finding | None:
    """Return the error that says the optimizer is missing, unreadable or NaN, so that only a warm start is left."""
    if inspection is None or inspection.resume is None:
        return None
    files = {wanted.file for wanted in inspection.resume.loader.optimizers}
    for finding in inspection.findings:
        is_unreadable = finding.code == file_damaged.CODE and finding.file in files
        if finding.is_error and (is_unreadable or finding.code in (optimizer_missing.CODE, moments_not_finite.CODE)):
            return finding
    return None


def lost_state(inspection: Inspection | None) -> Finding | None:
    """Return the error that says the optimizer or the run's EMA is lost, so that a repair could only start it anew."""
    findings = inspection.findings if inspection else ()
    return lost_optimizer(inspection) or next(filter(_is_of_lost_ema, findings), None)


def _is_of_lost_ema(finding: Finding) -> bool:
    if finding.code == state_skipped.CODE:
        return finding.is_error and is_average(finding.file or "")
    return finding.code == ema_missing.CODE and finding.is_of_lost_file


def lost_best(inspection: Inspection | None) -> bool:
    """Return whether a run that keeps its best checkpoint has lost the file which says whether this one was it."""
    resume = inspection.resume if inspection else None
    progress = resume.loader.progress if resume else None
    return bool(resume and progress and progress.lacks and progress.file not in resume.checkpoint.settings)


def is_whole(inspection: Inspection | None) -> bool:
    """Return whether a checkpoint has both undamaged weights and the optimizer's state."""
    if inspection is None or inspection.resume is None or not inspection.resume.checkpoint.optimizers:
        return False
    return not (lost_optimizer(inspection) or lost_best(inspection) or any(map(is_damage, inspection.findings)))
