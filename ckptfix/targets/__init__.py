"""Read a `Target` from options, a training command and the environment. Nothing here runs the command."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ckptfix.core.errors import CkptfixError
from ckptfix.core.target import Base, Command, Precision, Target
from ckptfix.core.wording import listed
from ckptfix.targets import base_model, command, launcher, libraries, secrets, shell
from ckptfix.targets.scripts import flag_values, kohya_flags, passed_on, script_text, spelled_out, trainer_arguments
from ckptfix.targets.shell_syntax import unresolved

# If the value of one of these flags is unknown, the others can still be checked, since no default takes its place.
_INDEPENDENT_FLAGS = (
    r".*(path|dir|folder|root|name|prompt|token|key|_id|column|url|image|data|dataset|seed|workers|port)s?"
    r"|revision|variant|report_to|resume|resume_from_checkpoint|resolution|validation_.*|checkpoint(ing|s)_.*"
)

_BASE_FLAG = "pretrained_model_name_or_path"


@dataclass(frozen=True)
class TargetOptions:
    """The options that describe a target, as the user typed them. Each overrides what the command says."""

    base: str | None = None
    base_revision: str | None = None
    base_variant: str | None = None
    mixed_precision: str | None = None
    layout: str | None = None
    python: str | None = None
    lora_alpha: float | None = None
    command: Sequence[str] = ()


@dataclass(frozen=True)
class TypedTarget(Target):
    """A target for which the user typed a command. If too little of that is known, `command` is None."""

    unchecked: tuple[str, ...] = ()  # A sentence for each part of the command that could not be read.
    is_read: bool = True  # If not, a later `command` comes from the run's logs, and is not the user's.


def resolve(options: TargetOptions) -> Target:
    """Return the target that the options, their training command and the environment describe."""
    if options.lora_alpha is not None and not math.isfinite(options.lora_alpha):
        raise CkptfixError(f"--lora-alpha needs a number, not {options.lora_alpha}")
    parsed, unchecked = _read(options.command) if options.command else (None, [])
    flags = parsed.flags if parsed else {}

    base = None
    typed = options.base or flags.get(_BASE_FLAG, flags.get("model_config_name_or_path"))
    if location := typed or (parsed and _default_base(parsed)):
        if (
            parsed
            and not options.base
            and (start_folder := command.directory(parsed)).parts
            and (start_folder / location).is_dir()
        ):
            location = str(start_folder / location)
        variant = options.base_variant or flags.get("variant")
        revision = options.base_revision or flags.get("revision")
        base = Base(
            location,
            revision,
            variant,
            base_model.read_shapes(location, variant),
            base_model.transformer(location),
            base_model.decoder(location),
        )

    precision = None
    if stated := options.mixed_precision or flags.get("mixed_precision") or (parsed and passed_on.precision(parsed)):
        precision = launcher.parse_precision(stated, "the training command's --mixed_precision")
    elif parsed and parsed.launch.precision_source != launcher.UNKNOWN:
        precision = parsed.launch.precision or Precision.NO
    versions = libraries.read(options.python)
    if not options.command:
        return Target(versions, None, base, precision, options.layout, options.lora_alpha)
    if parsed and precision is None:
        unchecked.append("the command's precision is not checked; to state it, give --mixed-precision")
    target_fields = (versions, parsed, base, precision, options.layout, options.lora_alpha)
    return TypedTarget(*target_fields, unchecked=tuple(unchecked), is_read=parsed is not None)


def _default_base(parsed: Command) -> str | None:
    """Return the script's default for its base model, if that is a local folder. A Hub id counts only if typed."""
    text = script_text.read(parsed)
    location = text.defaults.get(_BASE_FLAG) if text and flag_values.has_only_flags(parsed, text) else None
    is_unknown = _BASE_FLAG in command.unknown_flags(parsed)
    return location if location and not is_unknown and (command.directory(parsed) / location).is_dir() else None


def _read(typed: Sequence[str]) -> tuple[Command | None, list[str]]:
    """Return the parsed command, or None if too little of it is known, and a sentence for each unread part.

    A default never stands in for a value that is unknown.
    """
    line = shell.read(typed)
    if shell.script_at(line.words) is None and (variables := list(filter(None, map(unresolved, line.words)))):
        return None, [_unresolved_message("the command", variables)]
    without_file = command.parse(typed)
    if (words := spelled_out.words_of(without_file)) != without_file.words:
        without_file = command.parse(words)
    if (parsed := trainer_arguments.with_file(without_file)) is None:
        return None, [
            f"the command is not checked, because ckptfix can't read {trainer_arguments.file_of(without_file)}"
        ]
    if (with_config := kohya_flags.with_config(parsed)) is None:
        return None, [f"the command is not checked, because ckptfix can't read {kohya_flags.config_file(parsed)}"]
    parsed = with_config
    unknown = {
        flag: variable for flag, variable in command.unknown_flags(parsed).items() if not secrets.is_secret(flag)
    }
    if required_variables := [
        variable for flag, variable in unknown.items() if not re.fullmatch(_INDEPENDENT_FLAGS, flag)
    ]:
        return None, [_unresolved_message("the command", required_variables)]
    unchecked = []
    if unknown:
        unchecked.append(
            _unresolved_message(f"the value of {listed(f'--{flag}' for flag in unknown)}", [*unknown.values()])
        )
    if line.cut_off:
        unchecked.append(
            f"a shell ends the command before {line.cut_off}, so the flags from there on don't count; "
            "look for a comment or a missing backslash in the line above it"
        )
    return parsed, unchecked


def _unresolved_message(part: str, variables: Sequence[str]) -> str:
    names = secrets.redacted(listed(variables))
    return f"{part} is not checked, because ckptfix can't resolve {names}; export it, or write the value in its place"
