"""Read the tensors and settings of any tool's files into one `Lora`.

Every key either ends up in a layer, or is listed with the reason why it doesn't.
"""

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
from ckptfix.models.families import Family
from ckptfix.models.lora import base_models, fusing, keys, leaks, paths, peft_keys, peft_settings, stems
from ckptfix.models.lora.fusing import MisfitError
from ckptfix.models.lora.keys import MAGNITUDE, A, B
from ckptfix.models.lora.layers import Layer, Lora, RefusalError, Site
from ckptfix.models.lora.peft_settings import Scales
from ckptfix.models.lora.stems import ALPHA, DORA_SCALE, MID, ORIGINAL, Stem

_COMPUTABLE = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
_IN_BLOCKS = re.compile(r"(input_blocks_[1-9]|output_blocks_)")


@dataclass(frozen=True)
class SavedFile:
    """One weights file."""

    name: str
    tensors: Mapping[str, Tensor]
    settings: State = field(default_factory=dict)  # These are PEFT's settings.
    origin: str = ""  # This says where the settings are from.
    component: str | None = None  # This is the component of keys that name none.
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass
class _Parts:
    """The tensors found for one layer, by part, with the file and the keys that they came from."""

    file: SavedFile
    tensors: dict[str, Tensor] = field(default_factory=dict)
    keys: list[str] = field(default_factory=list)


def read(files: Sequence[SavedFile], alpha: float | None = None, layers_per_block: int | None = None) -> Lora:
    """Return the LoRA that these files hold. `alpha` is used for the layers whose alpha no file records."""
    reader = _Reader(alpha)
    for file in files:
        reader.collect(file)
    return reader.finish(layers_per_block)


class _Reader:
    """A reader that collects the keys of each file by layer, and then builds the `Lora`."""

    def __init__(self, alpha: float | None) -> None:
        self.alpha = alpha
        self.parts: dict[Stem, _Parts] = {}
        self.strays: dict[str, str] = {}
        self.frozen: list[str] = []
        self.hints: set[Family] = set()
        self.scales: dict[tuple[str, str], Scales] = {}
        self.guesses: dict[str, int] = defaultdict(int)  # This counts the layers of each assumption on alpha.
        self.uses_given_alpha = False

    def collect(self, file: SavedFile) -> None:
        """Sort each key of a file into a layer's parts, the frozen model's keys or the strays."""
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
                parts = self.parts.setdefault(parsed[0], _Parts(file))
                stored = parts.tensors.setdefault(parsed[1], tensor)
                if stored is not tensor and not values.identical(stored, tensor):
                    raise _conflict(key)
                parts.keys.append(key)
                self.hints.update(filter(None, [stems.hint(key)]))

    def finish(self, layers_per_block: int | None) -> Lora:
        """Return the `Lora` that the collected keys make up."""
        outputs = self._original_unet_widths()
        assumed = ""
        if outputs and layers_per_block is None:
            layers_per_block, assumed = base_models.layers_per_block(
                outputs, lambda size: [next(iter(paths.original_unet(size).members(path)), None) for path in outputs]
            )
        layers = self._build_layers(layers_per_block or 2)
        stabilized = frozenset(component for (_, component), scales in self.scales.items() if scales.is_stabilized)
        about_alpha = [
            text.format("It" if number == len(self.parts) else f"Of its {count(len(self.parts), 'layer')}, {number:,}")
            for text, number in self.guesses.items()
        ]
        assumptions = tuple(filter(None, [*about_alpha, assumed]))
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

    def _original_unet_widths(self) -> dict[str, int]:
        """Return the output width of each layer that is named as in the original UNet's input or output blocks."""
        return {
            stem.path: parts.tensors[B].shape[0]
            for stem, parts in self.parts.items()
            if stem.component == ORIGINAL
            and _IN_BLOCKS.match(stem.path)
            and parts.tensors.get(B)
            and parts.tensors[B].shape
        }

    def _build_layers(self, layers_per_block: int) -> dict[Site, Layer]:
        """Return every layer by its site. The keys of a layer that can't be built are added to `strays`."""
        layers: dict[Site, Layer] = {}
        for stem, parts in self.parts.items():
            try:
                placed = self._placed(stem, parts, layers_per_block)
            except MisfitError as error:
                self.strays |= dict.fromkeys(parts.keys, f"is in a layer that {error}")
                continue
            if placed.keys() & layers.keys():
                raise _conflict(parts.keys[0])
            layers |= placed
        return layers

    def _placed(self, stem: Stem, parts: _Parts, layers_per_block: int) -> dict[Site, Layer]:
        """Return the diffusers layers that one saved layer stands for, by their sites and with their scale."""
        layer = _layer(parts)
        if stem.component != ORIGINAL:
            return {(stem.component, stem.path): replace(layer, scale=self._scale(stem, parts, layer.rank))}
        found = {family: members for family, table in paths.ORIGINAL.items() if (members := table.members(stem.path))}
        self.hints.update(found if len(found) == 1 else ())
        component = "transformer" if found else "unet"
        if not (members := next(iter(found.values()), ()) or paths.original_unet(layers_per_block).members(stem.path)):
            raise MisfitError("is in none of SD, SDXL, SD3 and Flux")
        layer = replace(layer, scale=self._scale(Stem(component, _dotted(parts)), parts, layer.rank))
        return {(component, module): part for module, part in fusing.split(layer, members).items()}

    def _scale(self, stem: Stem, parts: _Parts, rank: int) -> float:
        """Return a layer's scale: by its alpha tensor, else PEFT's settings, else the given alpha, else 1."""
        file = parts.file
        if (file.name, stem.component) not in self.scales:
            settings = peft_settings.of_component(file.settings, stem.component)
            if stem.component == stems.OTHER:  # GPT-2 has it, and it goes only to PEFT, which knows it.
                settings = {**settings, "fan_in_fan_out": False}
            self.scales[file.name, stem.component] = Scales(settings, file.origin)
        scales = self.scales[file.name, stem.component]
        if (tensor := parts.tensors.get(ALPHA)) is not None:
            if tensor.numel != 1 or not math.isfinite(alpha := float(values.to_array(tensor).item())):
                raise MisfitError("has an alpha that is not a number")
            if alpha == 0:
                self.guesses["{} had an alpha of 0, which is taken for the rank, as kohya takes it."] += 1
            if peft_settings.of_component(file.settings, stem.component):
                self.guesses["{} had an alpha among its keys, which is taken over PEFT's settings."] += 1
            return alpha / rank or 1.0
        if (scale := scales.of(stem.path, rank)) is not None:
            return scale
        if self.alpha is None:
            self.guesses["{} had alpha = rank in training, which no file records (else give --lora-alpha)."] += 1
            return 1.0
        self.uses_given_alpha = True
        self.guesses[f"{{}} had alpha {self.alpha:g} in training, as --lora-alpha says."] += 1
        return self.alpha / rank


