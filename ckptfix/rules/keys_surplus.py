"""The weights file holds tensors that the script has no place for.

In April and May 2023 `train_dreambooth_lora.py` put four LoRA pairs on each text-encoder projection, and trained the
text encoder wrongly besides. Only the pair named for its projection can be kept, and the UNet is unaffected. Other
surplus tensors, such as `.alpha`, come from converters. Dropping either kind is lossy.
"""

from collections.abc import Iterator

from ckptfix.findings import ArrangeOptimizer, DropKeys, Edit, Finding, Fix, Safety, Severity
from ckptfix.rules import fixes
from ckptfix.target import Resume
from ckptfix.wording import count

CODE = "keys-surplus"


def check(resume: Resume) -> Iterator[Finding]:
    surplus = [weight for weight in resume.checkpoint.weights if weight.name not in resume.loader.weights]
    if not surplus:
        return
    message = f"the script has no place for {count(len(surplus), 'tensor')}"
    if any(weight.name for weight in surplus):
        message += "; that release also trained the text encoder wrongly, so expect little of its LoRA"
    arrangements = (
        ArrangeOptimizer(wanted.file, wanted.groups)
        for saved, wanted in fixes.named_optimizers(resume)
        if not set(saved.names) <= resume.loader.weights.keys()
    )
    edits: tuple[Edit, ...] = (DropKeys(frozenset(weight.key for weight in surplus)), *arrangements)
    fix = Fix(Safety.LOSSY, "drop them, and any optimizer state of theirs", edits)
    yield Finding(CODE, Severity.ERROR, message, surplus[0].file, fix, surplus[0].key, is_silent=len(edits) == 1)
