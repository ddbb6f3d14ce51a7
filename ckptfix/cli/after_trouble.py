"""Say what to type next after a command has failed with an error."""

import errno
import os
from pathlib import Path

import click

from ckptfix.cli.advice import pasteable, typed
from ckptfix.cli.examples import WORDS
from ckptfix.core.errors import UnsupportedError
from ckptfix.targets.command import without_secrets

_NO_WRITING = (errno.EROFS, errno.EACCES, errno.EPERM)


def advice(path: Path, error: BaseException | None) -> str:
    """Return the command that is most likely to help, after this error in the command that is running."""
    context = click.get_current_context()
    verb, words = context.command.name or "", context.meta.get(WORDS, [])
    if isinstance(error, KeyboardInterrupt):
        return pasteable(["ckptfix", verb, *without_secrets(words)])
    if context.params.get("output", "") is None and _is_read_only(path, error):
        folder = Path("fixed", path.absolute().name if path.is_dir() else "")
        return pasteable(["ckptfix", verb, "--output", typed(folder), *without_secrets(words)])
    if isinstance(error, UnsupportedError) and verb in ("inspect", "repair", "verify"):
        return "ckptfix run -- YOUR TRAINING COMMAND, which checks the resume inside the running script"
    if not os.path.lexists(path) and path.parent.is_dir() and "path" in context.params:
        return f"{pasteable(['ls', typed(path.parent)])}, to find the checkpoint's name"
    return f"ckptfix {verb} --help"


def _is_read_only(path: Path, error: BaseException | None) -> bool:
    """Return whether the error came from writing to a checkpoint that may only be read."""
    cause = error if isinstance(error, OSError) else error and error.__cause__
    is_refused = isinstance(cause, OSError) and cause.errno in _NO_WRITING
    return is_refused and os.access(path, os.R_OK) and not os.access(path if path.is_dir() else path.parent, os.W_OK)
