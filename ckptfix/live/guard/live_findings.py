"""Decide which findings count for a process that is about to load a checkpoint, and which of them stop it."""

import re
from collections.abc import Iterator
from dataclasses import replace

from ckptfix.core.edits import PutFile
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.target import Resume, WantedOptimizer
from ckptfix.formats import values
from ckptfix.rules.adapters import alpha_differs
from ckptfix.rules.command import logs_differ, processes_differ
from ckptfix.rules.files import file_damaged, pickle_unsafe, save_unfinished
from ckptfix.rules.optimizer import moments_not_finite
from ckptfix.rules.run import folder_name
from ckptfix.rules.state import scaler_collapsed, scheduler_missing
from ckptfix.rules.weights import weights_missing, weights_not_finite, weights_zeroed
from ckptfix.targets import choice, live_setup
from ckptfix.targets.live_setup import LiveSetup
from ckptfix.trainers.evidence import live_schedule
from ckptfix.trainers.kohya.rules import network_differs
from ckptfix.trainers.sharded.rules import adapter_empty

_OPTIMIZER_OR_SCHEDULER = r"(optimizer|scheduler)(_\d+)?\.(bin|pt)"
_BESIDE_WEIGHTS = rf"{_OPTIMIZER_OR_SCHEDULER}|scaler\.pt|trainer_state\.json|rng_state(_\d+)?\.pth"
# No flag and no loader makes such a checkpoint a good one.
_BAD_FOR_ANY_LOADER = {
    rule.CODE
    for rule in (
        *(file_damaged, save_unfinished, weights_not_finite, weights_zeroed),
        *(moments_not_finite, scaler_collapsed),
    )
}
DAMAGE = _BAD_FOR_ANY_LOADER | {weights_missing.CODE, adapter_empty.CODE}


def relevant(resume: Resume, findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
    """Leave out what this process doesn't load, and rebuild a lost scheduler from its live one."""
    kept = [finding for finding in findings if _applies(resume, finding)]
    for wanted in resume.loader.optimizers:
        if live_schedule.can_replay(resume, wanted):
            kept = list(_with_live_scheduler(resume, wanted, kept))
    return tuple(kept)


def unmet_conditions(resume: Resume, findings: tuple[Finding, ...], *, would_repair: bool) -> tuple[Finding, ...]:
    """Return the conditions that this process is known not to meet, so that it would train on wrongly in silence."""
    setup = resume.target.setup
    if setup is None or not setup.optimizers:
        return ()
    is_stock, codes = not choice.is_own_script(resume.target), {network_differs.CODE, logs_differ.CODE}
    # A load hook may yet set the LoRA alpha, and the comparison after the load shows whether it did. But a repair
    # invalidates the record that the alpha may be known from.
    if is_stock or would_repair or not setup.has_load_hook:
        codes.add(alpha_differs.CODE)
    if any(optimizer.scheduler is not None for optimizer in setup.optimizers):
        codes.add(processes_differ.CODE)
    if is_stock:
        codes.add(folder_name.CODE)
    return tuple(finding for finding in findings if finding.code in codes and finding.needs and finding.is_silent)


def _applies(resume: Resume, finding: Finding) -> bool:
    target, file = resume.target, finding.file or ""
    if finding.code == weights_not_finite.CODE and _are_non_finite_by_design(resume):
        return False
    if target.setup and re.fullmatch(_OPTIMIZER_OR_SCHEDULER, file):
        loaded = {name for wanted in resume.loader.optimizers for name in (wanted.file, wanted.scheduler_file)}
        return file in loaded or finding.code == pickle_unsafe.CODE or not resume.checkpoint.weights
    if live_setup.loads_weights_itself(target):
        is_about_any_loader = finding.code in _BAD_FOR_ANY_LOADER or finding.code == pickle_unsafe.CODE
        is_only_reported = not finding.is_error and not finding.fix
        return is_about_any_loader or is_only_reported or bool(re.fullmatch(_BESIDE_WEIGHTS, file))
    return True


def _are_non_finite_by_design(resume: Resume) -> bool:
    """Return whether each saved tensor that is not finite is one that the script built that way, as a mask is."""
    setup, places = resume.target.setup, resume.loader.places
    if not (isinstance(setup, LiveSetup) and setup.non_finite):
        return False
    masks = {name for name, place in places.items() if place in setup.non_finite}
    for weight in resume.checkpoint.weights:
        if weight.name not in masks:
            if not values.is_finite(weight.tensor):
                return False
        elif places[weight.name].is_trained and values.has_nan(weight.tensor):
            return False
    return True


def _with_live_scheduler(resume: Resume, wanted: WantedOptimizer, findings: list[Finding]) -> Iterator[Finding]:
    """Yield the findings, with the one for a lost scheduler file changed to rebuild it from the live scheduler.

    The files alone allow only a scheduler's counters to be rebuilt, which is not enough for most kinds.
    """
    file, schedule = wanted.scheduler_file or "", live_schedule.rebuilt(resume, wanted)
    lost = Finding(scheduler_missing.CODE, Severity.ERROR, f"there is no {file}", file)
    for finding in findings:
        if finding.file != file or finding.code not in (scheduler_missing.CODE, file_damaged.CODE):
            yield finding
        elif finding.code == file_damaged.CODE:
            lost = finding
    if file in resume.checkpoint.files and resume.checkpoint.files[file].remedy:  # The real file can be fetched.
        yield lost
    elif schedule is None:
        needs = f"put {file} back, since nothing tells how far the script's scheduler had got in this save"
        needs += ". If `ckptfix repair` can't tell that from the other saves either, resume from an earlier one"
        yield replace(lost, fix=None, needs=needs)
    else:
        safety = Safety.LOSSY if lost.code == file_damaged.CODE else Safety.REBUILT
        description = f"the script's own scheduler, advanced to position {schedule.position:,}"
        yield replace(lost, fix=Fix(safety, description, (PutFile(file, schedule.state),)), needs=None)
