"""Become the training command, with the hook on its Python's path."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from ckptfix.core.errors import CkptfixError
from ckptfix.live.launch import environment
from ckptfix.targets import command, shell


def replace_process(typed: Sequence[str], *, lossy: bool) -> NoReturn:
    """Replace this process with the training command. On Windows, run it and exit with its status.

    With no process in between, the terminal, signals and the exit code are the command's own.
    """
    words = command.split(typed)
    start = next((index for index, word in enumerate(words) if not command.ASSIGNMENT.fullmatch(word)), None)
    if start is None:
        raise CkptfixError("give the training command after --, such as: ckptfix run -- accelerate launch train.py")
    script_at = shell.script_at(words) or start
    if environment.ignores_sitecustomize(words[:script_at]):
        raise CkptfixError(
            "the command doesn't let its Python read PYTHONPATH and sitecustomize, so it can't be guarded"
        )
    launcher, variables = environment.of(words[:script_at], {"CKPTFIX_RUN": "lossy" if lossy else "exact"})
    words = [*launcher, *words[script_at:]]
    try:
        if sys.platform == "win32":  # Its exec returns to the shell at once.
            signal.signal(signal.SIGINT, lambda *_: None)
            sys.exit(subprocess.call(words, env=variables))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that would be inherited.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(words[0], words, variables)
    except OSError as error:
        raise CkptfixError(f"{words[0]} can't be run: {error.strerror}") from error
