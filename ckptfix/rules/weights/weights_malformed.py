"""A LoRA layer's tensors don't fit each other, or aren't floating-point numbers.

`lora_A` must be rank x inputs and `lora_B` outputs x rank. Grouped convolutions, stacked experts and layers that were
pruned to rank 0 have their own forms. No script writes anything else, so the file was edited or converted wrongly. Go
back to the file that it was made from.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count
from ckptfix.models.lora.keys import A, B

CODE = "weights-malformed"


def check(resume: Resume) -> Iterator[Finding]:
    # Without an adapter, `lora_A` is a parameter of the script's own model, and may have any form.
    tensors = resume.checkpoint.tensors if resume.checkpoint.adapter else {}
    pairs = [(name, a, b) for name, a in tensors.items() if name.part == A and (b := tensors.get(name.sibling(B)))]
    wrong = [(name, a, b) for name, a, b in pairs if not _is_pair(a, b)]
    if wrong:
        name, a, b = wrong[0]
        found = f"A {a.dtype} {list(a.shape)} and B {b.dtype} {list(b.shape)} in {name.component}.{name.module}"
        message = f"A and B make no LoRA pair in {count(len(wrong), 'layer')}"
        yield Finding(CODE, Severity.ERROR, message, resume.checkpoint.weights[0].file, found=found)


def _is_pair(a: Tensor, b: Tensor) -> bool:
    if not all("float" in tensor.dtype.name and len(tensor.shape) > 1 for tensor in (a, b)):
        return False
    rank, columns = a.shape[0], b.shape[1]
    is_grouped = len(b.shape) > 2 and columns > 0 and rank % columns == 0
    is_stacked = len(a.shape) == len(b.shape) == 3 and a.shape[:2] == b.shape[::2]
    return rank == columns or is_grouped or is_stacked
