"""Compare the live state of a script that loads by itself with the files that it has loaded.

Nothing tells which name in a file is which live tensor, so they are matched by their values. The files are read again
tensor by tensor, and nothing that the script loaded is kept alive.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch

from ckptfix.core.tensor import Tensor, tensors_in
from ckptfix.core.wording import count, listed
from ckptfix.live.process import compare_adapter, describing, naming, plain_values, tensors, unseen
from ckptfix.live.process.saved_tensors import Index, ReadFile, head_of
from ckptfix.saves import peft_files, siblings, step_counts
from ckptfix.targets import running
from ckptfix.targets.scripts import plain_loop
from ckptfix.targets.scripts.averaging import is_average
from ckptfix.trainers.one_file import companions

_MOST_BESIDE = 256


@dataclass(frozen=True)
class Difference:
    """One way in which the process is not what its files hold. The code is that of verify's finding."""

    code: str
    message: str


@dataclass
class Comparison:
    """What a comparison of one optimizer, its weights and its scheduler with the files has shown."""

    paths: list[Path]  # These are the files of the save.
    equal: list[str] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    # These differences are from files that lie in the save's folder, and that the script was not seen to read.
    doubts: list[Difference] = field(default_factory=list)


def compare(
    optimizer: Any, files: Sequence[ReadFile], of_save: Sequence[ReadFile], heads: Mapping[int, str], *, is_first: bool
) -> Comparison:
    """Compare an optimizer that is about to take its first step, and what goes with it, with the files of a save.

    `files` are all that were loaded, since a weight may rightly come from another. What this optimizer doesn't train
    is looked at only if it `is_first` to step, since a step may have changed it. `heads` has the `head_of` each
    weight and buffer just after its load, by its id.
    """
    result = Comparison([file.path for file in of_save])
    _compare_optimizer(result, optimizer, of_save)
    _compare_weights(result, optimizer, files, of_save, heads)
    _compare_scheduler(result, optimizer, of_save)
    result.not_compared += filter(None, [describing.frozen_with_history(optimizer)])
    may_differ = plain_loop.entries_that_differ(running.typed_command()) if len(of_save) > 1 else ()
    if mix := step_counts.of_other_saves({file.path.name: file.value for file in of_save}, may_differ):
        result.differences.append(Difference("state-not-restored", mix[1]))
    if is_first:
        _compare_numbers(result, files, of_save)
        _compare_average(result, of_save)
        changes = compare_adapter.changes_from(of_save[0].path.parent / peft_files.CONFIG)
        result.differences += [Difference("strength-not-restored", change) for change in changes]
    if is_first and not (result.differences or result.not_compared):
        result.not_compared += unseen.parts(of_save, set(heads.values()))
    result.not_compared += [f"the whole load, since {doubt.message}" for doubt in result.doubts]
    return result


def _compare_numbers(result: Comparison, files: Sequence[ReadFile], of_save: Sequence[ReadFile]) -> None:
    """Note a file of weights that is numbered for another save than the optimizer's, which has one of its own."""
    loaded = {file.path for file in files}
    for state, file in product((each for each in of_save if each.having("state", "param_groups")), files):
        own = companions.of_same_save(file.path, state.path)
        if own and own not in loaded and own.is_file() and not result.differences:
            message = f"the script has loaded {file.path.name} with {state.path.name}, and not {own.name}"
            result.not_compared.append(f"that the files are of one save: {message}")


def is_auxiliary(optimizer: Any, of_save: Sequence[ReadFile]) -> bool:
    """Return whether a new optimizer trains nothing that was saved, as for an adversarial input, beside another."""
    shapes = {tensor.shape for file in of_save for tensor in _weights_in(file)}
    held = describing.parameters([optimizer])
    is_of_save = any(isinstance(each, torch.nn.Parameter) and tuple(each.shape) in shapes for each in held)
    if not shapes or is_of_save or any(optimizer.state.values()):
        return False
    others = describing.parameters(naming.instances(torch.optim.Optimizer))
    return any(isinstance(each, torch.nn.Parameter) and tuple(each.shape) in shapes for each in others)


