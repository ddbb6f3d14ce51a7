"""Read OneTrainer's backups. It goes on from the last folder in `backup/` by name, whether that is whole or not."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptfix.core.behavior import Behavior, HowToResume, Part, Reaction
from ckptfix.core.checkpoint import Checkpoint, Name, State, Weight
from ckptfix.core.file_errors import DamagedFileError
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Choice, Loader, Resume, Target, WantedProgress, WantedWeight
from ckptfix.formats import jsonfile
from ckptfix.saves import foreign_optimizers, model_files, step_counts, waivers
from ckptfix.saves.folder import Folder
from ckptfix.saves.run_names import Listing
from ckptfix.targets import choice
from ckptfix.trainers.interface import Trainer

_NAME = re.compile(r".*-backup-([0-9]{1,15})-([0-9]{1,15})-([0-9]{1,15})$")  # The step, the epoch and the step in it.
_LORA, _OPTIMIZER, _EMA, _META = "lora/lora.safetensors", "optimizer/optimizer.pt", "ema/ema.pt", "meta.json"
_CONFIG, _PROGRESS = "onetrainer_config/args.json", "train_progress"
_COUNTS = ("global_step", "epoch", "epoch_step", "epoch_sample")
_SCRIPT = replace(choice.generic("onetrainer"), file="OneTrainer", options=frozenset())
_BEHAVIOR = Behavior(
    name="OneTrainer",
    library="torch",
    optimizer=Part(Reaction.SILENT),
    step_file=Part(Reaction.STOPS),
    how_to_resume=HowToResume(call='"Continue from last backup", which takes the last folder in backup/ by name'),
    safe_loading_since={},
    arrays_since=None,
)


def read(folder: Folder, target: Target) -> Resume | None:
    """Read one backup, or return None if the folder is of another kind."""
    name = _NAME.match(folder.path.name or folder.path.resolve().name)
    has_progress = _OPTIMIZER in folder.files and _PROGRESS in jsonfile.read_or_empty(folder.files.get(_META))
    has_its_files = not folder.files.keys().isdisjoint((_LORA, _OPTIMIZER, _META, "model_index.json"))
    if not (has_progress or target.layout or (name and has_its_files)):
        return None
    # A save writes its config last. Until then, the backup before tells what this one should hold.
    previous = _previous(folder.path)
    config = jsonfile.read_or_empty(folder.files.get(_CONFIG))
    is_lora = config.get("training_method") == "LORA" if config else previous and (previous / _LORA).exists()
    weights, weight_files = _weights(folder, is_lora=bool(is_lora))
    optimizers = foreign_optimizers.read(folder, _OPTIMIZER, weights)
    has_ema = config.get("ema", "OFF") != "OFF" if config else previous and (previous / _EMA).exists()
    folder.use_all(re.escape(_EMA), _check_ema)
    meta = folder.use_json(_META, _check_meta) if _META in folder.files else None
    checkpoint = Checkpoint(
        path=folder.path,
        kind="OneTrainer backup" + (" of a LoRA" if _LORA in weight_files else ""),
        step=None,
        listing=frozenset(folder.files),
        files=folder.used,
        weights=weights,
        optimizers=optimizers,
        settings=waivers.settings(folder) | ({_META: meta[_PROGRESS]} if meta else {}),
    )
    named, recorded = int(name[1]) if name else None, meta[_PROGRESS]["global_step"] if meta else None
    step = step_counts.decide(recorded, named, step_counts.optimizer_steps(checkpoint), None, is_fp16=True)
    settings = config or jsonfile.read_or_empty(previous and previous / _CONFIG)
    accumulation = step_counts.count_in(settings, "gradient_accumulation_steps") or 1
    loader = Loader(
        choice=Choice(_SCRIPT, is_custom=True),
        gate=_META,
        behavior=_BEHAVIOR,
        weights={weight.name: WantedWeight(weight.file, weight.key) for weight in weights if weight.name},
        trained=frozenset(w.name for w in weights if w.name and w.file == _LORA and w.name.part != "alpha"),
        required=weight_files,
        starts_afresh={_OPTIMIZER: "the optimizer"} | ({_EMA: "the EMA"} if has_ema or _EMA in folder.files else {}),
        previous=previous,
        optimizers=(foreign_optimizers.wanted(_OPTIMIZER, optimizers.get(_OPTIMIZER)),),
        progress=WantedProgress(
            _META,
            "global_step",
            _progress_by_name(name, settings, previous),
            accumulation,
            _PROGRESS,
            is_fresh_exact=step == named,
        ),
        assumptions=("It is resumed by OneTrainer, with the same trained parts and the same optimizer.",),
        sources=dict.fromkeys((Fact.KEYS, Fact.WRAPPERS, Fact.ORDER), Source.FILES),
    )
    return Resume(replace(checkpoint, step=step), target, loader, folder.reads_values)


def _weights(folder: Folder, *, is_lora: bool) -> tuple[tuple[Weight, ...], frozenset[str]]:
    """Return the saved weights and their files: a LoRA, trained embeddings, or the models of a whole pipeline."""
    files = folder.names(r"embeddings?/[^/]*\.safetensors")
    has_pipeline = "model_index.json" in folder.files
    if is_lora or _LORA in folder.files or not (files or has_pipeline):
        files.append(_LORA)
    models = model_files.pretrained(folder) if has_pipeline else []
    weights = (*(weight for model in models for weight in model.weights), *_weights_in(folder, files))
    return weights, frozenset([*files, *(file for model in models for file in model.files)])


def _weights_in(folder: Folder, files: list[str]) -> Iterator[Weight]:
    for file in files:
        for key, tensor in (folder.use(file, model_files.tensors_of) or {}).items():
            yield Weight(file, key, tensor, Name(Path(file).stem, *key.rpartition(".")[::2]))


def _progress_by_name(name: re.Match[str] | None, config: State, previous: Path | None) -> State | None:
    """Return the rest of a new `meta.json`, or None if the name and the batch size are not both known."""
    before = jsonfile.read_or_empty(previous and previous / _META).get(_PROGRESS)
    batch_size = step_counts.count_in(config, "batch_size")
    if not batch_size and isinstance(before, dict) and (steps := step_counts.count_in(before, "epoch_step")):
        batch_size = (step_counts.count_in(before, "epoch_sample") or 0) // steps
    if name is None or not (batch_size or int(name[3]) == 0):
        return None
    return {"epoch": int(name[2]), "epoch_step": int(name[3]), "epoch_sample": int(name[3]) * (batch_size or 0)}


def _check_meta(meta: dict[str, Any]) -> None:
    progress = meta.get(_PROGRESS)
    if not isinstance(progress, dict) or any(step_counts.count_in(progress, key) is None for key in _COUNTS):
        raise DamagedFileError(f"lacks a valid `{_PROGRESS}`")


def _check_ema(value: Any) -> None:
    if not (isinstance(value, dict) and isinstance(value.get("ema_parameters"), list)):
        raise DamagedFileError("doesn't hold an EMA: it has no `ema_parameters`")


def _previous(path: Path) -> Path | None:
    """Return the last backup before this one that has its `meta.json`."""
    path = path.absolute()
    others = (meta.parent for meta in path.parent.glob(f"*-backup-*/{_META}"))
    return max((other for other in others if other.name < path.name), default=None)


def saves(run: Path) -> Listing | None:
    """List the backups. OneTrainer takes any folder beside them for one too, so such a folder may be its pick."""
    folders = sorted(entry for entry in run.glob("[!.]*") if entry.is_dir())
    backups = tuple(folder for folder in folders if _NAME.match(folder.name))
    if not backups:
        return None
    strays = tuple(folder for folder in folders if folder > backups[-1] and run.absolute().name == "backup")
    return Listing(backups, backups[-1:], strays, is_automatic=False, has_latest=False)


TRAINER = Trainer("OneTrainer's backups", (_SCRIPT,), read, names=_NAME.pattern, last_file=_META, saves=saves)
