"""Read SimpleTuner's checkpoints: accelerate's files and a diffusers script's, with its own step file and EMA."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckptfix.core.behavior import Behavior, HowToResume
from ckptfix.core.checkpoint import Checkpoint, Name, State, Weight
from ckptfix.core.file_errors import DamagedFileError
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Choice, Loader, Resume, Target, WantedProgress, WantedWeight
from ckptfix.formats import jsonfile
from ckptfix.formats.detect import state_dict
from ckptfix.rules import rule
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import foreign_optimizers, model_files, script_flags, siblings, step_counts, waivers
from ckptfix.saves.folder import Folder
from ckptfix.saves.lora_files import WEIGHTS
from ckptfix.targets import choice
from ckptfix.trainers.diffusers import lora
from ckptfix.trainers.interface import Trainer
from ckptfix.trainers.simpletuner import marks
from ckptfix.trainers.simpletuner.marks import STATE

_SCRIPT = replace(choice.generic("simpletuner"), file="SimpleTuner", options=frozenset())
_EMA, _OF_DATASET = r"\w+_ema/ema_model\.pt", r"training_state-(?!rank\d+\.json).+\.json"
_BEHAVIOR = Behavior(
    name="SimpleTuner",
    how_to_resume=HowToResume(flag="--resume_from_checkpoint"),
    swallows=rf"{_EMA}|training_state(-rank\d+)?\.json",
    sets_scheduler=True,
    step_file_caveats={"epoch": "its epochs count from 1 again"},
)
_LYCORIS = "lycoris_config.json"


def read(folder: Folder, target: Target) -> Resume | None:
    """Read one of SimpleTuner's checkpoints, or return None if the folder is of another kind."""
    if not (target.layout or marks.is_its_save(folder.path, folder.files)):
        return None
    is_peft = WEIGHTS in folder.files and _LYCORIS not in folder.files and not _has_lycoris_keys(folder)
    resume = (is_peft and lora.read(folder, replace(target, layout=None))) or _as_saved(folder, target)
    saved = folder.use_json(STATE) if STATE in folder.files else None
    folder.use_all(_EMA, _check_ema)
    for name in folder.names(r"training_state-.+\.json"):
        folder.use_json(name)
    checkpoint = replace(
        resume.checkpoint,
        kind=f"SimpleTuner {resume.checkpoint.kind}",
        settings=waivers.settings(folder) | ({} if saved is None else {STATE: saved}),
    )
    # It gives its scheduler another position at each resume, so that tells nothing.
    recorded, taken = step_counts.count_in(saved or {}, "global_step"), step_counts.optimizer_steps(checkpoint)
    step = step_counts.decide(recorded, checkpoint.step, taken, None, is_fp16=bool(checkpoint.scalers))
    loader = replace(
        resume.loader,
        choice=Choice(_SCRIPT, is_custom=True),
        behavior=_BEHAVIOR,
        counts_steps=False,
        casts_trained=False,
        may_be_stock=False,
        progress=WantedProgress(STATE, "global_step", _new_state(checkpoint, step), is_fresh_exact=True),
        starts_afresh=dict(_optional_files(folder, checkpoint)),
        unread=frozenset(folder.names(r"ema/.*|assets/.*")),
        assumptions=("It is resumed by SimpleTuner, with the original config.",),
        alpha_assumption=None,
    )
    return Resume(replace(checkpoint, step=step), target, loader, folder.reads_values)


def _has_lycoris_keys(folder: Folder) -> bool:
    return any(key.startswith("lycoris_") for key in state_dict(folder.peek(WEIGHTS).content) or ())


def _as_saved(folder: Folder, target: Target) -> Resume:
    """Read a LyCORIS network or whole models. Their keys and their optimizer's order are left as they are."""
    models = [] if WEIGHTS in folder.files or _LYCORIS in folder.files else model_files.pretrained(folder)
    models = [model for model in models if not re.fullmatch(r"(.*_)?ema", model.component)]
    weights = tuple(weight for model in models for weight in model.weights)
    if not models:
        tensors = folder.use(WEIGHTS, model_files.tensors_of) or {}
        weights = tuple(Weight(WEIGHTS, key, t, Name("model", *key.rpartition(".")[::2])) for key, t in tensors.items())
    kind = "fine-tune" if models else "LyCORIS" if _LYCORIS in folder.files or weights else "checkpoint"
    checkpoint = state.read(folder, kind, weights, lambda saved: foreign_optimizers.named(saved, weights))
    optimizer = foreign_optimizers.wanted(state.OPTIMIZER, checkpoint.optimizers.get(state.OPTIMIZER), state.SCHEDULER)
    loader = Loader(
        choice=Choice(_SCRIPT, is_custom=True),
        gate=state.OPTIMIZER,
        weights={weight.name: WantedWeight(weight.file, weight.key) for weight in weights if weight.name},
        trained=frozenset(w.name for w in weights if w.name and w.name.part != "alpha" and w.tensor.dtype.is_float),
        required=frozenset([file for model in models for file in model.files] or [WEIGHTS]),
        optimizers=(optimizer,) if weights else (),
        precision=script_flags.precision(checkpoint, target),
        scaler_file=state.SCALER,
        random_state_file=state.RANDOM_STATE,
        sources=dict.fromkeys((Fact.KEYS, Fact.WRAPPERS, Fact.ORDER), Source.FILES),
    )
    return Resume(replace(checkpoint, indexes=model_files.indexes(models)), target, loader, folder.reads_values)


def _optional_files(folder: Folder, checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    """Yield the files that SimpleTuner does without in silence: those that are here, and those that were.

    The manifest tells which were. A save that ended before it wrote one should have had those of the save before.
    """
    names = {*folder.files, *marks.listed_files(folder.files)}
    if marks.MANIFEST not in folder.files:
        for previous in siblings.named_alike(checkpoint)[:1]:
            names |= set(marks.listed_files({marks.MANIFEST: previous.path / marks.MANIFEST}))
    for name in sorted(names):
        if re.fullmatch(_EMA, name):
            yield name, "the EMA (from the untrained weights)"
        elif re.fullmatch(_OF_DATASET, name) and "/" not in name:
            yield name, "its pass over that dataset"


def _new_state(checkpoint: Checkpoint, step: int | None) -> State:
    """Return the rest of a new step file. The scheduler goes on from `epoch_step`, and each dataset has the epoch."""
    files = (name for name in checkpoint.listing if re.fullmatch(_OF_DATASET, name))
    epochs = [step_counts.count_in(jsonfile.read_or_empty(checkpoint.path / name), "current_epoch") for name in files]
    epoch = min(filter(None, epochs), default=None)
    return {"epoch_step": step or 0} | ({"epoch": epoch} if epoch else {})


def _check_ema(value: Any) -> None:
    if not (isinstance(value, dict) and "shadow_params.0" in value):
        raise DamagedFileError("doesn't hold an EMA: it has no `shadow_params`")


TRAINER = Trainer(
    "SimpleTuner's checkpoints",
    (_SCRIPT,),
    read,
    rules=rule.in_package("ckptfix.trainers.simpletuner.rules"),
    saves=marks.saves,
)
