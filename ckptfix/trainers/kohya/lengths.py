"""Work out where a resumed kohya or musubi run would end, and the flags that end it where it was planned to."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ckptfix.core.behavior import ResumePoint
from ckptfix.core.target import Resume
from ckptfix.saves import step_counts
from ckptfix.targets.live_setup import LiveSetup
from ckptfix.targets.scripts import kohya_flags
from ckptfix.trainers.kohya import run_files

Flags = Mapping[str, str | None]
# Each schedule that depends on the run's length has its function in transformers, and its other arguments' flags.
_SCHEDULES: Mapping[str, tuple[str, Mapping[str, str]]] = {
    "linear": ("linear", {}),
    "cosine": ("cosine", {}),
    "cosine_with_restarts": ("cosine_with_hard_restarts", {"num_cycles": "lr_scheduler_num_cycles"}),
    "polynomial": ("polynomial_decay", {"power": "lr_scheduler_power"}),
}
_ENDLESS = ("constant", "constant_with_warmup", "inverse_sqrt", "piecewise_constant", "adafactor")


@dataclass(frozen=True)
class Lengths:
    """The lengths of a run that is about to resume, in optimizer steps."""

    step: int
    planned: int
    end: int  # It would end here.
    per_epoch: int | None
    accumulation: int
    processes: int
    given: int  # The command tells the script that the run has this length.
    original: int | None  # The run's first start had this length.


def of(resume: Resume, step: int) -> Lengths | None:
    """Return the run's lengths, or None if too little is known to say where it would end."""
    command, setup = resume.target.command, resume.target.setup
    flags, notes = command.flags if command else {}, run_files.notes_of_run(resume.checkpoint.path)
    saved = _of_first_start(notes, step)
    accumulation = _count(flags, "gradient_accumulation_steps") or saved.count("gradient_accumulation_steps") or 1
    sizes = {_count(flags, "train_batch_size"), saved.count("batch_size_per_device")} - {None}
    saved_batches = saved.count("num_batches_per_epoch") if len(sizes) < 2 else None
    batches = (setup.batches if isinstance(setup, LiveSetup) else None) or saved_batches
    per_epoch = batches and -(-batches // accumulation)
    epochs = _count(flags, "max_train_epochs")
    length = epochs * (per_epoch or 0) if epochs else _count(flags, "max_train_steps") or saved.count("max_train_steps")
    more = length and _further_steps(resume, flags, step, length, per_epoch, accumulation)
    if not length or more is None:
        return None
    processes = max(round((step_counts.scheduler_steps(resume.checkpoint) or step) / step), 1)
    scheduled = _count(kohya_flags.pairs(command, "lr_scheduler_args"), "num_training_steps") if command else None
    planned = scheduled // processes if scheduled else _planned(resume, notes, step, length, more)
    return Lengths(
        step, planned, step + more, per_epoch, accumulation, processes, length, saved.count("max_train_steps")
    )


def _of_first_start(notes: list[run_files.Notes], step: int) -> run_files.Notes:
    """Return the notes with the run's original flags. A resumed run counts from 0, and may be given fewer steps."""
    if notes and (notes[0].count("steps") or step) < step:
        return max(notes, key=lambda each: each.count("max_train_steps") or 0)
    return notes[0] if notes else run_files.Notes({})


def _further_steps(
    resume: Resume, flags: Flags, step: int, length: int, per_epoch: int | None, accumulation: int
) -> int | None:
    """Return how many more steps the script takes when it is told that the run has this length."""
    if resume.loader.behavior.resumes_at is ResumePoint.START or flags.get("initial_step") == "0":
        return length
    epoch = _count(flags, "initial_epoch")
    if not per_epoch or ("initial_epoch" in flags and (epoch is None or len(resume.checkpoint.random_states) > 1)):
        return None
    start = _count(flags, "initial_step") or ((epoch - 1) * per_epoch if epoch else step)
    if start >= length:  # kohya refuses to start.
        return 0
    # Its count never reaches the length once it has left out an epoch, so then it runs to the end of the last one.
    whole = -(-length // per_epoch) * per_epoch
    if "skip_until_initial_step" not in flags:
        return length if start < per_epoch else whole - start // per_epoch * per_epoch
    if start * accumulation < per_epoch:
        return length - start * accumulation if accumulation == 1 else None
    return whole - start if accumulation == 1 else max(whole - start * accumulation // per_epoch * per_epoch, 0)


def _planned(resume: Resume, notes: list[run_files.Notes], step: int, length: int, more: int) -> int:
    """Return the step at which the run is meant to end.

    Where the script counts from 0, a length that is not the saved run's is the user's count of the steps that remain.
    """
    command = resume.target.command
    if resume.loader.behavior.resumes_at is ResumePoint.EPOCH:
        return step + more if command and command.flags.get("initial_step") == "0" else length
    lengths = [found for each in notes if (found := each.count("max_train_steps"))]
    if not lengths:
        return length
    return max(lengths) if length in lengths else step + more


def other_batch_size(resume: Resume, step: int) -> int | None:
    """Return the run's batch size if the command has another, and counts the run's length in epochs."""
    flags = resume.target.command.flags if resume.target.command else {}
    saved = _of_first_start(run_files.notes_of_run(resume.checkpoint.path), step).count("batch_size_per_device")
    return saved if "max_train_epochs" in flags and _count(flags, "train_batch_size") not in (None, saved) else None


def other_accumulation(resume: Resume, step: int) -> int | None:
    """Return the run's steps of gradient accumulation if the command has another number."""
    flags, name = resume.target.command.flags if resume.target.command else {}, "gradient_accumulation_steps"
    saved = _of_first_start(run_files.notes_of_run(resume.checkpoint.path), step).count(name)
    return saved if _count(flags, name) not in (None, saved) else None


def has_short_schedule(resume: Resume, run: Lengths) -> bool:
    """Return whether the command builds a schedule for only the steps that remain, and not for the whole run."""
    flags = resume.target.command.flags if resume.target.command else {}
    is_by_length = (flags.get("lr_scheduler") or "constant").partition(":")[0] not in _ENDLESS
    return is_by_length and "lr_scheduler_type" not in flags and run.given < run.planned


def advice(resume: Resume, run: Lengths) -> str:
    """Return what to change in the command, so that the run ends at its planned step with its planned rates."""
    flags = _flags_of_schedule(resume, run.step)
    is_kohya = resume.loader.behavior.resumes_at is ResumePoint.EPOCH
    ends_with_epoch = bool(run.per_epoch and (run.planned % run.per_epoch == 0 or run.step < run.per_epoch))
    if (
        is_kohya
        and run.accumulation == 1
        and ends_with_epoch
        and flags.keys().isdisjoint({"initial_step", "initial_epoch"})
    ):
        return "add --skip_until_initial_step"
    remaining, schedule = run.planned - run.step, _schedule(flags, run)
    if schedule is None:
        return (
            f"stop it after {remaining} more steps, as with --save_every_n_steps {remaining}; "
            "a lower --max_train_steps would change this schedule"
        )
    words = [f"--max_train_steps {remaining}", *(["--initial_step 0"] if is_kohya else []), *schedule]
    return f"leave out any --max_train_epochs, and add {' '.join(words)}"


def _flags_of_schedule(resume: Resume, step: int) -> Flags:
    """Return the command's flags. Without a command, the LoRA file's notes name the schedule and its warmup."""
    notes, command = (
        _of_first_start(run_files.notes_of_run(resume.checkpoint.path), step).entries,
        resume.target.command,
    )
    return command.flags if command else {key: notes.get(f"ss_{key}") for key in ("lr_scheduler", "lr_warmup_steps")}


def _schedule(flags: Flags, run: Lengths) -> list[str] | None:
    """Return the flags that keep the schedule at the whole run's length, or None if there are none."""
    name, total = flags.get("lr_scheduler") or "constant", run.planned * run.processes
    text = flags.get("lr_warmup_steps") or "0"
    if not re.fullmatch(r"[0-9]{0,15}\.?[0-9]{1,15}%?", text):
        return None
    number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    warmup = int(number * total if number < 1 or text.endswith("%") else number)
    if "lr_scheduler_type" in flags:  # Its arguments give its length.
        return []
    if name.partition(":")[0] in _ENDLESS:
        return [] if warmup == number else [f"--lr_warmup_steps {warmup}"]
    if name not in _SCHEDULES or "lr_scheduler_args" in flags:
        return None
    function, others = _SCHEDULES[name]
    arguments = {"num_warmup_steps": warmup, "num_training_steps": total}
    arguments_text = " ".join(f"{key}={value}" for key, value in arguments.items())
    arguments_text += "".join(f" {key}={flags.get(flag) or 1}" for key, flag in others.items())
    return [
        *(["--lr_warmup_steps 0"] if warmup else []),
        f"--lr_scheduler_type transformers.optimization.get_{function}_schedule_with_warmup",
        f"--lr_scheduler_args {arguments_text}",
    ]


def _count(flags: Flags, name: str) -> int | None:
    text = flags.get(name) or ""
    return (int(text) or None) if re.fullmatch(r"[0-9]{1,15}", text) else None
