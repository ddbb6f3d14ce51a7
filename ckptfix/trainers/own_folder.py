"""Read a folder that a plain loop fills by hand: weights from `save_pretrained` or the like, and `torch.save` files.

The script may call its files anything, so each is known by its form. Nothing is respelled, reordered or rebuilt.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ckptfix.core.behavior import HowToResume
from ckptfix.core.checkpoint import Address, Certainty, Checkpoint, Name, Optimizer, State
from ckptfix.core.errors import UnsupportedError
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Choice, Libraries, Loader, Precision, Resume, Target, WantedWeight
from ckptfix.core.tensor import tensors_in
from ckptfix.formats.detect import state_dict
from ckptfix.models.lora import adapter, peft_keys
from ckptfix.models.optimizers import moments
from ckptfix.models.optimizers.decide import SlotOrder
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import foreign_optimizers, lora_adapters, model_files, peft_files, siblings
from ckptfix.saves.folder import Folder
from ckptfix.saves.model_files import SavedModel
from ckptfix.store import disk
from ckptfix.targets import choice
from ckptfix.targets.scripts import averaging, by_hand, plain_loop, script_text
from ckptfix.trainers.interface import Trainer
from ckptfix.trainers.one_file import parts as in_file
from ckptfix.trainers.one_file import run_files, saved_arguments, states
from ckptfix.trainers.one_file.parts import Keys, Parts
from ckptfix.trainers.transformers import trainer as transformers

_SCRIPT = replace(choice.generic("torch-folder"), options=frozenset())
_BEHAVIOR = replace(states.PLAIN, how_to_resume=HowToResume(call="your script's own way of loading {path!r}"))
_OF_OTHERS = rf"{state.CUSTOM}|random_states_\d+\.pkl|model_index\.json"
_LIKE_ACCELERATES = f"{state.OPTIMIZERS}|{state.SCHEDULERS}"
_WEIGHTS = rf"(?!{_LIKE_ACCELERATES})([^/]*/)?[^/]*\.(safetensors|bin)"
_MOST_FILES = 64  # A folder with more holds cached tensors, which are not worth opening.
_PUT_BACK = "put back a sound copy, or resume from another checkpoint. The weights are not in this file"
_ASSUMPTION = "The script that wrote it builds the same model and loads every file again; `verify -- COMMAND` checks."


def read(folder: Folder, target: Target) -> Resume | None:
    """Read a folder whose optimizer was saved with `torch.save`, or return None if it is of another kind."""
    if target.setup or (not target.layout and folder.names(_OF_OTHERS)):
        return None
    previous = _previous(folder)
    if not (target.layout or _is_by_hand(folder, previous, target)):
        return None
    held = _parts_by_file(folder)
    models = [*_saved_whole(folder, previous), *_saved_by_torch(folder, held)]
    lost = _lost(folder, previous, target, has_weights=bool(models)) if previous else []
    checkpoint = _checkpoint(folder, held, models)
    optimizers, schedulers = checkpoint.optimizers, checkpoint.schedulers
    scheduler = next(iter(schedulers)) if len(schedulers) == len(optimizers) == 1 else None
    state_files = [*(file for file, parts in held.items() if parts.optimizers), *lost]
    chosen, target = lora_adapters.with_passed_flags(Choice(_SCRIPT, is_custom=True), target)
    built = None if lora_adapters.may_load_config(target) else checkpoint.adapter
    loader = Loader(
        choice=chosen,
        gate=next(iter([*state_files, *(file for model in models for file in model.files)]), "optimizer.pt"),
        behavior=_BEHAVIOR,
        weights={weight.name: WantedWeight(weight.file, weight.key) for weight in checkpoint.weights if weight.name},
        required=frozenset([*state_files, *(file for model in models for file in model.files)]),
        optimizers=tuple(foreign_optimizers.wanted(name, saved, scheduler) for name, saved in optimizers.items()),
        trained=_trained(checkpoint),
        adapters=lora_adapters.as_saved(built, chosen, target) if built else {},
        unchecked=() if state_files else ("it holds no optimizer, so that starts again",),
        precision=Precision.FP16 if checkpoint.scalers else Precision.NO,
        assumptions=(_ASSUMPTION,),
        sources={Fact.WRAPPERS: Source.FILES, **dict(states.sources(Parts(), target))},
    )
    return Resume(checkpoint, target, loader, folder.reads_values)


def _checkpoint(folder: Folder, held: Mapping[str, Parts], models: Sequence[SavedModel]) -> Checkpoint:
    """Return the checkpoint of these models and of the other parts that the folder's files hold."""

    def pattern(places: Callable[[Parts], Sequence[Keys]]) -> str:
        addresses = (Address(file, keys) for file, parts in held.items() for keys in places(parts))
        return "|".join(re.escape(_exposed(folder, address)) for address in addresses)

    saved = folder.use_all(pattern(lambda parts: parts.optimizers), state.optimizer)
    schedulers = folder.use_all(pattern(lambda parts: parts.schedulers), state.scheduler)
    scalers = folder.use_all(pattern(lambda parts: parts.scalers), state.scaler)
    checkpoint = Checkpoint(
        path=folder.path,
        kind="training state of a plain loop",
        step=next((parts.steps for parts in held.values() if parts.steps is not None), None),
        listing=frozenset(folder.files),
        files=folder.used,
        weights=tuple(weight for model in models for weight in model.weights),
        addresses=folder.addresses,
        indexes=model_files.indexes(models),
        schedulers=schedulers,
        scalers=scalers,
        logged_flags={flag: value for parts in held.values() for flag, value in saved_arguments.of(parts).items()},
    )
    checkpoint = _with_adapter(checkpoint, folder)
    return replace(checkpoint, optimizers={name: _named(each, checkpoint, held) for name, each in saved.items()})


