"""Tell whether a Trainer's run used the schedule that its arguments name, or one that the script made itself."""

import math
from collections.abc import Callable, Iterator

from ckptfix.core.checkpoint import Checkpoint, State
from ckptfix.core.sources import Source
from ckptfix.core.target import Target
from ckptfix.formats import values
from ckptfix.saves import accelerate_state, step_counts
from ckptfix.trainers.transformers import trainer_siblings
from ckptfix.trainers.transformers import trainer_state as files

KIND = "lr_scheduler_type"
# For each of these the Trainer makes a LambdaLR, whose whole state is its position and its base rates.
_BY_POSITION = (
    *("linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt"),
    *("cosine_with_min_lr", "cosine_warmup_with_min_lr", "warmup_stable_decay"),
)
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: max(1 - done, 0),
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "constant": lambda done: 1,
    "constant_with_warmup": lambda done: 1,
}


def is_by_position(kind: object) -> bool:
    """Return whether the Trainer makes a `LambdaLR` for this `lr_scheduler_type`."""
    return kind in _BY_POSITION


def source(checkpoint: Checkpoint, target: Target) -> Source:
    """Return what shows that the script's scheduler is a LambdaLR that advances once at each step."""
    arguments = checkpoint.settings.get(files.ARGUMENTS, {})
    stated = files.stated(target, KIND)
    has_flags = files.stated(target, "learning_rate") is not None
    if not is_by_position(stated or arguments.get(KIND) or ("linear" if has_flags else None)):
        return Source.GUESS
    if "layerwise" in str(arguments.get("optim")):  # Those have a scheduler for each parameter.
        return Source.GUESS
    saved = checkpoint.schedulers.get(files.SCHEDULER)
    if saved is None:
        sibling_schedulers = (
            sibling.read(files.SCHEDULER, accelerate_state.scheduler) for sibling in trainer_siblings.of(checkpoint)
        )
        saved = next(filter(None, sibling_schedulers), None)
    if saved is not None:
        lambdas = saved.get("lr_lambdas")
        # A callable object keeps its attributes here, and a new state would lack them.
        return Source.RUN if isinstance(lambdas, list) and not any(lambdas) else Source.GUESS
    if has_other_rates(checkpoint):
        return Source.GUESS
    return Source.RUN if arguments.get(KIND) else Source.USER


def has_other_rates(checkpoint: Checkpoint) -> bool:
    """Return whether the optimizer's rate, or else the last one in the log, contradicts the run's arguments."""
    optimizer = checkpoint.optimizers.get(files.OPTIMIZER)
    if optimizer is None:
        return follows_to_the_end(checkpoint) is False
    settings = optimizer.groups[0].settings
    rate, initial = values.number(settings.get("lr")), values.number(settings.get("initial_lr"))
    if rate is None or initial is None or "max_lr" in settings:
        return True
    return _fits(checkpoint, rate, initial, checkpoint.step) is False


def follows_to_the_end(checkpoint: Checkpoint, behind: int = 0) -> bool | None:
    """Return whether the last logged rate is that of the arguments' schedule, had it lagged by `behind` steps.

    Return None if there is no such entry, or ckptfix can't work this schedule out.
    """
    history = checkpoint.settings.get(files.STATE, {}).get("log_history")
    logs = [log for log in history if isinstance(log, dict)] if isinstance(history, list) else []
    last: State = next((log for log in reversed(logs) if "learning_rate" in log), {})
    rate, step = values.number(last.get("learning_rate")), step_counts.count_in(last, "step")
    initial = values.number(checkpoint.settings.get(files.ARGUMENTS, {}).get("learning_rate"))
    if rate is None or step is None or initial is None or step < behind:
        return None
    return _fits(checkpoint, rate, initial, step - behind)


def _fits(checkpoint: Checkpoint, rate: float, initial: float, step: int | None) -> bool | None:
    """Return whether the arguments' schedule gives this learning rate near this step, or None if that is unknown."""
    factors = [] if step is None else list(_factors(checkpoint, step))
    if not factors:
        return None
    return any(math.isclose(rate, initial * factor, rel_tol=1e-4, abs_tol=1e-15) for factor in factors)


def _factors(checkpoint: Checkpoint, step: int) -> Iterator[float]:
    """Yield the schedule's factor at this step and just before it, since a log lags by one and fp16 skips some."""
    arguments, state = checkpoint.settings.get(files.ARGUMENTS, {}), checkpoint.settings.get(files.STATE, {})
    kind = str(arguments.get(KIND))
    total = step_counts.count_in(state, "max_steps") or step_counts.count_in(arguments, "max_steps")
    warmup = values.number(arguments.get("warmup_steps")) or values.number(arguments.get("warmup_ratio")) or 0
    if kind not in _DECAYS or not total or arguments.get("lr_scheduler_kwargs") or not 0 <= warmup < 2**53:
        return
    warmup = 0 if kind == "constant" else int(warmup) if warmup >= 1 else math.ceil(total * warmup)
    is_fp16 = bool(checkpoint.scalers) or arguments.get("fp16") is True
    skipped = min(step_counts.most_skipped(step, is_fp16=is_fp16), 10_000)
    for position in range(max(step - skipped - 1, 0), step + 1):
        yield position / warmup if position < warmup else _DECAYS[kind]((position - warmup) / max(total - warmup, 1))
