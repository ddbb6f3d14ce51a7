"""You named a stock script, and none of those for this model builds this adapter or optimizer, whatever its flags.

The files are sound for the script that wrote them, if it loads a checkpoint as those scripts do.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.core.wording import listed
from ckptfix.targets import choice

CODE = "script-custom"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    if not (resume.loader.choice.is_unusual and resume.loader.optimizers) or choice.is_own_script(resume.target):
        return
    if not choice.named(resume.target):
        return  # It is then taken to be resumed by the script that wrote it.
    parts = [
        f"{component} at rank {listed(sorted(ranks))}: {', '.join(checkpoint.adapter.modules[component])}"
        for component, ranks in (checkpoint.adapter.ranks.items() if checkpoint.adapter else ())
        if checkpoint.adapter
    ]
    parts += [
        f"{saved.kind.value} in groups of {[len(group.names) for group in saved.groups]}"
        for saved in checkpoint.optimizers.values()
    ]
    needs = f"resume with a script that builds the same {checkpoint.kind} and optimizer"
    yield Finding(
        CODE,
        Severity.WARNING,
        "none of the scripts that ckptfix knows trains this",
        found="; ".join(parts),
        needs=needs,
    )
