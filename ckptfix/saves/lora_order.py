"""Recognise which model a LoRA is for, and find the parameter orders that its optimizer may have."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from ckptfix.core.checkpoint import Basis, Certainty, Name, Optimizer, OptimizerKind
from ckptfix.core.target import Libraries, Target
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count
from ckptfix.models import architectures, catalog, families, recognition
from ckptfix.models.architectures import Architecture
from ckptfix.models.catalog import ModelClass
from ckptfix.models.families import Family
from ckptfix.models.lora import keys, paths
from ckptfix.models.lora.keys import Dialect, Key
from ckptfix.models.optimizers import unordered
from ckptfix.models.optimizers.decide import Candidate, SlotOrder, identify
from ckptfix.saves.accelerate_state import SavedOptimizer
from ckptfix.saves.lora_files import SavedLora
from ckptfix.targets import choice, newer_models
from ckptfix.targets import diffusers_scripts as stock

OTHER = "LoRA of an unknown model"
UNNAMED = "transformer LoRA"  # Its layers fit several known models.
_UNETS = {Family.SD: stock.SD, Family.SDXL: stock.SDXL}
_PAIR_OF_PROJECTION = {"q_proj": "to_q", "k_proj": "to_k", "v_proj": "to_v", "out_proj": "to_out"}
_CLIP_ATTENTION = "encoder.layers.#.self_attn"


@dataclass(frozen=True)
class AdaptedModel:
    """The model that a LoRA was trained on."""

    family: str
    classes: Sequence[ModelClass] = ()  # Its denoiser may be of these classes, and is taken to be of the first.
    is_certain: bool = True  # If not, another model with the same layer names may have another order.
    look_alikes: Sequence[str] = ()  # Nothing names the model, and these others have its sizes and its order.

    def order(self, names: Iterable[Name], libraries: Libraries | None = None) -> tuple[Name, ...] | None:
        """Return the names in the model's parameter order under these libraries, or by default the oldest.

        The result is None for a model that is not known.
        """
        if self.classes:
            architecture = self.classes[0].architecture.under(libraries or Libraries({"diffusers": "0"}))
            denoiser = {"unet" if self.classes[0].kind == "unet" else "transformer": architecture}
        elif self.family in _UNETS.values():
            denoiser = {"unet": catalog.unet()}
        else:
            return None
        clip = _clip_with_lora(is_before_peft=libraries is None and not self.classes)
        sortable = _by_sortable_name(list(names))
        order = architectures.order(sortable, {**denoiser, "text_encoder": clip, "text_encoder_2": clip})
        return order and tuple(sortable[name] for name in order)

    def orders(self, names: Collection[Name]) -> list[tuple[Name, ...]]:
        """Return each order that the names have had in some release, the newest first and the oldest last.

        If several classes are as likely, the orders of the others come between those.
        """
        eras = self.classes[0].architecture.eras[:-1] if self.classes else []
        orders = [self.order(names, libraries) for libraries in eras or [Libraries({})]]
        orders += [rival.order(names, Libraries({})) for rival in self._rivals(names)]
        return list(filter(None, [*orders, self.order(names)]))

    def having(self, order: Sequence[Name]) -> "AdaptedModel":
        """Of several likely classes, return the one that has this order today, or else the model as it is."""
        return next((rival for rival in self._rivals(order) if rival.order(order, Libraries({})) == order), self)

    def _rivals(self, names: Collection[Name]) -> list["AdaptedModel"]:
        """Return a model for each order that the likely classes have, unless one class is far likelier."""
        layers = {name.module for name in names if name.component == "transformer"}
        groups = recognition.by_order(self.classes, layers) if self.family == UNNAMED else []
        return [replace(self, classes=group) for group in groups]


def of_class(known: ModelClass) -> AdaptedModel:
    return AdaptedModel(stock.lora_family(known.name), (known,))


@cache
def _clip_with_lora(*, is_before_peft: bool) -> Architecture:
    """Return CLIP's architecture with the orders that the LoRA scripts made by hand.

    Those of April and May 2023 put four pairs on each projection. From 0.17.1 until PEFT came in, they listed the
    projections in an order of their own.
    """
    children = {
        f"{_CLIP_ATTENTION}.{layer}": [" ".join(_PAIR_OF_PROJECTION.values()), "weight"]
        for layer in _PAIR_OF_PROJECTION
    }
    if is_before_peft:
        children[_CLIP_ATTENTION] = [" ".join(_PAIR_OF_PROJECTION)]
    return Architecture({**catalog.clip().children, **children})


def _by_sortable_name(names: Sequence[Name]) -> dict[Name, Name]:
    """Map a sortable name to each name. If a projection has surplus pairs, its real pair sorts among them."""
    layers_with_surplus = {(name.component, name.module.rpartition(".")[0]) for name in names if keys.is_surplus(name)}

    def sortable_name(name: Name) -> Name:
        pair_name = (
            _PAIR_OF_PROJECTION.get(name.module.rpartition(".")[2]) if name.layer in layers_with_surplus else None
        )
        return Name(name.component, f"{name.module}.{pair_name}", name.part) if pair_name else name

    return {sortable_name(name): name for name in names}


def recognise(lora: SavedLora, target: Target) -> AdaptedModel:
    """Return the model that this LoRA is for.

    Many transformers share their layer names, so one counts as certain only by its sizes, or if the user names it.
    """
    tensors = lora.tensors
    shapes = _weight_shapes(tensors)
    components = {name.component for name in tensors}
    if "unet" in components and (others := catalog.other_unets(shapes)):
        model = AdaptedModel(OTHER) if others[1:] else of_class(others[0])
    elif "unet" in components:
        widths = {module: shape[1] if len(shape) > 1 else None for module, shape in shapes.items()}
        model = AdaptedModel(_UNETS[families.likeliest_unet(widths, components)])
    else:
        model = _transformer(lora, shapes, target)
    return model if target.layout != "lora" and model.order(tensors, Libraries({})) else AdaptedModel(OTHER)


def _transformer(lora: SavedLora, shapes: Mapping[str, tuple[int, ...]], target: Target) -> AdaptedModel:
    """Return the transformer that the target names, or else the one that `recognition` finds."""
    if target.transformer and not target.layout:
        stated = newer_models.transformer_class(target)
        return of_class(stated) if stated else AdaptedModel(OTHER)
    script = choice.named(target)
    has_encoders = any(
        keys.is_text_encoder(name.component) and paths.is_in_encoder(name.module) for name in lora.tensors
    )
    clues = recognition.Clues(script.transformer if script else None, lora.header, lora.spelled_for, has_encoders)
    found = recognition.transformer(shapes, clues)
    if not found.classes:
        return AdaptedModel(OTHER)
    family = stock.lora_family(found.classes[0].name) if found.is_named else UNNAMED
    look_alikes = [known.title for known in found.classes[1:] if known.has_sizes(shapes)]
    return AdaptedModel(family, found.classes, found.is_certain, look_alikes)


def _weight_shapes(tensors: Mapping[Name, Tensor]) -> dict[str, tuple[int, ...]]:
    """Return the shape of the weight of each adapted layer of the denoiser. It is empty if A or B doesn't show it."""
    shapes = {}
    for name in (name for name in tensors if name.part in keys.PARTS and not keys.is_text_encoder(name.component)):
        down, up = tensors.get(name.sibling(keys.A)), tensors.get(name.sibling(keys.B))
        shapes[name.module] = up.shape[:1] + down.shape[1:] if down and up else ()
    return shapes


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
    releases = model.orders(tensors)
    if len(slots) != len(tensors) and knows_script:
        evidence = f"it has {count(len(slots), 'slot')} for {count(len(tensors), 'weight')}"
        return saved.named(SlotOrder(Certainty.UNKNOWN, evidence))
    if releases and len(slots) == len(tensors):
        candidates = _candidates(saved, lora, releases, model.order(tensors, libraries) or releases[0])
        identity = identify(slots, tensors, list(candidates), use_numbers=use_numbers)
        if identity.order in releases or (knows_script and saved.kind is not OptimizerKind.OTHER):
            return saved.named(identity)
    # The optimizer may also train what the file holds beside the LoRA.
    all_tensors = {weight.name or Name("", weight.key, ""): weight.tensor for weight in lora.weights}
    reason = (
        "it is in no release's order, and may be in the script's own; if a stock script resumes it, give that command"
        if releases
        else "ckptfix doesn't know this model's order"
    )
    found = unordered_identity(saved, all_tensors, use_numbers, reason)
    is_own = releases and saved.kind is not OptimizerKind.OTHER and found.certainty is Certainty.UNCHECKED
    return saved.named(replace(found, basis=Basis.OWN_ORDER) if is_own else found)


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
    releases: Sequence[tuple[Name, ...]],
    installed: tuple[Name, ...],
) -> Iterator[Candidate]:
    """Yield each parameter order that the optimizer may have, with the evidence for it if there is any."""
    parsed, newest, oldest = list(lora.keys.values()), releases[0], releases[-1]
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
    yield from map(Candidate, releases)
