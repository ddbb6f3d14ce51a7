"""The `ckptfix` program, and `python -m ckptfix`."""

import atexit
import gc
import os
import sys
from contextlib import suppress

_THREADS = "OPENBLAS_NUM_THREADS"
_READ_VALUES = (["inspect"], ["repair"], ["upcast"])


def start() -> None:
    """What is imported lasts as long as the process, so the collector need never look through it, nor at exit."""
    gc.disable()
    is_stated = _THREADS in os.environ
    os.environ.setdefault(_THREADS, "1")  # numpy would start a spinning thread for each core, and none would be used.
    if sys.argv[1:2] in _READ_VALUES and "--quick" not in sys.argv:
        from ckptfix.formats import head_start

        head_start.begin(sys.argv[2:])
    from ckptfix.cli.main import main

    if not is_stated:  # A training command gets the user's own environment.
        del os.environ[_THREADS]
    gc.freeze()
    gc.set_threshold(50_000)  # A header is thousands of small objects, and none of them is garbage.
    gc.enable()
    try:
        main(prog_name="ckptfix")
    except SystemExit as end:
        if sys.argv[1:2] == ["inspect"] and isinstance(end.code, int) and not (sys.gettrace() or sys.getprofile()):
            _leave(end.code)
        raise
    finally:
        gc.freeze()


def _leave(code: int) -> None:
    """Without freeing each object first. It is for a command that writes no file, and so has none to close."""
    atexit._run_exitfuncs()
    with suppress(OSError, AttributeError):  # Python's own exit deals with a stream that is broken or absent.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


if __name__ == "__main__":
    start()
