"""The target has diffusers 0.19 to 0.25, whose LoRA scripts can't resume any checkpoint correctly.

Their load hook puts the weights into new parameters, which the optimizer doesn't hold. The run then starts from scratch
or stops learning without a word, or fails with "No inf checks were recorded". No change to the files can cure that,
and files repaired for today's scripts would not load there at all. `ckptfix run` cures it in the process.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume

CODE = "script-outdated"


def check(resume: Resume) -> Iterator[Finding]:
    libraries = resume.target.libraries
    if resume.loader.casts_trained and resume.loader.weights and not libraries.at_least("diffusers", 0, 26):
        message = f"the LoRA scripts of {libraries.describe('diffusers')} can't resume this correctly"
        needs = (
            "put `ckptfix run --` before the training command, or upgrade diffusers and the script, or give --python "
            "with the environment that you will resume in"
        )
        yield Finding(CODE, Severity.ERROR, message, needs=needs, is_silent=True, premise=Fact.KEYS)
