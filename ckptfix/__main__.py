"""The `ckptfix` program, and `python -m ckptfix`."""

import gc
import os

_THREADS = "OPENBLAS_NUM_THREADS"


def start() -> None:
    """What is imported lasts as long as the process, so the collector need never look through it, nor at exit."""
    gc.disable()
    is_stated = _THREADS in os.environ
    os.environ.setdefault(_THREADS, "1")  # numpy would start a spinning thread for each core, and none would be used.
    from ckptfix.cli.main import main

    if not is_stated:  # A training command gets the user's own environment.
        del os.environ[_THREADS]
    gc.freeze()
    gc.set_threshold(50_000)  # A header is thousands of small objects, and none of them is garbage.
    gc.enable()
    try:
        main(prog_name="ckptfix")
    finally:
        gc.freeze()


if __name__ == "__main__":
    start()
