"""Read runs whose hooks call PEFT's `save_pretrained` and `load_adapter`, as PixArt's LoRA script and LCM's do."""

from collections.abc import Mapping
from dataclasses import replace

from ckptfix.core.checkpoint import Certainty, Optimizer, OptimizerKind, State, Weight
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Loader, Method, Resume, Target, WantedWeight
from ckptfix.core.tensor import Tensor
from ckptfix.models import catalog, families
from ckptfix.models.lora import peft_keys, peft_losses
from ckptfix.models.optimizers import unordered
from ckptfix.models.optimizers.decide import SlotOrder
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import lora_adapters, lora_order, model_files, script_flags, siblings
from ckptfix.saves.folder import Folder
from ckptfix.saves.lora_files import SavedLora
from ckptfix.saves.lora_order import OTHER, AdaptedModel
from ckptfix.saves.peft_files import CONFIG, FILES, is_frozen, reception, settings_of, weights_of
from ckptfix.targets import choice
from ckptfix.targets import diffusers_scripts as stock
from ckptfix.trainers.diffusers import lora
from ckptfix.trainers.interface import Trainer

SCRIPTS = (*stock.PEFT, choice.generic("peft"))


def read(folder: Folder, target: Target) -> Resume | None:
    """Read a checkpoint that holds a PEFT adapter, or return None if the folder is of another kind."""
    present = [name for name in FILES if name in folder.files]
    if (not present and CONFIG not in folder.files) or model_files.are_all_it_loads(folder, target):
        return None
    config = (folder.use_json(CONFIG) if CONFIG in folder.files else None) or {}
    is_lora = config.get("peft_type", "LORA") == "LORA" and not config.get("use_bdlora")
    if not is_lora and folder.names(model_files.BY_ACCELERATE):
        return None  # No hook took the model from accelerate, which will load it whole.
    file = (present or FILES)[0]
    if _may_resume_without(folder, target, file):
        return None
    tensors = folder.use(file, model_files.tensors_of) or {}
    wanted = peft_keys.loaded_keys(tensors)
    weights = weights_of(file, tensors, wanted, config)
    if not is_lora:
        return _of_other_method(folder, target, config, file, weights)
    saved = SavedLora(weights, {}, settings_of(config or _config_before(folder, file, tensors)), keeps_order=False)

    mapping = config.get("auto_mapping")
    class_name = str(mapping.get("base_model_class")) if isinstance(mapping, dict) else ""
    is_pixart = families.is_pixart(class_name, (name.module for name in saved.tensors))
    is_pixart &= target.layout != "peft"
    model = lora_order.of_class(catalog.classes()["PixArtTransformer2DModel"]) if is_pixart else AdaptedModel(OTHER)
    model = model if model.order(saved.tensors) else AdaptedModel(OTHER)

    trained = replace(saved, weights=tuple(w for w in weights if not (w.name and is_frozen(w.name, config))))

    def name(optimizer: state.SavedOptimizer) -> Optimizer:
        if len(optimizer.slots) > len(weights):  # LCM's scripts give the optimizer the frozen parameters too.
            return optimizer.named(lora_order.unordered_identity(optimizer, saved.tensors, folder.reads_values))
        optimized = saved if len(optimizer.slots) == len(weights) else trained
        return lora_order.with_names(optimizer, optimized, model, target.libraries, folder.reads_values)

    checkpoint = lora.saved(folder, saved, model, target, name)
    checkpoint = replace(checkpoint, settings={CONFIG: config} if config else {})
    optimized = (
        saved if any(len(optimizer.names) >= len(weights) for optimizer in checkpoint.optimizers.values()) else trained
    )
    order = model.order(optimized.tensors, target.libraries) or tuple(optimized.tensors)
    chosen = choice.choose(SCRIPTS, lora.clues(checkpoint, saved, model.family), target)
    chosen, target = lora_adapters.with_passed_flags(chosen, target)
    loader = Loader(
        choice=chosen,
        gate=state.OPTIMIZER,
        method=Method.PEFT,
        weights={weight.name: WantedWeight(file, wanted[weight.key]) for weight in weights if weight.name},
        trained=frozenset(order),
        reception={weight: reception(weight.key) for weight in weights if weight.key != wanted[weight.key]},
        required=frozenset([file, CONFIG]),
        unread=frozenset([CONFIG]),  # The model already has its adapter, so the config is not read.
        adapters=lora_adapters.wanted(checkpoint.adapter, chosen, target) if checkpoint.adapter else {},
        optimizers=(script_flags.wanted_optimizer(checkpoint, order, chosen, target),) if order else (),
        precision=script_flags.precision(checkpoint, target),
        counts_steps=True,
        scaler_file=state.SCALER,
        random_state_file=state.RANDOM_STATE,
        assumptions=tuple(script_flags.assumptions(checkpoint, chosen, target, f"{file} with PEFT")),
        sources=dict.fromkeys((Fact.KEYS, Fact.WRAPPERS), Source.USER) if choice.named(target) else {},
    )
    return Resume(checkpoint, target, loader, folder.reads_values)


