"""LoRA and DoRA runs of the diffusers SD and SDXL scripts, from any release, as today's scripts load them."""

from collections.abc import Iterator, Mapping

from ckptfix.checkpoint import Adapter, Checkpoint, Name, Optimizer, OptimizerKind
from ckptfix.formats.dtypes import BFLOAT16
from ckptfix.formats.tensor import Tensor
from ckptfix.identity.decide import Candidate, identify
from ckptfix.layouts import accelerate_state as state
from ckptfix.layouts import lora_files, script_flags, unet_order, unet_scripts
from ckptfix.layouts.folder import Folder, step_in_name
from ckptfix.layouts.layout import Layout
from ckptfix.layouts.lora_files import SavedLora
from ckptfix.layouts.unet_scripts import CLIP_MODULES, SD, SDXL, UNET_MODULES, Choice, Clues
from ckptfix.lora import adapter, keys
from ckptfix.lora.keys import Dialect, Key
from ckptfix.target import Loader, Precision, Resume, Target, WantedAdapter, WantedOptimizer, WantedWeight
from ckptfix.wording import listed

# Other trainers and the PixArt script leave these beside a LoRA. `model_index.json` marks a whole pipeline.
_FOREIGN_FILES = r"model_index\.json|adapter_config\.json|train(er)?_state\.json|optimizer_\d+\.bin"


def read(folder: Folder, target: Target) -> Resume | None:
    lora = None if folder.names(_FOREIGN_FILES) else lora_files.find(folder)
    if lora is None:
        return None
    names = [key.name for key in lora.keys.values()]
    if lora.weights and not (any(name.component == "unet" for name in names) and all(map(unet_order.is_known, names))):
        return None
    tensors = {weight.name: weight.tensor for weight in lora.weights if weight.name}
    surplus = {key.name for key in lora.keys.values() if key.is_surplus}
    described = adapter.describe({name: t for name, t in tensors.items() if name not in surplus}, lora.alphas)
    checkpoint = Checkpoint(
        path=folder.path,
        kind=f"{_family(names)} {'DoRA' if described.is_dora else 'LoRA'}" if names else "no usable weights",
        step=step_in_name(folder.path),
        listing=frozenset(folder.files),
        weights=lora.weights,
        spare_weights=lora.spares,
        adapter=described if names else None,
        optimizers={
            file: _with_names(saved, lora, tensors, folder.reads_values)
            for file, saved in state.read_optimizers(folder).items()
        },
        schedulers=state.read_schedulers(folder),
        scalers=state.read_scalers(folder),
        random_states=state.read_random_states(folder),
        custom_objects=state.read_custom_objects(folder),
        files=folder.used,
    )
    return Resume(checkpoint, target, _loader(checkpoint, described, lora, target), folder.reads_values)


def _family(names: list[Name]) -> str:
    """SDXL has two text encoders, and no attention in its first block."""
    has_first_block = any(name.module.startswith("down_blocks.0.attentions") for name in names)
    return SD if has_first_block and all(name.component != "text_encoder_2" for name in names) else SDXL


def _encoders(family: str) -> list[str]:
    return ["text_encoder", "text_encoder_2"] if family == SDXL else ["text_encoder"]


def _predates_peft(key: Key) -> bool:
    old_dialects = (Dialect.PROCESSOR, Dialect.PROCESSOR_PER_PROJECTION, Dialect.LORA_LAYER)
    return key.dialect in old_dialects or key.prefix == "unet.unet."


def _with_names(
    saved: state.SavedOptimizer, lora: SavedLora, tensors: Mapping[Name, Tensor], use_numbers: bool
) -> Optimizer:
    candidates = list(_candidates(saved, lora))
    complete = [c for c in candidates if len(c.order) == len(tensors) and set(c.order) == tensors.keys()]
    return saved.named(identify(saved.slots, tensors, complete, use_numbers=use_numbers))


