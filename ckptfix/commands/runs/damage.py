"""When it is right to go back to an older checkpoint. `latest`, `repair RUN` and the hook all decide it here.

Going back loses training, so it takes damage. A question about the script, or a wrong flag, is no reason.
"""

from ckptfix.commands.inspect import Inspection
from ckptfix.core.findings import Finding
from ckptfix.rules.files import file_damaged
from ckptfix.rules.optimizer import moments_not_finite, moments_underflowed, optimizer_missing
from ckptfix.rules.state import scaler_collapsed, state_mixed
from ckptfix.rules.weights import weights_missing, weights_not_finite, weights_zeroed
from ckptfix.trainers.sharded.rules import shards_damaged, shards_missing, shards_mixed

_DAMAGE = {
    rule.CODE
    for rule in (
        *(file_damaged, weights_missing, weights_not_finite, weights_zeroed),
        *(moments_not_finite, moments_underflowed, scaler_collapsed),
        *(shards_damaged, shards_missing, shards_mixed, state_mixed),
    )
}


def is_damage(finding: Finding) -> bool:
    """Tell whether this is an error in the saved bytes or numbers, or one that nothing can cure."""
    return finding.is_error and (finding.code in _DAMAGE or not (finding.fix or finding.needs))


def lost_optimizer(inspection: Inspection | None) -> Finding | None:
    """Return the error for which only a warm start could go on from this checkpoint."""
    if inspection is None or inspection.resume is None:
        return None
    files = {wanted.file for wanted in inspection.resume.loader.optimizers}
    for finding in inspection.findings:
        is_unreadable = finding.code == file_damaged.CODE and finding.file in files
        if finding.is_error and (is_unreadable or finding.code == optimizer_missing.CODE):
            return finding
    return None


def is_whole(inspection: Inspection | None) -> bool:
    """Tell whether a checkpoint has undamaged weights, and the optimizer's history with them."""
    if inspection is None or inspection.resume is None or not inspection.resume.checkpoint.optimizers:
        return False
    return not (lost_optimizer(inspection) or any(map(is_damage, inspection.findings)))
