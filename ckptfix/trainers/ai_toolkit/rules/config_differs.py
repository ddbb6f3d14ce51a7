"""The config is for another job, or builds another network than the saved one.

ai-toolkit resumes from the folder `training_folder/name`, and starts at step 0 if no save there begins with that name.
It takes no save whose path has `_LoRA`, `_refiner`, `_t2i` or `_cn` in it, unless the name has that too. It drops the
saved weights that its network has no place for, and trains on from the saved step. If it trains other models, it can't
load its optimizer, and only logs that. Put back the setting of the original run.
"""

import json
from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Command, Resume
from ckptfix.targets.command import directory
from ckptfix.trainers.ai_toolkit import config
from ckptfix.trainers.ai_toolkit.checkpoint import JobCheckpoint
from ckptfix.trainers.ai_toolkit.saves import CONFIG, OF_OTHER_MODELS

CODE = "config-differs"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, command = resume.checkpoint, resume.target.command
    if not isinstance(checkpoint, JobCheckpoint) or not checkpoint.weights:
        return
    differences = [
        *_of_network(checkpoint),
        *_of_names(checkpoint),
        *(_of_place(checkpoint, command) if command else ()),
    ]
    yield from (Finding(CODE, Severity.WARNING, message, needs=needs, is_silent=True) for message, needs in differences)


def _of_network(checkpoint: JobCheckpoint) -> Iterator[tuple[str, str]]:
    given, last = checkpoint.config, config.read(checkpoint.path / CONFIG)
    saved = "lokr" if any(".lokr_" in weight.key for weight in checkpoint.weights) else "lora"
    if {given.network_type, saved} == {"lora", "lokr"}:
        yield f"the config has `type: {given.network_type}`, and the weights are a {saved}", f"set `type: {saved}`"
    for key, value in last.layers.items():
        if given.layers.get(key, value) != value:
            yield f"the config has another `{key}` than the job's last start", f"set `{key}: {json.dumps(value)}`"
    has_alphas = any(weight.key.endswith(".alpha") for weight in checkpoint.weights)  # Other models ignore the setting.
    if has_alphas and None not in (given.alpha, last.alpha) and given.alpha != last.alpha:
        yield "the config has another alpha than the job's last start", f"set `linear_alpha: {last.alpha}`"
    if given.start_step not in (None, checkpoint.step):
        message = f"the config has `start_step: {given.start_step}`, so the job would count from there"
        yield message, f"take out `start_step`, to go on from step {checkpoint.step}"


def _of_names(checkpoint: JobCheckpoint) -> Iterator[tuple[str, str]]:
    """Yield a difference if the job would look into this folder, and pass over its saves."""
    given, saved = checkpoint.config, checkpoint.job.name
    if given.name != checkpoint.path.resolve().name:
        return
    if not saved.startswith(given.name):
        message = f"the job is called {given.name}, so it would not find the saves of {saved}"
        yield message, f"rename the saves from {saved}* to {given.name}*, and run `ckptfix repair`"
    elif word := next((word for word in OF_OTHER_MODELS if word in given.training_folder and word not in saved), None):
        message = f"the training_folder has `{word}` in its path, so the job would pass over its saves"
        yield message, f"move the job to a training_folder without `{word}`"


def _of_place(checkpoint: JobCheckpoint, command: Command) -> Iterator[tuple[str, str]]:
    """Yield a difference if the config that the command names leads to another folder."""
    given, folder = checkpoint.config, checkpoint.path.resolve()
    if config.named_by(command) is None or not given.name or "[" in given.name:  # `[name]` is filled in at the start.
        return
    # A relative folder is found from where the command runs, which is known only if its script is there.
    is_start_known = (directory(command) / command.words[command.script_at]).is_file()
    named = (directory(command) / given.training_folder / given.name).resolve()
    if given.name != folder.name:
        message = f"the config has the name {given.name}, so the job would not find these saves"
        yield message, f"set `name: {folder.name}` in the config"
    elif given.training_folder and is_start_known and named != folder:
        message = f"the config has the training_folder {given.training_folder}, which doesn't hold these saves"
        yield message, f"set `training_folder: {folder.parent}` in the config"
