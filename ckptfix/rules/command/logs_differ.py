"""The command has other layers or tokens, or another alpha or schedule, than the tracker's logs show for the run.

None of these is loaded from a checkpoint. A LoRA script drops the saved layers that it has no place for, and the
learning rate jumps to that of the new schedule. A schedule that you type is taken as meant, and gets only a warning.
For a single file, the arguments or hyperparameters that are saved in it take the place of the logs. For kohya and
musubi, the header of the LoRA file beside the state tells the kind of schedule.
Any other number or choice that has changed, such as `--prediction_type` or the batch size, is listed as unchecked.
"""

import re
import shlex
from collections.abc import Iterator, Mapping

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Command, Resume, ScriptText
from ckptfix.core.wording import listed
from ckptfix.rules import unchecked
from ckptfix.rules.command import command_differs, other_layers
from ckptfix.targets import secrets
from ckptfix.targets.scripts import flag_values, passed_on

CODE = "logs-differ"
_LAYERS = ("lora_layers", "lora_blocks", "lora_unet_blocks")
_SIZES = ("num_vectors",)  # Textual inversion adds so many rows to the token embedding.
_PLAIN = re.compile(r"[\w.+-]{1,24}")
# These flags are compared elsewhere, or say where things are, or are often changed for a resume.
_NOT_NOTED = re.compile(
    r"alpha|^lr_|scale_lr|learning_rate|adam_|prodigy_|lora_(layers|blocks)|resum|ckpt|checkpoint|hub|report"
    r"|path|dir|name|^out|^data|file"
    r"|(?<!accumulation_)step|epoch|iter|worker|log|save|val|port|gpu|device|local_rank|world|interval|every|freq"
)
_SCHEDULE = ("lr_scheduler", "lr_warmup_steps", "lr_num_cycles", "lr_power")


def check(resume: Resume) -> Iterator[Finding]:
    command, text, logged = resume.target.command, resume.target.script_text, resume.checkpoint.logged_flags
    if not (command and logged):
        return
    yield from _of_alpha(resume, command)
    if resume.target.setup:
        return
    if changes := list(_other_changes(command, logged, are_complete=resume.checkpoint.has_tracker_logs)):
        yield unchecked.finding(f"by the run's arguments, {listed(changes, 4)}; check that you mean that")
    defaults = text.defaults if text else {}
    yield from of_layers(resume)
    for flag in _SIZES:
        in_logs, in_command = logged.get(flag), command.flags.get(flag, defaults.get(flag))
        if in_logs and in_command and not _is_same(in_logs, in_command):
            message = (
                f"the run had --{flag} {in_logs}, and the command has {in_command}, so the saved weights won't fit"
            )
            yield Finding(CODE, Severity.WARNING, message, needs=f"pass --{flag} {shlex.quote(in_logs)}")
    for flag in _SCHEDULE if logged.get("lr_scheduler") != "constant" else _SCHEDULE[:1]:
        in_logs, in_command = logged.get(flag), command.flags.get(flag, defaults.get(flag))
        if in_logs and in_command and not _is_same(in_logs, in_command):
            message = f"the run had --{flag} {in_logs}, and the command has {in_command}, so the learning rate may jump"
            needs = None if flag in command.flags else f"pass --{flag} {shlex.quote(in_logs)}"
            yield Finding(CODE, Severity.WARNING, message, needs=needs, is_silent=True)
            return


def _other_changes(command: Command, logged: Mapping[str, str | None], *, are_complete: bool) -> Iterator[str]:
    """Yield a phrase for each other number or choice that has changed. Only the script knows which of them matter."""
    for name, flag in flag_values.of(command).values.items():
        if _NOT_NOTED.search(name) or secrets.is_secret(name) or flag.is_list or not _PLAIN.fullmatch(flag.value):
            continue
        before = "true" if (value := logged.get(name, "")) is None else value  # A switch that was on has no value.
        if _PLAIN.fullmatch(before) and not _is_same(before.lower(), flag.value.lower()):
            yield f"{flag.spelling} was {before} and is {flag.value}"
        elif are_complete and not before and flag.is_typed and flag.is_on:
            yield f"{flag.spelling} is new"


