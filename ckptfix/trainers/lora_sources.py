"""Find and load a LoRA in a file, a checkpoint, a pipeline, a PEFT adapter or a folder of adapters."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ckptfix.core.checkpoint import Checkpoint, Form, State
from ckptfix.core.errors import CkptfixError
from ckptfix.core.file_errors import DamagedFileError
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import listed
from ckptfix.formats import jsonfile
from ckptfix.formats.detect import Content, state_dict
from ckptfix.formats.safetensors import Safetensors
from ckptfix.models.lora import adapter, peft_keys, stems
from ckptfix.models.lora.reading import SavedFile
from ckptfix.models.lora.writing import COMPONENT_KEY, PEFT_CONFIG, PEFT_FILE
from ckptfix.saves import lora_files, model_files
from ckptfix.saves.accelerate_state import CUSTOM
from ckptfix.saves.folder import TENSOR_SUFFIXES, Folder
from ckptfix.trainers import run_folder

_COMPONENT = r"(unet|transformer|controlnet|text_encoder(?:_[23])?)(?:_lora)?"
_SUFFIXES = (*TENSOR_SUFFIXES, ".sft")
_CLIP_G_WIDTH = 1280
_SHARDS = ("*.distcp", "*/*.distcp", "*_states.pt", "*/*_states.pt", "pytorch_model_fsdp.bin")
_STATE = r"\._.*|(optimizer|scheduler|sampler|dl_state|training_args|scaler|rng_state).*"


def nearby(path: Path) -> Folder:
    """Return the files at this path that may belong to a LoRA.

    Only the top level and the components' subfolders are listed, because the path may be a whole home folder.
    """
    if not path.exists():
        raise CkptfixError(f"{path} is a link to nothing" if path.is_symlink() else f"{path} doesn't exist")
    if not path.is_dir():
        return Folder(path, {path.name: path}, reads_values=True, is_lone=True)
    entries = sorted(path.iterdir())
    inner = [
        file for entry in entries if re.fullmatch(_COMPONENT, entry.name) and entry.is_dir() for file in entry.iterdir()
    ]
    files = {file.relative_to(path).as_posix(): file for file in (*entries, *inner) if not file.is_dir()}
    return Folder(path, files, reads_values=True)


def find(folder: Folder) -> list[str]:
    """Return the files of the most trusted copy of the LoRA, or an empty list. The files may be damaged."""
    if folder.is_lone:
        return [name for name in folder.files if name.endswith(_SUFFIXES) and _may_hold_lora(folder, name)]
    for name in (PEFT_FILE, "adapter_model.bin", *lora_files.STANDARD_FILES):
        if name in folder.files:
            return [name]
    inner = _in_components(folder)
    if any(PurePosixPath(name).stem == "adapter_model" for name in inner):
        return inner
    by_accelerate = folder.names(r"model(_\d+)?\.safetensors"), folder.names(r"pytorch_model(_\d+)?\.bin")
    for names in (*by_accelerate, inner, folder.names(CUSTOM)):
        if any(_may_hold_lora(folder, name) and not folder.peek(name).damage for name in names):
            return [name for name in names if _may_hold_lora(folder, name)]
    others = folder.names(rf"(?!{_STATE})[^/]*\.(safetensors|bin|pt|ckpt)")
    if len(holders := [name for name in others if _may_hold_lora(folder, name)]) > 1:
        raise CkptfixError(f"{folder.path} holds several LoRAs; name one of them: {listed(holders, conjunction='or')}")
    return holders


def _in_components(folder: Folder) -> list[str]:
    """Return the LoRA files in the components' subfolders. Each subfolder may use a different format."""
    found: list[str] = []
    for subfolder in sorted({name.partition("/")[0] for name in folder.names(rf"{_COMPONENT}/.*")}):
        patterns = r"adapter_model\.safetensors", r"adapter_model\.bin", r"[^/]*\.safetensors", r"[^/]*\.bin"
        copies = (
            [name for name in folder.names(f"{subfolder}/{pattern}") if _may_hold_lora(folder, name)]
            for pattern in patterns
        )
        found += next(filter(None, copies), [])
    return found


