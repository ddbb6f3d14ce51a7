"""Read the flags of kohya's and musubi-tuner's network scripts, which take them from a TOML file too."""

import re
import sys
from dataclasses import replace
from itertools import takewhile

from ckptfix.core.target import Command
from ckptfix.targets import secrets
from ckptfix.targets.command import directory

SCRIPTS = r"(\w+_)?train_network\.py"
_LISTS = ("optimizer_args", "lr_scheduler_args", "network_args", "text_encoder_lr")  # These take several words.
_MAX_BYTES = 1_000_000


def is_for_kohya(command: Command) -> bool:
    return bool(re.fullmatch(SCRIPTS, command.script))


def config_file(command: Command) -> str | None:
    name = command.flags.get("config_file") if is_for_kohya(command) else None
    return name and name.removesuffix(".toml") + ".toml"


def with_config(command: Command) -> Command | None:
    """Return the command with its config file's entries beneath the typed flags, or None if that can't be read.

    The words of a flag that takes several are joined with spaces.
    """
    if not is_for_kohya(command):
        return command
    name = config_file(command)
    entries = _entries(command, name) if name else {}
    if entries is None:
        return None
    flags: dict[str, str | None] = {}
    for key, value in entries.items():
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        if value is not False and text and not secrets.is_secret(key):
            flags[key] = None if value is True else text
    typed = {
        flag: _typed_list(command, flag) or value if flag in _LISTS else value for flag, value in command.flags.items()
    }
    return replace(command, flags=flags | typed)


def _typed_list(command: Command, flag: str) -> str:
    words = command.words[command.script_at + 1 :]
    after = max((index for index, word in enumerate(words, 1) if word == f"--{flag}"), default=len(words))
    return " ".join(takewhile(lambda word: not word.startswith("--"), words[after:]))


def _entries(command: Command, name: str) -> dict[str, object] | None:
    """Return the file's entries. The scripts take those of every section as if they stood at the top."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    path = directory(command) / name
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            return None
        sections = tomllib.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError):
        return None
    entries: dict[str, object] = {}
    for key, value in sections.items():
        entries |= value if isinstance(value, dict) else {key: value}
    return entries


def pairs(command: Command, flag: str) -> dict[str, str]:
    """Return the `key=value` words of a flag such as `--optimizer_args`. A tuple may have spaces in it."""
    words = re.split(r" +(?=\w+=)", command.flags.get(flag) or "")
    return dict(word.partition("=")[::2] for word in words if word)
