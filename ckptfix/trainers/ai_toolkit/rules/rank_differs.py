"""The job's config has another rank than its saved LoRA.

ai-toolkit then pads or cuts the weights and skips the optimizer, and trains on. The config is the one that the command
names, or else the copy that the last start left in the job's folder.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.core.wording import listed
from ckptfix.trainers.ai_toolkit.checkpoint import JobCheckpoint

CODE = "rank-differs"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    if not isinstance(checkpoint, JobCheckpoint) or not checkpoint.config.rank:
        return
    downs = (weight for weight in checkpoint.weights if weight.key.endswith(("lora_A.weight", "lora_down.weight")))
    ranks = {weight.tensor.shape[0] for weight in downs if len(weight.tensor.shape) == 2}
    if ranks and checkpoint.config.rank not in ranks:
        message = f"the config has rank {checkpoint.config.rank}, and the LoRA has {listed(sorted(ranks))}"
        needs = f"set `linear: {max(ranks)}` and no `rank` in the config, or give the job a new name"
        yield Finding(CODE, Severity.WARNING, message, needs=needs, is_silent=True)
