"""Add the hook's record of a save to a reading of the files, as long as those files are unchanged."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from ckptfix.core.checkpoint import Basis, Certainty, Checkpoint, Name
from ckptfix.core.process import Parameter, Record
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Libraries, Resume, Target, WantedOptimizer
from ckptfix.models import matching
from ckptfix.models.optimizers.decide import SlotOrder
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import lora_adapters, script_flags
from ckptfix.saves.folder import Folder
from ckptfix.store import derived_files
from ckptfix.store import record as store
from ckptfix.targets import choice
from ckptfix.targets import diffusers_scripts as stock

_EVIDENCE = "the names that were recorded at the save"


def applied(resume: Resume, folder: Folder, read: Callable[[Target], Resume | None]) -> Resume:
    """Return the reading with what the record tells, if there is one. `read` reads the folder for another target."""
    checkpoint, record = resume.checkpoint, store.read(folder.path)
    if record is None:
        return resume
    unchanged = {name for name in record.files if store.is_unchanged(record, name, folder.files)}
    last_file = resume.loader.behavior.last_file
    if record.is_overwritten and last_file in unchanged:  # A save writes that file last.
        checkpoint = replace(checkpoint, overwritten=frozenset(record.files.keys() - unchanged))
    elif not record.is_overwritten:
        position = record.position if _is_of_this_save(resume, unchanged) else None
        checkpoint = replace(checkpoint, as_recorded=frozenset(unchanged), position=position)
    models, saved = matching.of_setup(record.setup), checkpoint.model_tensors
    places = {} if matching.ambiguous_components(models, saved) else matching.match(models, saved)
    if checkpoint.weights and unchanged.issuperset(weight.file for weight in checkpoint.weights):
        checkpoint = _with_facts(checkpoint, record, places)
        if resume.loader.behavior.saves_each_rank and resume.checkpoint.processes:  # That holds even after `set`.
            checkpoint = replace(checkpoint, processes=resume.checkpoint.processes)
        elif not _has_its_processes(checkpoint, record, folder):
            checkpoint = replace(checkpoint, processes=None)
    resume = replace(resume, checkpoint=checkpoint)
    names = {place: name for name, place in places.items() if place.shape == saved[name].shape}
    for index, optimizer in enumerate(record.setup.optimizers):
        file = resume.loader.state_file("optimizer", index)
        order = tuple(names[parameter] for parameter in optimizer.parameters if parameter in names)
        saved_optimizer = checkpoint.optimizers.get(file)
        is_recorded = file in unchanged or derived_files.is_derived(folder.path, record, file, folder.files)
        if (
            saved_optimizer
            and is_recorded
            and len(set(order)) == len(optimizer.parameters) == len(saved_optimizer.names)
        ):
            resume = _with_order(resume, file, order, record, read)
    return _with_alphas(resume)


def _is_of_this_save(resume: Resume, unchanged: set[str]) -> bool:
    """Return whether something shows that the folder holds the recorded save, which may have been repaired since."""
    checkpoint = resume.checkpoint
    has_same_weights = bool(checkpoint.weights) and unchanged.issuperset(weight.file for weight in checkpoint.weights)
    return has_same_weights or not unchanged.isdisjoint([resume.loader.behavior.last_file, *checkpoint.optimizers])


def _has_its_processes(checkpoint: Checkpoint, record: Record, folder: Folder) -> bool:
    """Return whether the recorded number of processes still holds.

    `set --num-processes` moves the scheduler or adds RNG states, and either shows that it has changed.
    """
    schedulers = record.files.keys() & checkpoint.schedulers.keys()
    is_unmoved = all(derived_files.is_derived(folder.path, record, file, folder.files) for file in schedulers)
    return is_unmoved and len(checkpoint.random_states) <= record.processes


def _with_facts(checkpoint: Checkpoint, record: Record, places: Mapping[Name, Parameter]) -> Checkpoint:
    """Return the checkpoint with the recorded LoRA alphas, rsLoRA switch, base model and number of processes."""
    models = {
        name.component: record.setup.models[parameter.model]
        for name, parameter in places.items()
        if parameter.model is not None
    }
    alphas = {component: model.alpha for component, model in models.items() if model.alpha}
    adapter = checkpoint.adapter
    if adapter:
        is_stabilized = adapter.is_stabilized or any(model.lora.get("use_rslora") for model in models.values())
        adapter = replace(adapter, alphas={**alphas, **adapter.alphas}, is_stabilized=is_stabilized)
    return replace(checkpoint, adapter=adapter, base=record.base, processes=record.processes)


def _with_alphas(resume: Resume) -> Resume:
    """Use the recorded alpha wherever the script's alpha is only assumed to be that of the saved run."""
    saved, loader, command = resume.checkpoint.adapter, resume.loader, resume.target.command
    if saved is None or not saved.alphas:
        return resume
    follows_run = loader.choice.is_custom or (command is None and "lora_alpha" in loader.script.options)
    adapters = dict(loader.adapters)
    if follows_run and not (command and "lora_alpha" in command.flags):
        adapters = {
            component: replace(adapter, alpha=saved.alphas.get(component, adapter.alpha))
            for component, adapter in adapters.items()
        }
    elif loader.choice.is_custom and command and saved.is_stabilized and stock.RSLORA not in command.flags:
        adapters = lora_adapters.wanted(saved, loader.choice, resume.target)  # Only the record showed rsLoRA.
    assumptions = tuple(text for text in loader.assumptions if text != loader.alpha_assumption)
    return replace(resume, loader=replace(loader, adapters=adapters, assumptions=assumptions))


