"""The command starts a number of processes that the shards can't be loaded by.

ZeRO's partitions load only on as many ranks as wrote them: "The checkpoint being loaded used a DP world size of".
FSDP's load on any number, but only under FSDP. `ckptfix consolidate` makes a plain checkpoint.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sharding import Caller, Engine
from ckptfix.core.target import Resume
from ckptfix.core.wording import count
from ckptfix.trainers.sharded.rules import shard_faults

CODE = "world-size-differs"


def check(resume: Resume) -> Iterator[Finding]:
    sharding, command = resume.checkpoint.sharding, resume.target.command
    if not (sharding and sharding.ranks and command) or command.launch.processes in (None, sharding.ranks):
        return
    ranks, other = count(sharding.ranks, "rank"), f"; or for a plain run: {shard_faults.consolidating(resume)}"
    if sharding.engine is Engine.ZERO:
        message = f"ZeRO saved it on {ranks}, and can't load it on the command's {command.launch.processes}"
        yield Finding(CODE, Severity.WARNING, message, needs=f"launch on {ranks}{other}")
    elif command.launch.processes == 1 and sharding.trainer is not Caller.SCRIPT:
        message = f"FSDP saved it on {ranks}, and the command starts one process, which can load it only under FSDP"
        yield Finding(CODE, Severity.WARNING, message, needs=f"launch with FSDP{other}")
