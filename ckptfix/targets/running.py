"""The `Target` that a training process is, read from inside it."""

import sys
from dataclasses import replace
from pathlib import PurePath

from ckptfix.core.process import Setup
from ckptfix.core.target import Base, Command, Launch, Precision, Target
from ckptfix.targets import choice, command, libraries

_BASE = ("pretrained_model_name_or_path", "model_config_name_or_path")
# Another script's other flags may mean anything, and the process shows what came of them.
_TRUSTED = (*_BASE, "revision", "variant", "push_to_hub", "lr_scheduler", "use_ema")


def target(setup: Setup | None = None, precision: Precision | None = None, processes: int | None = None) -> Target:
    script, flags = PurePath(sys.argv[0]).name or "the script", command.script_flags(sys.argv[1:])
    location = next((flags[flag] for flag in _BASE if flags.get(flag)), None)
    base = Base(location, flags.get("revision"), flags.get("variant")) if location else None
    own = Command(script, flags, Launch(precision, "the process", processes), tuple(sys.argv), 0)
    found = Target(libraries.read(), own, base, precision, setup=setup)
    if choice.is_own_script(found):
        return replace(found, command=replace(own, flags={flag: flags[flag] for flag in _TRUSTED if flag in flags}))
    return found
