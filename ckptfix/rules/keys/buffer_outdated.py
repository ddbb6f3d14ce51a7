"""A text encoder's file has `position_ids`, and the loader refuses it; or the reverse.

They are only the numbers 0, 1, 2 and so on. transformers stopped saving them in 4.31, and accelerate loads strictly.
"""

from collections.abc import Iterator

from ckptfix.core.edits import AddWeights, DropWeights
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.formats import derived, values

CODE = "buffer-outdated"


def check(resume: Resume) -> Iterator[Finding]:
    if stale := [weight for weight in resume.checkpoint.weights if weight.name in resume.loader.redundant]:
        is_plain = all(
            w.tensor.numel < 1 << 20 and values.identical(w.tensor, derived.positions(w.tensor.numel)) for w in stale
        )
        fix = Fix(Safety.EXACT if is_plain else Safety.LOSSY, "drop it", (DropWeights(frozenset(stale)),))
        yield Finding(CODE, Severity.ERROR, f"{stale[0].key} would stop the load", stale[0].file, fix)
    if absent := tuple(weight for weight in resume.loader.derived if weight.name not in resume.checkpoint.tensors):
        fix = Fix(Safety.EXACT, "add it", (AddWeights(absent),))
        yield Finding(CODE, Severity.ERROR, f"the loader needs {absent[0].key}", absent[0].file, fix)
