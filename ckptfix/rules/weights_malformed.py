"""A LoRA layer's tensors don't fit each other, or aren't floating-point numbers.

`lora_A` must be rank x inputs and `lora_B` outputs x rank. No script writes anything else, so the file was edited or
converted wrongly. Go back to the file that it was made from.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.lora.keys import A, B
from ckptfix.target import Resume
from ckptfix.wording import count

CODE = "weights-malformed"


def check(resume: Resume) -> Iterator[Finding]:
    tensors = resume.checkpoint.tensors
    wrong = [
        (name, a, b)
        for name, a in tensors.items()
        if name.part == A
        and (b := tensors.get(name.sibling(B)))
        and not (a.dtype.is_float and b.dtype.is_float and a.numel and a.shape[1:] and a.shape[:1] == b.shape[1:2])
    ]
    if wrong:
        name, a, b = wrong[0]
        found = f"A {a.dtype} {list(a.shape)} and B {b.dtype} {list(b.shape)} in {name.component}.{name.module}"
        message = f"A and B make no LoRA pair in {count(len(wrong), 'layer')}"
        yield Finding(CODE, Severity.ERROR, message, resume.checkpoint.weights[0].file, found=found)
