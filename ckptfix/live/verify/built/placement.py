"""Where verify's own runs put a model, and in how many bits, so that it fits wherever the training did."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ckptfix.core.checkpoint import State
from ckptfix.core.dtypes import BFLOAT16
from ckptfix.core.target import Precision, Resume
from ckptfix.formats import jsonfile
from ckptfix.live.process.devices import DTYPES
from ckptfix.targets import command

_QUANTIZATION = "bnb_quantization_config_path"


@dataclass(frozen=True)
class Placement:
    """The device, dtypes and quantization of the models that verify builds."""

    device: torch.device
    frozen: torch.dtype  # The base model is loaded in this dtype.
    trained: torch.dtype  # What the checkpoint holds is built in this dtype.
    # These are bitsandbytes' settings, if the script quantized the base's transformer as it loaded it.
    quantization: State | None

    @classmethod
    def of(cls, resume: Resume, device: torch.device, precision: Precision) -> "Placement":
        dtypes = {tensor.dtype for tensor in resume.checkpoint.model_tensors.values() if tensor.dtype.is_float}
        is_pure_bf16 = precision is Precision.BF16 and dtypes == {BFLOAT16}
        return cls(device, DTYPES[precision], torch.bfloat16 if is_pure_bf16 else torch.float32, _quantization(resume))

    @property
    def loading(self) -> dict[str, Any]:
        """Return the options with which `from_pretrained` puts each tensor straight on the device."""
        return {"torch_dtype": self.frozen, "device_map": {"": str(self.device)}}

    def move(self, model: torch.nn.Module) -> None:
        """Move to the device whatever is not yet there, such as a new adapter.

        This goes module by module, because a quantized model refuses a call of `to`.
        """
        for module in model.modules():
            tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
            if any(tensor.device != self.device for tensor in tensors):
                module._apply(lambda tensor: tensor.to(self.device), recurse=False)  # type: ignore[no-untyped-call]


def _quantization(resume: Resume) -> State | None:
    """Return the bitsandbytes settings that the command names or, without one, that the run's logged flags name."""
    given = resume.target.command
    if given and (path := given.flags.get(_QUANTIZATION)):
        return jsonfile.read(command.directory(given) / path)
    logged = None if given else resume.checkpoint.logged_flags.get(_QUANTIZATION)
    return jsonfile.read(Path(logged)) if logged and Path(logged).is_file() else None
