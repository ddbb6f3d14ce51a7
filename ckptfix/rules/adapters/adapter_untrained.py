"""Every `lora_B` is still zero, so the adapter has no effect on the model.

That is normal in the first step of a warm-up. Later it means that every step was skipped by fp16 overflow, or that the
optimizer held other parameters than the model. Resuming is then the same as starting again.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.formats import values
from ckptfix.models.lora.keys import B

CODE = "adapter-untrained"


def check(resume: Resume) -> Iterator[Finding]:
    ups = [weight for weight in resume.checkpoint.weights if weight.name and weight.name.part == B]
    if resume.reads_values and ups and all(w.tensor.dtype.is_float and values.is_zero(w.tensor) for w in ups):
        yield Finding(
            CODE, Severity.WARNING, "the adapter has learned nothing: every lora_B is still zero", ups[0].file
        )
