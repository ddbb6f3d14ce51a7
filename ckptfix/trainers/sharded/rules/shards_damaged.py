"""A file that FSDP or DeepSpeed wrote is cut short, fails its CRC, or doesn't hold what the others say it does.

The engines check no CRC, so a flipped bit would load. No other rank has the same numbers. If only optimizer state is
damaged, `ckptfix consolidate --lossy` keeps the weights.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.core.wording import listed
from ckptfix.trainers.sharded.rules import shard_faults

CODE = "shards-damaged"


def check(resume: Resume) -> Iterator[Finding]:
    sharding = resume.checkpoint.sharding
    if damaged := [fault for fault in (sharding.faults if sharding else ()) if fault.damage]:
        first, *rest = sorted(damaged, key=lambda fault: fault.remedy is not None)
        message = f"{first.file} {first.damage}"
        if rest:
            message += f"; also damaged: {listed(fault.file for fault in rest)}"
        is_silent = all("CRC fails" in (fault.damage or "") for fault in damaged)
        needs = shard_faults.needs(resume, first)
        yield Finding(CODE, Severity.ERROR, message, first.file, needs=needs, is_silent=is_silent)
