"""Fixes of the optimizer, the scheduler and the scaler that more than one defect calls for."""

from collections.abc import Iterator

from ckptfix.core.checkpoint import Certainty, Optimizer, OptimizerKind, State
from ckptfix.core.edits import PutFile
from ckptfix.core.findings import Fix, Safety
from ckptfix.core.target import Resume, WantedOptimizer
from ckptfix.core.wording import count
from ckptfix.formats import values
from ckptfix.formats.torchzip import TorchZip
from ckptfix.models.optimizers import class_signs
from ckptfix.models.optimizers.fit import Slot
from ckptfix.rules.files import state_skipped
from ckptfix.rules.steps import counters
from ckptfix.saves import siblings
from ckptfix.saves.accelerate_state import UNUSED_SCALER, unread
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.targets.scripts import prepared

_HYPERPARAMETERS = ("lr", "initial_lr", "betas", "eps", "weight_decay")
_CHANGING_SCHEDULES = ("linear", "cosine", "cosine_with_restarts", "polynomial", "constant_with_warmup")
_DEPTH = 3  # A scheduler is looked for this deep in a script's own files.


def named_optimizers(resume: Resume) -> Iterator[tuple[Optimizer, WantedOptimizer]]:
    """Yield each saved optimizer whose slots have names, with what the loader wants of it."""
    for wanted in resume.loader.optimizers:
        saved = resume.checkpoint.optimizers.get(wanted.file)
        if saved and saved.certainty.has_names:
            yield saved, wanted


def fitting_optimizers(resume: Resume) -> Iterator[tuple[Optimizer, WantedOptimizer]]:
    """Yield each saved optimizer that may belong to these weights, with what the loader wants of it.

    Unlike `named_optimizers`, this includes those whose order is not known.
    """
    for wanted in resume.loader.optimizers:
        saved = resume.checkpoint.optimizers.get(wanted.file)
        if saved and saved.certainty is not Certainty.UNKNOWN:
            yield saved, wanted


def slots(optimizer: Optimizer) -> list[Slot]:
    """Return an optimizer's states by position, as its file has them."""
    return [Slot(optimizer.state.get(name, {}), group.settings) for group in optimizer.groups for name in group.names]


def source_groups(saved: Optimizer | None, wanted: WantedOptimizer, available: int) -> list[int]:
    """Return, for each wanted group, the index of the one among `available` saved groups that gives its settings."""
    if saved and saved.certainty is not Certainty.UNKNOWN and len(saved.groups) == available:
        index = {name: i for i, group in enumerate(saved.groups) for name in group.names}
        return [index[names[0]] if names else 0 for names in wanted.groups]
    return [min(i, available - 1) for i in range(len(wanted.groups))]