def _exposed(folder: Folder, address: Address) -> str:
    return folder.expose(address) if address.path else address.file


def _lost(folder: Folder, previous: Folder, target: Target, *, has_weights: bool) -> list[str]:
    """Mark and return the needed files that are gone or can't be read. The save before tells what they held."""
    usual = _parts_by_file(previous)
    needed = (
        name
        for name, parts in usual.items()
        if parts.optimizers
        or (parts.models and not has_weights)
        or (parts.schedulers and (name in folder.files or _is_still_scheduled(folder, usual, name, target)))
    )
    unknown = folder.files.keys() - set(_state_files(folder))
    lost = [name for name in needed if name not in unknown and folder.peek(name).damage]
    for name in lost:
        folder.use(name, lambda content: content)
        if has_weights and not (usual[name].models or folder.used[name].remedy):
            folder.used[name] = replace(folder.used[name], remedy=_PUT_BACK)
    return lost


def _is_still_scheduled(folder: Folder, before: Mapping[str, Parts], file: str, target: Target) -> bool:
    """Return whether the run still has the scheduler of this file. A later phase of it may do without."""
    if script_text.names_file(target.command, file) and not by_hand.may_load(target.command, file):
        return False
    now, then = _groups(_parts_by_file(folder)), _groups(before)
    has_moved = [group.get("lr") for group in now] != [group.get("lr") for group in then]
    return has_moved and [group.keys() for group in now] == [group.keys() for group in then]


def _groups(held: Mapping[str, Parts]) -> list[State]:
    lists = (parts.at((*keys, "param_groups")) for parts in held.values() for keys in parts.optimizers)
    return [group for groups in lists if isinstance(groups, list) for group in groups if isinstance(group, dict)]


def is_save(path: Path) -> bool:
    """Return whether this is a folder in which a plain loop has saved an optimizer and weights."""
    with suppress(OSError):
        if any(file.name.endswith(run_files.SUFFIXES) for file in path.iterdir()):
            return _is_by_hand(Folder(path, disk.listing(path), reads_values=False), None, Target(Libraries({})))
    return False


def _is_by_hand(folder: Folder, previous: Folder | None, target: Target) -> bool:
    """Return whether this folder or the save before it has an optimizer, and no library's trainer wrote them."""
    saves = [folder, previous] if previous else [folder]
    may_borrow_names = plain_loop.saves_by_hand(target.command) or _never_finishes(saves, target)
    if any(_is_of_others(save, target, may_borrow_names=may_borrow_names) for save in saves):
        return False
    if any(_is_one_split_save(save) for save in saves):
        return True
    has_no_state = not any(parts.optimizers or parts.models for parts in _parts_by_file(folder).values())
    return has_no_state and bool(folder.names(_WEIGHTS)) and plain_loop.saves_by_hand(target.command)


def _never_finishes(saves: Sequence[Folder], target: Target) -> bool:
    """Return whether two saves in a row have accelerate's optimizer file, and none that it writes after that."""
    has_only_optimizer = (
        state.OPTIMIZER in save.files and not save.names(rf"{state.SCHEDULERS}|pytorch_lora_weights\..*")
        for save in saves
    )
    return target.command is None and len(saves) > 1 and all(has_only_optimizer)


def _is_of_others(folder: Folder, target: Target, *, may_borrow_names: bool) -> bool:
    if folder.names(_OF_OTHERS) or (folder.names(_LIKE_ACCELERATES) and not may_borrow_names):
        return True
    return transformers.has_its_signs(folder, target)


