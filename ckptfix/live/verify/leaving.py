"""End a watched script in the middle of its training loop, and leave what it proved in the work folder."""

import multiprocessing
import os
import pickle
import sys
import time
from pathlib import Path
from typing import NoReturn

from ckptfix.live.verify.script_run import REPORTS, RankReport

_GRACE_SECONDS = 5  # The other ranks get this long to come to an end by themselves.


def rank_and_ranks() -> tuple[int, int]:
    """Return this process's rank and the number of processes, as the launcher set them in the environment."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def write_report(work: Path, report: RankReport) -> None:
    """Write a rank's report into the work folder. It is renamed into place, as the process may be killed any time."""
    draft = work / f"draft-{report.rank}"
    draft.write_bytes(pickle.dumps(report))
    draft.replace(work / REPORTS.replace("*", str(report.rank)))


def leave(work: Path, report: RankReport) -> NoReturn:
    """End this process at once, together with its worker processes.

    A launcher kills the other ranks when one ends with an error. A rank that took its step must therefore end with 0.
    One that stopped early ends with 1 unless all the others report in time, since they may be waiting for it in a
    collective, which NCCL gives up only after ten minutes.
    """
    for worker in multiprocessing.active_children():
        worker.kill()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0 if report.proof.holds or _others_end(work, report.ranks) else 1)


def _others_end(work: Path, ranks: int) -> bool:
    """Wait a few seconds for every rank's report, and return whether all of them came."""
    deadline = time.monotonic() + _GRACE_SECONDS
    while len(list(work.glob(REPORTS))) < ranks:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
