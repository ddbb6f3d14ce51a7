"""DeepSpeed's file `latest` is absent, or doesn't name the save that should be loaded.

Without the file, `load_checkpoint` only logs "Unable to find latest file", and a script that doesn't look at its result
trains from the start; transformers' Trainer stops. With a tag that isn't there, it stops with an AssertionError.
accelerate doesn't read the file, but `zero_to_fp32.py` does.
"""

from collections.abc import Iterator

from ckptfix.core.edits import PutText
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.sharding import Caller
from ckptfix.core.target import Resume
from ckptfix.trainers.sharded.zero import LATEST

CODE = "latest-wrong"


def check(resume: Resume) -> Iterator[Finding]:
    sharding = resume.checkpoint.sharding
    if not (sharding and (tags := sharding.tags) and tags.read in tags.present):
        return

    def naming(tag: str, safety: Safety, why: str = "") -> Fix:
        return Fix(safety, f"make it name {tag}{why}", (PutText(LATEST, tag),))

    if tags.named == tags.read:
        if tags.newer:
            message = f"`{LATEST}` names {tags.named}, though {tags.newer} is later and whole"
            yield Finding(CODE, Severity.WARNING, message, LATEST, naming(tags.newer, Safety.LOSSY))
        return
    if tags.named is None:
        message, is_silent = f"there is no `{LATEST}`", sharding.trainer is Caller.SCRIPT
    elif fault := tags.passed_over:
        message, is_silent = f"`{LATEST}` names {tags.named}, but {fault.file} {fault.damage or 'is missing'}", False
    elif tags.named in tags.present:
        message, is_silent = f"`{LATEST}` names {tags.named}, and the trainer's state is that of {tags.read}", True
    else:
        message, is_silent = f"`{LATEST}` names {tags.named!r}, which is not in the folder", False
    if not tags.is_used:
        message += "; accelerate resumes without it, but zero_to_fp32.py needs it"
    safety = Safety.REBUILT if tags.named is None else Safety.EXACT if tags.is_certain else Safety.LOSSY
    fix = naming(tags.read, safety, "" if tags.is_certain else ", the last save that is whole")
    yield Finding(CODE, Severity.ERROR if tags.is_used else Severity.WARNING, message, LATEST, fix, is_silent=is_silent)
