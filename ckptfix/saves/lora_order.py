"""Recognise which model a LoRA is for, and find the parameter orders that its optimizer may have."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ckptfix.core.checkpoint import Certainty, Name, Optimizer, OptimizerKind
from ckptfix.core.target import Libraries, Target
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count
from ckptfix.models import architectures, families
from ckptfix.models.architectures import CLIP_LORA, Architecture
from ckptfix.models.families import Family
from ckptfix.models.lora import keys
from ckptfix.models.lora.keys import Dialect, Key
from ckptfix.models.optimizers import unordered
from ckptfix.models.optimizers.decide import Candidate, SlotOrder, identify
from ckptfix.saves.accelerate_state import SavedOptimizer
from ckptfix.saves.lora_files import SavedLora
from ckptfix.targets import choice
from ckptfix.targets import diffusers_scripts as stock

OTHER = "LoRA of an unknown model"
_DENOISERS = {
    stock.SD: ("unet", architectures.UNET),
    stock.SDXL: ("unet", architectures.UNET),
    stock.FLUX: ("transformer", architectures.FLUX),
    stock.SD3: ("transformer", architectures.SD3),
    stock.PIXART: ("transformer", architectures.PIXART),
}
_RUNS = {Family.SD: stock.SD, Family.SDXL: stock.SDXL, Family.FLUX: stock.FLUX, Family.SD3: stock.SD3, None: OTHER}
_PAIR_OF_PROJECTION = {"q_proj": "to_q", "k_proj": "to_k", "v_proj": "to_v", "out_proj": "to_out"}


@dataclass(frozen=True)
class AdaptedModel:
    """The family of the model that a LoRA was trained on."""

    family: str
    is_certain: bool = True  # If not, another model with the same layer names may have another order.

    def order(self, names: Iterable[Name], libraries: Libraries | None = None) -> tuple[Name, ...] | None:
        """Return the names in the model's parameter order under these libraries, or by default the oldest.

        The result is None for a model that is not known.
        """
        if self.family not in _DENOISERS:
            return None
        component, main = _DENOISERS[self.family]
        has_old_flux_order = libraries is None or not libraries.at_least("diffusers", 0, 35)
        parts: dict[str, Architecture | None] = {
            component: main.old if self.family == stock.FLUX and has_old_flux_order else main
        }
        clip = CLIP_LORA.old if libraries is None and component == "unet" else CLIP_LORA
        sortable = _by_sortable_name(list(names))
        order = architectures.order(sortable, parts | {"text_encoder": clip, "text_encoder_2": clip})
        return order and tuple(sortable[name] for name in order)


def _by_sortable_name(names: Sequence[Name]) -> dict[Name, Name]:
    """Map a sortable name to each name. If a projection has surplus pairs, its real pair sorts among them."""
    layers_with_surplus = {(name.component, name.module.rpartition(".")[0]) for name in names if keys.is_surplus(name)}

    def sortable_name(name: Name) -> Name:
        pair_name = (
            _PAIR_OF_PROJECTION.get(name.module.rpartition(".")[2]) if name.layer in layers_with_surplus else None
        )
        return Name(name.component, f"{name.module}.{pair_name}", name.part) if pair_name else name

    return {sortable_name(name): name for name in names}


def recognise(names: Mapping[Name, Tensor], target: Target) -> AdaptedModel:
    """Return the model that these LoRA tensors are for.

    Many transformers share their layer names, so one counts as known only by a sure sign, or if the user names it.
    """
    widths = _input_widths(names)
    by_layers = _RUNS[families.of_transformer(widths)]
    if "unet" in (components := {name.component for name in names}):
        model = AdaptedModel(_RUNS[families.likeliest_unet(widths, components)])
    elif target.transformer and not target.layout:
        model = AdaptedModel(_RUNS[families.of_class(target.transformer)])
    elif (script := choice.named(target)) and script.family in (stock.FLUX, stock.SD3):
        model = AdaptedModel(script.family if by_layers == OTHER else by_layers)
    else:
        model = AdaptedModel(by_layers, is_certain=families.has_sizes_of_flux(widths))
    return model if model.order(names) and target.layout != "lora" else AdaptedModel(OTHER)


def _input_widths(tensors: Mapping[Name, Tensor]) -> dict[str, int | None]:
    """Return the input width of each adapted layer of the denoiser, or None where its matrix A doesn't show it."""
    downs = {
        name.module: tensors.get(name.sibling(keys.A)) for name in tensors if not keys.is_text_encoder(name.component)
    }
    return {module: down.shape[1] if down and len(down.shape) > 1 else None for module, down in downs.items()}


