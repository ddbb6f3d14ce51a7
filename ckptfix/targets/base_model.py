"""Read a base model's headers and configs. Loading its weights is left to `verify`."""

import re
from pathlib import Path

from ckptfix.core.checkpoint import Name, State
from ckptfix.core.errors import CkptfixError
from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.core.target import Base
from ckptfix.formats import detect, jsonfile
from ckptfix.models import decoders, model_keys
from ckptfix.targets import secrets

_COMPONENTS = ("unet", "transformer", "text_encoder", "text_encoder_2")
_DIFFUSERS = "diffusion_pytorch_model"
_WEIGHTS = r"(diffusion_pytorch_)?model{variant}(-\d+-of-\d+)?\.safetensors"


def read_shapes(location: str, variant: str | None) -> dict[Name, tuple[int, ...]]:
    """Return the shape of each tensor of a local pipeline's denoiser and text encoders.

    Components that aren't in sound safetensors files are left out.
    """
    shapes: dict[Name, tuple[int, ...]] = {}
    for component in _COMPONENTS:
        shapes |= _shapes_in(Path(location, component), component, variant)
    return shapes


def decoder(location: str) -> dict[str, tuple[int, ...]]:
    """Return the weight shapes of a complete stock language model, by layer path in the model with its head.

    Any other model gives an empty dict, since it may be saved under keys that it doesn't have once loaded.
    """
    config = _config_at(Path(location, "config.json")) or {}
    shapes = _shapes_in(Path(location), "model", None) if decoders.is_stock(config) else {}
    rooted_shapes = {decoders.stock_name(name): shape for name, shape in shapes.items()}
    if decoders.missing_keys(rooted_shapes, config):
        return {}
    return {name.module: shape for name, shape in rooted_shapes.items() if name.part == "weight"}


def _shapes_in(folder: Path, component: str, variant: str | None) -> dict[Name, tuple[int, ...]]:
    pattern = _WEIGHTS.format(variant=re.escape(f".{variant}") if variant else "")
    try:
        files = [file for file in folder.iterdir() if re.fullmatch(pattern, file.name)]
        tensors = {k: t for file in sorted(files) for k, t in (detect.state_dict(detect.read(file)) or {}).items()}
    except (OSError, DamagedFileError, UnknownFormatError):
        return {}
    return {name: tensors[key].shape for key, name in model_keys.names(component, tensors).items()}


def is_hub_id(location: str) -> bool:
    return not Path(location).exists() and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location))


def transformer(location: str) -> str | None:
    """Return the class name in the config of a local pipeline's transformer, if there is one."""
    name = transformer_config(location).get("_class_name")
    return name if isinstance(name, str) else None


def transformer_config(location: str) -> State:
    return _config_at(Path(location, "transformer/config.json")) or {}


def read_config(base: Base, component: str) -> State | None:
    """Return the config of a pipeline's component, or of a standalone model.

    For a Hub id, only this file is downloaded.
    """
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
        except Exception as error:  # Each release of huggingface_hub raises different exception types.
            failure = failure or " ".join(secrets.redacted(str(error)).split())[:200]
    raise CkptfixError(f"{names[0]} of {base.location} can't be fetched; give a local folder as --base ({failure})")


def is_below_32_bits(base: Base) -> bool:
    """Return whether the denoiser or the language model is stored in fewer than 32 bits."""
    variant = f".{base.variant}" if base.variant else ""
    for subfolder, stem in (("unet/", _DIFFUSERS), ("transformer/", _DIFFUSERS), ("", "model"), ("", _DIFFUSERS)):
        index = _fetched(base, f"{subfolder}{stem}.safetensors.index{variant}.json")
        shards = ((index and _config_at(index)) or {}).get("weight_map") or {"": f"{stem}{variant}.safetensors"}
        if file := _fetched(base, subfolder + Path(min(shards.values())).name):
            tensors = (detect.state_dict(detect.read(file)) or {}).values()
            return bool(tensors) and max(tensors, key=lambda tensor: tensor.numel).dtype.size < 4
    return False


def _fetched(base: Base, name: str) -> Path | None:
    """Return one of the base's files, if it has it. For a Hub id it is downloaded, as the load is about to do."""
    if not is_hub_id(base.location):
        return path if (path := Path(base.location, name)).is_file() else None
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(base.location, name, revision=base.revision))
    except Exception:  # The exception types vary by release, and the load will report a real failure.
        return None


def _config_at(path: Path) -> State | None:
    try:
        return jsonfile.read(path) if path.is_file() else None
    except (OSError, DamagedFileError):
        return None
