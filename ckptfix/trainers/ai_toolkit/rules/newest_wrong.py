"""ai-toolkit would resume from another file than its newest sound save.

It takes the entry that starts with the job's name and has the newest change time (ctime), and deletes the oldest. A
copy, a `chmod` or a download changes that time. The fix gives the saves change times in the order of their steps, and
changes no bytes. ai-toolkit also goes on saving once its weights are NaN. Such saves, and damaged ones, are reported
under their own codes, and `--lossy` sets them aside.
"""

import filecmp
from collections.abc import Iterator
from pathlib import Path

from ckptfix.core.edits import OrderByAge, RemoveFile
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.rules.files import file_damaged
from ckptfix.trainers.ai_toolkit import saves
from ckptfix.trainers.ai_toolkit.checkpoint import JobCheckpoint

CODE = "newest-wrong"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    if not isinstance(checkpoint, JobCheckpoint) or not checkpoint.weights:
        return
    right, edits = checkpoint.save.files[-1], tuple(map(RemoveFile, checkpoint.later))
    for file, fault in checkpoint.later.items():
        if fault:
            fix = Fix(Safety.LOSSY, f"set it aside, and go on from {right}", edits)
            yield Finding(fault[0], Severity.ERROR, fault[1], file, fix, is_silent=fault[0] != file_damaged.CODE)
    entries = saves.candidates(checkpoint.path, checkpoint.job.name) if checkpoint.path.is_dir() else []
    taken = max(entries, key=lambda entry: entry.stat().st_ctime, default=None)
    as_good = {file for save in checkpoint.job.saves if save.updates == checkpoint.save.updates for file in save.files}
    if taken and taken.name not in as_good and not checkpoint.later and not _is_copy(taken, checkpoint.path / right):
        message = f"ai-toolkit would resume from {taken.name}, which has the newest change time, and not from {right}"
        fix = Fix(Safety.EXACT, f"make {right} the newest", (OrderByAge(),))
        yield Finding(CODE, Severity.ERROR, message, taken.name, fix, is_silent=taken.suffix == ".safetensors")


def _is_copy(entry: Path, file: Path) -> bool:
    return entry.suffix == file.suffix and entry.is_file() and filecmp.cmp(entry, file, shallow=False)
