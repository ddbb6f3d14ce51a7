"""Recognise diffusion-pipe's folders, so that no other trainer's rules are applied to them.

Its checkpoints are DeepSpeed's, with a file for each layer of a pipeline. Its exports look like PEFT's adapters, but
have the keys that ComfyUI and its own loader want.
"""

import re
from pathlib import Path

from ckptfix.core.errors import UnsupportedError
from ckptfix.core.target import Resume, Target
from ckptfix.formats.detect import state_dict
from ckptfix.saves.folder import Folder
from ckptfix.trainers.interface import Trainer

_ADAPTER = "adapter_model.safetensors"
_START = re.compile(r"[0-9]{8}_[0-9]{2}-[0-9]{2}-[0-9]{2}")
_REFUSAL = "{} is diffusion-pipe's, which ckptfix can't judge and leaves as it is"


def read(folder: Folder, _: Target) -> Resume | None:
    """Raise `UnsupportedError` for one of diffusion-pipe's folders, and return None for any other."""
    has_layers = folder.names(r"(.*/)?layer_\d+-model_states\.pt") and _has_config(folder.path)
    if has_layers or _is_export(folder):
        raise UnsupportedError(_REFUSAL.format(folder.path))
    return None


def refuse_output_folder(path: Path) -> None:
    """Raise `UnsupportedError` if the folder holds diffusion-pipe's runs, each of which is named after its start."""
    runs = (run for run in path.glob("[0-9]*") if _START.fullmatch(run.name))
    if any(any(run.glob("global_step*/layer_*-model_states.pt")) for run in runs):
        raise UnsupportedError(_REFUSAL.format(path))


def _has_config(path: Path) -> bool:
    """Return whether the copy of its config is here. Other programs save DeepSpeed pipelines too."""
    return any(path.glob("*.toml")) or any(path.absolute().parent.glob("*.toml")) or any(path.glob("*/*.toml"))


def _is_export(folder: Folder) -> bool:
    """Return whether this is an adapter or a model with the config that it was trained with, and no PEFT adapter."""
    if not folder.names(r"[^/]*\.toml") or folder.names(r"(optimizer|trainer_state)\.\w+"):
        return False
    if _ADAPTER in folder.files:
        keys = state_dict(folder.peek(_ADAPTER).content) or ()
        return bool(keys) and not any(key.startswith("base_model.") for key in keys)
    return bool(re.fullmatch(r"(epoch|step)\d+", folder.path.absolute().name))


TRAINER = Trainer("", (), read)