def predates_peft(key: Key) -> bool:
    """Return whether the key is spelled as diffusers did before it used PEFT."""
    old_dialects = (Dialect.PROCESSOR, Dialect.PROCESSOR_PER_PROJECTION, Dialect.LORA_LAYER)
    return key.dialect in old_dialects or key.prefix == "unet.unet."


def with_names(
    saved: SavedOptimizer,
    lora: SavedLora,
    model: AdaptedModel,
    libraries: Libraries,
    use_numbers: bool,
    knows_script: bool = False,
) -> Optimizer:
    """Return the optimizer with each slot assigned to a weight of the LoRA, where that can be worked out.

    Unless the script is known, an order that no release had is taken to be the script's own.
    """
    tensors, slots = lora.tensors, saved.slots
    use_numbers &= saved.kind is not OptimizerKind.OTHER
    newest = model.order(tensors, Libraries({}))
    if len(slots) != len(tensors) and knows_script:
        evidence = f"it has {count(len(slots), 'slot')} for {count(len(tensors), 'weight')}"
        return saved.named(SlotOrder(Certainty.UNKNOWN, evidence))
    if newest and len(slots) == len(tensors):
        releases = newest, model.order(tensors) or newest, model.order(tensors, libraries) or newest
        identity = identify(slots, tensors, list(_candidates(saved, lora, *releases)), use_numbers=use_numbers)
        if identity.order in releases or (knows_script and saved.kind is not OptimizerKind.OTHER):
            return saved.named(identity)
    # The optimizer may also train what the file holds beside the LoRA.
    all_tensors = {weight.name or Name("", weight.key, ""): weight.tensor for weight in lora.weights}
    reason = "it is in an order of the script's own" if newest else "ckptfix doesn't know this model's order"
    return saved.named(unordered_identity(saved, all_tensors, use_numbers, reason))


def unordered_identity(
    saved: SavedOptimizer,
    tensors: Mapping[Name, Tensor],
    use_numbers: bool,
    reason: str = "ckptfix doesn't know this model's order",
) -> SlotOrder:
    """Return the result of checking an optimizer's slots against tensors whose order is not known."""
    if saved.kind is OptimizerKind.OTHER:
        return SlotOrder(Certainty.UNCHECKED, "ckptfix doesn't know this kind of optimizer")
    return unordered.check(saved.slots, tensors, reason, use_numbers=use_numbers)


def _candidates(
    saved: SavedOptimizer,
    lora: SavedLora,
    newest: tuple[Name, ...],
    oldest: tuple[Name, ...],
    installed: tuple[Name, ...],
) -> Iterator[Candidate]:
    """Yield each parameter order that the optimizer may have, with the evidence for it if there is any."""
    parsed = list(lora.keys.values())
    recorded = (keys.parse(text, newest[0].component) for text in saved.recorded_names)
    yield Candidate(tuple(key.name for key in recorded if key), "the names that it records")
    if lora.keeps_order and list(lora.keys) != sorted(lora.keys):  # Sorted keys have been through safetensors.
        yield Candidate(tuple(lora.tensors), "the order of the keys in the weights file")
    if any(key.is_surplus for key in parsed):
        yield Candidate(newest, "the release that spelled keys this way")
    elif any(map(predates_peft, parsed)):
        yield Candidate(oldest, "the release that spelled keys this way")
    # Current keys don't show the release: a week of 0.25.0.dev0 wrote them with the old order, and people rename keys
    # by hand. Nor does Flux's header, which came a release before its new order, and which other trainers never write.
    is_dated = newest[0].component == "unet" and any(key.name.part == keys.MAGNITUDE for key in parsed)
    yield Candidate(installed, "DoRA, which came after the last change of order" if is_dated else None)
    yield from map(Candidate, (newest, oldest))
