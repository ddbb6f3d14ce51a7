"""The shapes of a base model's weights, from the headers of a local pipeline folder."""

from pathlib import Path

from ckptfix.checkpoint import Name
from ckptfix.formats import detect
from ckptfix.formats.errors import DamagedFileError, UnknownFormatError
from ckptfix.formats.safetensors import Safetensors
from ckptfix.lora.keys import TEXT_MODEL

_STEMS = {"unet": "diffusion_pytorch_model", "text_encoder": "model", "text_encoder_2": "model"}


def read_shapes(location: str, variant: str | None) -> dict[Name, tuple[int, ...]]:
    """Components that aren't in one sound safetensors file are left out; loading them is `verify`'s job."""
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
