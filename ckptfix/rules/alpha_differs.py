"""The LoRA was trained with another alpha than the script will use.

An adapter's strength is alpha / rank. The scripts never read a saved alpha, so the same weights would act more weakly
or strongly without a word. It can't be derived from the weights: where no file records it, give `--lora-alpha`.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.target import Resume

CODE = "alpha-differs"


def check(resume: Resume) -> Iterator[Finding]:
    adapter = resume.checkpoint.adapter
    if adapter is None:
        return
    for component, wanted in resume.loader.adapters.items():
        alpha = adapter.alphas.get(component, resume.target.lora_alpha)
        if alpha and alpha != wanted.alpha and adapter.ranks.get(component) == frozenset([wanted.rank]):
            message = (
                f"it was trained with alpha {alpha:g} and the script uses {wanted.alpha:g}, "
                f"so it would go on at {wanted.alpha / alpha:.3g} x its strength"
            )
            needs = (
                f"set lora_alpha={alpha:g} in the script's LoraConfig, or pass --lora_alpha {alpha:g} if it has that"
            )
            yield Finding(CODE, Severity.WARNING, message, needs=needs, is_silent=True)
            return