def _with_order(
    resume: Resume, file: str, order: tuple[Name, ...], record: Record, read: Callable[[Target], Resume | None]
) -> Resume:
    """Name the optimizer's slots in the recorded order, and work out the order that the script will have now.

    A script that had its own order is assumed to keep it. One that had its libraries' order follows those libraries.
    """
    checkpoint, loader, target = resume.checkpoint, resume.loader, resume.target
    saved = state.renamed(checkpoint.optimizers[file], SlotOrder(Certainty.DECIDED, _EVIDENCE, order, Basis.RECORD))
    checkpoint = replace(checkpoint, optimizers={**checkpoint.optimizers, file: saved})
    wanted = next((optimizer for optimizer in loader.optimizers if optimizer.file == file), None)
    if wanted is None:
        return replace(resume, checkpoint=checkpoint)
    was_stock = any(record.script in script.files for script in stock.ALL) and not choice.is_own_script(target)
    is_stock = was_stock or choice.named(target) is not None
    current_order = _order(loader.optimizers, file)
    follows = set(current_order) == set(order) and (
        is_stock or order in (current_order, _order_at_save(record, target, file, read))
    )
    if is_stock and follows:
        groups = wanted.groups
    else:
        position = {name: index for index, name in enumerate(current_order if follows else order)}
        groups = tuple(tuple(sorted(group.names, key=position.__getitem__)) for group in saved.groups)
    if len(groups) != len(wanted.settings):
        settings = script_flags.wanted_optimizer(checkpoint, order, loader.choice, target, file).settings
        wanted = replace(wanted, settings=settings[:1] * len(groups))
    optimizers = tuple(
        replace(wanted, groups=groups) if optimizer.file == file else optimizer for optimizer in loader.optimizers
    )
    chosen = loader.choice if is_stock else replace(loader.choice, rivals=())
    sources = {**loader.sources, Fact.ORDER: Source.PROCESS}
    return replace(
        resume, checkpoint=checkpoint, loader=replace(loader, optimizers=optimizers, choice=chosen, sources=sources)
    )


def _order_at_save(
    record: Record, target: Target, file: str, read: Callable[[Target], Resume | None]
) -> tuple[Name, ...]:
    """Return the optimizer's order under the recorded libraries, or nothing if they are the same as the target's."""
    libraries = Libraries(record.libraries)
    then = read(replace(target, libraries=libraries)) if libraries != target.libraries else None
    return _order(then.loader.optimizers, file) if then else ()


def _order(optimizers: Iterable[WantedOptimizer], file: str) -> tuple[Name, ...]:
    return tuple(
        name for optimizer in optimizers if optimizer.file == file for group in optimizer.groups for name in group
    )
