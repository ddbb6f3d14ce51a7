"""The tensors and settings of any tool's files to one `Lora`. Every key ends in a layer, or is named with a reason."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ckptfix.core.checkpoint import Name, State
from ckptfix.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count, listed
from ckptfix.formats import assembled, values
from ckptfix.models.lora import families, fusing, keys, leaks, paths, peft_keys, peft_settings, stems
from ckptfix.models.lora.fusing import MisfitError
from ckptfix.models.lora.keys import MAGNITUDE, A, B
from ckptfix.models.lora.layers import Family, Layer, Lora, RefusalError, Site
from ckptfix.models.lora.peft_settings import Scales
from ckptfix.models.lora.stems import ALPHA, DORA_SCALE, MID, ORIGINAL, Stem

_COMPUTABLE = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
_IN_BLOCKS = re.compile(r"(input_blocks_[1-9]|output_blocks_)")


@dataclass(frozen=True)
class SavedFile:
    """One weights file."""

    name: str
    tensors: Mapping[str, Tensor]
    settings: State = field(default_factory=dict)  # PEFT's.
    origin: str = ""  # Where those are from.
    component: str | None = None  # For keys that name none.
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass
class _Parts:
    file: SavedFile
    tensors: dict[str, Tensor] = field(default_factory=dict)
    keys: list[str] = field(default_factory=list)


def read(files: Sequence[SavedFile], alpha: float | None = None, layers_per_block: int | None = None) -> Lora:
    """`alpha` is for the layers whose own no file records."""
    reader = _Reader(alpha)
    for file in files:
        reader.collect(file)
    return reader.finish(layers_per_block)


class _Reader:
    def __init__(self, alpha: float | None) -> None:
        self.alpha = alpha
        self.parts: dict[Stem, _Parts] = {}
        self.strays: dict[str, str] = {}
        self.frozen: list[str] = []
        self.hints: set[Family] = set()
        self.scales: dict[tuple[str, str], Scales] = {}
        self.doubts: dict[str, int] = defaultdict(int)  # How many layers each assumption is made for.
        self.uses_given_alpha = False

    def collect(self, file: SavedFile) -> None:
        is_adapter = not file.component and peft_keys.is_own_file(file.name, file.tensors)
        found = stems.of_other_model(file.tensors, file.settings.get("task_type")) if is_adapter else {}
        found = found or stems.parse_all(file.tensors, file.component)
        is_whole_model = bool(found) and _is_whole_model(file, {stem for stem, _ in found.values()})
        for key, tensor in file.tensors.items():
            if is_whole_model and not stems.is_lora(key):
                self.frozen.append(key)
            elif not (parsed := found.get(key)):
                self.strays[key] = "is no part of a plain LoRA or DoRA layer of a known model"
            elif _is_surplus(parsed[0]):
                self.strays[key] = "is in one of the surplus pairs that a faulty script hung on CLIP's projections"
            else:
                own = self.parts.setdefault(parsed[0], _Parts(file))
                held = own.tensors.setdefault(parsed[1], tensor)
                if held is not tensor and not values.identical(held, tensor):
                    raise _conflict(key)
                own.keys.append(key)
                self.hints.update(filter(None, [stems.hint(key)]))

    def finish(self, layers_per_block: int | None) -> Lora:
        outputs = {
            stem.path: own.tensors[B].shape[0]
            for stem, own in self.parts.items()
            if stem.component == ORIGINAL
            and _IN_BLOCKS.match(stem.path)
            and own.tensors.get(B)
            and own.tensors[B].shape
        }
        assumed = ""
        if outputs and layers_per_block is None:
            layers_per_block, assumed = families.layers_per_block(
                outputs, lambda size: [next(iter(paths.original_unet(size).members(path)), None) for path in outputs]
            )
        layers: dict[Site, Layer] = {}
        for stem, own in self.parts.items():
            try:
                placed = self._placed(stem, own, layers_per_block or 2)
            except MisfitError as error:
                self.strays |= dict.fromkeys(own.keys, f"is in a layer that {error}")
                continue
            if placed.keys() & layers.keys():
                raise _conflict(own.keys[0])
            layers |= placed
        stabilized = frozenset(component for (_, component), scales in self.scales.items() if scales.is_stabilized)
        doubts = [
            text.format("It" if number == len(self.parts) else f"Of its {count(len(self.parts), 'layer')}, {number:,}")
            for text, number in self.doubts.items()
        ]
        assumptions = tuple(filter(None, [*doubts, assumed]))
        return Lora(
            layers,
            stabilized,
            self.strays,
            tuple(self.frozen),
            frozenset(self.hints),
            layers_per_block,
            assumptions,
            self.uses_given_alpha,
        )

    def _placed(self, stem: Stem, own: _Parts, layers_per_block: int) -> dict[Site, Layer]:
        layer = _layer(own)
        if stem.component != ORIGINAL:
            return {(stem.component, stem.path): replace(layer, scale=self._scale(stem, own, layer.rank))}
        found = {family: members for family, table in paths.ORIGINAL.items() if (members := table.members(stem.path))}
        self.hints.update(found if len(found) == 1 else ())
        component = "transformer" if found else "unet"
        if not (members := next(iter(found.values()), ()) or paths.original_unet(layers_per_block).members(stem.path)):
            raise MisfitError("is in none of SD, SDXL, SD3 and Flux")
        layer = replace(layer, scale=self._scale(Stem(component, _dotted(own)), own, layer.rank))
        return {(component, module): part for module, part in fusing.split(layer, members).items()}

    def _scale(self, stem: Stem, own: _Parts, rank: int) -> float:
        file = own.file
        if (file.name, stem.component) not in self.scales:
            settings = peft_settings.of_component(file.settings, stem.component)
            if stem.component == stems.OTHER:  # GPT-2 has it, and it goes only to PEFT, which knows it.
                settings = {**settings, "fan_in_fan_out": False}
            self.scales[file.name, stem.component] = Scales(settings, file.origin)
        scales = self.scales[file.name, stem.component]
        if (tensor := own.tensors.get(ALPHA)) is not None:
            if tensor.numel != 1 or not math.isfinite(alpha := float(values.to_array(tensor).item())):
                raise MisfitError("has an alpha that is not a number")
            if alpha == 0:
                self.doubts["{} had an alpha of 0, which is taken for the rank, as kohya takes it."] += 1
            if peft_settings.of_component(file.settings, stem.component):
                self.doubts["{} had an alpha among its keys, which is taken over PEFT's settings."] += 1
            return alpha / rank or 1.0
        if (scale := scales.of(stem.path, rank)) is not None:
            return scale
        if self.alpha is None:
            self.doubts["{} had alpha = rank in training, which no file records (else give --lora-alpha)."] += 1
            return 1.0
        self.uses_given_alpha = True
        self.doubts[f"{{}} had alpha {self.alpha:g} in training, as --lora-alpha says."] += 1
        return self.alpha / rank


def _is_surplus(stem: Stem) -> bool:
    return keys.is_surplus(Name(stem.component, stem.path, A))


def _is_whole_model(file: SavedFile, layers: Collection[Stem]) -> bool:
    """It has each layer's own weight too. A few weights beside a LoRA are ones that were trained with it."""
    own = [leaks.unwrapped(key).split(".") for key in file.tensors if not stems.is_lora(key)]
    endings = {"_".join(words[start:]) for words in own for start in range(len(words))}
    return all(f"{stem.path.replace('.', '_')}_weight" in endings for stem in layers if not _is_surplus(stem))