def _candidates(saved: state.SavedOptimizer, lora: SavedLora) -> Iterator[Candidate]:
    parsed = list(lora.keys.values())
    today, before_peft = unet_order.today(parsed), unet_order.before_peft(parsed)
    yield Candidate(
        tuple(key.name for key in map(keys.parse, saved.recorded_names) if key), "the names that it records"
    )
    as_saved = tuple(key.name for key in parsed)
    if lora.keeps_order and list(lora.keys) != sorted(lora.keys):  # Sorted keys have been through safetensors.
        yield Candidate(as_saved, "the order of the keys in the weights file")
    if any(key.dialect is Dialect.PROCESSOR_PER_PROJECTION for key in parsed):
        yield Candidate(today, "the release that spelled keys this way")
    elif any(map(_predates_peft, parsed)):
        yield Candidate(before_peft, "the release that spelled keys this way")
    # Current keys date nothing: a week of 0.25.0.dev0 wrote them with the old order, and people rename keys by hand.
    is_dora = any(key.name.part == keys.MAGNITUDE for key in parsed)
    yield Candidate(today, "DoRA, which came after the last change of order" if is_dora else None)
    yield Candidate(before_peft)


def _loader(checkpoint: Checkpoint, saved: Adapter, lora: SavedLora, target: Target) -> Loader:
    placed = [key for key in lora.keys.values() if not key.is_surplus]
    order = unet_order.today(placed)
    clues = _clues(checkpoint, saved, order, any(map(_predates_peft, placed)))
    choice = unet_scripts.choose(clues, target)
    precision, precision_reason = _precision(checkpoint, target)
    wanted = {
        name: WantedWeight(
            lora_files.WEIGHTS,
            keys.spell(name, text_model=lora_files.wants_text_model(name.component, target.libraries)),
        )
        for name in order
    }
    return Loader(
        script=choice.script,
        rivals=choice.rivals,
        is_custom=choice.is_custom,
        fits_stock_script=unet_scripts.fits_any(clues),
        gate=state.OPTIMIZER,
        opens=lora_files.opened_by_loader(checkpoint.listing),
        weights=wanted,
        reception={text: lora_files.reception(key, target.libraries) for text, key in lora.keys.items()},
        adapters=_adapters(saved, choice, target),
        optimizers=(_optimizer(checkpoint, order, choice, target),) if order else (),
        precision=precision,
        upcasts=target.command is None or target.command.flags.get("mixed_precision") == Precision.FP16.value,
        scaler_file=state.SCALER,
        random_state_file=state.RANDOM_STATE,
        assumptions=(*_assumptions(saved, choice, target), *precision_reason) if order else (),
    )


def _stock_modules(component: str) -> tuple[str, ...]:
    return CLIP_MODULES if keys.is_text_encoder(component) else UNET_MODULES


def _clues(checkpoint: Checkpoint, saved: Adapter, order: tuple[Name, ...], predates_peft: bool) -> Clues:
    optimizer = checkpoint.optimizers.get(state.OPTIMIZER)
    rates = checkpoint.schedulers.get(state.SCHEDULER, {}).get("base_lrs")
    used = {
        "train_text_encoder": len(saved.ranks) > 1,
        "use_dora": saved.is_dora,
        "optimizer": optimizer and optimizer.kind is OptimizerKind.PRODIGY,
        "another optimizer": optimizer and optimizer.kind is OptimizerKind.OTHER,
    }
    family = _family(list(order))
    return Clues(
        family=family,
        options=frozenset(option for option, is_used in used.items() if is_used),
        has_stock_adapter=len(frozenset[int]().union(*saved.ranks.values())) == 1
        and list(saved.ranks) in (["unet"], [*_encoders(family), "unet"])
        and all(set(saved.modules[component]) == set(_stock_modules(component)) for component in saved.ranks),
        components=len(saved.ranks),
        groups=len(optimizer.groups) if optimizer else len(rates) if isinstance(rates, list) else None,
        predates_peft=predates_peft,
    )


