"""The weights are in a file that today's scripts don't write.

Early scripts used `pytorch_model.bin` or `pytorch_lora_weights.bin`. The loader guesses its file: it finds the weights
if they are the only candidate, and else may load another file in their place without a word.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.formats.safetensors import Safetensors
from ckptfix.rules import fixes
from ckptfix.target import Resume
from ckptfix.wording import listed

CODE = "weights-misnamed"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, loader = resume.checkpoint, resume.loader
    saved = {weight.file for weight in checkpoint.weights}
    wanted = {weight.file for weight in loader.weights.values()}
    disguised = [f for f in saved if f.endswith(".safetensors") != isinstance(checkpoint.files[f].content, Safetensors)]
    if not wanted or (saved == wanted and not disguised):
        return
    files = listed(sorted(saved))
    is_found = len(saved) == 1 and loader.opens == saved and not disguised
    if disguised:
        message = f"{disguised[0]} is not in the format that its name says"
    elif is_found:
        message = f"the weights are in {files}, which the script finds only by guessing"
    else:
        message = f"the weights are in {files}, but the script would open {listed(sorted(loader.opens)) or 'no file'}"
    fix = fixes.current_weights(resume, f"write them to {listed(wanted)}")
    yield Finding(CODE, Severity.WARNING if is_found else Severity.ERROR, message, min(saved), fix)