def _is_surplus(stem: Stem) -> bool:
    return keys.is_surplus(Name(stem.component, stem.path, A))


def _is_whole_model(file: SavedFile, layers: Collection[Stem]) -> bool:
    """Return whether the file holds a whole model, which shows in its having the base weight of every LoRA layer.

    A few weights beside a LoRA are ones that were trained with it.
    """
    split_keys = [leaks.unwrapped(key).split(".") for key in file.tensors if not stems.is_lora(key)]
    endings = {"_".join(words[start:]) for words in split_keys for start in range(len(words))}
    return all(f"{stem.path.replace('.', '_')}_weight" in endings for stem in layers if not _is_surplus(stem))


def _dotted(parts: _Parts) -> str:
    """Return the path that PEFT's settings would know an original model's layer by."""
    return parts.keys[0].removeprefix(peft_keys.PREFIX).partition(".lora_")[0]


def _conflict(key: str) -> RefusalError:
    return RefusalError("keys-conflict", f"{key} and another key give one layer different weights")


def _layer(parts: _Parts) -> Layer:
    """Return the layer that these parts make up, with a scale of 1. Raise `MisfitError` if they make none."""
    down, up = parts.tensors.get(A), parts.tensors.get(B)
    if down is None or up is None:
        raise MisfitError("lacks one or both of its two matrices")
    if MID in parts.tensors:
        raise MisfitError("has a third matrix")
    has_ranks = len(down.shape) > 1 and up.shape[1:2] == down.shape[:1] and all(size == 1 for size in up.shape[2:])
    if not (has_ranks and down.numel and up.numel):
        raise MisfitError(f"has matrices that don't multiply: {listed([up.shape, down.shape])}")
    layer = Layer(down, assembled.reshaped(up, up.shape[:2] + (1,) * (len(down.shape) - 2)), 1.0, tuple(parts.keys))
    if magnitude := parts.tensors.get(MAGNITUDE) or parts.tensors.get(DORA_SCALE):
        outputs, inputs = layer.shape[:2]
        is_by_input = MAGNITUDE not in parts.tensors and magnitude.shape[:2] == (1, inputs) and outputs > 1
        if magnitude.numel != (inputs if is_by_input else outputs):
            raise MisfitError(f"has DoRA magnitudes that don't fit it: {magnitude.shape}")
        layer = replace(layer, magnitude=assembled.reshaped(magnitude, (magnitude.numel,)), is_by_input=is_by_input)
    if unsupported := next((tensor.dtype for tensor in layer.tensors if tensor.dtype not in _COMPUTABLE), None):
        raise MisfitError(f"is stored as {unsupported}")
    return layer
