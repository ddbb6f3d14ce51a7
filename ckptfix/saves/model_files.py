"""Read the whole models in a folder: one file, or shards with an index, and for `save_pretrained` a config."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import PurePosixPath

from ckptfix.core.checkpoint import Index, Name, State, Weight
from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.core.target import Target
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import listed
from ckptfix.formats import jsonfile
from ckptfix.formats.detect import Content, other_entries, state_dict
from ckptfix.formats.inert import Call
from ckptfix.formats.safetensors import Safetensors
from ckptfix.models import catalog, model_keys
from ckptfix.models.architectures import Architecture
from ckptfix.saves import model_configs
from ckptfix.saves.folder import Folder, UncheckedFile

BY_ACCELERATE = r"(?:pytorch_)?model(?:_([0-9]{1,3}))?(?:-\d+-of-\d+)?\.(?:safetensors|bin)(?:\.index\.json)?"
_OTHER_FORMATS = "onnx|msgpack|h5|gguf|flashpack|npz|pt|pth|ckpt|bin|safetensors"
_RUNNING_STATISTICS = ("running_mean", "running_var")
_PRETRAINED = (
    *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    *("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin"),
)


@dataclass(frozen=True)
class SavedModel:
    """A whole model as a checkpoint's files store it."""

    component: str
    files: tuple[str, ...]  # These files hold its weights.
    weights: tuple[Weight, ...]  # This is empty if any of those files is damaged.
    keeps_order: bool = False  # Its keys are in the order of the model that saved them.
    indexes: Mapping[str, Index] = field(default_factory=dict)
    config: State | None = None

    @property
    def class_name(self) -> str | None:
        config = self.config or {}
        classes = config.get("architectures")
        name = config.get("_class_name") or (classes[0] if isinstance(classes, list) and classes else None)
        return name if isinstance(name, str) else None

    @cached_property
    def tensors(self) -> Mapping[Name, Tensor]:
        return {weight.name: weight.tensor for weight in self.weights if weight.name}

    @cached_property
    def architecture(self) -> Architecture | None:
        """Return the model's architecture, if it is known and accounts for all the parameters.

        Without a config, only a UNet's or CLIP's layer names are distinctive enough.
        """
        known = catalog.architecture_of(self.class_name) if self.class_name else model_keys.recognise(self.tensors)
        return known if known and known.sort(n for n in self.tensors if not known.is_buffer(n)) else None

    @cached_property
    def parameters(self) -> Mapping[Name, Tensor]:
        """Return the model's parameters. For a model that is not known, return each tensor that could be one."""
        known = self.architecture
        return {
            name: tensor
            for name, tensor in self.tensors.items()
            if tensor.dtype.can_be_trained
            and not (known.is_buffer(name) if known else name.part in _RUNNING_STATISTICS)
        }

    def called(self, component: str) -> "SavedModel":
        """Return the same model under another component name."""
        weights = tuple(replace(w, name=w.name and w.name._replace(component=component)) for w in self.weights)
        return replace(self, component=component, weights=weights)


def tensors_of(content: Content) -> Mapping[str, Tensor]:
    """Return the tensors of a file that must hold nothing else, as an adapter's."""
    if others := other_entries(content):
        raise _unknown_kind_error(others)
    return _tensors_of_model(content)


def _tensors_of_model(content: Content) -> Mapping[str, Tensor]:
    tensors = state_dict(content)
    if tensors is None:
        raise _unknown_kind_error(other_entries(content))
    if not tensors:
        raise DamagedFileError("is a valid file that holds no tensors")
    return tensors


def _unknown_kind_error(others: Mapping[str, object]) -> UnknownFormatError:
    held = f"holds {listed(others, 5)} instead of only named tensors" if others else "holds no state dict"
    if pickled := [
        key
        for key, item in others.items()
        if isinstance(item, Call) and isinstance(item.state, dict) and "_modules" in item.state
    ]:
        held = f"has a whole pickled module as {listed(pickled, 5)}, which only its own code can open"
    return UnknownFormatError(f"{held}. That is no damage, but ckptfix can't judge this kind of file")


