"""The weights are in another file than the script loads.

Early scripts used `pytorch_model.bin` or `pytorch_lora_weights.bin`, where today's want a folder such as `unet/` or
`pytorch_lora_weights.safetensors`. The LoRA loader guesses its file: it finds the weights if they are the only
candidate, and else may load another file in their place without a word.
"""

from collections.abc import Iterator

from ckptfix.core.checkpoint import Form
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume
from ckptfix.core.wording import listed
from ckptfix.rules.weights import weight_fixes

CODE = "weights-misnamed"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, loader = resume.checkpoint, resume.loader
    if checkpoint.form is Form.MODEL and checkpoint.adapter:
        return  # That is `lora-attached`.
    average = checkpoint.average
    placed = [
        (w, wanted) for w, wanted in resume.placed() if not (average and average.listed and w.file == average.file)
    ]
    moves = {weight.file: wanted.file for weight, wanted in placed if weight.file != wanted.file}
    disguised = sorted(file for file in {w.file for w, _ in placed} if weight_fixes.is_disguised(checkpoint, file))
    if not (moves or disguised):
        return
    files, wanted_files = listed(sorted(moves)), listed(moves.values() or disguised)
    is_found = len(moves) == 1 and loader.opens == moves.keys() and not disguised
    if disguised:
        really = "one that torch.save wrote" if disguised[0].endswith(".safetensors") else "a safetensors file"
        message = f"{disguised[0]} is not in the format that its name says: it is really {really}"
    elif is_found:
        message = f"the weights are in {files}, which the script finds only by guessing"
    else:
        message = (
            f"the weights are in {files}, but the script would open {listed(sorted(loader.opens)) or wanted_files}"
        )
    fix = weight_fixes.in_place_for_loader(resume, f"write them to {wanted_files}")
    severity = Severity.WARNING if is_found else Severity.ERROR
    opens_another = bool(loader.opens) and not (is_found or disguised)
    yield Finding(CODE, severity, message, min(disguised or moves), fix, is_silent=opens_another, premise=Fact.KEYS)
