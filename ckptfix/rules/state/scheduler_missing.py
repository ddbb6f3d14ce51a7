"""There is no scheduler file, and the script loads one.

accelerate before 0.17 didn't recognise torch 2's schedulers, and saved none. transformers' Trainer skips both the
optimizer and the scheduler, without a word, if either file is missing. A new scheduler is written only if its kind and
its position are known: from the running process, the command, the tracker's logs or a checkpoint beside this one. In a
stock script's folder it is that script's, at the step that the run had reached times the number of processes.
"""

from collections.abc import Collection, Iterator

from ckptfix.core.behavior import Reaction
from ckptfix.core.checkpoint import Checkpoint
from ckptfix.core.edits import PutFile
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Resume, WantedOptimizer
from ckptfix.rules.files import file_missing
from ckptfix.rules.optimizer import state_fixes
from ckptfix.rules.steps import counters
from ckptfix.saves import siblings
from ckptfix.targets.scripts import prepared

CODE = "scheduler-missing"


def check(resume: Resume) -> Iterator[Finding]:
    for wanted in resume.loader.optimizers:
        file = wanted.scheduler_file
        if file is None or file in resume.checkpoint.listing:
            continue
        loads_file = _loads_file(resume, wanted)
        if loads_file:
            yield _missing_file_error(resume, wanted, file)
        elif loads_file is None:
            message = f"the run had a scheduler and there is no {file}, so the load stops or the schedule starts again"
            needs = (
                "if the script gives its scheduler to `prepare`, resume under `ckptfix run`; "
                "if not, the script must bring it to the right step by itself"
            )
            yield Finding(CODE, Severity.WARNING, message, file, needs=needs)


def _loads_file(resume: Resume, wanted: WantedOptimizer) -> bool | None:
    """Return whether the script gives its scheduler to accelerate, or None if nothing tells."""
    checkpoint, loader, text = resume.checkpoint, resume.loader, resume.target.script_text
    if resume.target.setup or loader.progress:
        return True
    if wanted.is_scheduler_lost or wanted.scheduler_file in file_missing.prepared_files(resume):
        return True
    previous = siblings.previous(checkpoint)
    was_saved = previous and (previous.path / (wanted.scheduler_file or "")).is_file()
    if previous and was_saved and len(loader.optimizers) > 1 and siblings.is_of_same_run(previous, checkpoint):
        return True  # Its number need not be that of its optimizer.
    if any(file_missing.check(resume)):
        return False  # The registered object that is gone may have been the scheduler.
    if counters.scheduler(checkpoint, wanted) and loader.registered:
        return False  # It registers its scheduler instead.
    saved = checkpoint.optimizers.get(wanted.file)
    if loader.source_of(Fact.SCRIPT) is Source.USER:
        return True
    if saved and checkpoint.random_states and "initial_lr" not in saved.groups[0].settings:
        return False  # torch marks the groups of an optimizer that has a scheduler.
    if text and text.prepared and not any(word.startswith("*") for word in text.prepared):
        return _prepares_scheduler(resume, wanted, text.prepared)
    # accelerate writes the random states after the scheduler, so without them the save was cut short.
    if (loader.may_be_stock and not _is_as_saved(checkpoint, wanted)) or not checkpoint.random_states:
        return True
    if loader.registered or not saved:
        return False  # Any registered object may hold a scheduler.
    return True if loader.source_of(Fact.SCHEDULE) <= Source.RUN and not _is_as_saved(checkpoint, wanted) else None


def _prepares_scheduler(resume: Resume, wanted: WantedOptimizer, variables: Collection[str]) -> bool | None:
    """Return whether one of the variables that the script prepares is a scheduler, or None if one may be."""
    command = resume.target.command
    if _is_as_saved(resume.checkpoint, wanted):
        return False  # accelerate passes over a scheduler that is not of torch's base class.
    if any("sched" in name.lower() or prepared.may_be_scheduler(name, command) for name in variables):
        return True
    stepped = sum(prepared.is_stepped(name, command) for name in variables)
    return None if stepped > len(resume.loader.optimizers) else False


def _is_as_saved(checkpoint: Checkpoint, wanted: WantedOptimizer) -> bool:
    """Return whether the checkpoint before has none either, although this accelerate saves any that it is given."""
    previous = siblings.previous(checkpoint)
    is_recent = any("step" in random_state for random_state in checkpoint.random_states.values())  # From 0.32 on.
    return is_recent and previous is not None and not (previous.path / (wanted.scheduler_file or "")).exists()


def _missing_file_error(resume: Resume, wanted: WantedOptimizer, file: str) -> Finding:
    """Return the error for a missing scheduler file, with a fix if one can be made."""
    checkpoint, loader = resume.checkpoint, resume.loader
    fix = state_fixes.new_scheduler(resume, wanted, Safety.REBUILT)
    registered = counters.scheduler(checkpoint, wanted)
    if isinstance(lambdas := registered.get("lr_lambdas"), list) and len(lambdas) == len(wanted.groups):
        fix = Fix(Safety.EXACT, "take it from the custom checkpoint", (PutFile(file, registered),))
    needs = None if fix else "rename the folder to checkpoint-N, where N is the step that it was saved at"
    if not fix and (loader.choice.is_custom or siblings.number_in_name(checkpoint.path) is not None):
        needs = f"put {file} back, or resume under `ckptfix run`, which has the script's scheduler"
    is_silent = loader.behavior.scheduler.if_missing is Reaction.SILENT
    message = f"there is no {file}"
    if is_silent:
        message += f", so {loader.behavior.name} would skip the optimizer too"
    return Finding(CODE, Severity.ERROR, message, file, fix, needs=needs, is_silent=is_silent)