def by_accelerate(folder: Folder, *, prefers_bin: bool = False) -> list[SavedModel]:
    """Return the models that `save_state` wrote because no hook took them: `model`, `model_1` and so on."""
    numbers = [int(match[1] or 0) for name in folder.files if (match := re.fullmatch(BY_ACCELERATE, name))]
    found = []
    for number in range(max(numbers, default=-1) + 1):
        stem = f"model_{number}" if number else "model"
        files = [f"{stem}.safetensors", f"pytorch_{stem}.bin"]
        found.append(read(folder, stem, files[::-1] if prefers_bin else files) or read_files(folder, stem, (files[0],)))
    empty = [model for model in found if all(state_dict(folder.peek(file).content) == {} for file in model.files)]
    if any(model.weights for model in found):  # A loss module that was prepared beside the model has no tensors.
        for file in (file for model in empty for file in model.files):
            reason = "holds no tensors, which is right only for a module that has none"
            folder.used[file] = UncheckedFile(file, folder.peek(file).content, reason=reason)
        return [model for model in found if model not in empty]
    return found


def are_all_it_loads(folder: Folder, target: Target) -> bool:
    """Return whether the script loads only accelerate's own model files, as one with no load hook does.

    Any other weights are then exports.
    """
    names = target.script_text.names if target.script_text and not target.layout else frozenset()
    files = folder.names(BY_ACCELERATE)
    if target.setup:
        return bool(files) and not target.setup.has_load_hook
    if not files or "load_state" not in names or "register_load_state_pre_hook" in names:
        return False
    # Without a save hook, the other weights may be of a model that the script saves and loads by hand.
    has_save_hook = "register_save_state_pre_hook" in names
    return has_save_hook or hold_lora(folder) or any(folder.peek(file).damage for file in files)


def hold_lora(folder: Folder) -> bool:
    """Return whether accelerate's own model files hold a LoRA."""
    files = folder.names(BY_ACCELERATE)
    return any("lora" in key for file in files for key in state_dict(folder.peek(file).content) or ())


def pretrained(folder: Folder, *, variants: bool = False) -> list[SavedModel]:
    """Return the models in subfolders, the denoiser first. A config alone is a model whose weights are missing."""
    inner = (name for name in folder.files if name.count("/") == 1 and not name.startswith((".", "checkpoint")))
    subfolders = sorted({name.partition("/")[0] for name in inner})
    found = [
        model for subfolder in subfolders if (model := in_folder(folder, subfolder, f"{subfolder}/", variants=variants))
    ]
    return sorted(found, key=lambda model: model.component.startswith("text_encoder"))


def in_folder(folder: Folder, component: str, home: str, *, variants: bool = False) -> SavedModel | None:
    """Return the model that `save_pretrained` wrote under the path prefix `home`, or None if there is none."""
    files = [f"{home}{file}" for file in _PRETRAINED]
    if variants:
        names = (match for name in folder.files if (match := re.match(rf"{re.escape(home)}\w+\.(\w+)[.-]\w", name)))
        kinds = sorted({match[1] for match in names} - {"safetensors", "bin"})
        files += [re.sub(r"(?=\.\w+$)", f".{kind}", file) for kind in kinds for file in files]
    has_config = f"{home}config.json" in folder.files
    model = read(folder, component, files)
    if model is None and has_config and not (variants and in_other_format(folder, home)):
        model = absent(folder, component, home)
    elif model is None and f"{home}adapter_config.json" in folder.files and not in_other_format(folder, home):
        model = read_files(folder, component, (f"{home}adapter_model.safetensors",))
    return with_config(folder, model, f"{home}config.json") if model else None


def in_other_format(folder: Folder, home: str) -> list[str]:
    """Return the files that may hold a saved model's weights for another library, or under a name of its own."""
    names = folder.names(rf"{re.escape(home)}[^./][^/]*\.({_OTHER_FORMATS})")
    return [name for name in names if name != f"{home}training_args.bin"]


