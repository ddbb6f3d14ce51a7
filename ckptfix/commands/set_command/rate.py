"""`--lr`: multiply every learning rate in the optimizers and schedulers by one factor.

The shape of the schedule and the ratios between the groups stay the same.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ckptfix.commands.set_command.draft import Draft, RefusedError
from ckptfix.core.checkpoint import Name, Optimizer, OptimizerKind, State
from ckptfix.core.findings import Severity
from ckptfix.core.target import WantedOptimizer
from ckptfix.core.tensor import Tensor
from ckptfix.formats import derived, values
from ckptfix.models import kohya_keys
from ckptfix.models.lora.keys import is_text_encoder
from ckptfix.rules.steps import counters

_GROUP_RATE_KEYS = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_SCHEDULER_RATE_KEYS = ("base_lrs", "_last_lr", "max_lrs", "min_lrs", "eta_min")
_LOW_FOR_PRODIGY = 0.1  # The diffusers scripts use the same threshold.
Scale = Callable[[Any], Any]


def apply(draft: Draft, rate: float) -> None:
    """Add to the draft the edits that make `rate` the peak learning rate of the first optimizer's main group."""
    checkpoint = draft.resume.checkpoint
    if not checkpoint.optimizers:
        raise RefusedError("it holds no optimizer, and so no rate", "give the rate to the training script")
    is_prodigy_values = {saved.kind is OptimizerKind.PRODIGY for saved in checkpoint.optimizers.values()}
    if len(is_prodigy_values) > 1:
        message = "it holds Prodigy, whose rate is a multiplier, beside another optimizer; no one factor suits both"
        raise RefusedError(message, "set the rates in your script, after it has loaded the checkpoint")
    peaks = {file: _peak_rates(draft, file, saved) for file, saved in checkpoint.optimizers.items()}
    file, first = next(iter(checkpoint.optimizers.items()))
    old = peaks[file][_main_group(first, peaks[file])]
    if not old:
        _set_from_zero(draft, file, rate, peaks)
    elif not math.isclose(old, rate, rel_tol=1e-12) or _has_no_rates(draft, file):
        _multiply(draft, lambda number: _scaled(number, old, rate), peaks)
    else:
        draft.show("learning rate", old, rate, file)
    if checkpoint.is_one_file and not checkpoint.schedulers:
        draft.note("no scheduler was saved: if the script sets the rate itself at each step, change it there")
    if first.kind is OptimizerKind.PRODIGY:
        estimate = values.number(first.groups[0].settings.get("d")) or 0
        message = (
            f"Prodigy's rate is a multiplier, normally 1, of its own estimate: steps will be of {rate:g} x "
            f"{estimate:.3g}, and the estimate may still grow"
        )
        draft.note(message, Severity.WARNING if rate <= _LOW_FOR_PRODIGY else Severity.INFO)


def _scheduler(draft: Draft, file: str) -> State:
    """Return the saved state of the scheduler that belongs to the optimizer in `file`, or an empty one."""
    wanted: WantedOptimizer | None = next(
        (optimizer for optimizer in draft.resume.loader.optimizers if optimizer.file == file), None
    )
    return counters.scheduler(draft.resume.checkpoint, wanted) if wanted else {}


def _has_no_rates(draft: Draft, file: str) -> bool:
    """Return whether the optimizer's scheduler is a LambdaLR without base learning rates.

    A scheduler that `repair` made leaves the learning rate to the command line.
    """
    scheduler = _scheduler(draft, file)
    return "lr_lambdas" in scheduler and "base_lrs" not in scheduler


def _peak_rates(draft: Draft, file: str, saved: Optimizer) -> list[float]:
    """Return each group's peak learning rate: the one that the script was given, and that a schedule warms up to."""
    scheduler = _scheduler(draft, file)
    rates = scheduler.get("max_lrs", scheduler.get("base_lrs"))
    if any("max_lr" in group.settings for group in saved.groups) or not (
        isinstance(rates, list) and len(rates) == len(saved.groups)
    ):
        keys = ("max_lr", "initial_lr", "lr")
        rates = [next((group.settings[key] for key in keys if key in group.settings), None) for group in saved.groups]
    numbers = [number for number in map(values.number, rates) if number is not None and 0 <= number < math.inf]
    if len(numbers) < len(rates) or any(group.settings.get("relative_step") for group in saved.groups):
        message = f"{saved.kind.value} holds no rate here: it computes its own, or keeps it under another name"
        raise RefusedError(message, "change the optimizer's own settings in your script, after the load", file)
    return numbers


