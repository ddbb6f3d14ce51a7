"""Some parameters of an FSDP run have no optimizer state, because they never had a gradient.

That is harmless if they are frozen. If they are trainable, torch.distributed.checkpoint asks for a state for each, and
stops with "Missing key in checkpoint state_dict". A consolidated checkpoint loads either way.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.core.wording import count, listed
from ckptfix.rules.optimizer import state_fixes

CODE = "moments-absent"


def check(resume: Resume) -> Iterator[Finding]:
    for saved, wanted in state_fixes.named_optimizers(resume) if resume.checkpoint.sharding else ():
        if saved.state and (idle := [name for name in saved.names if name not in saved.state]):
            message = f"the optimizer has no state for {count(len(idle), 'parameter')}, "
            message += "which stops the load unless they are frozen"
            yield Finding(CODE, Severity.WARNING, message, wanted.file, found=listed(idle, 1))
