"""Read a single weights file outside any checkpoint. It can't be resumed, but it can be checked and converted."""

import re
from contextlib import suppress
from dataclasses import replace

from ckptfix.core.checkpoint import Checkpoint, Form
from ckptfix.core.errors import UnsupportedError
from ckptfix.core.file_errors import DamagedFileError, UnrecognisedFileError
from ckptfix.core.target import Choice, Loader, Resume, Target, WantedWeight
from ckptfix.formats import detect
from ckptfix.saves import model_files
from ckptfix.saves.folder import Folder
from ckptfix.targets import choice
from ckptfix.trainers.diffusers import lora

# Other programs use `.bin` and `.ckpt` too, so only these names promise one of the formats that ckptfix reads.
_KNOWN_FORMAT_NAMES = (
    r".*\.(safetensors|pth?)|.*(pytorch_model|pytorch_lora_weights|adapter_model|learned_embeds).*\.bin"
)
_OTHER_ZIPS = (".npz", ".keras", ".pt2")


def read(folder: Folder, target: Target) -> Resume:
    """Read the folder's only file, as a LoRA adapter if it is one and otherwise as a model's weights."""
    (file,) = folder.files
    _refuse_other_formats(folder, file)
    is_lora = not (model := model_files.read(folder.again(), "model", [file])) or all(
        "lora" in weight.key or weight.key.endswith(".alpha") for weight in model.weights
    )
    for_lora = replace(target, layout=None, transformer=target.base.transformer if target.base else None)
    if is_lora and (resume := lora.read(folder, for_lora)) and resume.checkpoint.weights:
        checkpoint, places = resume.checkpoint, resume.loader.weights
    else:
        model = model_files.read(folder, "model", [file])
        checkpoint = Checkpoint(
            folder.path, "weights file", None, frozenset([file]), folder.used, model.weights if model else ()
        )
        places = {weight.name: WantedWeight(file, weight.key) for weight in checkpoint.weights if weight.name}
    adapted = frozenset(name for name in places if "lora" in str(name))
    loader = Loader(
        choice=Choice(replace(choice.generic("file"), options=frozenset()), is_custom=True),
        gate=file,
        weights={name: replace(place, file=file) for name, place in places.items()},
        trained=adapted or frozenset(places),
        required=frozenset([file]),
    )
    return Resume(replace(checkpoint, form=Form.FILE, step=None), target, loader, folder.reads_values)


def _refuse_other_formats(folder: Folder, file: str) -> None:
    """Raise `UnsupportedError` for a format such as GGUF, ONNX or HDF5, so that it isn't reported as damaged."""
    if not folder.peek(file).damage or re.fullmatch(_KNOWN_FORMAT_NAMES, file):
        return
    unsupported = UnsupportedError(
        f"{folder.path} is neither a safetensors file nor one that torch.save wrote, so ckptfix can't judge it"
    )
    if file.endswith(_OTHER_ZIPS):
        raise unsupported
    with suppress(DamagedFileError):
        try:
            detect.read(folder.plain_file(file))
        except UnrecognisedFileError:
            raise unsupported from None
