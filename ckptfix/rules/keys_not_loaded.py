"""Saved weights have keys that the script would ignore, so those layers would start again from scratch.

The scripts load non-strictly. UNet keys need `unet.`. From transformers 5.6 the first text encoder's keys must not have
`text_model.`, and before it they must; SDXL's second encoder always has it.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.rules import fixes
from ckptfix.target import Reception, Resume
from ckptfix.wording import count, listed

CODE = "keys-not-loaded"


def check(resume: Resume) -> Iterator[Finding]:
    loader = resume.loader
    placed = [(w.name, w) for w in resume.checkpoint.weights if w.name and w.name in loader.weights]
    loaded = {name for name, weight in placed if loader.reception[weight.key] is not Reception.IGNORED}
    if ignored := {name: weight for name, weight in placed if name not in loaded}:
        name, weight = next(iter(ignored.items()))
        message = f"{count(len(ignored), listed(name.component for name in ignored) + ' tensor')} would be ignored"
        fix = fixes.current_weights(resume, "rename the keys")
        yield Finding(
            CODE, Severity.ERROR, message, weight.file, fix, weight.key, loader.weights[name].key, is_silent=True
        )
