"""The checkpoint before this one has a registered object, a model, an EMA or another file that this one lacks.

accelerate loads as many as the script has, and stops if one is absent. Nothing can rebuild a registered object or a
model, so put the file back or resume from another checkpoint. If the script no longer has that part, `ckptfix run` sees
so.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

from ckptfix.findings import Finding, Severity
from ckptfix.layouts import accelerate_state as state
from ckptfix.layouts import siblings
from ckptfix.sources import Fact, Source
from ckptfix.store import disk
from ckptfix.target import Resume
from ckptfix.wording import listed

CODE = "file-missing"
_LOADED = re.compile(
    rf"{state.CUSTOM}|{state.SCHEDULERS}|optimizer_\d+\.bin|pytorch_model(_\d+)?\.bin|model(_\d+)?\.safetensors"
    r"|\w+/(config\.json|\w*model\.(safetensors|bin))"
)


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, loader = resume.checkpoint, resume.loader
    previous = siblings.previous(checkpoint)
    if previous is None or checkpoint.sharding or loader.source_of(Fact.REGISTERED) <= Source.USER:
        return  # The script is known, and other rules compare the folder with it.
    reported = {*checkpoint.listing, *checkpoint.files, *loader.configs}
    reported.update(file for wanted in loader.optimizers for file in (wanted.file, wanted.scheduler_file or ""))
    absent: list[str] = []
    with suppress(OSError):
        absent = sorted(set(filter(_LOADED.fullmatch, disk.listing(previous.path))) - reported)
    if absent and siblings.is_of_same_run(previous, checkpoint):
        needs = (
            f"put it back, or resume from {previous.path.name}. If you have changed the script since, "
            "resume under `ckptfix run`"
        )
        message = f"there is no {listed(absent)}, which {previous.path.name} has"
        yield Finding(CODE, Severity.ERROR, message, absent[0], needs=needs)
