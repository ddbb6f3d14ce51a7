"""How to go on without a file that can't be loaded."""

from ckptfix.core.behavior import Reaction
from ckptfix.core.edits import PutJson, Reindex, RemoveFile
from ckptfix.core.findings import Fix, Safety
from ckptfix.core.target import Resume
from ckptfix.rules.files import state_skipped
from ckptfix.rules.optimizer import state_fixes
from ckptfix.rules.steps import step_fixes
from ckptfix.rules.weights import weight_fixes


def of(resume: Resume, file: str) -> Fix | None:
    """Return a fix that replaces a file or sets it aside, or None if nothing can stand in for it."""
    checkpoint, loader = resume.checkpoint, resume.loader
    if file in loader.required or not checkpoint.weights or any(weight.file == file for weight in checkpoint.weights):
        return None
    if file in loader.starts_afresh:
        return state_skipped.going_without(resume, file, Safety.LOSSY)
    for wanted in loader.optimizers:
        if file == wanted.file:
            return state_fixes.warm_start(resume, wanted, Safety.LOSSY)
        if file == wanted.scheduler_file and (fix := state_fixes.new_scheduler(resume, wanted, Safety.LOSSY)):
            return fix
    if loader.progress and file == loader.progress.file:
        return step_fixes.new_progress(resume, Safety.LOSSY)
    if file == loader.scaler_file and loader.behavior.scaler.if_missing is not Reaction.HARMLESS:
        return state_fixes.new_scaler(file, Safety.LOSSY)
    if file in loader.configs:
        return new_config(resume, file, Safety.LOSSY)
    if file in checkpoint.indexes:
        return new_index(file, Safety.EXACT) if checkpoint.indexes[file].shards else None
    if loader.average and file.startswith(f"{loader.average.component}/"):
        return weight_fixes.new_ema(resume, Safety.LOSSY)
    if file in loader.registered:
        return None  # The script loads as many as it registered.
    if any(file == weight.file for weight in loader.weights.values()):
        source = next(weight.file for weight, place in resume.placed() if place.file == file)
        return Fix(Safety.LOSSY, f"use the weights in {source} instead", (RemoveFile(file),))
    return Fix(Safety.LOSSY, "set it aside", (RemoveFile(file),))


def new_config(resume: Resume, file: str, safety: Safety) -> Fix | None:
    """Return a fix that writes a model's or an EMA's config, or None if nothing supplies its contents."""
    config, base, average = resume.loader.configs[file], resume.target.base, resume.loader.average
    if config is None:
        return None
    if average and file == average.file and config == average.fresh_settings:
        safety = Safety.LOSSY
        description = "the model's config, with the EMA at its step 0, so that the next step overwrites the average"
    elif average and file == average.file:
        description = "the model's config, with the EMA's settings from the checkpoint beside it"
    elif resume.checkpoint.average and f"{resume.checkpoint.average.component}/config.json" in resume.checkpoint.files:
        description = "take it from the EMA's"
    else:
        description = f"take it from {base.location}" if base else "the script's default model"
    return Fix(safety, description, (PutJson(file, config),))


def config_advice(file: str) -> str:
    return f"give --base MODEL, where MODEL has a {file} that fits these weights"


def new_index(file: str, safety: Safety) -> Fix:
    return Fix(safety, "write it from the shards' headers", (Reindex(file),))