def _adapters(saved: Adapter, choice: Choice, target: Target) -> dict[str, WantedAdapter]:
    def modules(component: str) -> tuple[str, ...]:
        return (choice.is_custom and saved.modules.get(component)) or _stock_modules(component)

    script, command = choice.script, target.command
    encoders = _encoders(script.family)
    can_train_encoders = "train_text_encoder" in script.options
    if command:
        components = ["unet", *encoders] if can_train_encoders and "train_text_encoder" in command.flags else ["unet"]
        return {component: script_flags.adapter(script, command, modules(component)) for component in components}
    is_dora = saved.is_dora and "use_dora" in script.options
    ranks = {c: max(own if choice.is_custom else saved.ranks.get("unet", own)) for c, own in saved.ranks.items()}
    return {
        component: WantedAdapter(rank, rank, is_dora, modules(component))
        for component, rank in ranks.items()
        if component == "unet" or (can_train_encoders and component in encoders)
    }


def _optimizer(checkpoint: Checkpoint, order: tuple[Name, ...], choice: Choice, target: Target) -> WantedOptimizer:
    """For the weights that were saved. Where the command would train others, it is the command that must change."""
    script, command = choice.script, target.command
    saved = checkpoint.optimizers.get(state.OPTIMIZER)
    kind = script_flags.optimizer_kind(script, command) if command else saved.kind if saved else OptimizerKind.ADAMW
    groups: tuple[tuple[Name, ...], ...] = (order,)
    if saved and set(order) <= set(saved.names) and (choice.rivals or (choice.is_custom and not target.layout)):
        groups = tuple(tuple(filter(set(group.names).__contains__, order)) for group in saved.groups)
    elif script.group_per_component:
        components = dict.fromkeys(name.component for name in order)
        groups = tuple(tuple(name for name in order if name.component == component) for component in components)
    settings = tuple(script_flags.group_settings(script, command, kind, index > 0) for index in range(len(groups)))
    return WantedOptimizer(state.OPTIMIZER, state.SCHEDULER, kind, groups, settings)


def _precision(checkpoint: Checkpoint, target: Target) -> tuple[Precision, list[str]]:
    if target.precision:
        return target.precision, []
    if any(tensor.dtype == BFLOAT16 for tensor in checkpoint.tensors.values()):
        return Precision.BF16, ["The run is bf16, as its weights are (else give --mixed-precision)."]
    scaler = checkpoint.scalers.get(state.SCALER)
    if scaler == state.UNUSED_SCALER and not any(saved.state for saved in checkpoint.optimizers.values()):
        return Precision.NO, [
            f"The run is not fp16; its {state.SCALER} is an unused spare (else give --mixed-precision fp16)."
        ]
    if state.SCALER in checkpoint.listing:
        return Precision.FP16, [f"The run is fp16, as there is a {state.SCALER} (else give --mixed-precision)."]
    return Precision.NO, [f"The run is not fp16, as there is no {state.SCALER} (else give --mixed-precision fp16)."]


def _assumptions(saved: Adapter, choice: Choice, target: Target) -> Iterator[str]:
    if target.command is None:
        scripts = listed([s.file for s in choice.rivals or (choice.script, *choice.alike)], conjunction="or")
        yield f"It is resumed by {scripts} with the original flags (to check yours, add -- COMMAND)."
    elif choice.is_custom:
        yield f"{choice.script.file} reads flags and loads a checkpoint as diffusers' own LoRA scripts do."
    if target.lora_alpha is None and not saved.alphas:
        yield "It was trained with the script's LoRA alpha, which no file records (else give --lora-alpha)."


LAYOUT = Layout("LoRA and DoRA runs of the diffusers SD and SDXL scripts", unet_scripts.SCRIPTS, read)
