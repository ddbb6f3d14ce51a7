"""A LoRA described by its effect, whatever tool saved it: each layer adds scale x up x down to a weight."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from ckptfix.core.dtypes import FLOAT16, FLOAT32
from ckptfix.core.errors import CkptfixError
from ckptfix.core.tensor import Tensor
from ckptfix.formats import assembled, derived, values
from ckptfix.models.lora.known_models import KnownModel

Site = tuple[str, str]  # A site is the component and the layer's path in diffusers' model.
T5 = "text_encoder_3"  # T5 has this name for Flux too, although Flux's pipeline has it as its second encoder.
TOLERANCE = 1e-6  # This applies to `distance`. One rounding to fp32 gives up to 6e-8, and one to fp16 up to 5e-4.


class RefusalError(CkptfixError):
    """Raised where going on would give a LoRA that acts differently, or would rest on a guess."""

    def __init__(self, code: str, message: str, needs: str | None = None) -> None:
        super().__init__(message)
        self.code, self.needs = code, needs


@dataclass(frozen=True)
class Layer:
    """One layer of a LoRA, which adds scale x up x down to a weight."""

    down: Tensor  # Its shape is (rank, inputs), followed for a convolution by the kernel's.
    up: Tensor  # Its shape is (outputs, rank), followed for a convolution by ones.
    scale: float
    keys: tuple[str, ...]  # The layer was read from these keys.
    magnitude: Tensor | None = None  # This is DoRA's magnitude vector, flattened.
    is_by_input: bool = False  # There is a magnitude for each input, as LyCORIS once had it, and not for each output.

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that this layer changes."""
        return self.up.shape[0], *self.down.shape[1:]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.down, self.up, self.magnitude) if self.magnitude else (self.down, self.up)

    @property
    def is_idle(self) -> bool:
        """Whether the layer has no effect, because `up` is zero and it has no DoRA magnitude."""
        return self.magnitude is None and values.is_zero(self.up)

    def with_scale(self, scale: float) -> "Layer":
        """Return a layer with this scale and the same effect, by multiplying the rest of the scale into `up`.

        Half-precision tensors are widened, unless the multiplication is exact.
        """
        if scale == self.scale:
            return self
        factor, up = self.scale / scale, self.up
        is_exact = abs(math.frexp(factor)[0]) == 0.5 and up.dtype != FLOAT16  # fp16 has too little range.
        dtype = up.dtype if is_exact else assembled.holding([up.dtype, FLOAT32])
        down = self.down if self.down.dtype.size >= dtype.size else derived.widened(self.down, dtype)
        product = assembled.computed(dtype, up.shape, lambda: values.to_array(up).astype("f8") * factor)
        return replace(self, down=down, up=product, scale=scale)

    def with_rank(self, rank: int) -> "Layer":
        """Return a layer with this rank, which must not be lower, and the same effect, by adding zeros."""
        if rank == self.rank:
            return self
        return replace(self, down=_padded(self.down, 0, rank), up=_padded(self.up, 1, rank))


@dataclass(frozen=True)
class Lora:
    """The layers of a LoRA adapter, with what was learned or assumed while reading it."""

    layers: Mapping[Site, Layer]
    stabilized: frozenset[str] = frozenset()  # These components were trained as rsLoRA.
    strays: Mapping[str, str] = field(default_factory=dict)  # These keys may act but are in no layer; each has why.
    frozen: tuple[str, ...] = ()  # These keys belong to the model that the LoRA was saved inside.
    hints: frozenset[KnownModel] = frozenset()  # The spelling of the keys points to these families.
    blocks: int | None = None  # This is the UNet's `layers_per_block`, if the names were read with it.
    assumptions: tuple[str, ...] = ()
    uses_given_alpha: bool = False  # Some layer records no alpha, and took that of --lora-alpha.
    lacks_alpha: bool = False  # Some layer's alpha is in neither the LoRA's files nor the hook's record.
    open_ranks: frozenset[int] = frozenset()  # The run's logs leave the scale of the layers of these ranks open.

    @property
    def components(self) -> list[str]:
        """The components that have layers, sorted by name with the text encoders last."""
        return sorted({component for component, _ in self.layers}, key=lambda name: (name.startswith("text"), name))

    def of(self, component: str) -> dict[str, Layer]:
        """Return the layers of one component, by their paths."""
        return {module: layer for (owner, module), layer in self.layers.items() if owner == component}


def distance(first: Layer | None, second: Layer | None) -> float:
    """Return how far apart two layers' scale x up x down are, or their magnitudes if further, relative to the larger.

    The products are never formed, since they are as large as the model's own weights.
    """
    if first is None or second is None:
        return 0.0 if all(layer is None or layer.is_idle for layer in (first, second)) else 1.0
    forms = [(layer.shape, len(layer.tensors), layer.is_by_input) for layer in (first, second)]
    if forms[0] != forms[1]:
        return math.inf
    with np.errstate(all="ignore"):
        gaps = [_products_apart(first, second)]
        if first.magnitude and second.magnitude:
            first_magnitude, second_magnitude = _matrix(first.magnitude), _matrix(second.magnitude)
            vectors = first_magnitude - second_magnitude, first_magnitude, second_magnitude
            gaps.append(_ratio(*(float(np.linalg.norm(vector)) for vector in vectors)))
    return max(gaps)


def _products_apart(first: Layer, second: Layer) -> float:
    """Return the norm of the difference between two layers' scale x up x down, relative to the larger product."""
    downs = _matrix(first.down), _matrix(second.down)
    ups = _matrix(first.up) * first.scale, _matrix(second.up) * second.scale
    has_same_down = np.array_equal(*downs, equal_nan=True)
    if has_same_down and np.array_equal(*ups, equal_nan=True):
        return 0.0
    if not all(np.isfinite(matrix).all() for matrix in (*downs, *ups)):
        return math.inf
    if has_same_down:
        gap = _norm(ups[0] - ups[1], downs[0])
    else:  # Squares would cancel here, and lose half of the digits.
        sides = np.hstack([ups[0], -ups[1]]), np.vstack(downs).T
        left, right = (np.asarray(np.linalg.qr(side, mode="r")) for side in sides)
        gap = float(np.linalg.norm(left @ right.T))
    return _ratio(gap, *map(_norm, ups, downs))


def _norm(up: NDArray[np.float64], down: NDArray[np.float64]) -> float:
    """Return the Frobenius norm of `up @ down` without forming that product."""
    return math.sqrt(max(float(np.sum((up.T @ up) * (down @ down.T))), 0))


def _ratio(gap: float, *sizes: float) -> float:
    """Return the gap divided by the largest size. It is 0 if all sizes are 0, and infinite in place of NaN."""
    ratio = gap / max(sizes) if max(sizes) else 0.0
    return math.inf if math.isnan(ratio) else ratio


def _padded(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Return the tensor with zeros at the end of one axis, so that it has this size there."""
    shape = (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
    added = [(0, new - old) for new, old in zip(shape, tensor.shape, strict=True)]
    return assembled.computed(tensor.dtype, shape, lambda: np.pad(values.to_array(tensor).reshape(tensor.shape), added))


def _matrix(tensor: Tensor) -> NDArray[np.float64]:
    return values.to_array(tensor).astype(np.float64).reshape(tensor.shape[0], -1)
