"""Under bf16 today's scripts keep the LoRA and its optimizer state in bf16, and these were saved with more digits.

They are rounded as they load, and small updates are lost from then on. With fp16 or no mixed precision they stay fp32.
"""

from collections.abc import Iterator

from ckptfix.core.dtypes import BFLOAT16
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Precision, Resume

CODE = "precision-narrowed"


def check(resume: Resume) -> Iterator[Finding]:
    wider = [weight for weight in resume.checkpoint.weights if weight.name and weight.tensor.dtype != BFLOAT16]
    if wider and resume.loader.casts_trained and resume.loader.precision is Precision.BF16:
        message = f"under bf16 the script rounds these {wider[0].tensor.dtype} weights, and their moments, to bf16"
        yield Finding(CODE, Severity.WARNING, message, wider[0].file, premise=Fact.SCRIPT)
