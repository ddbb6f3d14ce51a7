"""A pipeline was saved with its LoRA still attached, so the LoRA's keys are among the model's own.

`from_pretrained` drops them with a warning. Old releases stop with `KeyError: '….to_q_lora.down.weight'`. The fix
leaves a clean model, and puts the LoRA in `pytorch_lora_weights.safetensors` for `load_lora_weights`. If `fuse_lora`
was called before saving, which the files don't show, the model has the LoRA already and must not load it again.
"""

from collections.abc import Iterator
from dataclasses import replace

from ckptfix.core.checkpoint import Form
from ckptfix.core.findings import Finding, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.core.wording import count, listed
from ckptfix.formats import values
from ckptfix.formats.detect import state_dict
from ckptfix.models.lora import keys
from ckptfix.rules.weights import weight_fixes

CODE = "lora-attached"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    attached = [(weight, wanted) for weight, wanted in resume.placed() if weight.file != wanted.file]
    if checkpoint.form is not Form.MODEL or not attached:
        return
    weight, wanted = attached[0]
    fix = weight_fixes.in_place_for_loader(resume, f"move them to {wanted.file}")
    if wanted.file in checkpoint.listing and not _repeats_attached_lora(resume, wanted.file):
        fix = replace(
            fix, safety=Safety.LOSSY, description=f"{fix.description}, in place of another LoRA that is there"
        )
    message = f"{count(len(attached), 'LoRA tensor')} in {listed(w.file for w, _ in attached)} would be dropped"
    yield Finding(CODE, Severity.ERROR, message, weight.file, fix, weight.key, is_silent=True)


def _repeats_attached_lora(resume: Resume, file: str) -> bool:
    """Return whether this file holds only copies of the LoRA tensors that are attached to the model."""
    saved, tensors = state_dict(resume.checkpoint.files[file].content) or {}, resume.checkpoint.tensors
    names = {text: key.name for text, key in keys.parse_all(saved).items() if key.name in tensors}
    return bool(saved) and all(text in names and values.identical(saved[text], tensors[names[text]]) for text in saved)
