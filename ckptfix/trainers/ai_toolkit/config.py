"""Read the settings of an ai-toolkit job that bear on its resume."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckptfix.core.target import Command
from ckptfix.saves import step_counts
from ckptfix.targets.command import directory

# These settings are given with ai-toolkit's defaults.
_MODELS = {"train_unet": True, "train_text_encoder": False}
_LAYERS = {"conv": None, "transformer_only": True, "all_layers": False, "split_multistage_loras": True}
_FILTERS = ("only_if_contains", "ignore_if_contains")


@dataclass(frozen=True)
class Config:
    """What a job's config file says. Each setting is None, false or empty where the file doesn't."""

    save_every: int | None = None
    rank: int | None = None
    counts_otherwise: bool = False  # The optimizer's count of steps is not the job's.
    has_ema: bool = False
    optimizer: str = ""
    name: str = ""
    training_folder: str = ""
    network_type: str = ""
    start_step: int | None = None
    alpha: object = None
    layers: Mapping[str, object] = field(default_factory=dict)  # These settings decide what is trained.


def named_by(command: Command | None) -> Path | None:
    """Return the config file that the training command names, if there is just one."""
    words = command.words[command.script_at + 1 :] if command else ()
    files = [directory(command) / word for word in words if command and word.endswith((".yaml", ".yml", ".json"))]
    return files[0] if len(files) == 1 else None


def read(path: Path | None) -> Config:
    name, process = _job(path)
    train, network = _section(process, "train"), _section(process, "network")
    has_other_start = train.get("start_step") is not None
    return Config(
        save_every=step_counts.count_in(_section(process, "save"), "save_every"),
        rank=step_counts.count_in(network, "rank") or step_counts.count_in(network, "linear"),
        counts_otherwise=has_other_start or train.get("gradient_accumulation_steps", 1) != 1,
        has_ema=_section(train, "ema_config").get("use_ema") is True,
        optimizer=str(train.get("optimizer") or "").lower(),
        name=name,
        training_folder=str(process.get("training_folder") or ""),
        network_type=str(network.get("type") or "").lower(),
        start_step=step_counts.count_in(train, "start_step"),
        alpha=network.get("linear_alpha", network.get("alpha", 1)) if network else None,
        layers={key: train.get(key, default) for key, default in _MODELS.items() if train}
        | {key: network.get(key, default) for key, default in _LAYERS.items() if network}
        | {key: _texts(_section(network, "network_kwargs").get(key)) for key in _FILTERS if network},
    )


def _texts(value: object) -> list[str]:
    return sorted(map(str, value)) if isinstance(value, list) else []


def _job(path: Path | None) -> tuple[str, Mapping[str, Any]]:
    """Return the job's name and the settings of its first process."""
    import yaml  # It is slow to import, and few checkpoints need it.

    with suppress(OSError, ValueError, yaml.YAMLError):
        match yaml.safe_load(path.read_bytes()) if path else None:
            case {"config": {"process": [dict(process), *_]} as job}:
                return str(job.get("name") or ""), process
    return "", {}


def _section(settings: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = settings.get(key)
    return section if isinstance(section, dict) else {}
