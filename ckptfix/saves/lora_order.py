"""Whose LoRA a set of keys is, and the orders that its optimizer may have."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ckptfix.core.checkpoint import Certainty, Name, Optimizer, OptimizerKind
from ckptfix.core.target import Libraries, Target
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count
from ckptfix.models import architectures
from ckptfix.models.architectures import CLIP_LORA, Architecture
from ckptfix.models.lora import keys
from ckptfix.models.lora.keys import Dialect, Key
from ckptfix.models.optimizers import unordered
from ckptfix.models.optimizers.decide import Candidate, Identity, identify
from ckptfix.saves.accelerate_state import SavedOptimizer
from ckptfix.saves.lora_files import SavedLora
from ckptfix.targets import choice
from ckptfix.targets import diffusers_scripts as stock

OTHER = "LoRA of an unknown model"
_MAIN = {
    stock.SD: ("unet", architectures.UNET),
    stock.SDXL: ("unet", architectures.UNET),
    stock.FLUX: ("transformer", architectures.FLUX),
    stock.SD3: ("transformer", architectures.SD3),
    stock.PIXART: ("transformer", architectures.PIXART),
}
_BY_CLASS = {"FluxTransformer2DModel": stock.FLUX, "SD3Transformer2DModel": stock.SD3}
_OWN_PAIR = {"q_proj": "to_q", "k_proj": "to_k", "v_proj": "to_v", "out_proj": "to_out"}


@dataclass(frozen=True)
class AdaptedModel:
    family: str
    is_certain: bool = True  # If not, another model with the same layer names may have another order.

    def order(self, names: Iterable[Name], libraries: Libraries | None = None) -> tuple[Name, ...] | None:
        """That of these libraries, or the oldest. None for a model that is not known."""
        if self.family not in _MAIN:
            return None
        component, main = _MAIN[self.family]
        is_flux_before = libraries is None or not libraries.at_least("diffusers", 0, 35)
        parts: dict[str, Architecture | None] = {
            component: main.old if self.family == stock.FLUX and is_flux_before else main
        }
        clip = CLIP_LORA.old if libraries is None and component == "unet" else CLIP_LORA
        sortable = _among_surplus(list(names))
        order = architectures.order(sortable, parts | {"text_encoder": clip, "text_encoder_2": clip})
        return order and tuple(sortable[name] for name in order)


def _among_surplus(names: Sequence[Name]) -> dict[Name, Name]:
    """Where a projection has surplus pairs, its own pair has a place among them."""
    crowded = {(name.component, name.module.rpartition(".")[0]) for name in names if keys.is_surplus(name)}

    def place(name: Name) -> Name:
        own = _OWN_PAIR.get(name.module.rpartition(".")[2]) if name.layer in crowded else None
        return Name(name.component, f"{name.module}.{own}", name.part) if own else name

    return {place(name): name for name in names}


def recognise(names: Mapping[Name, Tensor], target: Target) -> AdaptedModel:
    """Many transformers share their layer names, so only a sure sign, or the user's word, makes one known."""
    modules = {name.module for name in names if not keys.is_text_encoder(name.component)}
    if any(name.component == "unet" for name in names):
        # SDXL has two text encoders, and no attention in its first block. Nor has DeepFloyd, which SD's script trains.
        is_sd = any(module.startswith("down_blocks.0.attentions") or "add_k_proj" in module for module in modules)
        has_second = any(name.component == "text_encoder_2" for name in names)
        model = AdaptedModel(stock.SD if is_sd and not has_second else stock.SDXL)
    elif target.transformer and not target.layout:
        model = AdaptedModel(_BY_CLASS.get(target.transformer, OTHER))
    elif (script := choice.named(target)) and script.family in _BY_CLASS.values():
        model = (
            AdaptedModel(script.family) if _sign(modules) in (OTHER, script.family) else AdaptedModel(_sign(modules))
        )
    else:
        model = AdaptedModel(_sign(modules), is_certain=_has_sizes_of_flux(names))
    return model if model.order(names) and target.layout != "lora" else AdaptedModel(OTHER)


