"""A `lora_A` is all zeros. It starts from random numbers, so no run makes that.

The file was overwritten, as by a download or a copy that stopped after it had reserved its space. safetensors has no
checksum that would show it otherwise. Fetch the file again.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.formats import values
from ckptfix.lora.keys import A
from ckptfix.target import Resume
from ckptfix.wording import count, listed

CODE = "weights-zeroed"


def check(resume: Resume) -> Iterator[Finding]:
    downs = [w for w in resume.checkpoint.weights if w.name and w.name.part == A and w.tensor.dtype.is_float]
    if resume.reads_values and (zeroed := [w for w in downs if w.tensor.numel and values.is_zero(w.tensor)]):
        message = f"{len(zeroed):,} of {count(len(downs), 'lora_A tensor')} have been overwritten with zeros"
        found = listed((weight.key for weight in zeroed), 1)
        yield Finding(CODE, Severity.ERROR, message, zeroed[0].file, found=found, is_silent=True)
