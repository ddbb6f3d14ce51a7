"""A Trainer's objects, and the `Target` that it is."""

from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from ckptfix.layouts import trainer as layout
from ckptfix.layouts import trainer_state as files
from ckptfix.live import conversions, tensors
from ckptfix.live.compare import GLANCE, Process
from ckptfix.live.guard import describing
from ckptfix.process import Setup
from ckptfix.target import Precision, Resume, Target
from ckptfix.targets import command, running

_ARGUMENTS = (
    *(files.BATCH, "gradient_accumulation_steps", "seed", "optim", "weight_decay", "save_total_limit"),
    *("lr_scheduler_type", "warmup_steps", "max_steps", "num_train_epochs"),
    *("logging_steps", "eval_steps", "save_steps", "learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon"),
)


def target(trainer: Any, setup: Setup | None = None) -> Target:
    """Its arguments stand as the command's flags, wherever the script got them from."""
    args, accelerator = trainer.args, trainer.accelerator
    precision = Precision.BF16 if accelerator.mixed_precision == "bf16" else Precision.NO
    found = running.target(setup, Precision.FP16 if accelerator.scaler else precision, args.world_size)
    values = {name: value for name in _ARGUMENTS if (value := getattr(args, name, None)) is not None}
    flags = command.script_flags([f"--{name}={getattr(value, 'value', value)}" for name, value in values.items()])
    assert found.command
    return replace(found, command=replace(found.command, flags=flags), layout=layout.NAME)


def foreseen(trainer: Any) -> Setup | None:
    """The Trainer makes its optimizer only after it has loaded the weights, so here it makes one for a moment.

    None where that can't be done without a trace, or where the model's own keys are not those that are saved.
    """
    own = trainer.optimizer
    is_custom = any("create_optimizer_and_scheduler" in vars(kind) for kind in _subclasses(trainer))
    has_hooks = any(word in str(trainer.args.optim).lower() for word in ("layerwise", "lomo"))
    if (own is None and (is_custom or has_hooks)) or conversions.may_be_needed(trainer.model):
        return None
    try:
        trainer.create_optimizer()
        optimizer = describing.bare(trainer.optimizer)
    finally:
        trainer.optimizer = own
    given = SimpleNamespace(_models=[trainer.model], _custom_objects=(), _load_model_state_pre_hook=())
    return describing.setup(given, Process([trainer.model], [optimizer], [SimpleNamespace(optimizer=optimizer)]))


def _subclasses(trainer: Any) -> list[type]:
    return [kind for kind in type(trainer).__mro__ if kind.__module__ != "transformers.trainer"]


def initial_values(model: torch.nn.Module) -> dict[int, str]:
    return {id(own): tensors.digest([own], GLANCE) for own in model.parameters() if own.requires_grad}


def process(trainer: Any, resume: Resume | None = None, initial: Mapping[int, str] | None = None) -> Process:
    """The Trainer goes on with a default scaler where there is no file for one."""
    has_scaler = resume is None or resume.loader.scaler_file in resume.checkpoint.scalers
    return Process(
        [trainer.model],
        [describing.bare(trainer.optimizer)],
        [getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)],
        trainer.accelerator.scaler if has_scaler else None,
        is_foreign=True,
        initial=dict(initial or {}),
    )
