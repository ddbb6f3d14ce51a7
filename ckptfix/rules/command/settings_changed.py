"""What `set` was asked for: another learning rate, number of processes or step. `repair` never does it.

The weights stay as they are, and the optimizer keeps its history. As an error, it says why a setting can't be changed
in these files.
"""

import shlex

from ckptfix.core.checkpoint import OptimizerKind
from ckptfix.core.target import Resume
from ckptfix.targets.command import without_secrets

CODE = "settings-changed"
# The step count of these optimizers can be raised: Adam's moments can be rescaled, and Prodigy corrects by a count of
# its own.
RAISABLE = (OptimizerKind.ADAMW, OptimizerKind.PRODIGY)


def command(resume: Resume, option: str, value: float, *, names_script: bool = False) -> str | None:
    """Return the `ckptfix set` command for another rule to offer, or None if `set` can't change this checkpoint.

    For a sharded checkpoint it starts with `ckptfix consolidate`, since shards must be consolidated first.
    """
    if resume.checkpoint.sharding:
        source = resume.checkpoint.path.absolute()
        plain = str(source.parent / "plain" / source.name)
        first = shlex.join(["ckptfix", "consolidate", str(source), "--output", plain])
        return f"{first} && {shlex.join(['ckptfix', 'set', plain, option, f'{value:.12g}'])}"
    if not resume.loader.can_set:
        return None
    path, given = str(resume.checkpoint.path), resume.target.command
    words = ["ckptfix", "set", f"./{path}" if path.startswith("-") else path, option, f"{value:.12g}"]
    if names_script and given and not resume.target.setup:
        words += ["--", *without_secrets(given.words)]
    return shlex.join(words)
