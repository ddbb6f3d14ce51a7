"""PEFT saved this adapter for inference, and left out tensors that training needs.

For P-tuning, and prefix tuning with `prefix_projection`, it saves the encoder's output and not the encoder. For CPT it
adds the trained offsets to the frozen prompt. Once AdaLoRA has pruned, it saves only the ranks that were kept. VB-LoRA
with `save_only_topk_weights` drops most logits. The adapter is sound for inference, but no repair can bring the rest
back. To make such a run resumable, have the script save and load the model's whole `state_dict`. If the folder has
other files of tensors, which may be just that, this is only listed as unchecked.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.models.lora import peft_losses
from ckptfix.rules import unchecked
from ckptfix.saves import peft_files

CODE = "adapter-incomplete"
_NEEDS = "use this adapter as it is, or train again with a script that saves and loads the model's whole state_dict"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    loss = peft_losses.find(peft_files.config_of(checkpoint)[1], checkpoint.weights)
    if loss is None:
        return
    file = checkpoint.weights[0].file
    unopened = checkpoint.listing - checkpoint.files.keys() - resume.loader.unread
    if checkpoint.custom_objects or any(name.endswith((".safetensors", ".bin", ".pt", ".pth")) for name in unopened):
        yield unchecked.finding(f"{loss.message}, unless the script loads the rest from another file", file)
    else:
        yield Finding(CODE, Severity.ERROR, loss.message, file, needs=_NEEDS, is_silent=loss.is_silent)