def warm_start(resume: Resume, wanted: WantedOptimizer, safety: Safety) -> Fix | None:
    """Return a fix that writes an optimizer with no history, or None if none can be made.

    The step counts go too, because zeroed moments with old counts make the first steps far too large.
    """
    saved = resume.checkpoint.optimizers.get(wanted.file)
    if wanted.file in resume.loader.starts_afresh:
        return state_skipped.going_without(resume, wanted.file, safety)
    if resume.checkpoint.sharding:
        return None  # Only its engine writes an optimizer in shards.
    if not wanted.groups or not (wanted.scheduler_file or saved or "lr" in wanted.settings[0]):
        return None  # With no scheduler, a rate that was made up would hold for the rest of the run.
    groups, start = [], 0
    for names, settings in zip(wanted.groups, _warm_settings(resume, saved, wanted), strict=True):
        groups.append({**settings, "params": list(range(start, start + len(names)))})
        start += len(names)
    if saved and saved.kind is wanted.kind:
        source = "as saved"
    elif wanted.source:
        source = wanted.source
    elif resume.target.setup:
        source = "the script's own"
    elif resume.target.command:
        source = "from the training command"
    else:
        source = "the stock script's defaults; for your own, give the training command"

    def formatted(key: str) -> str:
        numbers = (group[key] if isinstance(group[key], tuple) else values.number(group[key]) for group in groups)
        return " and ".join(f"{n:g}" if isinstance(n, float) else str(n).lower() for n in dict.fromkeys(numbers))

    shown = [key for key in ("betas", "eps", "momentum", "weight_decay") if all(key in group for group in groups)]
    called = class_signs.name_of(groups[0], set()) if wanted.kind is OptimizerKind.OTHER else wanted.kind.value
    called = "Adam" if called == "AdamW" and groups[0].get("decoupled_weight_decay") is False else called
    description = (
        f"warm start with a new {(called or 'optimizer').removeprefix('a ')}, whose moments begin at zero: "
        f"{', '.join(f'{key} {formatted(key)}'.replace('_', ' ') for key in shown)} ({source}); "
        f"lr {formatted('lr')}"
    )
    if wanted.scheduler_file:
        description += " for the first step, then the schedule's"
        if "max_momentum" in groups[0]:
            description += ". The schedule also cycles the momentum, so that is another step's until the first is taken"
    elif not (saved or _last_rates(resume, wanted)):
        description += ". No file has the rate of this step, so set it yourself if a schedule had changed it"
        if prepared.compounds_rate(resume.target.command):  # A wrong first rate would stay wrong.
            safety = Safety.LOSSY
    return Fix(safety, description, (PutFile(wanted.file, {"state": {}, "param_groups": groups}),))


def _scheduler_of(resume: Resume, wanted: WantedOptimizer) -> State:
    """Return the optimizer's saved scheduler. If several optimizers are lost, a registered one may be any one's."""
    checkpoint = resume.checkpoint
    lost = [other for other in resume.loader.optimizers if other.file not in checkpoint.optimizers]
    is_in_doubt = wanted in lost and len(lost) > 1 and wanted.scheduler_file not in checkpoint.listing
    return {} if is_in_doubt else counters.scheduler(checkpoint, wanted)


def _last_rates(resume: Resume, wanted: WantedOptimizer) -> list[object]:
    """Return the rates that the optimizer's scheduler had reached, even if the script saved that by hand.

    Many schedulers compute each rate from the optimizer's last, so a wrong first rate would stay wrong.
    """
    rates = _scheduler_of(resume, wanted).get("_last_lr")
    if isinstance(rates, list):
        return rates
    checkpoint = resume.checkpoint
    files = [file for file in {*unread(checkpoint), *checkpoint.custom_objects} if file.endswith(TENSOR_SUFFIXES)]
    contents = (siblings.content_of(checkpoint.path, file) for file in files if len(resume.loader.optimizers) == 1)
    saved = [content.value for content in contents if isinstance(content, TorchZip)]
    found = [rates for rates in _rates_in(saved, _DEPTH) if len(rates) == len(wanted.groups)]
    return found[0] if found and found.count(found[0]) == len(found) else []


def _rates_in(value: object, depth: int) -> Iterator[list[object]]:
    """Yield the last rates of each scheduler's state dict in a value, but not of those inside another's."""
    if isinstance(value, dict) and isinstance(rates := value.get("_last_lr"), list):
        yield rates
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _rates_in(item, depth - 1)


