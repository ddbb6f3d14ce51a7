"""The folder holds a `custom_checkpoint_N.pkl`, and the script registers no object to load it into.

Loading stops with "Number of custom checkpoints in folder ... does not match". Old scripts kept a second copy of the
LoRA or the scheduler there. Setting a copy aside is exact; anything else may be the only one, so that is lossy.
"""

from collections.abc import Iterator
from typing import Any

from ckptfix.core.edits import RemoveFile
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume
from ckptfix.formats import values
from ckptfix.formats.detect import state_dict
from ckptfix.models.lora import keys
from ckptfix.rules.steps import counters

CODE = "custom-leftover"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    for file, value in checkpoint.custom_objects.items():
        if file in resume.loader.registered or not resume.loader.optimizers:
            continue
        if any(weight.file == file for weight in checkpoint.weights):
            continue  # It holds weights, and moves with them.
        if _repeats_weights(resume, file):
            safety, holds = Safety.EXACT, "a second copy of the weights"
        elif _repeats_scheduler(resume, value):
            safety, holds = (
                Safety.EXACT,
                f"the scheduler, which belongs in {resume.loader.optimizers[0].scheduler_file}",
            )
        else:
            safety, holds = Safety.LOSSY, "something that no other file does"
        fix = Fix(safety, "set it aside", (RemoveFile(file),))
        yield Finding(
            CODE, Severity.ERROR, f"{file} would stop the load; it holds {holds}", file, fix, premise=Fact.REGISTERED
        )


def _repeats_weights(resume: Resume, file: str) -> bool:
    """Return whether every tensor in this file is a copy of one of the checkpoint's LoRA weights."""
    copy, tensors = state_dict(resume.checkpoint.files[file].content) or {}, resume.checkpoint.tensors
    return bool(copy) and all(
        (key := keys.parse(text))
        and key.name in tensors
        and (not resume.reads_values or values.identical(tensor, tensors[key.name]))
        for text, tensor in copy.items()
    )


def _repeats_scheduler(resume: Resume, value: Any) -> bool:
    return any(counters.scheduler(resume.checkpoint, wanted) == value for wanted in resume.loader.optimizers if value)