def _has_sizes_of_flux(tensors: Mapping[Name, Tensor]) -> bool:
    """FLUX.1 is 3072 wide, with 19 double and 38 single blocks. HunyuanVideo is as wide, and has 20 and 40."""
    depths: dict[str, int] = {}
    for name in tensors:
        if match := re.match(r"((?:single_)?transformer_blocks)\.([0-9]{1,9})\.", name.module):
            depths[match[1]] = max(depths.get(match[1], 0), int(match[2]) + 1)
    widths = {
        tensor.shape[1:] for name, tensor in tensors.items() if name.part == keys.A and name.module.endswith(".to_q")
    }
    return depths == {"transformer_blocks": 19, "single_transformer_blocks": 38} and widths == {(3072,)}


def _sign(modules: set[str]) -> str:
    if any(module.startswith("single_transformer_blocks.") for module in modules):
        return stock.FLUX
    # SD3's last block has no output for the text.
    blocks = {module.rpartition(".")[0] for module in modules if module.endswith(".attn.add_q_proj")}
    with_output = sum(f"{block}.to_add_out" in modules for block in blocks)
    return stock.SD3 if with_output and with_output == len(blocks) - 1 else OTHER


def predates_peft(key: Key) -> bool:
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
    """Find the owner of each slot. Unless the script is known, an order that no release had is the script's own."""
    tensors, slots = lora.tensors, saved.slots
    use_numbers &= saved.kind is not OptimizerKind.OTHER
    today = model.order(tensors, Libraries({}))
    if len(slots) != len(tensors) and knows_script:
        evidence = f"it has {count(len(slots), 'slot')} for {count(len(tensors), 'weight')}"
        return saved.named(Identity(Certainty.UNKNOWN, evidence))
    if today and len(slots) == len(tensors):
        releases = today, model.order(tensors) or today, model.order(tensors, libraries) or today
        identity = identify(slots, tensors, list(_candidates(saved, lora, *releases)), use_numbers=use_numbers)
        if identity.order in releases or (knows_script and saved.kind is not OptimizerKind.OTHER):
            return saved.named(identity)
    # The optimizer may also train what the file holds beside the LoRA.
    every = {weight.name or Name("", weight.key, ""): weight.tensor for weight in lora.weights}
    reason = "it is in an order of the script's own" if today else "ckptfix doesn't know this model's order"
    return saved.named(unordered_identity(saved, every, use_numbers, reason))


def unordered_identity(
    saved: SavedOptimizer,
    tensors: Mapping[Name, Tensor],
    use_numbers: bool,
    reason: str = "ckptfix doesn't know this model's order",
) -> Identity:
    if saved.kind is OptimizerKind.OTHER:
        return Identity(Certainty.UNCHECKED, "ckptfix doesn't know this kind of optimizer")
    return unordered.check(saved.slots, tensors, reason, use_numbers=use_numbers)


def _candidates(
    saved: SavedOptimizer, lora: SavedLora, today: tuple[Name, ...], old: tuple[Name, ...], wanted: tuple[Name, ...]
) -> Iterator[Candidate]:
    parsed = list(lora.keys.values())
    recorded = (keys.parse(text, today[0].component) for text in saved.recorded_names)
    yield Candidate(tuple(key.name for key in recorded if key), "the names that it records")
    if lora.keeps_order and list(lora.keys) != sorted(lora.keys):  # Sorted keys have been through safetensors.
        yield Candidate(tuple(lora.tensors), "the order of the keys in the weights file")
    if any(key.is_surplus for key in parsed):
        yield Candidate(today, "the release that spelled keys this way")
    elif any(map(predates_peft, parsed)):
        yield Candidate(old, "the release that spelled keys this way")
    # Current keys date nothing: a week of 0.25.0.dev0 wrote them with the old order, and people rename keys by hand.
    # Nor does Flux's header, which came a release before its new order, and which other trainers never write.
    is_dated = today[0].component == "unet" and any(key.name.part == keys.MAGNITUDE for key in parsed)
    yield Candidate(wanted, "DoRA, which came after the last change of order" if is_dated else None)
    yield from map(Candidate, (today, old))
