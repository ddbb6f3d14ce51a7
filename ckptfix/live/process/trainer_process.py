"""Collect a Trainer's objects, and describe the Trainer as a `Target`."""

from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from types import SimpleNamespace
from typing import Any

import torch

from ckptfix.core.process import Setup
from ckptfix.core.target import Precision, Resume
from ckptfix.live.process import conversions, custom_loader, describing, schedules, tensors
from ckptfix.live.process.objects import SAMPLE_SIZE, Process
from ckptfix.targets import command, running
from ckptfix.targets.live_setup import CustomLoaderTarget, LiveSetup, Replay
from ckptfix.targets.scripts import trainer_arguments
from ckptfix.trainers.transformers import trainer as layout
from ckptfix.trainers.transformers import trainer_state as files

_ARGUMENTS = (
    *(files.BATCH, "gradient_accumulation_steps", "seed", "optim", "weight_decay", "save_total_limit"),
    *("ignore_data_skip", "data_seed", "auto_find_batch_size"),
    *("train_sampling_strategy", "group_by_length", "dataloader_drop_last"),
    *("lr_scheduler_type", "warmup_steps", "max_steps", "num_train_epochs"),
    *("logging_steps", "eval_steps", "save_steps", "learning_rate", "adam_beta1", "adam_beta2", "adam_epsilon"),
)


def target(trainer: Any, setup: Setup | None = None) -> CustomLoaderTarget:
    """Return the `Target` that describes a live Trainer.

    Its arguments stand as the command's flags, wherever the script got them from.
    """
    args, accelerator = trainer.args, trainer.accelerator
    precision = Precision.BF16 if accelerator.mixed_precision == "bf16" else Precision.NO
    found = running.target(setup, Precision.FP16 if accelerator.scaler else precision, args.world_size)
    values = {name: value for name in _ARGUMENTS if (value := getattr(args, name, None)) is not None}
    values.setdefault("data_seed", trainer_arguments.UNSET)
    flags = command.script_flags([f"--{name}={getattr(value, 'value', value)}" for name, value in values.items()])
    assert found.command
    found = replace(found, command=replace(found.command, flags=flags), layout=layout.NAME)
    return CustomLoaderTarget(
        **{field.name: getattr(found, field.name) for field in fields(found)},
        loads_weights=custom_loader.overrides(trainer, "_load_from_checkpoint"),
        loads_optimizer=custom_loader.overrides(trainer, "_load_optimizer_and_scheduler"),
    )


def expected_setup(trainer: Any, masks: Collection[int] = ()) -> LiveSetup | None:
    """Return the setup that the Trainer will have once it has made its optimizer.

    The Trainer makes its optimizer only after it has loaded the weights, so here it makes one for a moment. Return None
    where that can't be done without a trace, or where the model's own keys are not those that are saved.
    """
    given = trainer.optimizer
    is_custom = custom_loader.overrides(trainer, "create_optimizer_and_scheduler")
    has_hooks = any(word in str(trainer.args.optim).lower() for word in ("layerwise", "lomo"))
    if (given is None and (is_custom or has_hooks)) or conversions.may_be_needed(trainer.model):
        return None
    try:
        trainer.create_optimizer()
        optimizer = describing.bare(trainer.optimizer)
    finally:
        trainer.optimizer = given
    parts = SimpleNamespace(_models=[trainer.model], _schedulers=(), _custom_objects=(), _load_model_state_pre_hook=())
    live = Process([trainer.model], [optimizer], [SimpleNamespace(optimizer=optimizer)])
    return replace(describing.setup(parts, live, masks), replays=(_replay(trainer),))


def _replay(trainer: Any) -> Replay | None:
    """Return the function that rebuilds the state of the Trainer's scheduler.

    Return None if the Trainer will build a LambdaLR, whose position is all of its state.
    """
    if trainer.lr_scheduler is not None and not getattr(trainer, "_created_lr_scheduler", False):
        return schedules.replay(getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler), pace=1)
    is_custom = any(
        custom_loader.overrides(trainer, name) for name in ("create_scheduler", "create_optimizer_and_scheduler")
    )
    kind = str(getattr(trainer.args.lr_scheduler_type, "value", trainer.args.lr_scheduler_type))
    follows_metric = kind in ("reduce_lr_on_plateau", "greedy")
    return (lambda _: None) if is_custom or follows_metric else None


def initial_values(model: torch.nn.Module) -> dict[int, str]:
    """Return a digest of the first values of each trainable, plain parameter, by the parameter's id."""
    return {
        id(parameter): tensors.digest([parameter], SAMPLE_SIZE)
        for parameter in model.parameters()
        if parameter.requires_grad and tensors.is_plain(parameter)
    }


def process(trainer: Any, resume: Resume | None = None, initial: Mapping[int, str] | None = None) -> Process:
    """Return a Trainer's objects as a `Process`.

    The scaler is left out if the checkpoint has no file for it, since the Trainer then goes on with a default one.
    """
    has_scaler = resume is None or resume.loader.scaler_file in resume.checkpoint.scalers
    return Process(
        [trainer.model],
        [describing.bare(trainer.optimizer)],
        [getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)],
        trainer.accelerator.scaler if has_scaler else None,
        is_from_script=True,
        initial=dict(initial or {}),
    )
