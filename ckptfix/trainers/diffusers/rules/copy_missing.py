"""The script of spring 2023 loads the LoRA twice, the second time from `custom_checkpoint_0.pkl`.

Without that file it stops with "Number of found checkpoints does not match the number of registered objects".
"""

from collections.abc import Iterator

from ckptfix.core.edits import AddWeights
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.target import Resume

CODE = "copy-missing"


def check(resume: Resume) -> Iterator[Finding]:
    if copies := tuple(weight for weight in resume.loader.derived if weight.name in resume.checkpoint.tensors):
        file = copies[0].file
        fix = Fix(Safety.REBUILT, "copy the weights there", (AddWeights(copies),))
        yield Finding(CODE, Severity.ERROR, f"the script also loads the weights from {file}", file, fix)
