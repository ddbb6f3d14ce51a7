"""Print the hook's messages on the training process's stderr."""

import os
import sys
from contextlib import suppress

from ckptfix.core.errors import ResumeError


def is_main() -> bool:
    """Return whether this is rank 0, or a process that is not distributed."""
    return os.environ.get("RANK", "0") in ("0", "-1")


def say(text: str, *, on_any_rank: bool = False) -> None:
    """Print a message, by default only on the main rank.

    Control characters from a checkpoint are escaped, and the command's secrets are masked.
    """
    if on_any_rank or is_main():
        text = redacted(text)
        plain = "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)
        rank = "" if is_main() else f" (rank {os.environ['RANK']})"
        with suppress(AttributeError, OSError, ValueError):  # The script may have closed it.
            sys.stderr.write(f"ckptfix{rank}: {plain}\n")
            sys.stderr.flush()


def redacted(text: str) -> str:
    """Return `text` with the secrets of this process's command line masked."""
    from ckptfix.core.target import Command, Launch
    from ckptfix.targets import command

    return command.redacted(text, Command("", {}, Launch(), tuple(sys.argv), 0))


def stopping(error: Exception) -> ResumeError:
    """Print the error at once, since a script may catch it, and return the `ResumeError` to raise."""
    stop = error if isinstance(error, ResumeError) else ResumeError(str(error))
    stop.args = (redacted(str(error)),)
    say(f"STOPPED. {stop}", on_any_rank=True)
    return stop
