"""Read the tensors and settings of any tool's files into one `Lora`.

Every key either ends up in a layer, or is listed with the reason why it doesn't.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ckptfix.core.checkpoint import Name, State
from ckptfix.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count, listed
from ckptfix.formats import assembled, values
from ckptfix.models import catalog
from ckptfix.models.lora import (
    base_models,
    keys,
    known_models,
    leaks,
    originals,
    paths,
    peft_keys,
    peft_settings,
    stems,
)
from ckptfix.models.lora.base_models import BaseModel
from ckptfix.models.lora.fusing import MisfitError
from ckptfix.models.lora.keys import MAGNITUDE, A, B
from ckptfix.models.lora.known_models import KnownModel
from ckptfix.models.lora.layers import Layer, Lora, RefusalError, Site
from ckptfix.models.lora.originals import Translation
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


@dataclass(frozen=True)
class RunAlphas:
    """The alphas that a training run left outside the LoRA's files."""

    recorded: Mapping[str, float] = field(default_factory=dict)  # The hook's record has these, by component.
    logged: float | None = None  # The tracker's logs have this among the script's arguments.
    is_stabilized: bool | None = False  # The run trained an rsLoRA. This is None if its logs leave that open.
    settings: State = field(default_factory=dict)  # The record has these PEFT settings, if the run had one adapter.

    def of(self, component: str) -> float | None:
        """Return the recorded alpha of a component. A script's only model may be recorded under another name."""
        is_unnamed = len(self.recorded) == 1 and "model" in self.recorded
        return self.recorded.get("model" if is_unnamed else component)


def read(
    files: Sequence[SavedFile], alpha: float | None = None, model: BaseModel | None = None, run: RunAlphas | None = None
) -> Lora:
    """Return the LoRA that these files hold.

    `alpha` is used for the layers whose alpha nothing records, and `model` is what is already known of the base model.
    """
    reader = _Reader(alpha, run or RunAlphas())
    for file in files:
        reader.collect(file)
    return reader.finish(model or BaseModel())


def renamed(
    tensors: Mapping[str, Tensor], class_name: str | None, header: Mapping[str, str]
) -> tuple[dict[str, Name | None], frozenset[KnownModel]] | None:
    """Return the name of each key, and the `hints`, of a transformer's LoRA that differs from diffusers' only in keys.

    An alpha that equals its layer's rank has None for a name. The result is None if any tensor is fused, swapped,
    scaled or no matrix of a layer, or if the keys fit several models that would give them different names.
    """
    with suppress(RefusalError):
        model = base_models.of_class(class_name) if class_name else None
        lora = read([SavedFile("", tensors, metadata=header)], model=model)
        if lora.components != ["transformer"] or base_models.is_for_another(lora, class_name):
            return None
        names: dict[str, Name | None] = {}
        for (component, module), layer in lora.layers.items():
            if layer.scale != 1:
                return None
            names |= dict.fromkeys(key for key in layer.keys if key.endswith(f".{ALPHA}"))
            for part, matrix in ((A, layer.down), (B, layer.up)):
                if not (key := next((key for key in layer.keys if tensors[key] is matrix), None)):
                    return None
                names[key] = Name(component, module, part)
        return (names, lora.hints) if names.keys() == tensors.keys() else None
    return None


