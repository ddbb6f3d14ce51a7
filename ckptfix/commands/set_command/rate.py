"""`--lr`: every rate in the optimizers and schedulers is multiplied by one factor, so shapes and ratios stay."""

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

_IN_GROUPS = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_IN_SCHEDULERS = ("base_lrs", "_last_lr", "max_lrs", "min_lrs", "eta_min")
_LOW_FOR_PRODIGY = 0.1  # As the diffusers scripts have it.
Scale = Callable[[Any], Any]


def apply(draft: Draft, rate: float) -> None:
    checkpoint = draft.resume.checkpoint
    if not checkpoint.optimizers:
        raise RefusedError("it holds no optimizer, and so no rate", "give the rate to the training script")
    kinds = {saved.kind is OptimizerKind.PRODIGY for saved in checkpoint.optimizers.values()}
    if len(kinds) > 1:
        message = "it holds Prodigy, whose rate is a multiplier, beside another optimizer; no one factor suits both"
        raise RefusedError(message, "set the rates in your script, after it has loaded the checkpoint")
    peaks = {file: _peaks(draft, file, saved) for file, saved in checkpoint.optimizers.items()}
    file, first = next(iter(checkpoint.optimizers.items()))
    old = peaks[file][_main_group(first, peaks[file])]
    if not old:
        _from_nothing(draft, file, rate, peaks)
    elif not math.isclose(old, rate, rel_tol=1e-12) or _has_no_rates(draft, file):
        _multiply(draft, lambda number: _scaled(number, old, rate), peaks)
    else:
        draft.show("learning rate", old, rate, file)
    if first.kind is OptimizerKind.PRODIGY:
        estimate = values.number(first.groups[0].settings.get("d")) or 0
        message = (
            f"Prodigy's rate is a multiplier, normally 1, of its own estimate: steps will be of {rate:g} x "
            f"{estimate:.3g}, and the estimate may still grow"
        )
        draft.note(message, Severity.WARNING if rate <= _LOW_FOR_PRODIGY else Severity.INFO)


def _scheduler(draft: Draft, file: str) -> State:
    wanted: WantedOptimizer | None = next((own for own in draft.resume.loader.optimizers if own.file == file), None)
    return counters.scheduler(draft.resume.checkpoint, wanted) if wanted else {}


def _has_no_rates(draft: Draft, file: str) -> bool:
    """A scheduler that `repair` made leaves the rate to the command line."""
    scheduler = _scheduler(draft, file)
    return "lr_lambdas" in scheduler and "base_lrs" not in scheduler


def _peaks(draft: Draft, file: str, saved: Optimizer) -> list[float]:
    """For each group, the rate that the script was given: the one that a schedule warms up to."""
    scheduler = _scheduler(draft, file)
    rates = scheduler.get("max_lrs", scheduler.get("base_lrs"))
    if any("max_lr" in group.settings for group in saved.groups) or not (
        isinstance(rates, list) and len(rates) == len(saved.groups)
    ):
        keys = ("max_lr", "initial_lr", "lr")
        rates = [next((own.settings[key] for key in keys if key in own.settings), None) for own in saved.groups]
    numbers = [number for number in map(values.number, rates) if number is not None and 0 <= number < math.inf]
    if len(numbers) < len(rates) or any(group.settings.get("relative_step") for group in saved.groups):
        message = f"{saved.kind.value} holds no rate here: it computes its own, or keeps it under another name"
        raise RefusedError(message, "change the optimizer's own settings in your script, after the load", file)
    return numbers


def _main_group(saved: Optimizer, peaks: Sequence[float]) -> int:
    """The first that is trained, but for text encoders, which kohya puts first and which have a flag of their own."""

    def standing(index: int) -> tuple[bool, bool, bool]:
        names = saved.groups[index].names
        return (
            not peaks[index],
            not names,
            all(is_text_encoder(n.component) or n.module.startswith("lora_te") for n in names),
        )

    return min(range(len(peaks)), key=standing)


def _scaled(value: Any, old: float, new: float) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_scaled(item, old, new) for item in value)
    if isinstance(value, Tensor):
        return derived.scaled(value, new / old)
    number = values.number(value)
    return value if number is None else new * (number / old)  # In this order, the peak becomes `new` to the bit.


def _multiply(draft: Draft, scale: Scale, peaks: dict[str, list[float]]) -> None:
    for file, own in peaks.items():
        groups = draft.value(file)["param_groups"]
        new = [group | {key: scale(group[key]) for key in _IN_GROUPS if key in group} for group in groups]
        draft.update(file, {"param_groups": new})
        for index, peak in enumerate(own):
            label = f", {_group_name(draft, file, index)}" * (len(own) > 1)
            draft.show(f"learning rate{label}", peak, scale(peak), file)
            if (now := values.number(groups[index].get("lr"))) != peak:
                draft.show(f"rate of the next step{label}", now, scale(now), file)
    for file in draft.schedulers():
        draft.update(file, _scheduled(draft.value(file), scale, file))
    for file, own in peaks.items():
        if _has_no_rates(draft, file):
            _give_rates(draft, file, scale(own))


def _group_name(draft: Draft, file: str, index: int) -> str:
    groups = draft.resume.checkpoint.optimizers[file].groups
    components = [{_owner(name) for name in group.names} for group in groups]
    is_telling = len(components[index]) == 1 and components.count(components[index]) == 1 and all(components)
    return (is_telling and min(components[index])) or f"group {index + 1}"


def _owner(name: Name) -> str:
    return kohya_keys.owner(name) if name.module.startswith("lora_") else name.component


def _scheduled(state: State, scale: Scale, file: str) -> State:
    entries = {key: scale(state[key]) for key in _IN_SCHEDULERS if key in state}
    if isinstance(chain := state.get("_schedulers"), list):
        inner = [{**own, **_scheduled(own, scale, file)} if isinstance(own, dict) else own for own in chain]
        return entries | {"_schedulers": inner}
    is_torchs = state.keys() & {"lr_lambdas", "_last_lr", "min_lrs"}
    if not is_torchs or any(key.endswith("_lr") and key != "_last_lr" for key in state):
        message = f"{file} is a scheduler that ckptfix doesn't know, which would put its own rates back"
        raise RefusedError(message, "set its rates in your script, after the load", file)
    return entries


def _from_nothing(draft: Draft, file: str, rate: float, peaks: dict[str, list[float]]) -> None:
    """Every rate is 0, as after a warm start that was given no command. There is no ratio to keep."""
    if sum(map(len, peaks.values())) > 1 or not ("lr_lambdas" in _scheduler(draft, file) or not draft.schedulers()):
        is_open = _has_no_rates(draft, file)
        needs = "give the rates to the script, since they apply here" if is_open else "set them in your script"
        raise RefusedError("it holds no rate but 0, so the ratios between its groups are not known", needs, file)
    (group,) = draft.value(file)["param_groups"]
    keys = ["initial_lr"] if draft.schedulers() else ["lr"]  # Where the schedule stands, only the script knows.
    draft.update(file, {"param_groups": [group | dict.fromkeys(keys, rate)]})
    draft.show("learning rate", None if _has_no_rates(draft, file) else 0, rate, file)
    _give_rates(draft, file, [rate])


def _give_rates(draft: Draft, file: str, rates: list[float]) -> None:
    for wanted in draft.resume.loader.optimizers:
        if wanted.file == file and (own := wanted.scheduler_file) and own in draft.resume.checkpoint.schedulers:
            draft.update(own, {"base_lrs": rates})