def _dotted(own: _Parts) -> str:
    """The path that PEFT's settings would know an original model's layer by."""
    return own.keys[0].removeprefix(peft_keys.PREFIX).partition(".lora_")[0]


def _conflict(key: str) -> RefusalError:
    return RefusalError("keys-conflict", f"{key} and another key give one layer different weights")


def _layer(own: _Parts) -> Layer:
    down, up = own.tensors.get(A), own.tensors.get(B)
    if down is None or up is None:
        raise MisfitError("lacks one or both of its two matrices")
    if MID in own.tensors:
        raise MisfitError("has a third matrix")
    has_ranks = len(down.shape) > 1 and up.shape[1:2] == down.shape[:1] and all(size == 1 for size in up.shape[2:])
    if not (has_ranks and down.numel and up.numel):
        raise MisfitError(f"has matrices that don't multiply: {listed([up.shape, down.shape])}")
    layer = Layer(down, assembled.reshaped(up, up.shape[:2] + (1,) * (len(down.shape) - 2)), 1.0, tuple(own.keys))
    if magnitude := own.tensors.get(MAGNITUDE) or own.tensors.get(DORA_SCALE):
        outputs, inputs = layer.shape[:2]
        is_by_input = MAGNITUDE not in own.tensors and magnitude.shape[:2] == (1, inputs) and outputs > 1
        if magnitude.numel != (inputs if is_by_input else outputs):
            raise MisfitError(f"has DoRA magnitudes that don't fit it: {magnitude.shape}")
        layer = replace(layer, magnitude=assembled.reshaped(magnitude, (magnitude.numel,)), is_by_input=is_by_input)
    if odd := next((tensor.dtype for tensor in layer.tensors if tensor.dtype not in _COMPUTABLE), None):
        raise MisfitError(f"is stored as {odd}")
    return layer
