"""A file that FSDP or DeepSpeed wrote for one rank is absent, or the `.metadata` that says what the shards hold.

Each rank writes its own files, so on several machines without a shared disk they must be copied into one folder.
`.metadata` is written last, and is hidden, so `cp *` and some uploads leave it out. No other rank has the same numbers.
If only optimizer state is gone, `ckptfix consolidate --lossy` keeps the weights, as it does those of a model or
adapter file beside the shards. A plain checkpoint has no shards, so the Trainer can't resume it under either engine.
"""

import re
from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.rules import shard_faults
from ckptfix.target import Method, Resume
from ckptfix.wording import listed

CODE = "shards-missing"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, sharding = resume.checkpoint, resume.checkpoint.sharding
    if sharding is None:
        command, is_trainers = resume.target.command, resume.loader.method is Method.TRAINER
        if is_trainers and command and command.engine and not resume.target.setup:
            engine = command.engine.value
            message = f"the command uses {engine}, under which the Trainer loads only that engine's own files"
            yield Finding(CODE, Severity.WARNING, message, needs=f"launch without {engine}")
        return
    if absent := [fault for fault in sharding.faults if fault.damage is None]:
        message = f"{listed(fault.file for fault in absent)} {'is' if len(absent) == 1 else 'are'} missing"
        home = absent[0].file.rpartition("/")[0]
        if ranks := sorted({fault.rank for fault in absent if fault.rank is not None}):
            message += f": look on the machine that ran rank {listed(ranks, 8)} (of {sharding.ranks})"
        elif absent[0].file.endswith(".metadata") and any(name.startswith(home) for name in sharding.files):
            message += ": the save never finished, or a copy left out hidden files"
        yield Finding(CODE, Severity.ERROR, message, absent[0].file, needs=shard_faults.needs(resume, absent[0]))
    matches = (re.fullmatch(r"(?:random_states|rng_state)_(\d{1,6})\.\w+", name) for name in checkpoint.listing)
    seeded = {int(match[1]) for match in matches if match}
    if seeded and not absent and (ranks := [rank for rank in range(sharding.ranks or 0) if rank not in seeded]):
        message = f"there is no random state for rank {listed(ranks, 8)}, whose noise and dropout start afresh"
        yield Finding(CODE, Severity.WARNING, message)
