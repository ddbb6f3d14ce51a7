"""This is one weights file, and scripts resume only from a folder.

`ckptfix rebuild FILE --step N` makes a `checkpoint-N` folder from a LoRA file. Training goes on as a warm start.
"""

import re
import shlex
from collections.abc import Iterator

from ckptfix.core.checkpoint import Form
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume

CODE = "lone-file"
_MATRIX = re.compile(r"\.lora[._](A|down)\.")


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    if checkpoint.form is Form.FILE and checkpoint.weights:
        needs = f"ckptfix rebuild {shlex.quote(str(checkpoint.path))} --step N"
        if checkpoint.adapter is None and not any(_MATRIX.search(weight.key) for weight in checkpoint.weights):
            needs = "name the checkpoint folder that it came from; only a LoRA can be rebuilt alone"
        yield Finding(CODE, Severity.ERROR, "there are only weights, and scripts resume from a folder", needs=needs)
