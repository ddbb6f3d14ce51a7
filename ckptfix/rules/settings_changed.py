"""What `set` was asked for: another learning rate, number of processes or step. `repair` never does it.

The weights stay as they are, and the optimizer keeps its history. As an error, it says why a setting can't be changed
in these files.
"""

import shlex

from ckptfix.target import Resume
from ckptfix.targets.command import without_secrets

CODE = "settings-changed"


def command(resume: Resume, option: str, value: float, *, names_script: bool = False) -> str:
    """The `set` command for another rule to offer."""
    path, given = str(resume.checkpoint.path), resume.target.command
    words = ["ckptfix", "set", f"./{path}" if path.startswith("-") else path, option, f"{value:.12g}"]
    if names_script and given and not resume.target.setup:
        words += ["--", *without_secrets(given.words)]
    return shlex.join(words)
