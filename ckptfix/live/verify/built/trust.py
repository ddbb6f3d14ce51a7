"""Keep verify's own loads from running code that a checkpoint holds. Only the user's script may do that."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptfix.core.checkpoint import File
from ckptfix.core.proof import UnverifiableError
from ckptfix.core.target import Resume
from ckptfix.formats import safe_loading
from ckptfix.formats.torchzip import TorchZip
from ckptfix.live.frameworks import accelerate as accelerate_api
from ckptfix.trainers.transformers.trainer_state import ARGUMENTS

_PICKLES = (".bin", ".pt", ".pth", ".pkl")


class Registered:
    """A placeholder for an object that the script registers. accelerate counts its file, but never opens it."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Any) -> None:
        pass


@contextmanager
def unopened_objects() -> Iterator[None]:
    """Within the block, keep accelerate from opening the files of `Registered` placeholders.

    accelerate loads a registered object without torch's safe loader, so it would run whatever the file asks for.
    """
    with accelerate_api.not_loading(lambda item: isinstance(item, Registered)):
        yield


def require_safe_loads(resume: Resume) -> None:
    """Raise if a file with objects in it would be opened without torch's safe loader, as is usual before torch 2.6."""
    checkpoint = resume.checkpoint
    average = checkpoint.average.file if checkpoint.average else None
    is_safe_by_default = resume.target.libraries.at_least("torch", 2, 6)
    for file in checkpoint.files.values():
        is_registered = file.name.startswith("custom_checkpoint_")
        is_unguarded = file.name == average if is_registered else not is_safe_by_default and file.name != ARGUMENTS
        if is_unguarded and file.name.endswith(_PICKLES) and not _holds_only_data(file):
            raise UnverifiableError(f"loading {file.name} would run code; to trust it, give your training command")


def _holds_only_data(file: File) -> bool:
    if not isinstance(file.content, TorchZip):
        return file.content is not None
    return all(safe_loading.is_accepted(name) or safe_loading.is_for_arrays(name) for name in file.content.globals)
