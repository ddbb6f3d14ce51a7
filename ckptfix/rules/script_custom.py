"""None of diffusers' own scripts builds this adapter or optimizer, whatever its flags.

They adapt the four attention projections, at one rank, and only DreamBooth SDXL has DoRA, Prodigy and separate groups.
The files are sound for the script that wrote them, if it loads a checkpoint as those scripts do.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.target import Resume
from ckptfix.wording import listed

CODE = "script-custom"


def check(resume: Resume) -> Iterator[Finding]:
    adapter, loader = resume.checkpoint.adapter, resume.loader
    if adapter is None or loader.fits_stock_script:
        return
    found = "; ".join(
        f"{component} at rank {listed(sorted(ranks))}: {', '.join(adapter.modules[component])}"
        for component, ranks in adapter.ranks.items()
    )
    needs = f"resume with a script that builds the same {resume.checkpoint.kind} and optimizer"
    yield Finding(CODE, Severity.WARNING, "no stock diffusers script trains this", found=found, needs=needs)
