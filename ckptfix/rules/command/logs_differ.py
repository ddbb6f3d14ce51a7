"""The command adapts other layers, or has another schedule, than the tracker's logs show for the run.

Neither is loaded from a checkpoint. A LoRA script drops the saved layers that it has no place for, and the learning
rate jumps to that of the new schedule. A schedule that you type is taken as meant, and gets only a warning.
"""

import shlex
from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume

CODE = "logs-differ"
_LAYERS = ("lora_layers", "lora_blocks")
_SCHEDULE = ("lr_scheduler", "lr_warmup_steps", "lr_num_cycles", "lr_power")


def check(resume: Resume) -> Iterator[Finding]:
    command, text, logged = resume.target.command, resume.target.script_text, resume.checkpoint.logged_flags
    if not (command and text and logged) or resume.target.setup:
        return
    for flag in _LAYERS if resume.loader.choice.is_custom else ():  # `command-differs` knows a stock script's layers.
        in_logs, in_command = logged.get(flag), command.flags.get(flag, text.defaults.get(flag))
        if (
            in_logs
            and flag in text.flags
            and _words(in_logs) != _words(in_command)
            and (in_command or text.takes_only_flags)
        ):
            message = f"the run had --{flag} {in_logs}, and the command has {in_command or 'the default'}"
            yield Finding(
                CODE, Severity.WARNING, message, needs=f"pass --{flag} {shlex.quote(in_logs)}", is_silent=True
            )
    for flag in _SCHEDULE if logged.get("lr_scheduler") != "constant" else _SCHEDULE[:1]:
        in_logs, in_command = logged.get(flag), command.flags.get(flag, text.defaults.get(flag))
        if in_logs and in_command and not _is_same(in_logs, in_command):
            message = f"the run had --{flag} {in_logs}, and the command has {in_command}, so the learning rate may jump"
            needs = None if flag in command.flags else f"pass --{flag} {shlex.quote(in_logs)}"
            yield Finding(CODE, Severity.WARNING, message, needs=needs, is_silent=True)
            return


def _words(value: str | None) -> set[str]:
    return {word.strip() for word in (value or "").split(",")}


def _is_same(first: str, second: str) -> bool:
    try:
        return float(first) == float(second)
    except ValueError:
        return first == second
