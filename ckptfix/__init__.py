"""ckptfix: the fsck of training checkpoints. The names in `__all__` are public, and every submodule is internal."""

__version__ = "0.2.0"
__all__ = [
    "CkptfixError",
    "Finding",
    "Report",
    "ResumeError",
    "TrainerCallback",
    "Verification",
    "guard",
    "inspect",
    "prepare_resume",
    "repair",
    "verify",
]

TYPE_CHECKING = False  # Importing `typing` would take longer than all the rest.
if TYPE_CHECKING:
    from ckptfix.api import Finding, Report, Verification, inspect, repair, verify
    from ckptfix.core.errors import CkptfixError, ResumeError
    from ckptfix.live.guard.api import guard, prepare_resume
    from ckptfix.live.guard.callback import TrainerCallback
else:

    def __getattr__(name):
        """Each is imported when it is first used."""
        from importlib import import_module

        if name not in __all__:
            raise AttributeError(f"module 'ckptfix' has no attribute {name!r}")
        home = (
            "core.errors"
            if name.endswith("Error")
            else "live.guard.api"
            if name in ("guard", "prepare_resume")
            else "api"
        )
        home = "live.guard.callback" if name == "TrainerCallback" else home
        return getattr(import_module(f"ckptfix.{home}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
