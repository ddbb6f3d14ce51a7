"""How far a run got, by the folder's name, the optimizer and the scheduler."""

from ckptfix.core.checkpoint import Checkpoint, State
from ckptfix.core.target import WantedOptimizer
from ckptfix.saves import step_counts


def scheduler(checkpoint: Checkpoint, wanted: WantedOptimizer) -> State:
    """Return the saved scheduler's state dict, which is empty if there is none."""
    file = scheduler_home(checkpoint, wanted) or ""
    return checkpoint.schedulers.get(file) or checkpoint.custom_objects.get(file) or {}


def scheduler_home(checkpoint: Checkpoint, wanted: WantedOptimizer) -> str | None:
    """Return the file that holds the scheduler. A script that registers it has it only as a custom object."""
    if wanted.scheduler_file in checkpoint.listing:
        return wanted.scheduler_file
    homes = [
        file
        for file, value in checkpoint.custom_objects.items()
        if isinstance(value, dict)
        and isinstance(value.get("last_epoch"), int)
        and value.keys() & {"lr_lambdas", "_last_lr"}
    ]
    return homes[0] if len(homes) == 1 and _drives(checkpoint, checkpoint.custom_objects[homes[0]], wanted) else None


def _drives(checkpoint: Checkpoint, registered: State, wanted: WantedOptimizer) -> bool:
    """Return whether a registered scheduler is this optimizer's. If that is lost, it must fit no other."""
    others = [saved for file, saved in checkpoint.optimizers.items() if file != wanted.file]
    scheduled = [file for file, saved in checkpoint.optimizers.items() if "initial_lr" in saved.groups[0].settings]
    if not others or checkpoint.schedulers:
        return not others
    if wanted.file in checkpoint.optimizers:
        return scheduled == [wanted.file]
    rates = [[group.settings.get("lr") for group in saved.groups] for saved in others]
    return not scheduled and registered.get("_last_lr") not in rates


def steps_taken(checkpoint: Checkpoint, wanted: WantedOptimizer) -> int | None:
    """Return how many steps the run has taken, by the optimizer's count or else by the checkpoint's step.

    Steps that fp16 skipped count in the folder's name, but advance neither the optimizer nor the scheduler.
    """
    optimizer = checkpoint.optimizers.get(wanted.file)
    counted, named = step_counts.steps_of(optimizer) if optimizer else None, checkpoint.step
    if counted is None or named is None:
        return named if counted is None else counted
    return counted if 0 <= named - counted <= most_skipped(checkpoint) else named  # A wider gap is a warm start.


def most_skipped(checkpoint: Checkpoint) -> int:
    """Return how many steps fp16 may have skipped in this run, which is 0 without a scaler."""
    return step_counts.most_skipped(checkpoint.step, is_fp16=bool(checkpoint.scalers))


def processes(checkpoint: Checkpoint, wanted: WantedOptimizer) -> int | None:
    """Return how many processes the run had, or None if nothing tells.

    If the checkpoint doesn't record it, the scheduler shows it: accelerate advances that once for each process.
    """
    if checkpoint.processes:
        return checkpoint.processes
    position = scheduler(checkpoint, wanted).get("last_epoch")
    counted = step_counts.optimizer_steps(checkpoint) or 0
    is_named_otherwise = counted > (checkpoint.step or 0)  # The name may count epochs.
    counts = [counted] if is_named_otherwise else [checkpoint.step, steps_taken(checkpoint, wanted)]
    return next(
        (
            position // steps
            for steps in counts
            if steps and isinstance(position, int) and position and position % steps == 0
        ),
        None,
    )
