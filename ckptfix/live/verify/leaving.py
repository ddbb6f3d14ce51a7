"""End a watched script in the middle of its training loop, and leave what it proved in the work folder."""

import multiprocessing
import os
import pickle
import sys
import time
from pathlib import Path
from typing import NoReturn

from ckptfix.live.verify.script_run import REPORTS, RankReport

_GRACE = 5  # Seconds in which the other ranks may come to an end by themselves.


def rank_and_ranks() -> tuple[int, int]:
    """Return what the launcher has told this process."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def write_report(work: Path, testimony: RankReport) -> None:
    """It appears whole or not at all, since the process may be killed at any moment."""
    draft = work / f"draft-{testimony.rank}"
    draft.write_bytes(pickle.dumps(testimony))
    draft.replace(work / REPORTS.replace("*", str(testimony.rank)))


def leave(work: Path, testimony: RankReport) -> NoReturn:
    """A launcher kills the other ranks when one ends with an error.

    A rank that took its step must therefore end with 0. One that stopped early must not, since the others may be
    waiting for it in a collective, which NCCL gives up only after ten minutes.
    """
    for worker in multiprocessing.active_children():
        worker.kill()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0 if testimony.proof.holds or _others_end(work, testimony.ranks) else 1)


def _others_end(work: Path, ranks: int) -> bool:
    deadline = time.monotonic() + _GRACE
    while len(list(work.glob(REPORTS))) < ranks:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
