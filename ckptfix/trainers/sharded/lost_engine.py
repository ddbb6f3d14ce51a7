"""Tell whether FSDP or DeepSpeed saved a Trainer's checkpoint, once the engine's own files are gone."""

from contextlib import suppress

from ckptfix.core.errors import UnsupportedError
from ckptfix.core.sharding import Engine
from ckptfix.core.target import Target
from ckptfix.formats.inert import Call
from ckptfix.formats.torchzip import TorchZip
from ckptfix.saves import accelerate_state as state
from ckptfix.saves.folder import Folder
from ckptfix.trainers.transformers import trainer_state as files

CONVERTERS = r"zero_to_\w+\.py"
_ARGUMENTS = {Engine.ZERO: ("deepspeed", "deepspeed_plugin"), Engine.FSDP: ("fsdp",)}
_ANY_ENGINES = r".*\.distcp|(.*/)?\.metadata|pytorch_model_fsdp.*|.*_(model|optim)_states\.pt"


def of(folder: Folder, target: Target) -> Engine | None:
    """Return the engine whose files this Trainer checkpoint has lost, or None if nothing points to one.

    The Trainer writes no optimizer.pt under either engine, so that file rules both out.
    """
    is_trainers = files.STATE in folder.files or folder.names(files.RANDOM_STATES)
    if not is_trainers or target.layout or files.OPTIMIZER in folder.files or folder.names(_ANY_ENGINES):
        return None
    if folder.names(CONVERTERS):
        return Engine.ZERO
    if state.OPTIMIZER in folder.files and _goes_by_names(_value(folder, state.OPTIMIZER)):
        return Engine.FSDP
    # What `consolidate` wrote keeps the arguments, and has the random state of a single process besides.
    if files.FIRST_RANDOM_STATE in folder.files and files.RANDOM_STATE not in folder.files:
        saved = _value(folder, files.ARGUMENTS)
        arguments = saved.state if isinstance(saved, Call) and isinstance(saved.state, dict) else {}
        for engine, keys in _ARGUMENTS.items():
            if any(arguments.get(key) for key in keys):
                return engine
    return target.command.engine if target.command and not target.setup else None


def _value(folder: Folder, name: str) -> object:
    with suppress(UnsupportedError):
        if isinstance(content := folder.peek(name).content, TorchZip):
            return content.value
    return None


def _goes_by_names(optimizer: object) -> bool:
    """Return whether an optimizer's state is keyed by parameter names, as FSDP saves it."""
    states = optimizer.get("state") if isinstance(optimizer, dict) else None
    return isinstance(states, dict) and any(isinstance(key, str) for key in states)
