"""kohya's or musubi's command builds another network than the one that was saved.

Other layers, ranks or parameter groups stop the load with an error, and another `conv_alpha` changes the strength in
silence. The state's keys show which models were trained. The `--network_module` and `--network_args` of the run are in
the header of the LoRA file that was saved with the state. Pass the flags of the original run.
"""

import json
import shlex
from collections.abc import Iterator
from contextlib import suppress

from ckptfix.core.behavior import ResumePoint
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Command, Resume
from ckptfix.core.wording import listed
from ckptfix.models import kohya_keys
from ckptfix.targets.scripts import kohya_flags
from ckptfix.trainers.kohya import run_files

CODE = "network-differs"
_HARMLESS = {"dropout", "rank_dropout", "module_dropout", "verbose"}
_PLAIN = ("networks.lora", "networks.lora_flux")
_DEFAULTS = {"conv_alpha": "1", "train_blocks": "all", "split_qkv": "False", "train_t5xxl": "False"}  # Of `_PLAIN`.
_WITH_TEXT_ENCODERS = ("train_network.py", "sdxl_train_network.py", "flux_train_network.py")
_UNET_ONLY, _TEXT_ONLY = "network_train_unet_only", "network_train_text_encoder_only"


def check(resume: Resume) -> Iterator[Finding]:
    command = resume.target.command
    if resume.loader.behavior.resumes_at is ResumePoint.STEP or command is None or not resume.checkpoint.weights:
        return
    # Only a command that names its network is whole, and so says something by the flags that it lacks.
    is_whole = "network_module" in command.flags and "dim_from_weights" not in command.flags
    yield from _of_models(resume, command, is_whole=is_whole)
    module = run_files.notes(resume.checkpoint.path).entries.get("ss_network_module")
    given = command.flags.get("network_module")
    if module and given and module.rpartition(".")[2] != given.rpartition(".")[2]:
        message = f"it was trained with the network {module}, and the command has {given}"
        yield Finding(CODE, Severity.WARNING, message, needs=f"pass --network_module {module}")
    if is_whole:
        yield from _of_arguments(resume, command)


def _of_models(resume: Resume, command: Command, *, is_whole: bool) -> Iterator[Finding]:
    owners = {kohya_keys.owner(name) for name in resume.checkpoint.tensors}
    has_text = any(owner.startswith("te") for owner in owners)
    for flag, title, is_saved in ((_UNET_ONLY, "text encoder", has_text), (_TEXT_ONLY, "denoiser", "unet" in owners)):
        if is_saved and flag in command.flags:
            message = f"it has layers of the {title}, and the command leaves those out"
            yield Finding(CODE, Severity.WARNING, message, needs=f"remove --{flag}")
        elif not is_saved and flag not in command.flags and is_whole and _adapts_both(command):
            message = f"it has no layers of the {title}, and the command adds them"
            yield Finding(CODE, Severity.WARNING, message, needs=f"add --{flag}")


def _adapts_both(command: Command) -> bool:
    """Return whether this is kohya's plain LoRA, with no argument that may leave a model out."""
    is_plain = command.flags["network_module"] in _PLAIN
    return is_plain and command.script in _WITH_TEXT_ENCODERS and "network_args" not in command.flags


def _of_arguments(resume: Resume, command: Command) -> Iterator[Finding]:
    notes, saved = run_files.notes(resume.checkpoint.path).entries, None
    with suppress(ValueError):
        saved = json.loads(notes.get("ss_network_args") or "{}") if "ss_network_module" in notes else None
    if not isinstance(saved, dict):
        return
    saved = {key: str(value) for key, value in saved.items() if value is not None}
    given = kohya_flags.pairs(command, "network_args")
    defaults = _DEFAULTS if command.flags["network_module"] in _PLAIN else {}
    then, now = defaults | saved, defaults | given
    if changed := sorted(key for key in {*then, *now} - _HARMLESS if not _is_same(then.get(key), now.get(key))):
        words = shlex.join(f"{key}={value}" for key, value in saved.items())
        needs = f"pass --network_args {words}" if words else "remove --network_args"
        message, is_silent = f"it was trained with another {listed(changed)}", any("alpha" in key for key in changed)
        yield Finding(CODE, Severity.WARNING, message, needs=needs, is_silent=is_silent)


def _is_same(saved: str | None, given: str | None) -> bool:
    with suppress(TypeError, ValueError):
        return float(saved or "") == float(given or "")
    return (saved or "").replace(" ", "").lower() == (given or "").replace(" ", "").lower()
