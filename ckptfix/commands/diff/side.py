"""Read one side of a comparison. What the trainer's reader understands is held by parameter, and the rest by file."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckptfix.commands.diff import sharded
from ckptfix.commands.export import run_facts
from ckptfix.core.checkpoint import Checkpoint, Name, State, Weight
from ckptfix.core.errors import CkptfixError, UnsupportedError
from ckptfix.core.target import Target
from ckptfix.core.tensor import Tensor
from ckptfix.formats.detect import other_entries, state_dict
from ckptfix.formats.safetensors import Safetensors
from ckptfix.formats.torchzip import TorchZip
from ckptfix.models import model_keys
from ckptfix.models.lora import leaks, peft_keys, reading, stems
from ckptfix.models.lora.adapter import METADATA_KEY
from ckptfix.models.lora.layers import Lora
from ckptfix.models.lora.reading import RunAlphas, SavedFile
from ckptfix.models.lora.writing import PEFT_CONFIG
from ckptfix.saves import lora_files, peft_files
from ckptfix.saves.accelerate_state import STATE_FILES
from ckptfix.saves.folder import TENSOR_SUFFIXES, Folder
from ckptfix.trainers import lora_sources
from ckptfix.trainers import reading as trainer_reading

_TRAINING_STATE = rf"{STATE_FILES}|optimizer\.pt|trainer_state\.json"


@dataclass(frozen=True)
class Side:
    """One of the two checkpoints, LoRAs or files that are compared."""

    path: Path
    checkpoint: Checkpoint | None  # None for a file, and for a folder of no known layout.
    lora: Lora | None
    weights: Mapping[Name, Weight]  # The weights that are in no layer of the LoRA.
    frozen: Mapping[str, Tensor]  # The base model's weights, where a file has them beside what was trained.
    folder: Folder
    rest: frozenset[str]  # The files that none of the above stands for.
    has_state: bool  # The folder holds training state as well as weights.
    copies: tuple[Weight, ...]  # Further keys for a parameter that has one already.
    header: Mapping[str, str]  # The metadata of the weights files, without PEFT's settings.
    settings: State  # PEFT's settings for the LoRA adapter.

    def content(self, name: str) -> tuple[Any, str | None]:
        """Return what a file holds (None if only its bytes can be compared), and its damage if it has any."""
        folder = self.folder
        value: Any = None
        with suppress(UnsupportedError):
            if name.endswith(".json"):
                value = folder.use_json(name)
            elif name.endswith(TENSOR_SUFFIXES) and not name.endswith(".distcp"):
                value = folder.use(
                    name, lambda parsed: parsed.value if isinstance(parsed, TorchZip) else parsed.tensors
                )
        return value, folder.used[name].damage if name in folder.used and not name.endswith(".json") else None


def read(path: Path, files: Mapping[str, Path], target: Target) -> Side:
    """Read a folder or a lone file as one side of a comparison."""
    folder = Folder(path, files, reads_values=True, is_lone=not path.is_dir())
    checkpoint, run = None, RunAlphas()
    if not folder.is_lone:
        with suppress(UnsupportedError):
            resume = trainer_reading.read(path, files, target, reads_values=True)
            checkpoint, run = resume.checkpoint, run_facts.alphas(resume)
    else:
        run = run_facts.read(path, files).alphas
    sharding = checkpoint.sharding if checkpoint else None
    shards = sharding.files if sharding else frozenset()
    frozen_in_shards: dict[str, Tensor] = {}
    if checkpoint and sharding:
        checkpoint, frozen_in_shards = sharded.as_plain(checkpoint)
        lora, saved_loras = sharded.lora(folder, checkpoint, target.lora_alpha)
    else:
        lora, saved_loras = _read_lora(folder, checkpoint, target.lora_alpha, run)
    weights = _all_weights(folder, checkpoint, lora, [] if sharding else saved_loras)
    if folder.is_lone:
        weights = _with_peft_names(path.name, weights)
    covered_files, weight_keys = {weight.file for weight in weights}, {(weight.file, weight.key) for weight in weights}
    contents = {file: folder.peek(file).content for file in sorted(covered_files - shards)}
    frozen = {
        key if folder.is_lone else f"{file}: {key}": tensor
        for file, content in contents.items()
        for key, tensor in (state_dict(content) or {}).items()
        if (file, key) not in weight_keys
    }
    headers = [content.metadata or {} for content in contents.values() if isinstance(content, Safetensors)]
    header = {
        key: text for metadata in headers for key, text in metadata.items() if key not in (METADATA_KEY, "format")
    }

    by_name, copies = _by_parameter(weights, lora)
    if lora and not lora.strays:
        covered_files |= {PEFT_CONFIG} if sharding else set()
        covered_files |= {
            name for name in files if name.endswith(PEFT_CONFIG) and _has_adapter_beside(name, covered_files)
        }
    if checkpoint:
        covered_files |= {*checkpoint.optimizers, *checkpoint.schedulers, *checkpoint.indexes}
    # A weights file that also holds entries other than tensors is compared as a file too.
    covered_files -= {name for name, content in contents.items() if state_dict(content) and other_entries(content)}
    if sharding and not sharding.faults:
        covered_files |= shards
    return Side(
        path=path,
        checkpoint=checkpoint,
        lora=lora,
        weights=by_name,
        frozen=frozen | frozen_in_shards,
        folder=folder,
        rest=frozenset(files) - covered_files,
        has_state=not folder.is_lone and bool(folder.names(_TRAINING_STATE)),
        copies=tuple(copies),
        header=header,
        settings={key: value for file in saved_loras for key, value in file.settings.items()},
    )


def _all_weights(
    folder: Folder, checkpoint: Checkpoint | None, lora: Lora | None, saved_loras: list[SavedFile]
) -> list[Weight]:
    """Return the checkpoint's weights and those in further LoRA files, or else those of a lone model file."""
    weights = list(checkpoint.weights if checkpoint else ())
    weight_files, frozen_keys = {weight.file for weight in weights}, frozenset(lora.frozen if lora else ())
    for file in (file for file in saved_loras if file.name not in weight_files):
        weights += [
            Weight(file.name, key, tensor, None) for key, tensor in file.tensors.items() if key not in frozen_keys
        ]
    return weights or _lone_model_weights(folder)