def _warm_settings(resume: Resume, saved: Optimizer | None, wanted: WantedOptimizer) -> Iterator[State]:
    """Yield the settings of each parameter group of a new optimizer, keeping the saved ones where they apply."""
    last_rates, scheduler = _last_rates(resume, wanted), _scheduler_of(resume, wanted)
    first_rates = scheduler.get("base_lrs")
    for index, fresh in enumerate(wanted.settings):
        settings = {"lr": 0.0, **fresh}  # A group's rate governs one step only, so 0 is safe where it is unknown.
        if saved and saved.kind is wanted.kind:
            old = saved.groups[source_groups(saved, wanted, len(saved.groups))[index]].settings
            if saved.kind is OptimizerKind.PRODIGY:  # It keeps part of its history among its settings.
                settings |= {key: old[key] for key in _HYPERPARAMETERS if key in old}
            else:
                settings = {"lr": 0.0, **old}
        elif last_rates:
            settings["lr"] = last_rates[source_groups(None, wanted, len(last_rates))[index]]
        elif wanted.scheduler_file and _has_changing_rate(resume, wanted):
            settings["lr"] = 0.0  # The peak rate may be hundreds of times that of this step.
        if isinstance(first_rates, list) and len(first_rates) == len(wanted.settings) and "lr_lambdas" not in scheduler:
            settings.setdefault("initial_lr", first_rates[index])  # Some of torch's schedulers read it at each step.
        yield settings


def _has_changing_rate(resume: Resume, wanted: WantedOptimizer) -> bool:
    """Return whether the flags or a sibling show a `LambdaLR` that is not constant, and no process replays it."""
    target = resume.target
    flags = {**resume.checkpoint.logged_flags, **(target.command.flags if target.command else {})}
    kind = flags.get("lr_scheduler") or (target.script_text and target.script_text.defaults.get("lr_scheduler"))
    has_moved = any(group.get("lr") != group.get("initial_lr", group.get("lr")) for group in wanted.settings)
    return not target.setup and (
        kind in _CHANGING_SCHEDULES or (has_moved and "lr_lambdas" in (wanted.scheduler or ()))
    )


def new_scheduler(resume: Resume, wanted: WantedOptimizer, safety: Safety) -> Fix | None:
    """Return a fix that writes a scheduler at the step that the run had reached.

    Return None if nothing says which step that is, or if the script loads no scheduler file.
    """
    checkpoint, command = resume.checkpoint, resume.target.command
    if wanted.scheduler and wanted.scheduler_file:
        description = f"the scheduler of a checkpoint beside it, moved to {wanted.scheduler['last_epoch']}"
        description += ", which is right if it has kept its pace since"
        return Fix(safety, description, (PutFile(wanted.scheduler_file, wanted.scheduler),))
    steps = counters.steps_taken(checkpoint, wanted)
    if steps is None or wanted.scheduler_file is None:
        return None
    processes = (command and command.launch.processes) or checkpoint.processes or len(checkpoint.random_states) or 1
    position = steps * processes if resume.loader.behavior.schedules_each_process else steps
    state: dict[str, object] = {
        "last_epoch": position,
        "_step_count": position + 1,
        "lr_lambdas": [None] * len(wanted.groups),
    }
    # Without `base_lrs`, the rate on the command line survives the load.
    saved = checkpoint.optimizers.get(wanted.file)
    if saved and all("initial_lr" in group.settings for group in saved.groups):
        sources = [saved.groups[index].settings for index in source_groups(saved, wanted, len(saved.groups))]
        state |= {"base_lrs": [s["initial_lr"] for s in sources], "_last_lr": [s.get("lr") for s in sources]}
    rate = "the optimizer's saved rate" if "base_lrs" in state else "the rate that you resume with"
    ranks = "1 process" if processes == 1 else f"{processes} processes"
    ranks = f"{ranks} and " if resume.loader.behavior.schedules_each_process else ""
    description = f"a new scheduler, {count(steps, 'step')} in, for {ranks}{rate}"
    return Fix(safety, description, (PutFile(wanted.scheduler_file, state),))


def new_scaler(file: str, safety: Safety, *, is_spare: bool = False) -> Fix:
    """Return a fix that writes a default gradient scaler.

    Unless it is a spare, the run is known to be fp16. The scaler then counts one step, so that it is not taken for a
    spare later.
    """
    edit = PutFile(file, UNUSED_SCALER | {"_growth_tracker": int(not is_spare)})
    return Fix(safety, "a default scaler, which finds its scale again in a few steps", (edit,))
