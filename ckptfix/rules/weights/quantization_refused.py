"""A model with 4-bit layers of bitsandbytes was saved with their quantization state, which `load_state` refuses.

Such a layer writes `weight.absmax`, `weight.quant_map` and `weight.quant_state` into its state dict, and doesn't take
them back. accelerate stops with "Unexpected key(s) in state_dict". The layers are frozen, and the script quantizes the
same base again, so `load_state(path, strict=False)` continues the same run. So does dropping those keys. That counts as
lossy, since the file alone can then no longer be dequantized. 8-bit layers do take back what they save.
"""

import re
from collections.abc import Iterator

from ckptfix.core.edits import DropWeights
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.core.wording import count

CODE = "quantization-refused"
_MARK = re.compile(r"(.*weight\.)quant_state\.bitsandbytes__\w+")
_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    # A running script may pass strict=False, and if it doesn't, the load itself says so.
    if not resume.loader.is_strict or resume.target.setup or checkpoint.sharding:
        return
    marks = [match for w in checkpoint.weights if "quant_state" in w.key and (match := _MARK.fullmatch(w.key))]
    keys = {mark[0] for mark in marks} | {mark[1] + part for mark in marks for part in _PARTS}
    if refused := [weight for weight in checkpoint.weights if weight.key in keys]:
        message = f"load_state would stop at the quantization state of {count(len(marks), '4-bit layer')}"
        description = f"with --allow {CODE}, drop it; the script works it out again from the base model"
        fix = Fix(Safety.LOSSY, description, (DropWeights(frozenset(refused)),))
        needs = "have the script call load_state with strict=False"
        yield Finding(CODE, Severity.WARNING, message, refused[0].file, fix, refused[0].key, needs=needs)
