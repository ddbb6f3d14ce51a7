"""The advice that the findings about an engine's own files share."""

import shlex

from ckptfix.core.sharding import Fault
from ckptfix.core.target import Resume
from ckptfix.core.wording import listed


def consolidating(resume: Resume, *flags: str) -> str:
    """Return the `ckptfix consolidate` command line for this checkpoint."""
    return shlex.join(["ckptfix", "consolidate", str(resume.checkpoint.path), "--output", "DIR", *flags])


def needs(resume: Resume, fault: Fault) -> str | None:
    """Return what the user can do about a fault, or None if it has no remedy and the weights are lost."""
    if fault.remedy or not resume.checkpoint.weights:
        return fault.remedy
    rescue = consolidating(resume, "--lossy")
    checkpoint = resume.checkpoint
    kept = "the weights, which are sound"
    if checkpoint.sharding and (file := checkpoint.weights[0].file) not in checkpoint.sharding.files:
        kept = f"the weights in {file}"
        if checkpoint.optimizers:
            kept += f", and {listed(checkpoint.optimizers)}"
    return f"put back a sound {fault.file}; or keep {kept}: {rescue}"