def _main_group(saved: Optimizer, peaks: Sequence[float]) -> int:
    """Return the index of the group that `--lr` refers to, which is the first that is trained.

    Text encoders are passed over if there is another group. kohya puts them first, and they have a flag of their own.
    """

    def priority(index: int) -> tuple[bool, bool, bool]:
        names = saved.groups[index].names
        return (
            not peaks[index],
            not names,
            all(is_text_encoder(name.component) or name.module.startswith("lora_te") for name in names),
        )

    return min(range(len(peaks)), key=priority)


def _scaled(value: Any, old: float, new: float) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_scaled(item, old, new) for item in value)
    if isinstance(value, Tensor):
        return derived.scaled(value, new / old)
    number = values.number(value)
    return value if number is None else new * (number / old)  # In this order, the peak becomes exactly `new`.


def _multiply(draft: Draft, scale: Scale, peaks: dict[str, list[float]]) -> None:
    """Scale the learning rates in every optimizer and scheduler, and report those of the optimizers."""
    for file, group_peaks in peaks.items():
        groups = draft.value(file)["param_groups"]
        new_groups = [group | {key: scale(group[key]) for key in _GROUP_RATE_KEYS if key in group} for group in groups]
        draft.update(file, {"param_groups": new_groups})
        for index, peak in enumerate(group_peaks):
            label = f", {_group_name(draft, file, index)}" if len(group_peaks) > 1 else ""
            draft.show(f"learning rate{label}", peak, scale(peak), file)
            if (current_rate := values.number(groups[index].get("lr"))) != peak:
                draft.show(f"rate of the next step{label}", current_rate, scale(current_rate), file)
    for file in draft.schedulers():
        draft.update(file, _scaled_scheduler_entries(draft.value(file), scale, file))
    for file, group_peaks in peaks.items():
        if _has_no_rates(draft, file):
            _set_base_rates(draft, file, scale(group_peaks))


def _group_name(draft: Draft, file: str, index: int) -> str:
    """Return a group's name for the report: its component if that identifies it, or else its number."""
    groups = draft.resume.checkpoint.optimizers[file].groups
    components = [{_component_of(name) for name in group.names} for group in groups]
    is_unique = len(components[index]) == 1 and components.count(components[index]) == 1 and all(components)
    return (is_unique and min(components[index])) or f"group {index + 1}"


def _component_of(name: Name) -> str:
    return kohya_keys.owner(name) if name.module.startswith("lora_") else name.component


def _scaled_scheduler_entries(state: State, scale: Scale, file: str) -> State:
    """Return a scheduler's learning rate entries, scaled. Raise RefusedError if the scheduler is of an unknown kind."""
    entries = {key: scale(state[key]) for key in _SCHEDULER_RATE_KEYS if key in state}
    if isinstance(chain := state.get("_schedulers"), list):
        inner = [
            {**link, **_scaled_scheduler_entries(link, scale, file)} if isinstance(link, dict) else link
            for link in chain
        ]
        return entries | {"_schedulers": inner}
    is_from_torch = state.keys() & {"lr_lambdas", "_last_lr", "min_lrs"}
    if not is_from_torch or any(key.endswith("_lr") and key not in ("_last_lr", "default_min_lr") for key in state):
        message = f"{file} is a scheduler that ckptfix doesn't know, which would put its own rates back"
        raise RefusedError(message, "set its rates in your script, after the load", file)
    return entries


def _set_from_zero(draft: Draft, file: str, rate: float, peaks: dict[str, list[float]]) -> None:
    """Set the learning rate where every saved one is 0, as after a warm start that was given no command.

    There are no ratios to keep then, so this is refused if there are several groups.
    """
    if sum(map(len, peaks.values())) > 1 or not ("lr_lambdas" in _scheduler(draft, file) or not draft.schedulers()):
        takes_script_rates = _has_no_rates(draft, file)
        needs = (
            "give the rates to the script, since they apply here" if takes_script_rates else "set them in your script"
        )
        raise RefusedError("it holds no rate but 0, so the ratios between its groups are not known", needs, file)
    (group,) = draft.value(file)["param_groups"]
    keys = ["initial_lr"] if draft.schedulers() else ["lr"]  # Only the script knows the schedule's current rate.
    draft.update(file, {"param_groups": [group | dict.fromkeys(keys, rate)]})
    draft.show("learning rate", None if _has_no_rates(draft, file) else 0, rate, file)
    _set_base_rates(draft, file, [rate])


def _set_base_rates(draft: Draft, file: str, rates: list[float]) -> None:
    for wanted in draft.resume.loader.optimizers:
        if (
            wanted.file == file
            and (scheduler_file := wanted.scheduler_file)
            and scheduler_file in draft.resume.checkpoint.schedulers
        ):
            draft.update(scheduler_file, {"base_lrs": rates})