def _with_peft_names(file: str, weights: list[Weight]) -> list[Weight]:
    """Return a lone file's weights. If PEFT wrote the file, they get the names that they have in its folder."""
    keys = [weight.key for weight in weights]
    if not peft_keys.is_own_file(file, keys):
        return weights
    spelled = peft_keys.spellings(keys)
    return [replace(weight, name=peft_files.name_of(spelled[weight.key])) for weight in weights]


def _by_parameter(weights: list[Weight], lora: Lora | None) -> tuple[dict[Name, Weight], list[Weight]]:
    """Return the weights outside the LoRA's layers by parameter name, and any further copies of a parameter."""
    layer_keys = {key for layer in lora.layers.values() for key in layer.keys} if lora else set()
    by_name: dict[Name, Weight] = {}
    copies = [
        weight
        for weight in weights
        if weight.key not in layer_keys and by_name.setdefault(name_of(weight), weight) is not weight
    ]
    return by_name, copies


def name_of(weight: Weight) -> Name:
    """Return the name by which a weight is matched with the other side's.

    Attaching a LoRA moves the model's own weights one level down, so that level is removed.
    """
    name = weight.name or Name("", "", weight.key)
    return name._replace(module=leaks.unwrapped(f"{name.module}.")[:-1])


def _has_adapter_beside(config: str, files: set[str]) -> bool:
    return any(name.startswith(config.replace(PEFT_CONFIG, "adapter_model.")) for name in files)


def _read_lora(
    folder: Folder, checkpoint: Checkpoint | None, alpha: float | None, run: RunAlphas
) -> tuple[Lora | None, list[SavedFile]]:
    """Return the LoRA, or None if it can't be taken apart into layers, and the files that were loaded for it.

    A LoRA that can't be taken apart is compared key by key, as any other weights are.
    """
    files: list[SavedFile] = []
    with suppress(CkptfixError):
        if checkpoint:
            names = sorted({weight.file for weight in checkpoint.weights if stems.is_lora(weight.key)})
            names = (
                names or [name for name in lora_files.STANDARD_FILES if name in folder.files][:1]
            )  # A pipeline has one.
        else:
            names = lora_sources.find(folder)
        files = lora_sources.load(folder, names)
        if (lora := reading.read(files, alpha, run=run)).layers:
            return lora, files
    return None, files


def _lone_model_weights(folder: Folder) -> list[Weight]:
    if not (folder.is_lone and folder.path.name.endswith(TENSOR_SUFFIXES)):
        return []
    (file,) = folder.files
    tensors = None
    with suppress(UnsupportedError):
        tensors = folder.use(file, state_dict)
    names = model_keys.names("", tensors or {})
    return [Weight(file, key, tensor, names[key]) for key, tensor in (tensors or {}).items()]


def without_component(side: Side) -> Side:
    """Return the side with the component removed from its weights' names, if they all have the same one.

    A lone file doesn't say which component it is, so this lets it be compared with a folder that has only one.
    """
    if len({name.component for name in side.weights}) != 1:
        return side
    return replace(side, weights={name._replace(component=""): weight for name, weight in side.weights.items()})


def is_only_lora(side: Side) -> bool:
    return bool(side.lora) and not (side.has_state or side.frozen or side.weights)


def without_model(side: Side) -> Side:
    """Return the side with only its LoRA weights. This is for a pipeline, of which an export takes only the LoRA."""
    return replace(
        side, weights={name: weight for name, weight in side.weights.items() if stems.is_lora(weight.key)}, copies=()
    )


def with_state_as_files(side: Side) -> Side:
    """Return the side with its training state added to the files that are compared as files.

    This is for a comparison with a folder whose optimizer can't be matched by parameter.
    """
    checkpoint = side.checkpoint
    if checkpoint and checkpoint.sharding:
        return replace(side, rest=side.rest | checkpoint.sharding.files | {*checkpoint.schedulers})
    return (
        replace(side, rest=side.rest | {*checkpoint.optimizers, *checkpoint.schedulers, *checkpoint.indexes})
        if checkpoint
        else side
    )
