"""The list of the trainers that ckptfix knows, and of all rules."""

from functools import cache

from ckptfix.rules import rule
from ckptfix.rules.rule import Rule
from ckptfix.trainers import diffusion_pipe, onetrainer, own_folder, pipeline, plain_accelerate
from ckptfix.trainers.ai_toolkit import jobs as ai_toolkit
from ckptfix.trainers.diffusers import attention_processors, lora, peft_adapter, pretrained, textual_inversion
from ckptfix.trainers.interface import Trainer
from ckptfix.trainers.kohya import states
from ckptfix.trainers.one_file import states as one_file
from ckptfix.trainers.sharded import fsdp, zero
from ckptfix.trainers.simpletuner import checkpoints as simpletuner
from ckptfix.trainers.transformers import trainer

# These are asked first, whatever else is in the folder: a trainer's own files may lie beside the shards.
SHARDED: tuple[Trainer, ...] = (diffusion_pipe.TRAINER, fsdp.TRAINER, zero.TRAINER)
# The first trainer that recognises a folder reads it.
PLAIN: tuple[Trainer, ...] = (
    simpletuner.TRAINER,
    onetrainer.TRAINER,
    ai_toolkit.TRAINER,
    own_folder.TRAINER,
    trainer.TRAINER,
    states.MUSUBI,
    states.KOHYA,
    pipeline.TRAINER,
    peft_adapter.TRAINER,
    pretrained.TRAINER,
    attention_processors.TRAINER,
    lora.TRAINER,
    textual_inversion.TRAINER,
    plain_accelerate.TRAINER,
    one_file.TRAINER,
)
ALL = (*PLAIN, *SHARDED)
LAYOUTS = tuple(layout for known in ALL for layout in known.layouts)  # These are the values of --layout.


@cache
def all_rules() -> tuple[Rule, ...]:
    """Return the shared rules and each trainer's own, in the order of their codes."""
    rules = [
        *rule.in_package("ckptfix.rules"),
        *(trainer_rule for known_trainer in ALL for trainer_rule in known_trainer.rules),
    ]
    return tuple(sorted(rules, key=lambda known_rule: known_rule.code))
