"""Build the environment in which each Python process of a command starts by importing ckptfix."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ckptfix.targets.command import ASSIGNMENT


def of(launcher: Sequence[str], orders: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return the launcher's words without their `NAME=value` assignments, and the environment to run them in.

    The assignments go into the environment, since on the command line they could replace `PYTHONPATH`. `orders` are
    further variables to set.
    """
    variables = dict(os.environ) | {match[1]: match[2] for word in launcher if (match := ASSIGNMENT.fullmatch(word))}
    boot = str(Path(__file__).with_name("boot"))
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, (boot, variables.get("PYTHONPATH"))))
    return [word for word in launcher if not ASSIGNMENT.fullmatch(word)], variables | dict(orders)


def ignores_sitecustomize(launcher: Sequence[str]) -> bool:
    """Return whether the launcher may keep ckptfix out of its Python, by Python's own options or by `env -i`."""
    return any(re.fullmatch(r"-[a-zA-Z]*[EISi][a-zA-Z]*", word) for word in launcher)
