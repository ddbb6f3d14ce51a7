"""Read an EMA in each form that the scripts have saved it in, and give the settings of a new one."""

import re
from collections.abc import Sequence

from ckptfix.core.checkpoint import Checkpoint, Ema, Name, State, Weight
from ckptfix.core.target import Command, Libraries, Script
from ckptfix.core.tensor import Tensor
from ckptfix.formats.torchzip import TorchZip
from ckptfix.saves import model_order, siblings
from ckptfix.saves.accelerate_state import CUSTOM
from ckptfix.saves.folder import Folder
from ckptfix.saves.model_files import SavedModel

LIST = "shadow_params"
_STEP = "optimization_step"
_DEFAULT_SETTINGS = {
    "decay": 0.9999,
    "min_decay": 0.0,
    _STEP: 0,
    "update_after_step": 0,
    "use_ema_warmup": False,
    "inv_gamma": 1.0,
    "power": 2 / 3,
}


def is_average(model: SavedModel) -> bool:
    """Return whether the model's component name marks it as an EMA."""
    return bool(re.fullmatch(r".*_ema|ema_model", model.component))


def settings_in(config: State) -> State:
    """Return the EMA settings in a config. Only plain numbers are kept, since they go into JSON."""
    return {key: config[key] for key in _DEFAULT_SETTINGS if isinstance(config.get(key), int | float)}


def without_settings(config: State) -> State:
    """Return the config without its EMA settings."""
    return {key: value for key, value in config.items() if key not in _DEFAULT_SETTINGS}


def fresh_settings(script: Script, command: Command | None) -> State:
    """Return the settings with which the script starts a new EMA."""
    if "ema_power" not in script.defaults:
        return _DEFAULT_SETTINGS
    flags = {"decay": "ema_max_decay", "inv_gamma": "ema_inv_gamma", "power": "ema_power"}
    stated = {k: command.number(f, script.defaults[f]) if command else script.defaults[f] for k, f in flags.items()}
    return _DEFAULT_SETTINGS | stated | {"use_ema_warmup": True}


def corrected(average: Ema) -> State:
    """Return the EMA's settings, with `min_decay` reset to 0 if diffusers recorded it wrongly."""
    return {**average.settings, "min_decay": 0.0} if average.misrecords_min_decay else average.settings


def of_folder(model: SavedModel) -> Ema:
    """Return the EMA that was saved as a model folder, with its settings in the model's config."""
    config = model.config or {}
    is_early = config.get("_diffusers_version") == "0.13.0.dev0"
    return Ema(
        model.component,
        f"{model.component}/config.json",
        settings_in(config),
        is_early and _has_decay_as_min_decay(config),
    )


def settings_beside(checkpoint: Checkpoint, average: Ema) -> State:
    """Return the settings of a lost config, from a checkpoint of the same run whose EMA counted the run's steps."""
    for sibling in siblings.of_same_run(checkpoint):
        config = Folder(sibling.path, {average.file: sibling.path / average.file}, False).use_json(average.file) or {}
        if checkpoint.step is not None and config.get(_STEP) == sibling.number:
            return {
                **corrected(of_folder(SavedModel(average.component, (), (), config=config))),
                _STEP: checkpoint.step,
            }
    return {}


def of_list(folder: Folder, models: Sequence[SavedModel], component: str) -> tuple[Ema, SavedModel] | None:
    """Return the EMA that was saved as a custom object, and its weights as a model, or None if there is none.

    diffusers 0.12 registered the EMA this way: as its settings, and a list of tensors in the model's order.
    """
    for file in folder.names(CUSTOM):
        value = content.value if isinstance(content := folder.peek(file).content, TorchZip) else None
        tensors = value.get(LIST) if isinstance(value, dict) else None
        if not (value and isinstance(tensors, list) and tensors and all(isinstance(t, Tensor) for t in tensors)):
            continue
        owners = _parameter_names(tensors, models, component)
        names = owners or [Name(component, LIST, str(index)) for index in range(len(tensors))]
        weights = tuple(Weight(file, f"{LIST}.{i}", *pair) for i, pair in enumerate(zip(tensors, names, strict=True)))
        is_misrecorded = "collected_params" in value and _has_decay_as_min_decay(value)
        return Ema(component, file, settings_in(value), is_misrecorded, owners), SavedModel(component, (file,), weights)
    return None


def _has_decay_as_min_decay(settings: State) -> bool:
    """Return whether `min_decay` equals a nonzero decay. Until February 2023, `state_dict` wrote the decay there."""
    return bool(settings.get("decay")) and settings.get("min_decay") == settings.get("decay")


def _parameter_names(tensors: Sequence[Tensor], models: Sequence[SavedModel], component: str) -> tuple[Name, ...]:
    """Return names for the tensors from the first model whose shapes match in its newest or oldest order."""
    for model in models:
        for release in ({}, {"diffusers": "0"}):
            order = model_order.order([model], Libraries(release)) or ()
            if [model.tensors[name].shape for name in order] == [tensor.shape for tensor in tensors]:
                return tuple(name._replace(component=component) for name in order)
    return ()
