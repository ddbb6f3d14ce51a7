"""Build the optimizers and schedulers that a run used, and make them step on a synthetic batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from diffusers.optimization import get_scheduler

from ckptfix.core.checkpoint import Name, Optimizer, OptimizerKind, State
from ckptfix.core.proof import Proof, UnverifiableError
from ckptfix.core.target import Resume, WantedOptimizer
from ckptfix.formats import values
from ckptfix.live.process import optimizer_classes
from ckptfix.live.process.optimizer_classes import StandIn, names_fit, parameter_shape
from ckptfix.live.verify.built import guesses

Groups = list[list[torch.Tensor]]


@dataclass(frozen=True)
class Arrangement:
    """The parameters of each of an optimizer's groups."""

    groups: Groups
    has_true_order: bool  # The order is a real model's, and not one that was made to fit the file.


def saved_optimizer(resume: Resume, wanted: WantedOptimizer) -> Optimizer:
    """Return the saved optimizer that `wanted` loads. Raise if the checkpoint has none in that file."""
    if wanted.file not in resume.checkpoint.optimizers:
        raise UnverifiableError(f"ckptfix found no optimizer that it can build in {wanted.file}")
    return resume.checkpoint.optimizers[wanted.file]


def arrange(
    resume: Resume,
    wanted: WantedOptimizer,
    models: Sequence[torch.nn.Module],
    live: Mapping[Name, torch.Tensor],
    *,
    is_real: bool,
) -> Arrangement:
    """Return the parameters of each of the optimizer's groups.

    They are in a real model's order where a script would have used that, and otherwise arranged as in the file.
    """
    saved, all_parameters = (
        saved_optimizer(resume, wanted),
        [parameter for model in models for parameter in model.parameters()],
    )
    sizes = [len(group.names) for group in saved.groups]
    if saved.certainty.has_names and names_fit(saved, resume.checkpoint.tensors):
        has_saved_sizes = list(map(len, wanted.groups)) == sizes and all(name in live for name in saved.names)
        if is_real and (has_saved_sizes or not resume.loader.choice.is_custom):
            is_only = len(resume.loader.optimizers) == 1 and not resume.loader.choice.is_custom
            return Arrangement(_in_model_order(wanted, all_parameters, live, takes_all=is_only), has_true_order=True)
        slots = [live[name] if name in live else _spare(saved.state.get(name), all_parameters) for name in saved.names]
    elif recorded := _by_recorded_names(saved, models, all_parameters):
        slots = recorded
    else:
        for parameters in ([parameter for parameter in all_parameters if parameter.requires_grad], all_parameters):
            if is_real and sizes == [len(parameters)] and shapes_fit(saved, parameters):
                return Arrangement([list(parameters)], has_true_order=True)
        slots = _by_shape(saved, all_parameters)
    remaining = iter(slots)
    return Arrangement([list(islice(remaining, size)) for size in sizes], has_true_order=False)


def shapes_fit(saved: Optimizer, parameters: Sequence[torch.Tensor]) -> bool:
    """Return whether each saved state has the shape of the parameter at its position.

    If not, this order would stop at the first step, so the run had another.
    """
    shapes = (parameter_shape(saved.state.get(name, {})) for name in saved.names)
    return all(shape in (None, tuple(parameter.shape)) for shape, parameter in zip(shapes, parameters, strict=True))


def _in_model_order(
    wanted: WantedOptimizer,
    all_parameters: Sequence[torch.Tensor],
    live: Mapping[Name, torch.Tensor],
    *,
    takes_all: bool,
) -> Groups:
    """Return the wanted groups, each with its parameters in the models' order.

    With `takes_all`, the script gives its optimizer every trainable parameter, whether it was saved or not.
    """
    group_of = {id(live[name]): index for index, names in enumerate(wanted.groups) for name in names if name in live}
    groups: Groups = [[] for _ in wanted.groups]
    for parameter in all_parameters:
        if id(parameter) in group_of or (takes_all and parameter.requires_grad):
            groups[group_of.get(id(parameter), 0)].append(parameter)
    return [group for group, names in zip(groups, wanted.groups, strict=True) if group or not names]


