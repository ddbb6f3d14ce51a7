"""What a base model's headers and configs say. Its weights are `verify`'s to load."""

import re
from pathlib import Path

from ckptfix.checkpoint import Name, State
from ckptfix.errors import CkptfixError
from ckptfix.formats import detect, jsonfile
from ckptfix.formats.errors import DamagedFileError, UnknownFormatError
from ckptfix.formats.safetensors import Safetensors
from ckptfix.lora.keys import TEXT_MODEL
from ckptfix.target import Base

_STEMS = {"unet": "diffusion_pytorch_model", "text_encoder": "model", "text_encoder_2": "model"}


def read_shapes(location: str, variant: str | None) -> dict[Name, tuple[int, ...]]:
    """Components that aren't in one sound safetensors file are left out."""
    shapes = {}
    for component, stem in _STEMS.items():
        try:
            content = detect.read(Path(location, component, f"{stem}{f'.{variant}' if variant else ''}.safetensors"))
        except (OSError, DamagedFileError, UnknownFormatError):
            continue
        for key, tensor in content.tensors.items() if isinstance(content, Safetensors) else ():
            module, _, part = key.removeprefix(TEXT_MODEL).rpartition(".")
            shapes[Name(component, module, part)] = tensor.shape
    return shapes


def is_hub_id(location: str) -> bool:
    return not Path(location).exists() and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location))


def transformer(location: str) -> str | None:
    name = (_config_at(Path(location, "transformer/config.json")) or {}).get("_class_name")
    return name if isinstance(name, str) else None


def read_config(base: Base, component: str) -> State | None:
    """That of a pipeline's component, or of a model on its own. For a Hub id, this one file is downloaded."""
    names = (f"{component}/config.json", "config.json")
    if not is_hub_id(base.location):
        paths = [*(Path(base.location, name) for name in names), Path(base.location)]
        return next(filter(None, map(_config_at, paths)), None)
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise CkptfixError(f"the config of {base.location} can't be fetched without huggingface_hub") from error
    failure = ""
    for name in names:
        try:
            return _config_at(Path(hf_hub_download(base.location, name, revision=base.revision)))
        except Exception as error:  # Each release of the client has its own kinds.
            failure = failure or " ".join(str(error).split())[:200]
    raise CkptfixError(f"{names[0]} of {base.location} can't be fetched; give a local folder as --base ({failure})")


def _config_at(path: Path) -> State | None:
    try:
        return jsonfile.read(path) if path.is_file() else None
    except (OSError, DamagedFileError):
        return None
