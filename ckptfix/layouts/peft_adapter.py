"""Runs whose hooks call PEFT's own `save_pretrained` and `load_adapter`: PixArt's LoRA script, and LCM distillation."""

from dataclasses import replace

from ckptfix.checkpoint import Checkpoint, Name, Optimizer, State, Weight
from ckptfix.errors import UnsupportedError
from ckptfix.layouts import accelerate_state as state
from ckptfix.layouts import choice, lora, lora_adapters, lora_order, models, script_flags
from ckptfix.layouts import diffusers_scripts as stock
from ckptfix.layouts.folder import Folder
from ckptfix.layouts.layout import Layout
from ckptfix.layouts.lora_files import SavedLora
from ckptfix.layouts.lora_order import OTHER, Model
from ckptfix.lora import keys, peft_keys, peft_settings
from ckptfix.target import Loader, Method, Reception, Resume, Target, WantedWeight

SCRIPTS = (*stock.PEFT, choice.generic("peft"))
CONFIG, PREFIX, COMPONENT = "adapter_config.json", peft_keys.PREFIX, "transformer"
FILES = ("adapter_model.safetensors", "adapter_model.bin")


def read(folder: Folder, target: Target) -> Resume | None:
    present = [name for name in FILES if name in folder.files]
    if (not present and CONFIG not in folder.files) or models.are_all_it_loads(folder, target):
        return None
    config = (folder.use_json(CONFIG) if CONFIG in folder.files else None) or {}
    if config.get("peft_type", "LORA") != "LORA":
        raise UnsupportedError(f"{folder.path} holds a PEFT adapter that is no LoRA, which ckptfix can't judge")
    file = (present or FILES)[0]
    tensors = folder.use(file, models.tensors_of) or {}
    wanted = peft_keys.spellings(tensors)
    weights = tuple(Weight(file, text, tensor, name_of(wanted[text])) for text, tensor in tensors.items())
    settings = {} if config.get("alpha_pattern") else {f"{COMPONENT}.{key}": value for key, value in config.items()}
    saved = SavedLora(weights, {}, settings, keeps_order=False)

    mapping = config.get("auto_mapping")
    is_pixart = isinstance(mapping, dict) and "PixArt" in str(mapping.get("base_model_class"))
    is_pixart |= any(name.module.startswith("adaln_single.linear") for name in saved.tensors)
    model = Model(stock.PIXART if is_pixart and target.layout != "peft" else OTHER)
    model = model if model.order(saved.tensors) else Model(OTHER)

    # PEFT saves the frozen weight of an embedding that has an adapter.
    trained = replace(saved, weights=tuple(weight for weight in weights if ".base_layer." not in weight.key))

    def name(optimizer: state.SavedOptimizer) -> Optimizer:
        if len(optimizer.slots) > len(weights):  # LCM's scripts give it the frozen parameters too.
            return optimizer.named(lora_order.unordered_identity(optimizer, saved.tensors, folder.reads_values))
        own = saved if len(optimizer.slots) == len(weights) else trained
        return lora_order.with_names(optimizer, own, model, target.libraries, folder.reads_values)

    checkpoint = lora.saved(folder, saved, model, target, name)
    checkpoint = replace(checkpoint, settings={CONFIG: config} if config else {})
    own = saved if any(len(o.names) >= len(weights) for o in checkpoint.optimizers.values()) else trained
    order = model.order(own.tensors, target.libraries) or tuple(own.tensors)
    chosen = choice.choose(SCRIPTS, lora.clues(checkpoint, saved, model.family), target)
    loader = Loader(
        choice=chosen,
        gate=state.OPTIMIZER,
        method=Method.PEFT,
        weights={weight.name: WantedWeight(file, wanted[weight.key]) for weight in weights if weight.name},
        trained=frozenset(order),
        reception={weight: Reception.IGNORED for weight in weights if weight.key != wanted[weight.key]},
        vital=frozenset([file, CONFIG]),
        unread=frozenset([CONFIG]),  # The model has its adapter already.
        adapters=lora_adapters.wanted(checkpoint.adapter, chosen, target) if checkpoint.adapter else {},
        optimizers=(script_flags.wanted_optimizer(checkpoint, order, chosen, target),) if order else (),
        precision=script_flags.precision(checkpoint, target),
        counts_steps=True,
        scaler_file=state.SCALER,
        random_state_file=state.RANDOM_STATE,
        assumptions=tuple(script_flags.assumptions(checkpoint, chosen, target, f"{file} with PEFT's load_adapter")),
    )
    return Resume(checkpoint, target, loader, folder.reads_values)


def name_of(key: str) -> Name:
    """The path is the wrapped model's own, whatever it starts with."""
    path = key.removeprefix(PREFIX)
    parsed = peft_keys.parse(path)
    if parsed and parsed.dialect is keys.Dialect.PEFT:
        return Name(COMPONENT, parsed.name.module.removeprefix("x."), parsed.name.part)
    return Name(COMPONENT, *path.rpartition(".")[::2])


def config_of(checkpoint: Checkpoint) -> tuple[str, State]:
    """PEFT's config and its file, in this layout or in the Trainer's. Empty if there is none."""
    return next(((file, own) for file, own in checkpoint.settings.items() if file.endswith(CONFIG)), (CONFIG, {}))


def has_plain_layers(config: State) -> bool:
    """Then each pair of matrices is named for a layer of the base model, and has its sizes and the config's rank."""
    others = {*peft_settings.VARIANTS, "megatron_config"} - {"fan_in_fan_out"}
    return config.get("peft_type") == "LORA" and not any(map(config.get, others))


LAYOUT = Layout("PEFT adapters", SCRIPTS, read)
