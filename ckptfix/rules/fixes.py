"""Fixes that more than one defect calls for."""

from collections.abc import Iterator

from ckptfix.checkpoint import Certainty, Checkpoint, Optimizer, OptimizerKind, State
from ckptfix.findings import Edit, Fix, MoveWeights, PutFile, RemoveFile, RenameKeys, Safety
from ckptfix.formats import values
from ckptfix.layouts.accelerate_state import UNUSED_SCALER
from ckptfix.layouts.folder import state_dict
from ckptfix.rules import counters
from ckptfix.target import Resume, WantedOptimizer
from ckptfix.wording import count

_HYPERPARAMETERS = ("lr", "initial_lr", "betas", "eps", "weight_decay")


def named_optimizers(resume: Resume) -> Iterator[tuple[Optimizer, WantedOptimizer]]:
    """The saved optimizers whose slots have names, each beside what the loader wants of it."""
    for wanted in resume.loader.optimizers:
        saved = resume.checkpoint.optimizers.get(wanted.file)
        if saved and saved.certainty is not Certainty.UNKNOWN:
            yield saved, wanted


def current_weights(resume: Resume, description: str) -> Fix:
    """The file name and the keys change together, since the old ones are the evidence of the optimizer's order."""
    checkpoint, wanted = resume.checkpoint, resume.loader.weights
    moves = {(w.file, wanted[w.name].file) for w in checkpoint.weights if w.name in wanted and w.name}
    edits: list[Edit] = [RenameKeys({name: weight.key for name, weight in wanted.items()})]
    for source, destination in sorted(moves):
        edits.append(MoveWeights(source, destination))
        if _holds_only_trained_weights(checkpoint, source):
            edits.append(RemoveFile(source))
    return Fix(Safety.EXACT, description, tuple(edits))


def _holds_only_trained_weights(checkpoint: Checkpoint, file: str) -> bool:
    return len(state_dict(checkpoint.files[file].content) or ()) == sum(w.file == file for w in checkpoint.weights)


def source_groups(saved: Optimizer | None, wanted: WantedOptimizer, available: int) -> list[int]:
    """For each wanted group, which of the `available` saved ones its settings come from."""
    if saved and saved.certainty is not Certainty.UNKNOWN and len(saved.groups) == available:
        index = {name: i for i, group in enumerate(saved.groups) for name in group.names}
        return [index[names[0]] if names else 0 for names in wanted.groups]
    return [min(i, available - 1) for i in range(len(wanted.groups))]


def warm_start(resume: Resume, wanted: WantedOptimizer, safety: Safety) -> Fix:
    """An optimizer with no history. Its step counts go too: zeroed moments with old counts make wild first steps."""
    saved = resume.checkpoint.optimizers.get(wanted.file)
    groups, start = [], 0
    for names, settings in zip(wanted.groups, _warm_settings(resume, saved, wanted), strict=True):
        groups.append({**settings, "params": list(range(start, start + len(names)))})
        start += len(names)
    if saved and saved.kind is wanted.kind:
        source = "as saved"
    else:
        source = "from the training command" if resume.target.command else "the script's defaults"

    def told(key: str) -> str:
        numbers = dict.fromkeys(values.number(group.get(key)) for group in groups)
        return " and ".join("none" if number is None else f"{number:g}" for number in numbers)

    description = (
        f"warm start with a new {wanted.kind.value}, whose moments begin at zero: betas {groups[0].get('betas')}, "
        f"eps {told('eps')}, weight decay {told('weight_decay')} ({source}); "
        f"lr {told('lr')} for the first step, then the schedule's"
    )
    return Fix(safety, description, (PutFile(wanted.file, {"state": {}, "param_groups": groups}),))


def _warm_settings(resume: Resume, saved: Optimizer | None, wanted: WantedOptimizer) -> Iterator[State]:
    last_rates = counters.scheduler(resume.checkpoint, wanted).get("_last_lr")
    for index, fresh in enumerate(wanted.settings):
        settings = {"lr": 0.0, **fresh}  # A group's rate governs one step only, so 0 is safe where it is unknown.
        if saved and saved.kind is wanted.kind:
            old = saved.groups[source_groups(saved, wanted, len(saved.groups))[index]].settings
            keeps_all = saved.kind is OptimizerKind.OTHER
            settings = dict(old) if keeps_all else settings | {k: old[k] for k in _HYPERPARAMETERS if k in old}
        elif isinstance(last_rates, list) and last_rates:
            settings["lr"] = last_rates[source_groups(None, wanted, len(last_rates))[index]]
        yield settings


def new_scheduler(resume: Resume, wanted: WantedOptimizer, safety: Safety) -> Fix | None:
    """None when nothing says which step the run had reached."""
    checkpoint, command = resume.checkpoint, resume.target.command
    steps = counters.steps_taken(checkpoint, wanted)
    if steps is None:
        return None
    processes = (command and command.launch.processes) or len(checkpoint.random_states) or 1
    position = steps * processes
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
    rate = "the optimizer's saved rate" if "base_lrs" in state else "the rate on your command line"
    ranks = "1 process" if processes == 1 else f"{processes} processes"
    description = f"a new scheduler, {count(steps, 'step')} in, for {ranks} and {rate}"
    return Fix(safety, description, (PutFile(wanted.scheduler_file, state),))


def new_scaler(resume: Resume, safety: Safety) -> Fix:
    edit = PutFile(resume.loader.scaler_file, UNUSED_SCALER)
    return Fix(safety, "a default scaler, which finds its scale again in a few steps", (edit,))


def replacement(resume: Resume, file: str) -> Fix | None:
    """How to go on without a file that can't be loaded. None if it holds the weights."""
    checkpoint, loader = resume.checkpoint, resume.loader
    if not checkpoint.weights or any(weight.file == file for weight in checkpoint.weights):
        return None
    for wanted in loader.optimizers:
        if file == wanted.file:
            return warm_start(resume, wanted, Safety.LOSSY)
        if file == wanted.scheduler_file and (fix := new_scheduler(resume, wanted, Safety.LOSSY)):
            return fix
    if file == loader.scaler_file:
        return new_scaler(resume, Safety.LOSSY)
    if any(file == weight.file for weight in loader.weights.values()):
        return Fix(Safety.LOSSY, f"use the weights in {checkpoint.weights[0].file} instead", (RemoveFile(file),))
    return Fix(Safety.LOSSY, "set it aside", (RemoveFile(file),))
