"""Learn a LoRA's alpha and model from the checkpoint around it: the hook's record and the tracker's logs."""

import math
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckptfix import targets
from ckptfix.commands.paths import locate
from ckptfix.core.checkpoint import Certainty, Checkpoint, Name, State
from ckptfix.core.errors import CkptfixError
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Resume
from ckptfix.models.lora import loaders
from ckptfix.models.lora.base_models import BaseModel
from ckptfix.models.lora.layers import Lora, RefusalError
from ckptfix.models.lora.reading import RunAlphas
from ckptfix.saves import lora_files, tracker_logs
from ckptfix.saves.tracker_logs import Start
from ckptfix.store import record
from ckptfix.targets import TargetOptions, base_model
from ckptfix.targets import diffusers_scripts as stock
from ckptfix.trainers import reading, recognition

_ALPHA_FLAGS = {"lora_alpha": 0, "network_alpha": 0, "adapter_alpha": 0, "alpha": 1}
_RSLORA = re.compile(r"(lora_)?(use_)?rs_?lora")
_SWITCH = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class RunFacts:
    """What the training run has recorded about its LoRA, outside that LoRA's files."""

    alphas: RunAlphas = field(default_factory=RunAlphas)
    classes: tuple[str, ...] = ()  # These are the classes of the run's models.
    order: tuple[Name, ...] = ()  # The optimizer has its parameters in this order, if its state shows that.
    script: str | None = None  # The stock script that the logs name trains this class.


def read(path: Path, files: Collection[str], *, wants_order: bool = False) -> RunFacts:
    """Return what is known of these files, if they are the weights of the checkpoint or the run at `path`.

    With `wants_order`, the optimizer's moments are read too.
    """
    folder = path if path.is_dir() else path.parent
    if not recognition.is_one_save(folder):
        final = (folder / name for name in lora_files.STANDARD_FILES if name in files and (folder / name).is_file())
        return RunFacts(_with_logs(RunAlphas(), next(map(tracker_logs.start_of_final_weights, final), None)))
    with suppress(CkptfixError):
        target = targets.resolve(TargetOptions())
        resume = reading.read(folder, locate(folder).files(), target, reads_values=wants_order)
        if any(weight.file in files for weight in resume.checkpoint.weights):
            script = resume.loader.script.transformer if resume.loader.source_of(Fact.SCRIPT) is Source.RUN else None
            return RunFacts(alphas(resume), _classes(resume), _order(resume), script)
    return RunFacts()


def alphas(resume: Resume) -> RunAlphas:
    """Return what the hook's record and the tracker's logs tell of a checkpoint's alphas."""
    checkpoint = resume.checkpoint
    found = RunAlphas(checkpoint.adapter.alphas if checkpoint.adapter else {}, settings=_recorded_settings(checkpoint))
    return _with_logs(found, tracker_logs.start_that_wrote(checkpoint))


def _with_logs(found: RunAlphas, start: Start | None) -> RunAlphas:
    if start is None:
        return found
    logged, is_stabilized = _logged_alpha(start), _is_stabilized(start)
    return replace(found, logged=logged, is_stabilized=is_stabilized if logged else bool(is_stabilized))


def check_strength(lora: Lora, run: RunAlphas, model: BaseModel) -> None:
    """Raise RefusalError if the run's logs or the model's stock script suggest a strength, and don't settle it."""
    is_assumed = lora.lacks_alpha and not (lora.uses_given_alpha or run.logged) and loaders.is_as_diffusers_saves(lora)
    default = stock.unrecorded_alpha(model.family.class_name if model.family else model.name) if is_assumed else None
    if default and any(layer.rank != default for layer in lora.layers.values()):
        message = f"no file records its alpha, and diffusers' script for {model.title} has {default:g} at any rank"
        raise RefusalError(
            "alpha-unknown", message, f"give --lora-alpha {default:g}, or the alpha that you trained with"
        )
    check_logs(lora, run)


def check_logs(lora: Lora, run: RunAlphas) -> None:
    """Raise RefusalError if the run's logs leave open whether the LoRA is an rsLoRA, or what its alpha is then."""
    if not lora.open_ranks:
        return
    root = math.sqrt(rank := max(lora.open_ranks))
    if run.logged is None:
        message = "the tracker's logs say that it is an rsLoRA, and nothing records its alpha"
        raise RefusalError("alpha-unknown", message, f"give --lora-alpha with the script's alpha x {root:.8g}")
    message = f"the tracker's logs give alpha {run.logged:g}, and not whether the script used it as a plain LoRA's"
    needs = f"give --lora-alpha {run.logged:g} if the script's LoraConfig gets that very number, "
    needs += f"or {run.logged * root:.8g} if it is then an rsLoRA of rank {rank}; else give the alpha that it works out"
    if len(lora.open_ranks) > 1:
        needs += ". Its layers have several ranks, and if they have several alphas too, no one number is right"
    raise RefusalError("alpha-unknown", message, needs)


def _recorded_settings(checkpoint: Checkpoint) -> State:
    """Return the PEFT settings in the hook's record, if it is of these weights and the run had only one adapter."""
    recorded = record.read(checkpoint.path)
    paths = {weight.file: checkpoint.path / weight.file for weight in checkpoint.weights}
    if not (recorded and all(record.is_unchanged(recorded, file, paths) for file in paths)):
        return {}
    adapters = [model.lora for model in recorded.setup.models if model.lora]
    return adapters[0] if checkpoint.adapter and len(adapters) == len(checkpoint.adapter.ranks) == 1 else {}


def _logged_alpha(start: Start) -> float | None:
    """Return the alpha among the logged arguments. A bare `alpha` of 1 or less more often weighs a loss."""
    for flag, least in _ALPHA_FLAGS.items():
        with suppress(ValueError):
            if least < (alpha := float(start.flags.get(flag) or "")) < 1e18:
                return alpha
    return None


def _is_stabilized(start: Start) -> bool | None:
    """Return whether the logged run trained an rsLoRA, or None if its arguments leave the scale open.

    A script of the user's own may turn rsLoRA on without a flag. A stock script never does.
    """
    switches = dict.fromkeys(start.switched_off, "false") | {k: (v or "true").lower() for k, v in start.flags.items()}
    states = {_SWITCH.get(value) for flag, value in switches.items() if _RSLORA.fullmatch(flag)}
    others = (flag for flag in start.flags if not _RSLORA.fullmatch(flag))
    if any(flag == "alpha_pattern" or "rslora" in flag or switches[flag] == "rslora" for flag in others):
        return None
    if states:
        return states.pop() if len(states) == 1 else None
    is_renamed = start.tracker in (start.flags.get("tracker_name"), start.flags.get("tracker_project_name"))
    return False if stock.is_tracker(start.tracker) or is_renamed else None


def _order(resume: Resume) -> tuple[Name, ...]:
    """Return the order of the first optimizer's parameters, or nothing if that is only assumed."""
    saved = next(iter(resume.checkpoint.optimizers.values()), None)
    return saved.names if saved and saved.certainty is Certainty.DECIDED else ()


def _classes(resume: Resume) -> tuple[str, ...]:
    """Return the classes that the hook recorded, and that of the run's base model if it is a local folder."""
    checkpoint = resume.checkpoint
    recorded = record.read(checkpoint.path)
    names = [model.kind for model in recorded.setup.models] if recorded else []
    of_base = base_model.transformer(checkpoint.base) if checkpoint.base else None
    return (*names, of_base) if of_base else tuple(names)
