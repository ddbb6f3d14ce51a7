"""The hook from Python. `ckptfix` exports both of these."""

import os
import sys
from pathlib import Path
from typing import Any

from ckptfix.core.errors import CkptfixError, ResumeError
from ckptfix.live.frameworks import accelerate as accelerate_api
from ckptfix.live.guard import deletions, latest, messages, preparation, reports
from ckptfix.targets import running
from ckptfix.trainers import recognition, run_folder


def guard(accelerator: Any, *, lossy: bool = False) -> None:
    """Repair and check each later `load_state` of this `Accelerator`, and watch over its saves.

    Call it anywhere before `load_state`. Whatever must stop the run raises `ResumeError`.
    """
    from ckptfix.live.guard import patches

    if not accelerate_api.is_accelerator(accelerator):
        raise CkptfixError(f"ckptfix.guard needs accelerate's Accelerator, not a {type(accelerator).__name__}")
    patches.guard(accelerator, lossy=lossy)


def prepare_resume(run_dir: str | os.PathLike[str], *, lossy: bool = False) -> Path | None:
    """The last good checkpoint in a run's folder, repaired, for `load_state`. None if there is none yet.

    It raises `ResumeError` if there are checkpoints, and none of them resumes.
    """
    run = Path(run_dir)
    if run.exists() and not run.is_dir():
        raise CkptfixError(f"{run} is not a folder of checkpoints")
    folder = run if recognition.is_one_save(run) and not run_folder.is_run(run) else latest.pick(run, lossy=lossy)
    if folder is None:
        return None
    try:
        with preparation.made_ready(folder, running.target(), lossy=lossy) as ready:
            for line in reports.of_repair(folder, ready):
                messages.say(line, on_any_rank=True)
            latest.CHOICE.picked = ready.folder.resolve()
            return ready.folder
    except (CkptfixError, OSError) as error:
        is_damaged = isinstance(error, preparation.DamagedCheckpointError)
        if isinstance(error, ResumeError) and (lossy or not is_damaged) and _has_guard():
            latest.CHOICE.picked = folder.resolve()
            return folder  # The load is judged with the live optimizer and scheduler, which may clear the error.
        stop = messages.stopping(error)
        deletions.keep(stop, folder, is_refused=True, damaged=[folder] if is_damaged else [])
        raise stop from None


def _has_guard() -> bool:
    patches = sys.modules.get("ckptfix.live.guard.patches")
    return "CKPTFIX_RUN" in os.environ or bool(patches and patches.guards())
