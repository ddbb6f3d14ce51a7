"""A file is gone, and the trainer would start that part of the run again without a word.

SimpleTuner and OneTrainer do so with their EMA, and SimpleTuner with its place in each dataset. For the optimizer of
ai-toolkit and OneTrainer the code is `optimizer-missing`. Put the file back if you have it. Otherwise the trainer
builds the part from its own settings. So `repair` makes nothing up, and only notes in `.ckptfix-without.json` that the
run goes on without it.
"""

from collections.abc import Iterator

from ckptfix.core.edits import AmendJson, RemoveFile
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.saves import waivers

CODE = "state-skipped"


def check(resume: Resume) -> Iterator[Finding]:
    others = resume.loader.starts_afresh.keys() - {wanted.file for wanted in resume.loader.optimizers}
    return filter(None, (of_file(resume, file, CODE, Safety.LOSSY) for file in sorted(others)))


def of_file(resume: Resume, file: str, code: str, safety: Safety = Safety.REBUILT) -> Finding | None:
    """Return the finding for one of the files that the trainer does without, if that is absent."""
    checkpoint, loader = resume.checkpoint, resume.loader
    if file in checkpoint.listing or not checkpoint.weights:
        return None
    if waivers.step_of(checkpoint.settings, file) == (checkpoint.step or 0):
        return Finding(CODE, Severity.INFO, f"it goes on without {file}, so {loader.starts_afresh[file]} starts again")
    message = f"there is no {file}, so {loader.behavior.name} would start {loader.starts_afresh[file]} again"
    return Finding(code, Severity.ERROR, message, file, going_without(resume, file, safety), is_silent=True)


def going_without(resume: Resume, file: str, safety: Safety) -> Fix:
    """Return the fix that sets such a file aside, if it is there, and notes that the run goes on without it."""
    checkpoint, loader = resume.checkpoint, resume.loader
    note = AmendJson(waivers.FILE, waivers.entries(file, checkpoint.step or 0))
    description = f"go on without it; {loader.behavior.name} starts {loader.starts_afresh[file]} again by itself"
    return Fix(safety, description, (note, RemoveFile(file)) if file in checkpoint.listing else (note,))