def load(folder: Folder, names: Sequence[str]) -> list[SavedFile]:
    """Load the files that `find` returned. If there are none, raise an error that says what the folder holds."""
    if not names:
        if run_folder.is_run(folder.path):
            newest = listed(reversed(run_folder.read(folder.path).checkpoints), conjunction="or")
            raise CkptfixError(f"{folder.path} is a folder of checkpoints; name one of them: {newest}")
        if any(next(folder.path.glob(pattern), None) for pattern in _SHARDS):
            raise CkptfixError(
                f"{folder.path} has its weights in the files of FSDP or DeepSpeed; first run "
                f"`ckptfix consolidate {folder.path} --output DIR`, and export DIR"
            )
        raise CkptfixError(f"{folder.path} holds no LoRA")
    return [_load(folder, name) for name in names]


def saved(name: str, content: Content, config: State | None = None, home: str = "") -> SavedFile:
    """Return a LoRA file's tensors with its settings and, if that is known, its component.

    `config` is the PEFT config beside the file, and `home` is the name of the folder that holds them.
    """
    metadata = (content.metadata if isinstance(content, Safetensors) else None) or {}
    match = re.fullmatch(_COMPONENT, metadata.get(COMPONENT_KEY, home))
    settings, origin = (
        (adapter.header_settings(metadata), f"the header of {name}") if config is None else (config, PEFT_CONFIG)
    )
    tensors = model_files.tensors_of(content)
    return SavedFile(name, tensors, settings, origin, match[1] if match else _component_by_width(tensors), metadata)


def of_lone_file(checkpoint: Checkpoint) -> SavedFile | None:
    """Return the LoRA file that was read as this checkpoint, or None for a folder, a damaged file or no LoRA."""
    if checkpoint.form is not Form.FILE or not any(stems.is_lora(weight.key) for weight in checkpoint.weights):
        return None
    file = checkpoint.files[checkpoint.weights[0].file]
    if file.damage or file.content is None:
        return None
    with suppress(DamagedFileError):
        return saved(file.name, file.content, _config_beside(checkpoint.path, file.content))
    return None


def _component_by_width(tensors: Mapping[str, Tensor]) -> str | None:
    """Return "text_encoder_2" if the tensors have the width of CLIP-G, and otherwise None.

    The two text encoders of SDXL and SD3 have the same keys, so the keys can't tell them apart.
    """
    downs = [tensor for key, tensor in tensors.items() if ".self_attn." in key and ".lora_A." in key]
    is_clip = all("encoder.layers." in key for key in tensors if "text_projection" not in key)
    return "text_encoder_2" if is_clip and {tensor.shape[1:] for tensor in downs} == {(_CLIP_G_WIDTH,)} else None


def _config_beside(path: Path, content: Content | None) -> State | None:
    """Return PEFT's config for this file, if it has one. Raise CkptfixError if that is damaged.

    A folder may keep another copy beside PEFT's own file. PEFT's prefix in the keys identifies such a copy.
    """
    is_peft = path.stem == "adapter_model" or any(peft_keys.PREFIX in key for key in state_dict(content) or ())
    if not (is_peft and (config := path.with_name(PEFT_CONFIG)).exists()):
        return None
    try:
        return jsonfile.read(config)
    except DamagedFileError as error:
        raise CkptfixError(f"{config} {error}") from error


def _load(folder: Folder, name: str) -> SavedFile:
    path = folder.files[name]
    config = _config_beside(path, folder.peek(name).content)
    home = PurePosixPath(name).parent.name or path.absolute().parent.name
    found = folder.use(name, lambda content: saved(name, content, config, home))
    if found is None:
        file = folder.used[name]
        raise CkptfixError(f"{path} {file.damage}" + (f"; {file.remedy}" if file.remedy else ""))
    return found


def _may_hold_lora(folder: Folder, name: str) -> bool:
    """Return whether the file has LoRA keys, or is too damaged to tell."""
    file = folder.peek(name)
    return bool(file.damage) or any(map(stems.is_lora, state_dict(file.content) or ()))
