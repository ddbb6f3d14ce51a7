"""Read a checkpoint that is one file. Each part of it is given a name, by which rules treat it like a file."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckptfix.core.behavior import Behavior, HowToResume
from ckptfix.core.checkpoint import Address, Certainty, Checkpoint, Name, Optimizer
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Choice, Loader, Precision, Reception, Resume, Target, WantedOptimizer, WantedWeight
from ckptfix.core.tensor import tensors_in
from ckptfix.models.lora import leaks
from ckptfix.models.optimizers import moments
from ckptfix.models.optimizers.decide import SlotOrder
from ckptfix.rules import rule
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import model_files, model_order
from ckptfix.saves.folder import Folder
from ckptfix.saves.model_files import SavedModel
from ckptfix.targets import choice
from ckptfix.targets.scripts import averaging, plain_loop, script_text
from ckptfix.trainers.interface import Trainer
from ckptfix.trainers.one_file import parts as in_file
from ckptfix.trainers.one_file import run_files, saved_arguments
from ckptfix.trainers.one_file.parts import Keys, Parts

_SCRIPT = replace(choice.generic("torch"), options=frozenset())
PLAIN = Behavior(
    name="your script",
    library="torch",
    how_to_resume=HowToResume(call="your script's own torch.load({path!r})"),
    is_by_hand=True,
    schedules_each_process=False,
    safe_loading_since={"torch": (2, 6)},
    arrays_since=None,
    may_load_unsafely=True,
)
_LIGHTNING = replace(PLAIN, name="Lightning", how_to_resume=HowToResume(call="trainer.fit(model, ckpt_path={path!r})"))
_LOADS_UNSAFELY = re.compile(r"weights_only[\"']?\s*[=:]\s*(?!True)|safe_globals|pickle_module|NO_WEIGHTS_ONLY")


def read(folder: Folder, target: Target) -> Resume | None:
    """Read a file that holds a training state, or a folder that has just one. Return None for anything else."""
    file = _state_file(folder) if not target.setup else None
    if file is None:
        return None
    parts = folder.use(file, in_file.of) or Parts()

    def exposed(places: Sequence[Keys]) -> list[str]:
        return [folder.expose(Address(file, keys)) for keys in places]

    def pattern(places: Sequence[Keys]) -> str:
        return "|".join(map(re.escape, exposed(places)))

    models = [
        model
        for keys, name in zip(parts.models, exposed(parts.models), strict=True)
        if (model := model_files.read(folder, ".".join(map(str, keys)), [name]))
    ]
    saved = folder.use_all(pattern(parts.optimizers), state.optimizer)
    schedulers = folder.use_all(pattern(parts.schedulers), state.scheduler)
    scalers = folder.use_all(pattern(parts.scalers), state.scaler)
    counters = exposed(_counters(parts))
    for name in counters:
        folder.use(name, lambda content: content)
    checkpoint = Checkpoint(
        path=folder.path,
        kind="Lightning checkpoint" if parts.is_lightning else "training state in one file",
        step=parts.steps,
        listing=frozenset(folder.files),
        files=folder.used,
        weights=tuple(weight for model in models for weight in model.weights),
        addresses=folder.addresses,
        optimizers={name: _named(optimizer, models, parts) for name, optimizer in saved.items()},
        schedulers=schedulers,
        scalers=scalers,
        logged_flags=saved_arguments.of(parts),
    )
    places = {
        weight.name: WantedWeight(weight.file, unwrap(weight.key))
        for model in models
        for unwrap in [leaks.in_average if _holds_a_module(model, models) else leaks.stripped]
        for weight in model.weights
        if weight.name
    }
    loader = Loader(
        choice=Choice(_SCRIPT, is_custom=True),
        gate=file,
        behavior=_LIGHTNING if parts.is_lightning else PLAIN,
        can_set=True,
        weights=places,
        reception={w: Reception.LEAKED for w in checkpoint.weights if w.name and w.key != places[w.name].key},
        is_strict=True,
        trained=_trained(checkpoint, models),
        required=frozenset([file, *(name for model in models for name in model.files)]),
        optimizers=tuple(_wanted(checkpoint, models, target)),
        precision=Precision.FP16 if scalers else Precision.NO,
        step_parts=tuple(counters),
        assumptions=(_assumption(parts),) if models else (),
        sources=dict(sources(parts, target)),
        unchecked=tuple(_absences(checkpoint, parts)),
    )
    return Resume(checkpoint, target, loader, folder.reads_values)


def _state_file(folder: Folder) -> str | None:
    """Return the one file that holds the training state, or None if there is no such file."""
    if folder.is_lone:
        (name,) = folder.files
        parts = in_file.of(folder.peek(name).content)
        is_checkpoint = parts.is_whole_state or parts.is_lightning or (parts.models and (parts.step or parts.epoch))
        return name if is_checkpoint else None
    names = [name for name in folder.files if "/" not in name and name.endswith(run_files.SUFFIXES)]
    whole = [name for name in names if in_file.of(folder.peek(name).content).is_whole_state]
    if len(whole) == 1:
        return whole[0]
    is_all_it_holds = len(names) == 1 and not folder.names(r".*\.(safetensors|bin|pkl)")
    return names[0] if is_all_it_holds and run_files.is_damaged_save(folder.files[names[0]]) else None


def _holds_a_module(model: SavedModel, models: Sequence[SavedModel]) -> bool:
    """Return whether a leading `module.` is the model's own, since it averages another model that has none."""
    is_beside_bare = any(not any(w.key.startswith("module.") for w in other.weights) for other in models)
    is_named = averaging.is_average(model.component) and is_beside_bare
    return is_named or any(weight.key == "n_averaged" for weight in model.weights)