class _Reader:
    """A reader that collects the keys of each file by layer, and then builds the `Lora`."""

    def __init__(self, alpha: float | None, run: RunAlphas) -> None:
        self.alpha, self.run = alpha, run
        self.metadata: dict[str, str] = {}
        self.parts: dict[Stem, _Parts] = {}
        self.strays: dict[str, str] = {}
        self.frozen: list[str] = []
        self.hints: set[KnownModel] = set()
        self.scales: dict[tuple[str, str], Scales] = {}
        self.guesses: dict[str, int] = defaultdict(int)  # This counts the layers of each assumption on alpha.
        self.uses_given_alpha = self.lacks_alpha = False
        self.open_ranks: set[int] = set()  # The layers of these ranks have a scale that the logs leave open.

    def collect(self, file: SavedFile) -> None:
        """Sort each key of a file into a layer's parts, the frozen model's keys or the strays."""
        is_adapter = not file.component and peft_keys.is_own_file(file.name, file.tensors)
        found = stems.of_other_model(file.tensors, file.settings.get("task_type")) if is_adapter else {}
        found = found or stems.parse_all(file.tensors, file.component) or stems.of_other_model(file.tensors, None)
        self.metadata |= file.metadata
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

    def finish(self, model: BaseModel) -> Lora:
        """Return the `Lora` that the collected keys make up."""
        outputs, layers_per_block = self._original_unet_widths(), model.layers_per_block
        assumed = ""
        if outputs and layers_per_block is None:
            layers_per_block, assumed = base_models.layers_per_block(
                outputs, lambda size: [next(iter(paths.original_unet(size).members(path)), None) for path in outputs]
            )
        translation = self._translation(model, layers_per_block or 2)
        self.hints.update(translation.models if translation else ())
        layers = self._build_layers(layers_per_block or 2, translation)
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
            self.lacks_alpha,
            frozenset(self.open_ranks),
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

    def _translation(self, model: BaseModel, layers_per_block: int) -> Translation | None:
        """Return how the transformer's paths become diffusers', or None if there is none or they already are."""
        foreign = [stem.path for stem in self.parts if stem.component == ORIGINAL]
        plain = [stem.path for stem in self.parts if stem.component == "transformer"]
        has_unet = any(stem.component == "unet" for stem in self.parts)
        if has_unet or any(map(paths.original_unet(layers_per_block).members, foreign)):
            return None
        if not foreign and (not plain or catalog.with_layers(plain) or not originals.are_of_one_transformer(plain)):
            return None
        shapes = {}
        for stem, parts in self.parts.items():
            if stem.component in (ORIGINAL, "transformer"):
                with suppress(MisfitError):
                    shapes[stem.path] = _layer(parts).shape
        has_encoders = any(keys.is_text_encoder(stem.component) for stem in self.parts)
        stated = None if model.is_guess else model.name
        return originals.translate(shapes, model.choices, stated, known_models.of_header(self.metadata), has_encoders)

    def _build_layers(self, layers_per_block: int, translation: Translation | None) -> dict[Site, Layer]:
        """Return every layer by its site. The keys of a layer that can't be built are added to `strays`."""
        layers: dict[Site, Layer] = {}
        for stem, parts in self.parts.items():
            try:
                placed = self._placed(stem, parts, layers_per_block, translation)
            except MisfitError as error:
                self.strays |= dict.fromkeys(parts.keys, f"is in a layer that {error}")
                continue
            if placed.keys() & layers.keys():
                raise _conflict(parts.keys[0])
            layers |= placed
        return layers

    def _placed(
        self, stem: Stem, parts: _Parts, layers_per_block: int, translation: Translation | None
    ) -> dict[Site, Layer]:
        """Return the diffusers layers that one saved layer stands for, by their sites and with their scale."""
        layer = _layer(parts)
        if translation and stem.component in (ORIGINAL, "transformer"):
            pieces = translation.split(stem.path, layer)
            scale = self._scale(Stem("transformer", _dotted(parts)), parts, layer.rank)
            return {("transformer", module): replace(piece, scale=scale) for module, piece in pieces.items()}
        if stem.component != ORIGINAL:
            return {(stem.component, stem.path): replace(layer, scale=self._scale(stem, parts, layer.rank))}
        if not (members := paths.original_unet(layers_per_block).members(stem.path)):
            raise MisfitError("has a name that no UNet has")
        scale = self._scale(Stem("unet", _dotted(parts)), parts, layer.rank)
        return {("unet", members[0]): replace(layer, scale=scale)}

    def _scale(self, stem: Stem, parts: _Parts, rank: int) -> float:
        """Return a layer's scale: by its alpha key, PEFT's settings, the record, the given alpha, the logs, or 1."""
        file = parts.file
        if (file.name, stem.component) not in self.scales:
            settings = peft_settings.of_component(file.settings, stem.component)
            origin = file.origin if settings else "the hook's record"
            settings = settings or ({} if self.run.of(stem.component) else self.run.settings)
            if stem.component == stems.OTHER:  # GPT-2 has it, and it goes only to PEFT, which knows it.
                settings = {**settings, "fan_in_fan_out": False}
            self.scales[file.name, stem.component] = Scales(settings, origin)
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
        if recorded := self.run.of(stem.component):
            return recorded / rank
        self.lacks_alpha = True
        if self.alpha is not None:
            self.uses_given_alpha = True
            self.guesses[f"{{}} had alpha {self.alpha:g} in training, as --lora-alpha says."] += 1
            return self.alpha / rank
        logged, is_stabilized = self.run.logged, self.run.is_stabilized
        if (is_stabilized is None and rank > 1) or (is_stabilized and not logged):
            self.open_ranks.add(rank)
        if not logged:
            self.guesses["{} had alpha = rank in training, which no file records (else give --lora-alpha)."] += 1
            return 1.0
        kind = "rsLoRA" if is_stabilized else "no rsLoRA"
        assumed = f"{{}} had alpha {logged:g} in training, as the tracker's logs say, in every layer and with {kind}"
        self.guesses[f"{assumed} (else give --lora-alpha)."] += 1
        return logged / (math.sqrt(rank) if is_stabilized else rank)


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
    key = parts.keys[0]
    return (stems.layer_text(key) or key).removeprefix(peft_keys.PREFIX).removeprefix("transformer.")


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
