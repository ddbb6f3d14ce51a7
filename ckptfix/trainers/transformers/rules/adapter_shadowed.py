"""transformers' Trainer would load another file in place of the adapter.

It takes a `model.safetensors` or `pytorch_model.bin` first, such as a merged model, and ignores the keys that don't
fit. Older releases also skip the adapter in the folder itself if any subfolder holds one. Either way the adapter starts
again from scratch. Setting the other file aside is lossy, since it may be the only copy of something.
"""

from collections.abc import Iterator

from ckptfix.core.edits import RemoveFile
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume
from ckptfix.core.wording import listed

CODE = "adapter-shadowed"


def check(resume: Resume) -> Iterator[Finding]:
    if (others := sorted(resume.loader.shadows)) and resume.checkpoint.weights:
        message = f"the Trainer would load {listed(others)}, and not {resume.checkpoint.weights[0].file}"
        fix = Fix(Safety.LOSSY, f"set {listed(others)} aside", tuple(map(RemoveFile, others)))
        yield Finding(CODE, Severity.ERROR, message, others[0], fix, is_silent=True, premise=Fact.KEYS)