def _counters(parts: Parts) -> list[Keys]:
    """Return the places of the counters that a change of the step must move."""
    places = [parts.step] if parts.step else []
    if parts.is_lightning:
        in_use = [keys for keys in in_file.LOOP_STEPS if parts.count((*keys, "completed"))]
        places += [(*keys, stage) for keys in in_use for stage in ("ready", "completed")]
        places.append(("loops", "fit_loop", "epoch_loop.state_dict", "_batches_that_stepped"))  # Loggers count by it.
    return [keys for keys in places if parts.count(keys) is not None]


def _named(saved: state.SavedOptimizer, models: Sequence[SavedModel], parts: Parts) -> Optimizer:
    """Name an optimizer's slots. It was saved in one go with these weights, so it can't be another run's."""
    of_optimizers = {id(tensor) for keys in parts.optimizers for tensor in tensors_in(parts.at(keys))}
    others = [tensor for tensor in tensors_in(parts.value) if id(tensor) not in of_optimizers]
    optimizer = model_order.with_names(saved, models, others, is_stock=False)
    if optimizer.certainty is Certainty.UNKNOWN:
        return saved.named(SlotOrder(Certainty.UNCHECKED, "it also trains tensors that are not in the file"))
    return optimizer


def _wanted(checkpoint: Checkpoint, models: Sequence[SavedModel], target: Target) -> Iterator[WantedOptimizer]:
    """Yield the optimizers that the script builds. They are the saved ones, in the order of the target's libraries."""
    is_paired = len(checkpoint.schedulers) == len(checkpoint.optimizers) == 1
    for file, saved in checkpoint.optimizers.items():
        groups = tuple(group.names for group in saved.groups)
        if saved.certainty.has_names and len(groups) == 1:
            trained = [model for model in models if not model.parameters.keys().isdisjoint(saved.names)]
            groups = (model_order.order(trained, target.libraries) or saved.names,)
        scheduler = next(iter(checkpoint.schedulers)) if is_paired else None
        yield WantedOptimizer(file, scheduler, saved.kind, groups, tuple(group.settings for group in saved.groups))


def _trained(checkpoint: Checkpoint, models: Sequence[SavedModel]) -> frozenset[Name]:
    """Return the parameters that may be trained: those with the shape of a state, if the states have shapes."""
    shapes = {moments.shape(slot) for saved in checkpoint.optimizers.values() for slot in saved.state.values()}
    parameters = model_order.parameters(models)
    return frozenset(name for name, tensor in parameters.items() if tensor.shape in shapes or shapes <= {None})


def sources(parts: Parts, target: Target) -> Iterator[tuple[Fact, Source]]:
    """Yield where each fact about the script that loads these parts comes from."""
    yield from ((Fact.KEYS, Source.FILES), (Fact.ORDER, Source.FILES), (Fact.OPTIMIZER, Source.RUN))
    source = (target.command and script_text.source(target.command)) or ""
    # Before 2.6, Lightning turned the safe loader off by itself.
    is_recent = "weights_only" in source or re.match(r"2\.([6-9]|\d\d)|[3-9]", str(parts.at((in_file.LIGHTNING,))))
    loads = "ckpt_path" in source and is_recent if parts.is_lightning else plain_loop.loads_its_state(target.command)
    if loads and not _LOADS_UNSAFELY.search(source):
        yield Fact.LOADING, Source.USER


def _assumption(parts: Parts) -> str:
    if parts.is_lightning:
        return "It is resumed by Trainer.fit with ckpt_path, and by the same module and optimizers."
    return "The script that wrote it builds the same model and loads every part again; `verify -- COMMAND` checks."


def _absences(checkpoint: Checkpoint, parts: Parts) -> Iterator[str]:
    """Yield a sentence for each part that a plain script did not save. It may well do without."""
    if parts.models and not (parts.optimizers or parts.is_lightning):
        yield "it holds no optimizer, so that starts again unless the script keeps it in another file"
    is_scheduled = any("initial_lr" in saved.groups[0].settings for saved in checkpoint.optimizers.values())
    if is_scheduled and not any("sched" in str(key).lower() and item for key, item in parts.value.items()):
        yield "the run has a scheduler that is not in the file, so the script must bring that to the right step"


TRAINER = Trainer(
    "single files of torch.save or Lightning",
    (_SCRIPT,),
    read,
    rules=rule.in_package("ckptfix.trainers.one_file.rules"),
    saves=run_files.saves,
    can_set=True,
    reads_lone_files=True,
)