def _is_one_split_save(folder: Folder) -> bool:
    """Return whether the folder has an optimizer and, in another file, weights. It must not hold several saves."""
    held = _parts_by_file(folder)
    with_optimizer = [file for file, parts in held.items() if parts.optimizers]
    if not with_optimizer or len({re.sub(r"[0-9]+", "0", file) for file in with_optimizer}) < len(with_optimizer):
        return False
    if folder.names(_WEIGHTS):
        return True
    return not any(parts.is_whole_state for parts in held.values()) and any(parts.models for parts in held.values())


def _previous(folder: Folder) -> Folder | None:
    sibling = siblings.previous_of(folder.path, even_if_repaired=True)
    with suppress(OSError):
        return Folder(sibling.path, disk.listing(sibling.path), reads_values=False) if sibling else None
    return None


def _state_files(folder: Folder) -> Iterator[str]:
    """Yield the files at the top of the folder that `torch.save` wrote, or may have begun."""
    names = [name for name in folder.files if "/" not in name and name.endswith(run_files.SUFFIXES)]
    names += folder.names(_LIKE_ACCELERATES)
    for name in names if len(names) <= _MOST_FILES else ():
        with suppress(UnsupportedError):
            folder.peek(name)
            yield name


def _parts_by_file(folder: Folder) -> dict[str, Parts]:
    return {name: in_file.with_bare(folder.peek(name).content) for name in _state_files(folder)}


def _saved_whole(folder: Folder, previous: Folder | None) -> Iterator[SavedModel]:
    """Yield the models and adapters of `save_pretrained`, and those in other safetensors files."""
    has_weights = folder.names(r"[^/]*\.(safetensors|bin)|adapter_config\.json")
    at_top = model_files.in_folder(folder, "model", "") if has_weights else None
    found = [*([at_top] if at_top else []), *model_files.pretrained(folder)]
    yield from found
    lost = _saved_whole(previous, None) if previous else ()
    others = {*folder.names(r"[^/]*\.safetensors"), *(file for model in lost for file in model.files if not found)}
    for file in sorted(others - {file for model in found for file in model.files}):
        yield model_files.read_files(folder, file.partition(".")[0], (file,))


def _saved_by_torch(folder: Folder, held: Mapping[str, Parts]) -> Iterator[SavedModel]:
    for address in (Address(file, keys) for file, parts in held.items() for keys in parts.models):
        name = _exposed(folder, address)
        if state_dict(folder.peek(name).content):
            yield model_files.read_files(
                folder, ".".join([address.file.partition(".")[0], *map(str, address.path)]), (name,)
            )


def _with_adapter(checkpoint: Checkpoint, folder: Folder) -> Checkpoint:
    """Return the checkpoint with its LoRA described, if one file at the top of the folder holds just that."""
    config = (folder.use_json(peft_files.CONFIG) if peft_files.CONFIG in folder.files else None) or {}
    files = {weight.file for weight in checkpoint.weights if ".lora_A.weight" in weight.key and "/" not in weight.file}
    if len(files) != 1 or config.get("peft_type", "LORA") != "LORA":
        return checkpoint
    (file,) = files
    tensors = {weight.key: weight.tensor for weight in checkpoint.weights if weight.file == file}
    named = peft_files.weights_of(file, tensors, peft_keys.loaded_keys(tensors), config)
    described = adapter.describe({w.name: w.tensor for w in named if w.name}, peft_files.settings_of(config))
    if not described.ranks:
        return checkpoint
    return replace(
        checkpoint,
        kind="LoRA of a plain loop",
        weights=(*named, *(weight for weight in checkpoint.weights if weight.file != file)),
        adapter=described,
        settings={peft_files.CONFIG: config} if config else {},
    )


def _trained(checkpoint: Checkpoint) -> frozenset[Name]:
    """Return the weights that have the shape of an optimizer's state, and are no average."""
    shapes = {moments.shape(slot) for saved in checkpoint.optimizers.values() for slot in saved.state.values()}
    return frozenset(
        name
        for name, tensor in checkpoint.tensors.items()
        if tensor.dtype.can_be_trained and not averaging.is_average(name.component)
        if tensor.shape in shapes or shapes <= {None}
    )


def _named(saved: state.SavedOptimizer, checkpoint: Checkpoint, held: Mapping[str, Parts]) -> Optimizer:
    """Return the optimizer, marked as another run's only if every tensor that it could train has been read."""
    loose = [
        parts for parts in held.values() if not (parts.optimizers or parts.models) and any(tensors_in(parts.value))
    ]
    if loose or state.unread_weights(checkpoint):
        return saved.named(SlotOrder(Certainty.UNCHECKED, "the script has an order of its own"))
    return foreign_optimizers.named(saved, checkpoint.weights)


TRAINER = Trainer("folders that a plain loop saves by hand", (_SCRIPT,), read)
