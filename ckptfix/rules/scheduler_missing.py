"""There is no scheduler file.

accelerate before 0.17 didn't recognise torch 2's schedulers, and saved none. A new one is set to the step that the run
had reached, times the number of processes; the shape of the schedule comes from the command line as always.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Fix, PutFile, Safety, Severity
from ckptfix.rules import counters, fixes
from ckptfix.target import Resume

CODE = "scheduler-missing"


def check(resume: Resume) -> Iterator[Finding]:
    for wanted in resume.loader.optimizers:
        if wanted.scheduler_file not in resume.checkpoint.listing:
            fix = fixes.new_scheduler(resume, wanted, Safety.REBUILT)
            if (state := counters.scheduler(resume.checkpoint, wanted)) and len(state["lr_lambdas"]) == len(
                wanted.groups
            ):
                fix = Fix(Safety.EXACT, "take it from the custom checkpoint", (PutFile(wanted.scheduler_file, state),))
            needs = None if fix else "rename the folder to checkpoint-N, where N is the step that it was saved at"
            message = f"there is no {wanted.scheduler_file}"
            yield Finding(CODE, Severity.ERROR, message, wanted.scheduler_file, fix, needs=needs)
