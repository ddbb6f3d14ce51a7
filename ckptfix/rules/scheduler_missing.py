"""There is no scheduler file.

accelerate before 0.17 didn't recognise torch 2's schedulers, and saved none. A new one is set to the step that the run
had reached, times the number of processes; the shape of the schedule comes from the command line as always.

transformers' Trainer skips both the optimizer and the scheduler, without a word, if either file is missing.
"""

from collections.abc import Iterator
from dataclasses import replace

from ckptfix.edits import PutFile
from ckptfix.findings import Finding, Fix, Safety, Severity
from ckptfix.rules import counters, state_fixes
from ckptfix.sharding import Engine
from ckptfix.target import Method, Resume

CODE = "scheduler-missing"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, loader = resume.checkpoint, resume.loader
    for wanted in loader.optimizers:
        file = wanted.scheduler_file
        if file is None or file in checkpoint.listing:
            continue
        saved = checkpoint.optimizers.get(wanted.file)
        # torch marks the groups of an optimizer that has a scheduler.
        had_none = saved and saved.state and checkpoint.random_states and "initial_lr" not in saved.groups[0].settings
        if had_none and loader.choice.is_custom and not resume.target.setup and not loader.choice.is_unusual:
            continue
        fix = state_fixes.new_scheduler(resume, wanted, Safety.REBUILT)
        is_needed = loader.counts_steps or loader.progress is not None
        if fix and not is_needed:
            fix = replace(fix, description=f"{fix.description}; a SequentialLR or ChainedScheduler can't load it")
        if (state := counters.scheduler(checkpoint, wanted)) and len(state["lr_lambdas"]) == len(wanted.groups):
            fix = Fix(Safety.EXACT, "take it from the custom checkpoint", (PutFile(file, state),))
        if is_needed or not checkpoint.random_states:
            needs = None if fix else "rename the folder to checkpoint-N, where N is the step that it was saved at"
            is_zero = checkpoint.sharding and checkpoint.sharding.engine is Engine.ZERO  # There it stops instead.
            is_silent = loader.method is Method.TRAINER and not is_zero
            message = f"there is no {file}" + ", so the Trainer would skip the optimizer too" * is_silent
            yield Finding(CODE, Severity.ERROR, message, file, fix, needs=needs, is_silent=is_silent)
        elif not any(isinstance(value, dict) and "_last_lr" in value for value in checkpoint.custom_objects.values()):
            message = f"there is no {file}, which it needs if the script gives its scheduler to accelerate"
            yield Finding(CODE, Severity.WARNING, message, file, fix)
