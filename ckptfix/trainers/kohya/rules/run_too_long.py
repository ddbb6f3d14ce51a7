"""kohya or musubi would not end the run at its planned step, with its planned learning rates.

Both count their steps from 0 again at a resume. musubi starts at the first epoch, and kohya at the start of the epoch
that the state is from. The scheduler goes on from its true step, so a cosine rate climbs again after the planned end.
A length of only the steps that remain makes it climb at once, and kohya refuses one that it has already reached.
The files are right, and other flags end the run at the right step: the report gives them.

The lengths come from the command, the running process and the notes in the LoRA file beside the state. A finished run
that is resumed for more steps gets only a note.
"""

from collections.abc import Iterator

from ckptfix.core.behavior import ResumePoint
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.rules import unchecked
from ckptfix.trainers.kohya import lengths

CODE = "run-too-long"


def check(resume: Resume) -> Iterator[Finding]:
    step, behavior = resume.checkpoint.step, resume.loader.behavior
    if behavior.resumes_at is ResumePoint.STEP or not step:
        return
    run, trainer = lengths.of(resume, step), resume.loader.script.family
    if run is None and (size := lengths.other_batch_size(resume, step)):
        message = f"the run had a batch size of {size}, so its {step} steps are another number of epochs with this one"
        needs = f"pass --train_batch_size {size}, or give the length in steps and resume under `ckptfix run`"
        yield Finding(CODE, Severity.WARNING, message, needs=needs, is_silent=True)
    elif run is None:
        if behavior.resumes_at is ResumePoint.START:
            yield unchecked.finding(f"{trainer} counts its epochs from 1 again, so give it only the steps that remain")
        elif resume.target.command:
            ending = f"{trainer} counts again from a resume, and may train too long and save over this state"
            yield unchecked.finding(f"ckptfix can't tell where the run would end. {ending}; `ckptfix run` checks that")
    elif run.planned <= step and run.end == step < (run.original or 0):
        message = f"{trainer} would refuse to start, since it is told to end at step {run.given} and is at {step}"
        needs = f"give the whole run's length, {run.original} steps"
        if accumulation := lengths.other_accumulation(resume, step):
            needs = f"pass --gradient_accumulation_steps {accumulation}, as the run had, or {needs}"
        yield Finding(CODE, Severity.WARNING, message, needs=needs)
    elif run.planned <= step:
        if run.end > step:
            yield Finding(CODE, Severity.INFO, f"the run is at its planned end, and would go on to step {run.end}")
    elif run.end != run.planned:
        message = f"{trainer} counts again from a resume, so the run would end at step {run.end} of {run.planned}"
        yield Finding(CODE, Severity.WARNING, message, needs=lengths.advice(resume, run), is_silent=True)
    elif lengths.has_short_schedule(resume, run):
        message = f"the schedule would be for {run.given} steps, and go on from step {step} to {run.planned}"
        yield Finding(CODE, Severity.WARNING, message, needs=lengths.advice(resume, run), is_silent=True)
