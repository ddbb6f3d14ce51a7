"""Saved weights have keys that the script doesn't know.

The LoRA scripts ignore them, so those layers start again from scratch. accelerate's own loader, which textual inversion
uses, stops with "Missing key(s) in state_dict". A LoRA's keys need their component, such as `unet.`. From
transformers 5.6 a `CLIPTextModel`'s keys must not have `text_model.`, and before it they must. SDXL's second encoder
and both of SD3's always have it.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Reception, Resume
from ckptfix.core.wording import count, listed
from ckptfix.models.lora import leaks
from ckptfix.rules.weights import weight_fixes

CODE = "keys-not-loaded"


def check(resume: Resume) -> Iterator[Finding]:
    loader = resume.loader
    loaded = {weight.name for weight, _ in resume.placed() if loader.received(weight) is not Reception.IGNORED}
    if ignored := {w.name: (w, wanted) for w, wanted in resume.placed() if w.name and w.name not in loaded}:
        weight, wanted = next(iter(ignored.values()))
        tensors = count(len(ignored), f"{listed(name.component for name in ignored)} tensor")
        message = f"the keys of {tensors} would stop the load" if loader.is_strict else f"{tensors} would be ignored"
        is_only_wrapped = all(leaks.stripped(saved.key) == place.key for saved, place in ignored.values())
        premise = Fact.WRAPPERS if is_only_wrapped else Fact.KEYS
        fix = weight_fixes.in_place_for_loader(resume, "rename the keys")
        yield Finding(
            CODE,
            Severity.ERROR,
            message,
            weight.file,
            fix,
            weight.key,
            wanted.key,
            is_silent=not loader.is_strict,
            premise=premise,
        )
