"""fp16 is set through accelerate's config, launcher or environment, and not by the script's own flag.

The LoRA scripts keep trained parameters in fp32 only when they see their own `--mixed_precision fp16`. Without it
the first step stops with "Attempting to unscale FP16 gradients". No change to the files can cure that; the flag does,
and so does `ckptfix run`.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Precision, Resume

CODE = "fp16-not-upcast"


def check(resume: Resume) -> Iterator[Finding]:
    command, loader = resume.target.command, resume.loader
    if command and loader.precision is Precision.FP16 and not resume.upcasts:
        is_from_launcher = command.launch.precision is Precision.FP16
        source = f"only by {command.launch.precision_source}" if is_from_launcher else "outside the script"
        message = f'fp16 is set {source}, so the first step would fail with "Attempting to unscale FP16 gradients"'
        yield Finding(
            CODE,
            Severity.WARNING,
            message,
            needs=f"add --mixed_precision fp16 after {command.script}",
            premise=Fact.SCRIPT,
        )