def _compare_optimizer(result: Comparison, optimizer: Any, files: Sequence[ReadFile]) -> None:
    saved = [(name, each["state"]) for file in files for name, each in file.having("state", "param_groups").items()]
    live = optimizer.state_dict().get("state", {})
    if equal := [name for name, state in saved if len(state) == len(live) and tensors.equals(live, state)]:
        result.equal.append(f"the optimizer's state is that of {equal[0]}")
    elif not any(live.values()) and not _keeps_no_state(optimizer):
        names = listed(name for name, _ in saved)
        why = f"although the script read it from {names}" if saved else "and no file of one was loaded"
        others = (other for other in naming.instances(torch.optim.Optimizer) if any(other.state.values()))
        if 0 < len(saved) <= len({id(other.state) for other in others}):
            why = f"and the script has given {names} to another"
        result.differences.append(Difference("moments-not-restored", f"the optimizer is empty, {why}"))
    elif saved and any(live.values()):
        message = f"the optimizer's state is not that of {listed(name for name, _ in saved)}"
        result.differences.append(Difference("moments-not-restored", message))
    elif any(live.values()):
        result.not_compared.append("the optimizer's state, which came from no file that ckptfix can read")


def _keeps_no_state(optimizer: Any) -> bool:
    return all(group.get("momentum") == 0 and "dampening" in group for group in optimizer.param_groups)


def _compare_weights(
    result: Comparison, optimizer: Any, files: Sequence[ReadFile], of_save: Sequence[ReadFile], heads: Mapping[int, str]
) -> None:
    """Look for each trained weight among the saved tensors. With a history, one without it may be new or frozen."""
    held = [parameter for parameter in describing.parameters([optimizer]) if parameter.requires_grad]
    has_one_state = "history_size" in optimizer.param_groups[0]  # LBFGS keeps all of it under its first parameter.
    trained = [parameter for parameter in held if has_one_state or optimizer.state.get(parameter)] or held
    if any("train_mode" in group for group in optimizer.param_groups) or not all(map(tensors.is_plain, trained)):
        result.not_compared.append("the weights, which this optimizer or engine holds in a form of its own")
        return
    saved = Index([tensor for file in files for tensor in _weights_in(file)])
    shapes = {tensor.shape for file in of_save for tensor in _weights_in(file)}
    absent = [parameter for parameter in trained if not any(saved.equal_to(parameter))]
    absent = [parameter for parameter in absent if not plain_values.hold((file.value for file in of_save), parameter)]
    has_weights = [file.path.name for file in of_save if any(_weights_in(file))]
    # `from_pretrained` opens its files in a way that can't be watched.
    beside = _beside(of_save) if any(tuple(parameter.shape) not in shapes for parameter in absent) else []
    of_unseen = [tensor for file in beside for tensor in _weights_in(file)]
    index, unseen_shapes = Index(of_unseen), {tensor.shape for tensor in of_unseen}
    absent = [each for each in absent if not any(any(index.equal_to(form)) for form in _exact_forms(each))]
    if not absent:
        result.equal.append(f"the files hold its {count(len(trained), 'trained weight')}")
    elif all(saved.was_source_of(parameter, heads.get(id(parameter))) for parameter in absent):
        result.not_compared.append(f"{count(len(absent), 'trained weight')} that the script loaded, and then changed")
    elif wrong := [parameter for parameter in absent if tuple(parameter.shape) in shapes]:
        message = f"{len(wrong):,} of {count(len(trained), 'trained weight')} are not those of {listed(has_weights)}"
        result.differences.append(Difference("weights-not-restored", message))
    elif wrong := [parameter for parameter in absent if tuple(parameter.shape) in unseen_shapes]:
        names = listed((file.path.name for file in beside), 2)
        message = f"{len(wrong):,} of {count(len(trained), 'trained weight')} are not those of {names}"
        result.doubts.append(Difference("weights-not-restored", message))
    else:
        result.not_compared.append(f"{count(len(absent), 'trained weight')} that no loaded file has the shape of")


