"""Failures that end a call. Each message names the file or option, and the cause."""


class CkptfixError(Exception):
    """A wrong call, or trouble with the files, that the user can act on."""


class BusyError(CkptfixError):
    """Another ckptfix holds the folder. The same call may work later."""


class UnsupportedError(CkptfixError):
    """The input may well be sound, but ckptfix can't judge it."""


class ResumeError(CkptfixError):
    """Training must not go on: the run would resume wrongly, or has gone bad."""