def of_layers(resume: Resume) -> Iterator[Finding]:
    """Yield the findings on the layers. They are a prediction, which a real resume may prove wrong."""
    command, text, logged = resume.target.command, resume.target.script_text, resume.checkpoint.logged_flags
    if not (command and text and logged):
        return
    if resume.loader.choice.is_custom and not other_layers.are_compared(resume):
        yield from _of_layer_flags(command, text, logged)
    elif not (resume.target.base and resume.target.base.shapes) and not any(command_differs.check(resume)):
        # Without the base, only the logs show that it has more blocks than the adapter.
        has_same_layers = _words(logged.get("lora_layers")) == _words(command.flags.get("lora_layers"))
        yield from _of_layer_flags(command, text, logged) if has_same_layers else ()


def _of_alpha(resume: Resume, command: Command) -> Iterator[Finding]:
    """Yield a finding if the flag for alpha or rsLoRA has changed, and no file records the strength."""
    adapter, logged = resume.checkpoint.adapter, resume.checkpoint.logged_flags
    has_lora = adapter or any("lora_" in weight.key for weight in resume.checkpoint.weights)
    if not has_lora or (adapter and adapter.alphas):
        return
    passed = passed_on.keywords_of(passed_on.LORA, command)
    has_all_flags = resume.checkpoint.has_tracker_logs and "output_dir" in logged  # A script may log only a few.
    # The logs have a switch without a value if it was on.
    if (switch := passed.get("use_rslora")) and not switch.is_on and logged.get(switch.name, "") is None:
        message = f"the run had {switch.spelling} on, and without it the adapter would be weaker"
        yield Finding(CODE, Severity.WARNING, message, needs=switch.turned(True), is_silent=True)
    elif switch and switch.is_on and switch.is_typed and switch.name not in logged and has_all_flags:
        message = f"the run had {switch.spelling} off, and with it the adapter would be stronger"
        yield Finding(CODE, Severity.WARNING, message, needs=switch.turned(False), is_silent=True)
    flags = [passed["lora_alpha"]] if "lora_alpha" in passed else passed_on.factors_of_alpha(command)
    for flag in flags if resume.target.lora_alpha is None else ():
        in_logs = logged.get(flag.name)
        if in_logs and not _is_same(in_logs, flag.value):
            message = f"the run had {flag.spelling} {in_logs}, and the command has {flag.value}"
            yield Finding(CODE, Severity.WARNING, message, needs=f"pass {flag.spelling} {in_logs}", is_silent=True)


def _of_layer_flags(command: Command, text: ScriptText, logged: Mapping[str, str | None]) -> Iterator[Finding]:
    """Yield a finding for each flag that chooses layers, and has another value than it had."""
    for name in text.flags.intersection(_LAYERS):
        in_logs, flag = logged.get(name) or "", flag_values.of(command).values.get(name)
        in_command = flag.value if flag else command.flags.get(name, text.defaults.get(name))
        is_list = in_logs.startswith(("[", "("))  # A tracker takes only plain values, so a script logs a list as text.
        is_known = flag if is_list else in_command or text.takes_only_flags
        if in_logs and is_known and set(_words(in_logs)) != set(_words(in_command)):
            typed = flag.with_items(_words(in_logs)) if flag and is_list else f"--{name} {shlex.quote(in_logs)}"
            message = f"the run had {typed}, and the command has {in_command or 'the default'}"
            yield Finding(CODE, Severity.WARNING, message, needs=f"pass {typed}", is_silent=True)


def _words(value: str | None) -> list[str]:
    return [word.strip(" '\"") for word in (value or "").strip("[]()").split(",") if word.strip()]


def _is_same(first: str, second: str) -> bool:
    try:
        return float(first) == float(second)
    except ValueError:
        return first == second
