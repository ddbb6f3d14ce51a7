"""The optimizer doesn't belong to these weights: its size, its shapes or its moments don't fit them.

It may come from another run, or hold parameters whose weights were not saved. If you have the right file, put it back.
Otherwise a warm start keeps the weights and drops the optimizer's history.
"""

from collections.abc import Iterator

from ckptfix.checkpoint import Certainty
from ckptfix.findings import Finding, Safety, Severity
from ckptfix.rules import fixes
from ckptfix.target import Resume

CODE = "optimizer-mismatch"


def check(resume: Resume) -> Iterator[Finding]:
    for wanted in resume.loader.optimizers:
        saved = resume.checkpoint.optimizers.get(wanted.file)
        if saved and saved.certainty is Certainty.UNKNOWN:
            yield Finding(
                CODE,
                Severity.ERROR,
                f"{wanted.file} doesn't match the weights: {saved.evidence}",
                wanted.file,
                fixes.warm_start(resume, wanted, Safety.LOSSY),
                is_silent=len(saved.names) == sum(map(len, wanted.groups)),
            )