def _by_recorded_names(
    saved: Optimizer, models: Sequence[torch.nn.Module], all_parameters: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Return the parameters that the saved groups list by name, as LoRA-FA's do, or else an empty list."""
    lists = [group.settings.get("names") for group in saved.groups]
    names = [name for names in lists if isinstance(names, list) for name in names]
    parameters = {name: parameter for model in models for name, parameter in model.named_parameters()}
    if len(names) != len(saved.names) or parameters.keys().isdisjoint(map(str, names)):
        return []
    return [parameters[name] if name in parameters else _spare(None, all_parameters) for name in map(str, names)]


def _by_shape(saved: Optimizer, all_parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Give each slot any parameter of its state's shape. Slots whose state has no shape take those that are left."""
    trained = [parameter for parameter in all_parameters if parameter.requires_grad]
    free: dict[tuple[int, ...], list[torch.Tensor]] = {}
    for parameter in reversed(trained):
        free.setdefault(tuple(parameter.shape), []).append(parameter)
    shapes = [parameter_shape(saved.state.get(name, {})) for name in saved.names]
    slots: dict[int, torch.Tensor] = {}
    for index, shape in enumerate(shapes):
        if shape is not None:
            slots[index] = (
                free[shape].pop() if free.get(shape) else _spare(saved.state[saved.names[index]], all_parameters)
            )
    taken = {id(parameter) for parameter in slots.values()}
    left = [parameter for parameter in reversed(trained) if id(parameter) not in taken]
    has_shapes = bool(slots)
    for index, name in enumerate(saved.names):
        if index not in slots:
            is_frozen = has_shapes and name not in saved.state
            slots[index] = left.pop() if left and not is_frozen else _spare(None, all_parameters)
    return [slots[index] for index in range(len(shapes))]


def _spare(state: State | None, all_parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """Make a parameter for a slot whose weight is in none of the models. Without state, it is frozen and empty."""
    shape = parameter_shape(state or {})
    zeros = torch.zeros((0, 0) if shape is None else shape, device=all_parameters[0].device)
    return torch.nn.Parameter(zeros, requires_grad=shape is not None)


def build(proof: Proof, resume: Resume, wanted: WantedOptimizer, groups: Groups, *, is_fused: bool = False) -> Any:
    """Build an optimizer of the class that wrote the file, and record in the proof what was guessed.

    Loading brings the settings. Only `fused` and the first learning rate are fixed when an optimizer is made.
    """
    saved = saved_optimizer(resume, wanted)
    found = optimizer_classes.recognise(saved, wanted.kind)
    is_warm_start = not saved.state and saved.kind not in (OptimizerKind.SGD, OptimizerKind.OTHER)
    if found.kind is StandIn:
        guesses.stand_in_optimizer(proof, wanted.file)
    elif found.foreign_setting:
        guesses.lookalike(proof, found.kind.__name__, found.foreign_setting)
    elif found.is_ambiguous or is_warm_start:
        guesses.optimizer_class(proof, resume, found.kind.__name__)
    default = resume.loader.script.defaults["learning_rate"]
    rates = [values.number(settings.get("lr")) or default for settings in wanted.settings]
    rates = rates if len(rates) == len(groups) else [default] * len(groups)
    can_fuse = found.kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)
    options = {"fused": True} if can_fuse and (is_fused or saved.groups[0].settings.get("fused") is True) else {}
    return found.kind([{"params": held, "lr": rate} for held, rate in zip(groups, rates, strict=True)], **options)


def step(optimizer: Any, call: Callable[..., object], loss: torch.Tensor) -> None:
    """Make `call` step this optimizer, after meeting the needs that its script would have met."""
    for group in optimizer.param_groups:
        for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
            state = optimizer.state.get(parameter, {}).values()
            has_sparse_state = any(torch.is_tensor(value) and value.is_sparse for value in state)
            if has_sparse_state or isinstance(optimizer, torch.optim.SparseAdam):
                parameter.grad = parameter.grad.to_sparse(1)
            if group.get("capturable") and parameter.device.type == "cpu":  # A compiled step on a GPU sets it.
                group["capturable"] = False
    if type(optimizer) is torch.optim.LBFGS:  # It needs a closure, which a scaler can't pass on.
        optimizer.step(loss.detach)  # type: ignore[no-untyped-call]
    else:
        call()


class _AnyScheduler(torch.optim.lr_scheduler.LRScheduler):
    """A stand-in that takes any scheduler's state, and holds the learning rate constant."""

    def __init__(self, optimizer: Any) -> None:
        self._rates = [group["lr"] for group in optimizer.param_groups]
        super().__init__(optimizer)

    def get_lr(self) -> Any:
        return self._rates


def scheduler(proof: Proof, optimizers: Sequence[Any], index: int, saved: State) -> Any:
    """Build the scheduler at this position. The shape of a schedule is the script's, and no file has it."""
    rates = saved.get("base_lrs") or saved.get("lr_lambdas")
    candidates = [*optimizers[index:], *reversed(optimizers[:index])]
    fitting = [
        candidate for candidate in candidates if isinstance(rates, list) and len(rates) == len(candidate.param_groups)
    ]
    optimizer = (fitting or candidates)[0]
    if "lr_lambdas" in saved:
        return get_scheduler("constant", optimizer)
    guesses.stand_in_scheduler(proof)
    return _AnyScheduler(optimizer)