def _may_resume_without(folder: Folder, target: Target, file: str) -> bool:
    """Return whether PEFT's file is unreadable, accelerate's holds the LoRA, and nothing tells which one is loaded."""
    if target.layout or target.setup or target.script_text or choice.named(target):
        return False
    return model_files.hold_lora(folder) and bool(folder.peek(file).damage)


def _config_before(folder: Folder, file: str, tensors: Mapping[str, Tensor]) -> State:
    """Return the adapter's config from the save before this one, if that has the same layers. It tells the alpha."""
    before = siblings.previous_of(folder.path)
    shapes = {key: tensor.shape for key, tensor in before.tensors_in(file).items()} if before else None
    if before is None or shapes != {key: tensor.shape for key, tensor in tensors.items()}:
        return {}
    return Folder(before.path, {CONFIG: before.path / CONFIG}, reads_values=False).use_json(CONFIG) or {}


def _of_other_method(folder: Folder, target: Target, config: State, file: str, weights: tuple[Weight, ...]) -> Resume:
    """Read an adapter that is no plain LoRA. Its keys and its optimizer's order are left as they are."""
    tensors = {weight.name: weight.tensor for weight in weights if weight.name}
    reason = "ckptfix doesn't know this kind of adapter"

    def name(optimizer: state.SavedOptimizer) -> Optimizer:
        has_more = bool(state.loose_tensors(folder)) or len(folder.names(r".*\.safetensors")) > 1
        is_comparable = optimizer.kind is not OptimizerKind.OTHER and peft_losses.keeps_shapes(config, weights)
        if has_more or not (tensors and is_comparable):
            return optimizer.named(SlotOrder(Certainty.UNCHECKED, reason))
        return optimizer.named(unordered.check(optimizer.slots, tensors, reason, use_numbers=False))

    checkpoint = state.read(folder, f"PEFT {config.get('peft_type')} adapter", weights, name)
    checkpoint = replace(checkpoint, settings={CONFIG: config})
    chosen = choice.choose(SCRIPTS[-1:], choice.Clues(checkpoint.kind), target)
    loader = Loader(
        choice=chosen,
        gate=state.OPTIMIZER,
        method=Method.PEFT,
        weights={weight.name: WantedWeight(file, weight.key) for weight in weights if weight.name},
        trained=frozenset(name for name, tensor in tensors.items() if tensor.dtype.is_float),
        required=frozenset([file, CONFIG]),
        unread=frozenset([CONFIG]),
        optimizers=(script_flags.wanted_optimizer(checkpoint, (), chosen, target),) if weights else (),
        precision=script_flags.precision(checkpoint, target),
        scaler_file=state.SCALER,
        random_state_file=state.RANDOM_STATE,
        assumptions=tuple(script_flags.assumptions(checkpoint, chosen, target, f"{file} with PEFT")),
    )
    return Resume(checkpoint, target, loader, folder.reads_values)


TRAINER = Trainer("PEFT adapters", SCRIPTS, read, can_set=True)