def _compare_average(result: Comparison, of_save: Sequence[ReadFile]) -> None:
    """Compare an EMA that has `shadow_params` with the folder that its `save_pretrained` wrote into the save."""
    files = [file for file in _beside(of_save, ("*/*",)) if is_average(file.path.parent.name)]
    if not files or (live := naming.find_ema()) is None:
        return
    name, saved = files[0].path.parent.name, Index([t for file in (*files, *of_save) for t in _weights_in(file)])
    if all(any(any(saved.equal_to(form)) for form in _exact_forms(shadow)) for shadow in live.shadow_params):
        result.equal.append("the files hold the EMA's weights")
    else:
        result.doubts.append(Difference("ema-not-restored", f"the EMA's weights are not those of {name}"))


def _beside(of_save: Sequence[ReadFile], patterns: Sequence[str] = ("*", "*/*")) -> list[ReadFile]:
    """Return the files that `save_pretrained` or the like has written into the folders of a save."""
    folders = sorted({file.path.parent for file in of_save})
    paths = (path for folder in folders for pattern in patterns for path in folder.glob(f"{pattern}.safetensors"))
    contents = ((path, siblings.content_of(path.parent, path.name)) for path in islice(paths, _MOST_BESIDE))
    return [ReadFile(path, content, 0) for path, content in contents if content]


def _exact_forms(live: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield a weight in each dtype that holds it exactly. It may have been loaded in 16 bits, and upcast then."""
    yield live
    for narrow in (live.detach().to(dtype) for dtype in (torch.bfloat16, torch.float16)):
        if torch.equal(narrow.to(live.dtype), live):
            yield narrow


def _weights_in(file: ReadFile) -> Iterator[Tensor]:
    of_optimizers = {id(tensor) for tensor in tensors_in(file.having("state", "param_groups"))}
    return (tensor for tensor in tensors_in(file.value) if tensor.dtype.is_float and id(tensor) not in of_optimizers)


def _compare_scheduler(result: Comparison, optimizer: Any, files: Sequence[ReadFile]) -> None:
    """Compare the position of the optimizer's scheduler. A script may have advanced it once more by now."""
    positions = [state["last_epoch"] for file in files for state in file.having("last_epoch", "_last_lr").values()]
    schedulers = naming.instances(torch.optim.lr_scheduler.LRScheduler)
    live = [each.last_epoch for each in schedulers if describing.bare(getattr(each, "optimizer", None)) is optimizer]
    if not (saved := [position for position in positions if isinstance(position, int)]):
        pickled = [each.last_epoch for each in schedulers if _is_copy(getattr(each, "optimizer", None), optimizer)]
        if max(pickled, default=0) > max(live, default=0):
            message = "the loaded scheduler drives its own copy of the optimizer, so the learning rate never follows it"
            result.differences.append(Difference("state-not-restored", message))
        elif live and not pickled:
            result.not_compared.append(f"the scheduler, which is at {max(live)}: no loaded file has its state dict")
        return
    if live and max(live) < min(saved):
        message = f"the scheduler is at {max(live)}, and was saved at {min(saved)}"
        result.differences.append(Difference("state-not-restored", message))
    elif any(0 <= position - was <= 1 for position in live for was in saved):
        result.equal.append("the scheduler is at the saved position")
    if live and max(live) in saved:
        _compare_rates(result, optimizer, files)


def _is_copy(other: Any, optimizer: Any) -> bool:
    """Return whether another optimizer holds equal parameters, and not the same ones, as one that was pickled does."""
    if not isinstance(other, torch.optim.Optimizer):
        return False
    ours, theirs = describing.parameters([optimizer]), describing.parameters([other])
    if [each.shape for each in ours] != [each.shape for each in theirs] or not all(map(tensors.is_plain, theirs)):
        return False
    return all(one is not two and head_of(one) == head_of(two) for one, two in zip(ours, theirs, strict=True))


def _compare_rates(result: Comparison, optimizer: Any, files: Sequence[ReadFile]) -> None:
    """Note if the learning rates are not the saved ones. Building a scheduler after the load resets them."""
    groups = [each["param_groups"] for file in files for each in file.having("state", "param_groups").values()]
    saved = [[group.get("lr") for group in each] for each in groups if len(each) == len(optimizer.param_groups)]
    live = [group.get("lr") for group in optimizer.param_groups]
    if saved and not any(tensors.equals(live, rates) for rates in saved):
        result.not_compared.append(
            "the learning rate, which is NOT the saved one: unless the script changes it on purpose, "
            "build the scheduler before loading the optimizer"
        )
