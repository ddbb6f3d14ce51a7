"""Tell whether a save was finished."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ckptfix.commands.paths import Place
from ckptfix.core.errors import UnsupportedError
from ckptfix.saves import accelerate_state as state
from ckptfix.saves.folder import Folder
from ckptfix.store import record
from ckptfix.trainers.transformers import trainer_state


def is_unfinished(path: Path, older: Sequence[Path]) -> bool:
    """accelerate writes the random states and the custom objects last. One that was repaired is wanted as it is."""
    ends = (state.RANDOM_STATE, trainer_state.STATE)
    whole = next((own for own in reversed(older) if any((own / name).exists() for name in ends)), None)
    if whole is None or Place(path).journals() or record.read(path):
        return False
    folder = Folder(path, Place(path).files(), reads_values=False)
    if (whole / trainer_state.STATE).exists():  # What transformers' Trainer writes last.
        return folder.use_json(trainer_state.STATE) is None
    last = [state.RANDOM_STATE, *(file.name for file in whole.iterdir() if re.fullmatch(state.CUSTOM, file.name))]
    # An earlier script may have registered more objects than the one that wrote this.
    expected = [name for name in last if name == state.RANDOM_STATE or name in folder.files or record.read(whole)]
    with suppress(UnsupportedError):
        return any(folder.peek(name).damage for name in expected)
    return False
