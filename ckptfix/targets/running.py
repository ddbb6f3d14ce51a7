"""Read the `Target` of a training process from inside that process."""

import sys
from dataclasses import replace
from pathlib import PurePath

from ckptfix.core.process import Setup
from ckptfix.core.target import Base, Command, Launch, Precision, Target
from ckptfix.targets import choice, command, libraries
from ckptfix.targets.scripts import kohya_flags

_BASE_FLAGS = ("pretrained_model_name_or_path", "model_config_name_or_path")
# Only these flags of a custom script are trusted. Its others may mean anything, and the process shows their effect.
_TRUSTED_FLAGS = (*_BASE_FLAGS, "revision", "variant", "push_to_hub", "lr_scheduler", "use_ema")


def typed_command(precision: Precision | None = None, processes: int | None = None) -> Command:
    """Return this process's command. Unlike `target`, this doesn't look up the installed libraries."""
    script, flags = PurePath(sys.argv[0]).name or "the script", command.script_flags(sys.argv[1:])
    return Command(script, flags, Launch(precision, "the process", processes), tuple(sys.argv), 0)


def target(setup: Setup | None = None, precision: Precision | None = None, processes: int | None = None) -> Target:
    """Return the target that this process's arguments and installed libraries describe."""
    running_command = typed_command(precision, processes)
    flags = running_command.flags
    location = next((flags[flag] for flag in _BASE_FLAGS if flags.get(flag)), None)
    base = Base(location, flags.get("revision"), flags.get("variant")) if location else None
    running_target = Target(libraries.read(), running_command, base, precision, setup=setup)
    if kohya_flags.is_for_kohya(running_command):
        return replace(running_target, command=kohya_flags.with_config(running_command) or running_command)
    if choice.is_own_script(running_target):
        return replace(
            running_target,
            command=replace(running_command, flags={flag: flags[flag] for flag in _TRUSTED_FLAGS if flag in flags}),
        )
    return running_target
