"""The optimizer's state is in another order than the script's parameters.

State is loaded by position. Where shapes agree nothing complains, and each layer goes on with another's momentum and
step sizes. diffusers changed the order of a UNet's blocks in 0.15, of a text encoder's LoRA in 0.25, and of Flux's
and Wan's attention in 0.35.
"""

from collections.abc import Iterator

from ckptfix.core.edits import ArrangeOptimizer
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume
from ckptfix.core.wording import count
from ckptfix.rules.optimizer import state_fixes

CODE = "moments-misplaced"


def check(resume: Resume) -> Iterator[Finding]:
    tensors = resume.checkpoint.tensors
    for saved, wanted in state_fixes.named_optimizers(resume):
        places = [name for group in wanted.groups for name in group]
        owners = filter(set(places).__contains__, saved.names)
        moved = [(owner, place) for owner, place in zip(owners, places, strict=True) if owner != place]
        if moved := [(owner, place) for owner, place in moved if owner in saved.state]:
            owner, place = moved[0]
            yield Finding(
                CODE,
                Severity.ERROR,
                f"{count(len(moved), 'optimizer state')} would land on other layers (decided by {saved.evidence})",
                wanted.file,
                Fix(Safety.EXACT, "reorder the optimizer", (ArrangeOptimizer(wanted.file, wanted.groups),)),
                found=f"slot {saved.names.index(owner)} holds {owner}",
                wanted=str(place),
                is_silent=all(tensors[owner].shape == tensors[place].shape for owner, place in moved),
                premise=Fact.ORDER,
            )
