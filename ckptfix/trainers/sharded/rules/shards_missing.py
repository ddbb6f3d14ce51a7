"""A file that FSDP or DeepSpeed wrote for one rank is absent, or the `.metadata` that says what the shards hold.

Each rank writes its own files, so on several machines without a shared disk they must be copied into one folder.
`.metadata` is written last, and is hidden, so `cp *` and some uploads leave it out. No other rank has the same numbers.
If only optimizer state is gone, `ckptfix consolidate --lossy` keeps the weights, as it does those of a model or
adapter file beside the shards.

As a warning, it says that the command uses another engine than the one that saved the checkpoint. Under DeepSpeed or
FSDP, accelerate and the Trainer load only that engine's own files, and without an engine they load no shards.
"""

import re
from collections.abc import Iterator

from ckptfix.core.checkpoint import Form
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sharding import Caller, Engine
from ckptfix.core.target import Command, Resume
from ckptfix.core.wording import listed
from ckptfix.saves import accelerate_state as state
from ckptfix.targets import launcher
from ckptfix.targets.scripts import resuming
from ckptfix.trainers.sharded.rules import shard_faults

CODE = "shards-missing"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, sharding = resume.checkpoint, resume.checkpoint.sharding
    if resume.target.command and not resume.target.setup:
        yield from _of_engine(resume, resume.target.command)
    if sharding is None:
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


def _of_engine(resume: Resume, command: Command) -> Iterator[Finding]:
    """Yield a warning if the command's engine, or its lack of one, doesn't match the checkpoint."""
    checkpoint, sharding, engine = resume.checkpoint, resume.checkpoint.sharding, command.engine
    if sharding is None:
        is_accelerates = any(
            re.fullmatch(state.STATE_FILES, name) and name != state.SCALER for name in checkpoint.listing
        )
        if engine and (resume.loader.behavior.runs_loop or (is_accelerates and checkpoint.form is Form.CHECKPOINT)):
            loader = resume.loader.behavior.name
            message = f"the command uses {engine.value}, under which {loader} loads only that engine's own files"
            yield Finding(CODE, Severity.WARNING, message, needs=f"launch without {engine.value}")
        return
    if engine is sharding.engine or sharding.trainer is Caller.SCRIPT:
        return
    saver = sharding.engine.value
    needs = f"launch with {saver}; or for a plain run: {shard_faults.consolidating(resume)}"
    if engine:
        yield Finding(CODE, Severity.WARNING, f"{saver} saved it, and the command uses {engine.value}", needs=needs)
    elif command.launch.precision_source != launcher.UNKNOWN and resuming.leaves_engine_to_launcher(command):
        is_told = sharding.engine is Engine.FSDP and command.launch.processes == 1 and (sharding.ranks or 1) > 1
        if not is_told:  # `world-size-differs` says that.
            yield Finding(CODE, Severity.WARNING, f"{saver} saved it, and the command doesn't use {saver}", needs=needs)
