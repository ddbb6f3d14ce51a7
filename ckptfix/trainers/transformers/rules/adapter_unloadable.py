"""The files are sound, but transformers' Trainer can't resume the adapter in the way that the script adds it.

The Trainer loads an adapter only into a `PeftModel`. After `model.add_adapter` it looks for a whole model instead, and
stops with "Can't find a checkpoint index". Such a save shows in `adapter_config.json`, where only `PeftModel` sets
`inference_mode`. `ckptfix run` loads the adapter by name, and `get_peft_model` builds one that the Trainer can load.

Of several adapters that were trained together, the Trainer makes only the first active again, and then the optimizer no
longer fits.

PEFT 0.22 loads a 16-bit adapter into new fp32 parameters. An optimizer that the script gave the Trainer still holds the
old ones, so the run learns nothing more. `ckptfix run` puts those back in the model.
"""

from collections.abc import Iterator

from ckptfix.core.dtypes import BFLOAT16, FLOAT16
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Method, Resume
from ckptfix.core.tensor import tensors_in
from ckptfix.formats.detect import state_dict
from ckptfix.models.optimizers import unordered
from ckptfix.models.optimizers.fit import Slot
from ckptfix.saves import peft_files
from ckptfix.trainers.transformers import trainer_order, trainer_state

CODE = "adapter-unloadable"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, loader = resume.checkpoint, resume.loader
    if loader.method is not Method.BY_MODEL or checkpoint.sharding or not checkpoint.weights or resume.target.setup:
        return
    if loader.source_of(Fact.KEYS) is Source.GUESS:  # A subclass loads the weights.
        return
    file = checkpoint.weights[0].file
    if peft_files.config_of(checkpoint)[1].get("inference_mode") is False:
        message = "the adapter was put on with model.add_adapter, and the Trainer can't load it that way"
        needs = "resume under `ckptfix run`, or have the script call peft's get_peft_model in its place"
        yield Finding(CODE, Severity.WARNING, message, file, needs=needs)
    elif _trains_several(resume):
        message = "several adapters were trained together, and the Trainer makes only the first active again"
        needs = "have the script activate them all again after the Trainer's _load_from_checkpoint"
        yield Finding(CODE, Severity.WARNING, message, file, needs=needs)
    elif _detaches_optimizer(resume):
        message = "PEFT loads this 16-bit adapter into new parameters, which the script's optimizer doesn't hold"
        needs = "resume under `ckptfix run`, or have the script keep the adapter in fp32"
        yield Finding(CODE, Severity.WARNING, message, file, needs=needs, is_silent=True)


def _detaches_optimizer(resume: Resume) -> bool:
    """Return whether the load would leave the script's optimizer holding parameters that the model has dropped.

    That happens if the script passes an optimizer to the Trainer, and the moments show that it trains the adapter in 16
    bits.
    """
    checkpoint, text = resume.checkpoint, resume.target.script_text
    saved = checkpoint.optimizers.get(trainer_state.OPTIMIZER)
    if not (saved and text and checkpoint.adapter and resume.target.libraries.at_least("peft", 0, 22)):
        return False
    if "optimizers" not in text.names or "create_optimizer" in text.names:
        return False
    arguments = checkpoint.settings.get(trainer_state.ARGUMENTS, {})
    if trainer_order.is_made_by_trainer([group.settings for group in saved.groups], arguments):
        return False
    matrices = [tensor for tensor in tensors_in([*saved.state.values(), *checkpoint.tensors.values()]) if tensor.shape]
    return bool(saved.state) and all(tensor.dtype in (FLOAT16, BFLOAT16) for tensor in matrices)


def _trains_several(resume: Resume) -> bool:
    """Return whether several adapters were trained together.

    Then the optimizer has more states than the adapter that fits it best, and all the adapters together account for
    them.
    """
    checkpoint = resume.checkpoint
    files = [file for name, file in checkpoint.files.items() if name.rpartition("/")[2] in peft_files.FILES]
    tensors = [tensor for file in files for tensor in (state_dict(file.content) or {}).values()]
    for optimizer in checkpoint.optimizers.values():
        slots = [Slot(state, {}) for state in optimizer.state.values()]
        if trainer_order.unmatched(optimizer, checkpoint.weights) and not unordered.unmatched(slots, tensors):
            return True
    return False
