"""Read the arguments that a script has put in its checkpoint file, as Lightning does with its hyperparameters."""

import re
from collections.abc import Iterator, Mapping

from ckptfix.core.target import Command
from ckptfix.core.wording import listed
from ckptfix.formats.inert import Call
from ckptfix.saves import tracker_logs
from ckptfix.targets import secrets
from ckptfix.targets.scripts import flag_values
from ckptfix.trainers.one_file.parts import Parts

_ENTRIES = ("hyper_parameters", "hparams", "args", "config", "cfg", "model_args")
_MAY_CHANGE = re.compile(r"step|epoch|iter|worker|log|save|eval|port|gpu|device|local_rank|world|interval|every|freq")


def of(parts: Parts) -> Mapping[str, str | None]:
    """Return the saved arguments in the form in which a command line would give them."""
    arguments: dict[str, object] = {}
    for entry in _ENTRIES:
        saved = parts.at((entry,))
        saved = saved.state if isinstance(saved, Call) else saved
        arguments |= saved if isinstance(saved, dict) else {}
    return {flag: value for flag, value in tracker_logs.as_flags(arguments).items() if not secrets.is_secret(flag)}


def differences(saved: Mapping[str, str | None], command: Command | None) -> Iterator[str]:
    """Yield a sentence on the numbers that the command changes. Only the script knows which of them matter."""
    changed = [
        f"{flag.spelling} was {saved[name]} and is {flag.value}"
        for name, flag in (flag_values.of(command).values if saved else {}).items()
        if not _MAY_CHANGE.search(name) and _are_other_numbers(saved.get(name) or "", flag.value)
    ]
    if changed:
        yield f"by the arguments in the file, {listed(changed, 4)}; check that the model and its training allow that"


def _are_other_numbers(first: str, second: str) -> bool:
    try:
        return float(first) != float(second)
    except ValueError:
        return False
