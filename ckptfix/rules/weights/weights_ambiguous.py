"""Several files could be the weights, and the order of the directory decides which one the script loads.

The loader takes any name that ends in `pytorch_lora_weights.safetensors`, such as a copy with a prefix or macOS's `._`
twin. With no such name it takes any weights file.
"""

from collections.abc import Iterator

from ckptfix.core.edits import RemoveFile
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume
from ckptfix.core.wording import listed

CODE = "weights-ambiguous"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    saved = {weight.file for weight in checkpoint.weights}
    if not resume.loader.opens:
        return
    for usual in sorted({weight.file for weight in resume.loader.weights.values()}):
        if twins := sorted(
            name for name in checkpoint.listing - saved - {usual} if name.endswith(usual) and "/" not in name
        ):
            safety = Safety.EXACT if all(name.startswith("._") for name in twins) else Safety.LOSSY
            fix = Fix(safety, f"set {listed(twins)} aside", tuple(map(RemoveFile, twins)))
            message = f"the script may load {listed(twins, conjunction='or')} in place of {usual}"
            yield Finding(CODE, Severity.ERROR, message, twins[0], fix, is_silent=safety is Safety.LOSSY)
        if checkpoint.spare_weights:
            files = listed(sorted(saved | checkpoint.spare_weights))
            needs = f"rename the one that belongs to this checkpoint to {usual}"
            yield Finding(
                CODE,
                Severity.ERROR,
                f"{files} each hold weights",
                min(saved),
                needs=needs,
                is_silent=True,
                premise=Fact.KEYS,
            )
