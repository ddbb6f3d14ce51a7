"""The input of an export: the LoRA's files, locked while they are read, and the model that the LoRA is for."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ckptfix.commands.export.run_facts import RunFacts
from ckptfix.commands.paths import Place
from ckptfix.core.checkpoint import Name
from ckptfix.core.errors import CkptfixError
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Base
from ckptfix.core.wording import listed
from ckptfix.models import catalog
from ckptfix.models.lora import base_models
from ckptfix.models.lora.base_models import BaseModel
from ckptfix.models.lora.known_models import KnownModel
from ckptfix.models.lora.layers import Lora, RefusalError
from ckptfix.models.lora.reading import SavedFile
from ckptfix.store import copy, disk, rollback
from ckptfix.targets import base_model
from ckptfix.trainers import lora_sources, recognition

_GENERIC_FILE_STEM = re.compile(
    r"pytorch_lora_weights|adapter_model|(diffusion_)?(pytorch_)?model(_\d+)?|custom_checkpoint_\d+"
)
_EMBEDDINGS = r"(.*_emb|learned_embeds.*)\.(safetensors|bin)"


@dataclass(frozen=True)
class ExportSource:
    """The files of the LoRA to export, with the stamps that show whether they change while they are read."""

    files: tuple[SavedFile, ...]
    paths: Mapping[str, Path]
    stamps: Mapping[str, tuple[int, int]]
    title: str  # The name for an output file, where the tool accepts any name.
    embeddings: tuple[str, ...]  # The files of the token embeddings that were trained with the LoRA.

    @property
    def metadata(self) -> dict[str, str]:
        return {key: text for file in self.files for key, text in file.metadata.items()}

    def check_unchanged(self) -> None:
        if disk.stamps(self.paths) != self.stamps:
            raise CkptfixError(f"{listed(self.paths.values())} changed while it was read; try again")


@contextmanager
def locked_for_reading(path: Path) -> Iterator[None]:
    """Hold a shared lock on the path's folder, so that no other ckptfix process changes it meanwhile.

    Raise CkptfixError if the path doesn't exist, is an unfinished copy, or has a change that was interrupted.
    """
    if not path.exists():
        raise CkptfixError(f"{path} is a link to nothing" if path.is_symlink() else f"{path} doesn't exist")
    is_whole_folder = path.is_dir() or recognition.is_one_save(path.parent)
    place = Place(path) if path.is_dir() else Place(path.parent, path.name, is_lone=not is_whole_folder)
    with disk.locked(place.folder, shared=True):
        if copy.is_incomplete(place.folder):
            raise CkptfixError(f"{place.folder} is a copy that was never finished; delete it and make it again")
        if rollback.is_interrupted(place.journals()):
            raise CkptfixError(f"a change to {place.path} was interrupted; `ckptfix repair` or `undo` settles it")
        yield


@contextmanager
def opened(path: Path, output: Path) -> Iterator[ExportSource]:
    """Lock and load the LoRA at `path`, and check that `output` is a valid place to export it to."""
    with locked_for_reading(path):
        source_path = path.parent if path.is_file() and recognition.is_one_save(path.parent) else path
        if source_path.is_dir() and output.resolve().is_relative_to(source_path.resolve()):
            raise CkptfixError(
                f"--output {output} is inside {source_path}, which export leaves as it is; name another folder"
            )
        copy.check_destination(source_path, output)
        folder = lora_sources.nearby(path)
        names = lora_sources.find(folder)
        paths = {name: folder.files[name] for name in names}
        stamps = disk.stamps(paths)
        files = tuple(lora_sources.load(folder, names))
        first_file = paths[names[0]].absolute()
        title = (
            (path if path.is_dir() else first_file.parent).resolve().name
            if _GENERIC_FILE_STEM.fullmatch(first_file.stem)
            else first_file.stem
        )
        yield ExportSource(files, paths, stamps, title or "lora", tuple(folder.names(_EMBEDDINGS)))


def stated_model(family: KnownModel | None, base: str | None) -> BaseModel:
    """Return the base model as `--model` and `--base` state it."""
    if base is None:
        return BaseModel(family)
    if not (Path(base).exists() or base_model.is_hub_id(base)):
        raise CkptfixError(f"--base {base} is neither a folder nor a Hub id")
    trouble = CkptfixError(f"--base {base} has no unet/config.json or transformer/config.json")
    for component in ("unet", "transformer"):
        try:
            config = base_model.read_config(Base(base), component)
        except CkptfixError as error:  # A Hub repository has only one of the two.
            config, trouble = None, error
        if config and "_class_name" in config:
            model = base_models.of_config(config)
            if family and model.choices and family not in model.choices:
                titles = listed(model.choices, conjunction="or")
                raise CkptfixError(f"--model {family.option} contradicts --base {base}, which is {titles}")
            return replace(model, family=family, name=None, rivals=()) if family else model
    raise trouble


def base_shapes(base: str | None) -> Mapping[Name, tuple[int, ...]]:
    """Return the shape of each weight of `--base`, or an empty mapping if it was not given."""
    return base_model.read_shapes(base, None) if base else {}


def model_of(lora: Lora, source: ExportSource, stated: BaseModel, run: RunFacts) -> BaseModel:
    """Return the model that the LoRA is for: as the user stated, as PEFT or the run recorded, or as it suggests."""
    if stated.family and stated.family not in base_models.possible(lora):
        message = f"it has layers for the {listed(lora.components)}, so it is not for {stated.family}"
        raise RefusalError("base-differs", message, "correct --model or --base")
    if stated.family and base_models.is_for_another(lora, stated.family.class_name):
        likelier = base_models.recognise(lora, {}).title or "another model"
        message = f"it has layers that {stated.family} lacks, and that {likelier} has"
        raise RefusalError("base-differs", message, "correct --model or --base")
    if stated.choices or stated.name:
        return stated
    for file in source.files:  # PEFT records the class that it wrapped.
        mapping = file.settings.get("auto_mapping")
        if isinstance(mapping, dict) and "Transformer" in (name := str(mapping.get("base_model_class"))):
            return base_models.of_class(name)
    fitting = {known.name for known in catalog.with_layers(lora.of("transformer"))}
    if "transformer" in lora.components and (recorded := next((name for name in run.classes if name in fitting), None)):
        return base_models.of_class(recorded)
    return base_models.recognise(lora, source.metadata, run.order, run.script)


def notes(source: ExportSource) -> Iterator[Finding]:
    """Yield a warning if the source has token embeddings, which are not exported."""
    if source.embeddings:
        message = f"the token embeddings in {listed(source.embeddings)} are not exported; load them beside the LoRA"
        yield Finding("embeddings-left-out", Severity.WARNING, message)


def assumptions(lora: Lora, source: ExportSource) -> Iterator[str]:
    """Yield the assumption that CLIP layers belong to the first text encoder, if the files don't say."""
    is_bare = not any(
        file.component or any("text_encoder" in key or "lora_te" in key for key in file.tensors)
        for file in source.files
    )
    if is_bare and "text_encoder" in lora.components:
        yield "Its CLIP layers are the first text encoder's (else put its files in a folder named text_encoder_2)."
