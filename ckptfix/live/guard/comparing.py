"""Decide which differences between a process and the files that it loaded are a reason to stop."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from ckptfix.core.checkpoint import Certainty, Name, OptimizerKind
from ckptfix.core.errors import ResumeError
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.proof import Proof
from ckptfix.core.target import Resume
from ckptfix.core.wording import count
from ckptfix.live.guard import messages, reports
from ckptfix.live.process import compare, compare_ema, late_loads, naming, plain_values, schedules, side_weights
from ckptfix.live.process.objects import Process
from ckptfix.models.optimizers.decide import SlotOrder
from ckptfix.rules import unchecked
from ckptfix.saves import accelerate_state as state
from ckptfix.targets import choice


def after_load(
    process: Process, resume: Resume, rank: int, proof: Proof | None = None, excused: Collection[str] = ()
) -> list[Finding]:
    """Compare as `require_equal` does, and also the buffers and RNG state, which a forward pass would change.

    `proof` has the failures that were found before.
    """
    early, proof = Proof(), proof or Proof()
    compare.just_loaded(early, process, resume, rank)
    # This early, the code below can only mean the RNG state. Different random numbers do a run no harm.
    rng_failures = [finding for finding in early.failures if finding.code == "state-not-restored"]
    proof.findings += [finding for finding in early.failures if finding not in rng_failures]
    differences = require_equal(process, resume, proof, excused)
    return [*rng_failures, *differences, *_other_schedules(process, resume), *_unsaved_parameters(process, resume)]


def _unsaved_parameters(process: Process, resume: Resume) -> Iterator[Finding]:
    """Yield a warning if the run has trained parameters outside its models, and no file of the save can hold them."""
    checkpoint = resume.checkpoint
    if not (process.models and checkpoint.weights) or checkpoint.custom_objects or state.unread_weights(checkpoint):
        return
    saved = naming.match(process.models, checkpoint.model_tensors, process.held, searches=True).values()
    known = {*map(id, saved), *(id(each) for model in process.models for each in model.parameters())}
    trained = (each for optimizer in process.optimizers for each, history in optimizer.state.items() if history)
    outside = [each for each in trained if id(each) in process.held and id(each) not in known]
    values = list(side_weights.other_values(checkpoint)) if outside else []
    # The script may go on to load a scalar from a plain number, which the check of the first step sees.
    has_numbers = any(type(item) is float for value in values for item in plain_values.nested(value, 3))
    if lost := sum(not (has_numbers and each.numel() == 1) for each in outside):
        message = f"the optimizer also trains {count(lost, 'parameter')} outside the model, which no file here holds"
        needs = "unless the script restores those itself, they have begun again at their first values"
        yield Finding(unchecked.CODE, Severity.WARNING, message, needs=needs)


def _other_schedules(process: Process, resume: Resume) -> Iterator[Finding]:
    """Yield a warning for each schedule that is not the run's. A function of the script's own is never called."""
    jumps = schedules.jumps(process.schedulers, resume, calls_own_functions=False)
    for jump in (*jumps, *schedules.replaced(process.built_schedules, process.schedulers)):
        yield Finding(unchecked.CODE, Severity.WARNING, f"the run had another schedule: {jump}")


def require_equal(
    process: Process, resume: Resume, proof: Proof | None = None, excused: Collection[str] = ()
) -> list[Finding]:
    """Raise if the process would train on wrongly, and return the differences that deserve only a warning.

    Failures whose codes are `excused` are only warnings.
    """
    proof, checkpoint = proof or Proof(), resume.checkpoint
    files = {resume.loader.state_file("optimizer", index) for index in range(len(process.optimizers))}
    not_loaded = [
        unchecked.finding(f"{file} was NOT loaded, since the script has prepared no optimizer for it")
        for file in checkpoint.optimizers
        if files and file not in files
    ]
    optimizers = {file: saved for file, saved in checkpoint.optimizers.items() if file in files}
    resume = replace(resume, checkpoint=replace(checkpoint, optimizers=optimizers))
    compare.before_step(proof, process, resume)
    failures = proof.failures
    if fatal := [
        finding for finding in failures if finding.code not in excused and _is_fatal(finding, process, resume)
    ]:
        raise ResumeError(reports.of_differences(resume, fatal))
    return [*not_loaded, *(replace(finding, severity=Severity.WARNING) for finding in failures)]


def require_side_weights(process: Process, resume: Resume) -> None:
    """Raise if the script has saved trained weights in a file of its own, and has not loaded them."""
    for doubt in late_loads.compare(proof := Proof(), process, resume):
        messages.say(f"warning: {doubt}")
    if proof.failures:
        raise ResumeError(reports.of_differences(resume, proof.failures))


def _is_fatal(finding: Finding, process: Process, resume: Resume) -> bool:
    is_own_script = choice.is_own_script(resume.target)
    if finding.code == "strength-not-restored":  # A script that only evaluates may choose any LoRA strength.
        return bool(process.optimizers)
    if finding.code == "weights-not-restored" and is_own_script:  # It may also choose other weights.
        return bool(process.optimizers)
    if finding.code == "ema-not-restored" and not _has_live_ema(process, resume):
        # The EMA may exist only on the main process, and a custom script may keep it where ckptfix can't find it.
        return messages.is_main() and not is_own_script
    if finding.code == "moments-not-restored":
        return not _may_have_converted_state(process, resume)
    return True


def _has_live_ema(process: Process, resume: Resume) -> bool:
    live = naming.match(process.models, resume.checkpoint.model_tensors, process.held)
    return bool(compare_ema.shadows(process, live, resume))


def _may_have_converted_state(process: Process, resume: Resume) -> bool:
    """Return whether an optimizer may hold its state in another form than the file does.

    That is possible for an optimizer that ckptfix doesn't know and that has its own code to load or save its state.
    """
    saved = resume.checkpoint.optimizers.values()
    return any(optimizer.kind is OptimizerKind.OTHER for optimizer in saved) and any(
        map(_has_custom_loader, process.optimizers)
    )


def _has_custom_loader(optimizer: object) -> bool:
    kinds = [kind for kind in type(optimizer).__mro__ if not kind.__module__.startswith(("torch.", "builtins"))]
    return any(vars(kind).keys() & {"load_state_dict", "state_dict", "__setstate__"} for kind in kinds)


def without_settings(resume: Resume) -> Resume:
    """Return `resume` without the settings of the optimizers' parameter groups, so that they are not compared."""
    optimizers = {
        file: replace(saved, groups=tuple(replace(group, settings={}) for group in saved.groups))
        for file, saved in resume.checkpoint.optimizers.items()
    }
    return replace(resume, checkpoint=replace(resume.checkpoint, optimizers=optimizers))


def with_only(resume: Resume, names: Collection[Name]) -> Resume:
    """Return `resume` with only these weights to compare. The optimizers are then compared by position."""
    checkpoint, by_position = resume.checkpoint, SlotOrder(Certainty.UNCHECKED, "it is loaded by position")
    weights = tuple(weight for weight in checkpoint.weights if weight.name in names)
    optimizers = {file: state.renamed(saved, by_position) for file, saved in checkpoint.optimizers.items()}
    return replace(resume, checkpoint=replace(checkpoint, weights=weights, optimizers=optimizers))
