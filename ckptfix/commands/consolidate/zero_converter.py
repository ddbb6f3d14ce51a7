"""Run DeepSpeed's own converter, which is the authority on how its partitions make up the weights."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ckptfix.core.dtypes import BY_NAME
from ckptfix.core.tensor import CHUNK, Tensor
from ckptfix.targets.secrets import summary


class ConverterError(Exception):
    """DeepSpeed's converter can't be imported, or doesn't accept these files."""


def weights(folder: Path, tag: str) -> dict[str, Tensor]:
    """Return the weights that DeepSpeed's converter makes from the save named `tag`.

    The converter comes from the installed package. The copy of it in the checkpoint is never run.
    """
    with redirect_stdout(sys.stderr):
        try:
            from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as convert
        except Exception as error:  # DeepSpeed looks for devices and compilers when it is imported.
            raise ConverterError(f"can't be imported: {summary(error)}") from error
        try:
            lazy = {"lazy_mode": True} if "lazy_mode" in convert.__code__.co_varnames else {}
            converted: Mapping[str, Any] = convert(str(folder), tag, **lazy)
        except Exception as error:
            raise ConverterError(f"stopped with {summary(error)}") from error
    tensors = {}
    for key, value in converted.items():
        dtype = BY_NAME[str(value.dtype).removeprefix("torch.")]
        size = torch.Size(value.shape).numel() * dtype.size
        tensors[key] = Tensor.dense(dtype, tuple(value.shape), _Gathered(value, size))
    return tensors


@dataclass(frozen=True)
class _Gathered:
    """The bytes of one converted weight, which is gathered only when they are read."""

    value: Any  # A tensor, or a lazy object whose `contiguous()` gathers one.
    size: int

    def chunks(self, start: int, stop: int) -> Iterator[bytes]:
        data = self.value.contiguous().detach().reshape(-1).view(torch.uint8).numpy()
        for first in range(start, stop, CHUNK):
            yield data[first : min(first + CHUNK, stop)].tobytes()
