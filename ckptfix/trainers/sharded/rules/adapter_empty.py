"""The adapter or model file beside the shards holds no numbers: no tensors at all, in about 40 bytes, or empty ones.

Under ZeRO-3 each parameter is empty until it is gathered, and `save_pretrained` writes what it finds. The run still
resumes, from the shards, but the file is of no use: PEFT loads nothing from it, or reports a size mismatch with
`torch.Size([0])`. `ckptfix consolidate` recovers it from the shards.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume

CODE = "adapter-empty"


def check(resume: Resume) -> Iterator[Finding]:
    sharding = resume.checkpoint.sharding
    for file, keys in sharding.empty_files.items() if sharding else ():
        message = f"{file} holds {'tensors that are empty' if keys else 'no tensors'}"
        message += ": the weights are only in the shards, from which `ckptfix consolidate` recovers them"
        yield Finding(CODE, Severity.WARNING, message, file)
