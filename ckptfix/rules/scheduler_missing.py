"""There is no scheduler file.

accelerate before 0.17 didn't recognise torch 2's schedulers, and saved none. A new one is set to the step that the run
had reached, times the number of processes; the shape of the schedule comes from the command line as always.
"""

from collections.abc import Iterator
from dataclasses import replace

from ckptfix.edits import PutFile
from ckptfix.findings import Finding, Fix, Safety, Severity
from ckptfix.rules import counters, state_fixes
from ckptfix.target import Resume

CODE = "scheduler-missing"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, loader = resume.checkpoint, resume.loader
    for wanted in loader.optimizers:
        file = wanted.scheduler_file
        if file is None or file in checkpoint.listing:
            continue
        fix = state_fixes.new_scheduler(resume, wanted, Safety.REBUILT)
        if fix and not loader.counts_steps:
            fix = replace(fix, description=f"{fix.description}; a SequentialLR or ChainedScheduler can't load it")
        if (state := counters.scheduler(checkpoint, wanted)) and len(state["lr_lambdas"]) == len(wanted.groups):
            fix = Fix(Safety.EXACT, "take it from the custom checkpoint", (PutFile(file, state),))
        if loader.counts_steps or not checkpoint.random_states:
            needs = None if fix else "rename the folder to checkpoint-N, where N is the step that it was saved at"
            yield Finding(CODE, Severity.ERROR, f"there is no {file}", file, fix, needs=needs)
        elif not any(isinstance(value, dict) and "_last_lr" in value for value in checkpoint.custom_objects.values()):
            message = f"there is no {file}, which it needs if the script gives its scheduler to accelerate"
            yield Finding(CODE, Severity.WARNING, message, file, fix)
