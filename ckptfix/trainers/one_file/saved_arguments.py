"""Read the arguments that a script has put in its checkpoint file, as Lightning does with its hyperparameters."""

from collections.abc import Mapping

from ckptfix.formats.inert import Call
from ckptfix.saves import tracker_logs
from ckptfix.targets import secrets
from ckptfix.trainers.one_file.parts import Parts

_ENTRIES = ("hyper_parameters", "hparams", "args", "config", "cfg", "model_args")


def of(parts: Parts) -> Mapping[str, str | None]:
    """Return the saved arguments in the form in which a command line would give them."""
    arguments: dict[str, object] = {}
    for entry in _ENTRIES:
        saved = parts.at((entry,))
        saved = saved.state if isinstance(saved, Call) else saved
        arguments |= saved if isinstance(saved, dict) else {}
    return {flag: value for flag, value in tracker_logs.as_flags(arguments).items() if not secrets.is_secret(flag)}