def absent(folder: Folder, component: str, home: str) -> SavedModel:
    """Return a model whose usual weights file is expected under `home`, and note that file if it is missing."""
    config = jsonfile.read_or_empty(folder.files.get(f"{home}config.json"))
    file = "model.safetensors" if is_by_transformers(config) else usual_file(component)
    return read_files(folder, component, (home + file,))


def is_by_transformers(config: State) -> bool:
    """Return whether a model's config was saved by transformers, and not by diffusers."""
    return "transformers_version" in config and "_class_name" not in config


def with_config(folder: Folder, model: SavedModel, file: str) -> SavedModel:
    """Return the model with its config from this file, if the file is there, checked against the weights."""
    if file not in folder.files:
        return model
    return replace(model, config=folder.use_json(file, partial(model_configs.check, model.tensors)))


def indexes(found: Sequence[SavedModel]) -> dict[str, Index]:
    """Return the shard indexes of all these models, by file name."""
    return {file: index for model in found for file, index in model.indexes.items()}


def usual_file(component: str) -> str:
    """Return the name of the file in which `save_pretrained` usually stores this component's weights."""
    return "model.safetensors" if component.startswith("text_encoder") else "diffusion_pytorch_model.safetensors"


def read(folder: Folder, component: str, choices: Sequence[str]) -> SavedModel | None:
    """Return the model in the first of these files that is there, whole or in shards, or None if none is."""
    for file in choices:
        index = f"{file}.index.json"
        stem, _, suffix = file.rpartition(".")
        shards = folder.names(rf"{re.escape(stem)}-\d{{5}}-of-\d{{5}}\.{suffix}")
        # With both, diffusers takes the index, and transformers and accelerate the one file.
        if file in folder.files and not (index in folder.files and "diffusion_pytorch_model" in file):
            return read_files(folder, component, (file,))
        if shards or index in folder.files:
            saved = (folder.use_json(index, _check_index) if index in folder.files else None) or {}
            files = _shards(index, saved, shards)
            return replace(read_files(folder, component, files or (file,)), indexes={index: Index(files, saved)})
    return None


def _check_index(index: State) -> None:
    files = index.get("weight_map")
    if not (isinstance(files, dict) and files and isinstance(index.get("metadata"), dict)):
        raise DamagedFileError("lacks the `weight_map` or the `metadata` of an index")
    if not all(isinstance(file, str) and re.fullmatch(r"\w[^/\\\0]*", file) for file in files.values()):
        raise DamagedFileError("names a shard that is not in its own folder")


def _shards(index: str, saved: State, present: Sequence[str]) -> tuple[str, ...]:
    """Return the shards that the index names, or else the first one present, and all that their names imply."""
    parent = PurePosixPath(index).parent
    files = {str(parent / file) for file in saved.get("weight_map", {}).values()} or set(present[:1])
    for file in list(files):
        if match := re.fullmatch(r"(.*)-\d{5}-of-(0\d{4})(\.\w+)", file):
            files |= {f"{match[1]}-{n:05}-of-{match[2]}{match[3]}" for n in range(1, int(match[2]) + 1)}
    return tuple(sorted(files))


def read_files(folder: Folder, component: str, files: tuple[str, ...]) -> SavedModel:
    """Return the model whose weights are in these files, and note any of them that is missing or damaged."""
    tensors_by_file = {file: folder.use(file, _tensors_of_model) for file in files}
    for file in files:
        content = folder.used[file].content
        if others := other_entries(content):
            reason = f"also holds {listed(others)}, which ckptfix carries along without checking"
            folder.used[file] = UncheckedFile(file, content, reason=reason)
    if not all(tensors_by_file.values()):
        return SavedModel(component, files, ())
    saved = [
        (file, key, tensor) for file, tensors in tensors_by_file.items() for key, tensor in (tensors or {}).items()
    ]
    keys = [key for _, key, _ in saved]
    names = model_keys.names(component, keys)
    is_pickled = not any(isinstance(folder.peek(file).content, Safetensors) for file in files)
    weights = tuple(Weight(file, key, tensor, names[key]) for file, key, tensor in saved)
    return SavedModel(component, files, weights, is_pickled and keys != sorted(keys))
