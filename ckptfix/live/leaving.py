"""End a watched script in the middle of its training loop."""

import multiprocessing
import os
import sys
from typing import NoReturn


def leave() -> NoReturn:
    """With status 0, or a launcher would kill the other ranks before they have testified."""
    for worker in multiprocessing.active_children():
        worker.kill()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
