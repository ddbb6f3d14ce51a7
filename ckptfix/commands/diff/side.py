"""One side of a comparison. What a layout understands is held by parameter, and the rest by file."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckptfix.commands.diff import sharded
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
from ckptfix.models.lora.reading import SavedFile
from ckptfix.models.lora.writing import PEFT_CONFIG
from ckptfix.saves import lora_files, peft_files
from ckptfix.saves.accelerate_state import STATE_FILES
from ckptfix.saves.folder import TENSOR_SUFFIXES, Folder
from ckptfix.trainers import lora_sources
from ckptfix.trainers import reading as layouts

_TRAINING_STATE = rf"{STATE_FILES}|optimizer\.pt|trainer_state\.json"


@dataclass(frozen=True)
class Side:
    path: Path
    checkpoint: Checkpoint | None  # None for a file, and for a folder of no known layout.
    lora: Lora | None
    weights: Mapping[Name, Weight]  # Those that are in no layer of the LoRA.
    frozen: Mapping[str, Tensor]  # The base model's, where a file has them beside what was trained.
    folder: Folder
    rest: frozenset[str]  # The files that none of the above stands for.
    has_state: bool  # It is more than weights.
    copies: tuple[Weight, ...]  # Further keys for a parameter that has one already.
    header: Mapping[str, str]  # That of the weights files, less PEFT's settings.
    settings: State  # PEFT's.

    def content(self, name: str) -> tuple[Any, str | None]:
        """What a file holds, or None if only its bytes can be compared; and the damage, if it has any."""
        folder = self.folder
        value: Any = None
        with suppress(UnsupportedError):
            if name.endswith(".json"):
                value = folder.use_json(name)
            elif name.endswith(TENSOR_SUFFIXES) and not name.endswith(".distcp"):
                value = folder.use(name, lambda own: own.value if isinstance(own, TorchZip) else own.tensors)
        return value, folder.used[name].damage if name in folder.used and not name.endswith(".json") else None


def read(path: Path, files: Mapping[str, Path], target: Target) -> Side:
    folder = Folder(path, files, reads_values=True, is_lone=not path.is_dir())
    checkpoint = None
    if not folder.is_lone:
        with suppress(UnsupportedError):
            checkpoint = layouts.read(path, files, target, reads_values=True).checkpoint
    sharding = checkpoint.sharding if checkpoint else None
    shards = sharding.files if sharding else frozenset()
    left: dict[str, Tensor] = {}
    if checkpoint and sharding:
        checkpoint, left = sharded.as_plain(checkpoint)
        lora, saved = sharded.lora(folder, checkpoint, target.lora_alpha)
    else:
        lora, saved = _lora(folder, checkpoint, target.lora_alpha)
    weights = list(checkpoint.weights if checkpoint else ())
    held, base = {weight.file for weight in weights}, frozenset(lora.frozen if lora else ())
    for file in (file for file in saved if file.name not in held and not sharding):
        weights += [Weight(file.name, key, tensor, None) for key, tensor in file.tensors.items() if key not in base]
    weights = weights or _of_lone_model(folder)
    texts = [weight.key for weight in weights]
    if folder.is_lone and peft_keys.is_own_file(path.name, texts):  # By the names that they have in its folder.
        spelled = peft_keys.spellings(texts)
        weights = [replace(weight, name=peft_files.name_of(spelled[weight.key])) for weight in weights]
    taken, known = {weight.file for weight in weights}, {(weight.file, weight.key) for weight in weights}
    contents = {file: folder.peek(file).content for file in sorted(taken - shards)}
    frozen = {
        key if folder.is_lone else f"{file}: {key}": tensor
        for file, content in contents.items()
        for key, tensor in (state_dict(content) or {}).items()
        if (file, key) not in known
    }
    headers = [content.metadata or {} for content in contents.values() if isinstance(content, Safetensors)]
    header = {key: text for own in headers for key, text in own.items() if key not in (METADATA_KEY, "format")}

    placed = {key for layer in lora.layers.values() for key in layer.keys} if lora else set()
    named: dict[Name, Weight] = {}
    copies = [w for w in weights if w.key not in placed and named.setdefault(name_of(w), w) is not w]
    if lora and not lora.strays:
        taken |= {PEFT_CONFIG} if sharding else set()
        taken |= {name for name in files if name.endswith(PEFT_CONFIG) and _beside(name, taken)}
    if checkpoint:
        taken |= {*checkpoint.optimizers, *checkpoint.schedulers, *checkpoint.indexes}
    taken -= {
        name for name, content in contents.items() if state_dict(content) and other_entries(content)
    }  # Those are no weights.
    if sharding and not sharding.faults:
        taken |= shards
    return Side(
        path=path,
        checkpoint=checkpoint,
        lora=lora,
        weights=named,
        frozen=frozen | left,
        folder=folder,
        rest=frozenset(files) - taken,
        has_state=not folder.is_lone and bool(folder.names(_TRAINING_STATE)),
        copies=tuple(copies),
        header=header,
        settings={key: value for file in saved for key, value in file.settings.items()},
    )


def name_of(weight: Weight) -> Name:
    """A LoRA that is attached to a model moves the model's own weights one level down."""
    name = weight.name or Name("", "", weight.key)
    return name._replace(module=leaks.unwrapped(f"{name.module}.")[:-1])


def _beside(config: str, files: set[str]) -> bool:
    return any(name.startswith(config.replace(PEFT_CONFIG, "adapter_model.")) for name in files)


def _lora(folder: Folder, checkpoint: Checkpoint | None, alpha: float | None) -> tuple[Lora | None, list[SavedFile]]:
    """A LoRA that can't be taken apart into layers is compared key by key, as any other weights are."""
    files: list[SavedFile] = []
    with suppress(CkptfixError):
        if checkpoint:
            names = sorted({weight.file for weight in checkpoint.weights if stems.is_lora(weight.key)})
            names = names or [name for name in lora_files.OWN_FILES if name in folder.files][:1]  # As in a pipeline.
        else:
            names = lora_sources.find(folder)
        files = lora_sources.load(folder, names)
        if (lora := reading.read(files, alpha)).layers:
            return lora, files
    return None, files


def _of_lone_model(folder: Folder) -> list[Weight]:
    if not (folder.is_lone and folder.path.name.endswith(TENSOR_SUFFIXES)):
        return []
    (file,) = folder.files
    tensors = None
    with suppress(UnsupportedError):
        tensors = folder.use(file, state_dict)
    names = model_keys.names("", tensors or {})
    return [Weight(file, key, tensor, names[key]) for key, tensor in (tensors or {}).items()]


def without_component(side: Side) -> Side:
    """A lone file doesn't say which component it is, so it is compared with a folder that has only one."""
    if len({name.component for name in side.weights}) != 1:
        return side
    return replace(side, weights={name._replace(component=""): weight for name, weight in side.weights.items()})


def is_only_lora(side: Side) -> bool:
    return bool(side.lora) and not (side.has_state or side.frozen or side.weights)


def without_model(side: Side) -> Side:
    """For a pipeline, of which an export takes only the LoRA."""
    return replace(side, weights={name: own for name, own in side.weights.items() if stems.is_lora(own.key)}, copies=())


def with_state_as_files(side: Side) -> Side:
    """For a comparison with a folder whose optimizer can't be matched by parameter."""
    own = side.checkpoint
    if own and own.sharding:
        return replace(side, rest=side.rest | own.sharding.files | {*own.schedulers})
    return replace(side, rest=side.rest | {*own.optimizers, *own.schedulers, *own.indexes}) if own else side
