"""Two scripts could have written this folder, and they need different optimizer groups today.

DreamBooth SDXL and text-to-image SDXL both used one group up to diffusers 0.23.1. Only the first has changed since.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.core.wording import listed

CODE = "script-ambiguous"


def check(resume: Resume) -> Iterator[Finding]:
    if rivals := resume.loader.choice.rivals:
        scripts = listed((script.file for script in rivals), conjunction="or")
        needs = listed((f"--layout {script.layout}" for script in rivals), conjunction="or")
        if resume.target.command is None:
            needs += ", or your training command after --"
        message = f"the files don't say whether to group the optimizer for {scripts}"
        yield Finding(CODE, Severity.ERROR, message, needs=f"give {needs}")
