"""The command starts another number of processes than the run had.

The effective batch size changes. accelerate also advances the scheduler once for each process, so unless the rate is
constant, the run would go on from the wrong point of its schedule.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.rules import counters
from ckptfix.target import Resume

CODE = "processes-differ"


def check(resume: Resume) -> Iterator[Finding]:
    command = resume.target.command
    for wanted in resume.loader.optimizers[:1] if resume.loader.counts_steps or resume.checkpoint.processes else ():
        saved = counters.processes(resume.checkpoint, wanted)
        if command and saved and command.launch.processes not in (None, saved):
            message = f"the number of processes was {saved}, and the command has {command.launch.processes}"
            if command.flags.get("lr_scheduler", "constant") == "constant":
                yield Finding(CODE, Severity.WARNING, f"{message}, which changes the effective batch size")
            else:
                needs = f"launch with --num_processes {saved}"
                yield Finding(
                    CODE, Severity.WARNING, f"{message}, so the schedule would jump", needs=needs, is_silent=True
                )
