"""The files are sound, but transformers' Trainer can't resume the adapter in the way that the script adds it.

The Trainer loads an adapter only into a `PeftModel`. After `model.add_adapter` it looks for a whole model instead, and
stops with "Can't find a checkpoint index". Such a save shows in `adapter_config.json`, where only `PeftModel` sets
`inference_mode`. `ckptfix run` loads the adapter by name, and `get_peft_model` builds one that the Trainer can load.

Of several adapters that were trained together, the Trainer makes only the first active again, and then the optimizer no
longer fits.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.formats.detect import state_dict
from ckptfix.identity import unordered
from ckptfix.identity.fit import Slot
from ckptfix.layouts import peft_adapter, trainer_order
from ckptfix.sources import Fact, Source
from ckptfix.target import Method, Resume

CODE = "adapter-unloadable"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, loader = resume.checkpoint, resume.loader
    if loader.method is not Method.TRAINER or checkpoint.sharding or not checkpoint.weights or resume.target.setup:
        return
    if loader.source_of(Fact.KEYS) is Source.GUESS:  # A subclass loads the weights.
        return
    file = checkpoint.weights[0].file
    if peft_adapter.config_of(checkpoint)[1].get("inference_mode") is False:
        message = "the adapter was put on with model.add_adapter, and the Trainer can't load it that way"
        needs = "resume under `ckptfix run`, or have the script call peft's get_peft_model in its place"
        yield Finding(CODE, Severity.WARNING, message, file, needs=needs)
    elif _trains_several(resume):
        message = "several adapters were trained together, and the Trainer makes only the first active again"
        needs = "have the script activate them all again after the Trainer's _load_from_checkpoint"
        yield Finding(CODE, Severity.WARNING, message, file, needs=needs)


def _trains_several(resume: Resume) -> bool:
    """The optimizer has more states than the adapter that fits it best, and all adapters together hold them."""
    checkpoint = resume.checkpoint
    files = [file for name, file in checkpoint.files.items() if name.rpartition("/")[2] in peft_adapter.FILES]
    tensors = [tensor for file in files for tensor in (state_dict(file.content) or {}).values()]
    for optimizer in checkpoint.optimizers.values():
        slots = [Slot(state, {}) for state in optimizer.state.values()]
        if trainer_order.unmatched(optimizer, checkpoint.weights) and not unordered.unmatched(slots, tensors):
            return True
    return False
