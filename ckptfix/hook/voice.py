"""The hook's lines, on the training process's stderr."""

import os
import sys

from ckptfix.errors import ResumeError


def is_main() -> bool:
    return os.environ.get("RANK", "0") in ("0", "-1")


def say(text: str, *, on_any_rank: bool = False) -> None:
    """Text from a checkpoint stays text."""
    if on_any_rank or is_main():
        plain = "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)
        rank = "" if is_main() else f" (rank {os.environ['RANK']})"
        sys.stderr.write(f"ckptfix{rank}: {plain}\n")
        sys.stderr.flush()


def stopping(error: Exception) -> ResumeError:
    """It is said at once, since a script may catch what is raised."""
    say(f"STOPPED. {error}", on_any_rank=True)
    return error if isinstance(error, ResumeError) else ResumeError(str(error))
