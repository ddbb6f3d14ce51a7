"""Decide which differences between a process and the files that it loaded are a reason to stop."""

from collections.abc import Collection
from dataclasses import replace

from ckptfix.core.checkpoint import Certainty, Name, OptimizerKind
from ckptfix.core.errors import ResumeError
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.proof import Proof
from ckptfix.core.target import Resume
from ckptfix.live.guard import messages, reports
from ckptfix.live.process import compare, naming
from ckptfix.live.process.compare import Process
from ckptfix.models.optimizers.decide import Identity
from ckptfix.rules import unchecked
from ckptfix.saves import accelerate_state as state
from ckptfix.targets import choice


def after_load(process: Process, resume: Resume, rank: int, proof: Proof | None = None) -> list[Finding]:
    """Also compare what the first forward pass would change. `proof` has the failures that were found before."""
    early, proof = Proof(), proof or Proof()
    compare.just_loaded(early, process, resume, rank)
    # The only state that is compared so early is the RNG's. Other noise is no harm to a run.
    noise = [finding for finding in early.failures if finding.code == "state-not-restored"]
    proof.findings += [finding for finding in early.failures if finding not in noise]
    return [*noise, *require_equal(process, resume, proof)]


def require_equal(
    process: Process, resume: Resume, proof: Proof | None = None, excused: str | None = None
) -> list[Finding]:
    """Raise if the process would train on wrongly, and return the differences that are only to be told."""
    proof, checkpoint = proof or Proof(), resume.checkpoint
    files = {resume.loader.state_file("optimizer", index) for index in range(len(process.optimizers))}
    told = [
        unchecked.finding(f"{file} was NOT loaded, since the script has prepared no optimizer for it")
        for file in checkpoint.optimizers
        if files and file not in files
    ]
    optimizers = {file: saved for file, saved in checkpoint.optimizers.items() if file in files}
    resume = replace(resume, checkpoint=replace(checkpoint, optimizers=optimizers))
    compare.before_step(proof, process, resume)
    failures = [finding for finding in proof.failures if finding.code != excused]
    if fatal := [finding for finding in failures if _is_fatal(finding, process, resume)]:
        raise ResumeError(reports.of_differences(resume, fatal))
    return [*told, *(replace(finding, severity=Severity.WARNING) for finding in failures)]


def _is_fatal(finding: Finding, process: Process, resume: Resume) -> bool:
    is_own_script = choice.is_own_script(resume.target)
    if finding.code == "strength-not-restored":  # A script that only evaluates may choose any.
        return bool(process.optimizers)
    if finding.code == "weights-not-restored" and is_own_script:  # And it may choose other weights.
        return bool(process.optimizers)
    if finding.code == "ema-not-restored" and not _has_average(process, resume):
        # Only the main process may have one, and a script of its own may keep it in a way that ckptfix can't find.
        return messages.is_main() and not is_own_script
    if finding.code == "moments-not-restored":
        return not _may_have_converted_state(process, resume)
    return True


def _has_average(process: Process, resume: Resume) -> bool:
    live = naming.match(process.models, resume.checkpoint.model_tensors, process.held)
    return bool(compare.shadows(process, live, resume))


def _may_have_converted_state(process: Process, resume: Resume) -> bool:
    """An optimizer that ckptfix doesn't know, with a loader of its own, may hold its state in another form."""
    saved = resume.checkpoint.optimizers.values()
    return any(one.kind is OptimizerKind.OTHER for one in saved) and any(map(_has_own_loader, process.optimizers))


def _has_own_loader(optimizer: object) -> bool:
    kinds = [kind for kind in type(optimizer).__mro__ if not kind.__module__.startswith(("torch.", "builtins"))]
    return any(vars(kind).keys() & {"load_state_dict", "state_dict", "__setstate__"} for kind in kinds)


def without_settings(resume: Resume) -> Resume:
    optimizers = {
        file: replace(saved, groups=tuple(replace(group, settings={}) for group in saved.groups))
        for file, saved in resume.checkpoint.optimizers.items()
    }
    return replace(resume, checkpoint=replace(resume.checkpoint, optimizers=optimizers))


def with_only(resume: Resume, names: Collection[Name]) -> Resume:
    """Leave the other weights out of the comparison. The optimizers are then compared by position."""
    checkpoint, by_position = resume.checkpoint, Identity(Certainty.UNCHECKED, "it is loaded by position")
    weights = tuple(weight for weight in checkpoint.weights if weight.name in names)
    optimizers = {file: state.renamed(saved, by_position) for file, saved in checkpoint.optimizers.items()}
    return replace(resume, checkpoint=replace(checkpoint, weights=weights, optimizers=optimizers))
