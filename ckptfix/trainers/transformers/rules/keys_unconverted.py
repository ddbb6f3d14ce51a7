"""transformers 5 saved this model under its older keys, and its own Trainer doesn't convert them back.

`save_pretrained` writes many models as transformers 4 did: ViT, LLaVA and their kin, mixtures of experts, and a BERT
whose base file calls its norms `gamma` and `beta`. `from_pretrained` converts that. The Trainer only logs the keys that
don't fit, and those layers keep the values that the script started with.

Where only the names differ, `repair` gives the tensors the model's own keys, which `from_pretrained` takes as well.
Where tensors were also merged or split, as experts are, resume under `ckptfix run`, or have the script load its model
from this checkpoint with `from_pretrained`.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Reception, Resume
from ckptfix.core.wording import count
from ckptfix.rules.weights import weight_fixes

CODE = "keys-unconverted"


def check(resume: Resume) -> Iterator[Finding]:
    old = [pair for pair in resume.placed() if resume.loader.received(pair[0]) is Reception.UNCONVERTED]
    if not old:
        return
    weight, wanted = old[0]
    message = f"the Trainer would ignore {count(len(old), 'tensor')}, which only from_pretrained converts"
    if all(saved.key != place.key for saved, place in old):
        fix = weight_fixes.in_place_for_loader(resume, "give them the model's own keys")
        yield Finding(CODE, Severity.ERROR, message, weight.file, fix, weight.key, wanted.key, is_silent=True)
    else:
        needs = "resume under `ckptfix run`, or have the script load its model from this checkpoint"
        yield Finding(CODE, Severity.WARNING, message, weight.file, found=weight.key, needs=needs, is_silent=True)
