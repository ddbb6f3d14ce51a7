"""Where any tool leaves a LoRA: a file, a checkpoint, a pipeline, a PEFT adapter, or a folder of adapters."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from ckptfix.checkpoint import State
from ckptfix.errors import CkptfixError
from ckptfix.formats import jsonfile
from ckptfix.formats.detect import Content, state_dict
from ckptfix.formats.errors import DamagedFileError
from ckptfix.formats.safetensors import Safetensors
from ckptfix.layouts import lora_files, models, run_folder
from ckptfix.layouts.accelerate_state import CUSTOM
from ckptfix.layouts.folder import Folder
from ckptfix.lora import adapter, stems
from ckptfix.lora.reading import Saved
from ckptfix.lora.writing import COMPONENT_KEY, PEFT_CONFIG, PEFT_FILE
from ckptfix.wording import listed

_COMPONENT = r"(unet|transformer|controlnet|text_encoder(?:_[23])?)(?:_lora)?"
_STATE = r"\._.*|(optimizer|scheduler|sampler|dl_state|training_args|scaler|rng_state).*"


def nearby(path: Path) -> Folder:
    """The files that may be a LoRA's, without walking all of what may be a home folder."""
    if not path.exists():
        raise CkptfixError(f"{path} is a link to nothing" if path.is_symlink() else f"{path} doesn't exist")
    if not path.is_dir():
        return Folder(path, {path.name: path}, reads_values=True, is_lone=True)
    entries = sorted(path.iterdir())
    inner = [file for own in entries if re.fullmatch(_COMPONENT, own.name) and own.is_dir() for file in own.iterdir()]
    files = {file.relative_to(path).as_posix(): file for file in (*entries, *inner) if not file.is_dir()}
    return Folder(path, files, reads_values=True)


def find(folder: Folder) -> list[str]:
    """The files of the most trusted copy, which may be damaged. Empty if there is none."""
    if folder.is_lone:
        return [name for name in folder.files if _may_hold(folder, name)]
    for name in (PEFT_FILE, "adapter_model.bin", *lora_files.OWN_FILES):
        if name in folder.files:
            return [name]
    for pattern in (rf"{_COMPONENT}/adapter_model\.safetensors", rf"{_COMPONENT}/adapter_model\.bin"):
        if names := folder.names(pattern):
            return names
    places = (
        r"model(_\d+)?\.safetensors",
        r"pytorch_model(_\d+)?\.bin",
        rf"{_COMPONENT}/[^/]*\.safetensors",
        rf"{_COMPONENT}/[^/]*\.bin",
        CUSTOM,
    )
    for pattern in places:
        names = folder.names(pattern)
        if any(_may_hold(folder, name) and not folder.peek(name).damage for name in names):
            return [name for name in names if _may_hold(folder, name)]
    others = folder.names(rf"(?!{_STATE})[^/]*\.(safetensors|bin|pt|ckpt)")
    if len(holders := [name for name in others if _may_hold(folder, name)]) > 1:
        raise CkptfixError(f"{folder.path} holds several LoRAs; name one of them: {listed(holders, conjunction='or')}")
    return holders


def load(folder: Folder, names: Sequence[str]) -> list[Saved]:
    if not names:
        if run_folder.is_run(folder.path):
            newest = listed(reversed(run_folder.read(folder.path).checkpoints), conjunction="or")
            raise CkptfixError(f"{folder.path} is a folder of checkpoints; name one of them: {newest}")
        raise CkptfixError(f"{folder.path} holds no LoRA")
    return [_load(folder, name) for name in names]


def saved(name: str, content: Content, config: State | None = None, home: str = "") -> Saved:
    """`config` is PEFT's, from beside the file, and `home` is the name of the folder that they are in."""
    metadata = (content.metadata if isinstance(content, Safetensors) else None) or {}
    match = re.fullmatch(_COMPONENT, metadata.get(COMPONENT_KEY, home))
    settings, origin = (
        (adapter.header_settings(metadata), f"the header of {name}") if config is None else (config, PEFT_CONFIG)
    )
    return Saved(name, models.tensors_of(content), settings, origin, match and match[1], metadata)


def _load(folder: Folder, name: str) -> Saved:
    path = folder.files[name]
    tensors = state_dict(folder.peek(name).content) or {}
    # A folder may keep another copy beside PEFT's own, which PEFT's prefix gives away.
    is_peft = path.stem == "adapter_model" or any("base_model.model." in key for key in tensors)
    config, config_path = None, path.with_name(PEFT_CONFIG)
    if is_peft and config_path.exists():
        try:
            config = jsonfile.read(config_path)
        except DamagedFileError as error:
            raise CkptfixError(f"{config_path} {error}") from error
    home = PurePosixPath(name).parent.name or path.absolute().parent.name
    found = folder.use(name, lambda content: saved(name, content, config, home))
    if found is None:
        file = folder.used[name]
        raise CkptfixError(f"{path} {file.damage}" + (f"; {file.remedy}" if file.remedy else ""))
    return found


def _may_hold(folder: Folder, name: str) -> bool:
    file = folder.peek(name)
    return bool(file.damage) or any(map(stems.is_lora, state_dict(file.content) or ()))
