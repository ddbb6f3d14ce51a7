"""FSDP's shards lack a setting that this torch's optimizer has, so torch.distributed.checkpoint refuses them.

Adam and AdamW have had `decoupled_weight_decay` since torch 2.7, and the load of older shards stops with "Missing key
in checkpoint state_dict: optimizer.param_groups.0.decoupled_weight_decay". A consolidated checkpoint loads without it.
"""

from collections.abc import Iterator

from ckptfix.core.checkpoint import OptimizerKind
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.trainers.sharded.rules import shard_faults

CODE = "settings-absent"
_KEY = "decoupled_weight_decay"


def check(resume: Resume) -> Iterator[Finding]:
    sharding, libraries = resume.checkpoint.sharding, resume.target.libraries
    if not (sharding and libraries.at_least("torch", 2, 7)):
        return
    for file, saved in resume.checkpoint.optimizers.items():
        settings = saved.groups[0].settings
        is_torchs = saved.kind is OptimizerKind.ADAMW and "differentiable" in settings
        if file in sharding.strict and is_torchs and _KEY not in settings:
            message = f"{file} is from an older torch, and lacks {_KEY}, which {libraries.describe('torch')} asks for"
            needs = f"resume on torch 2.6, or from a plain checkpoint: {shard_faults.consolidating(resume)}"
            yield Finding(CODE, Severity.WARNING, message, file, needs=needs)
