"""Keys are in a spelling from before PEFT, such as `processor.to_q_lora.down` or `unet.unet.`.

Today's scripts still convert these. They are renamed together with any reordering of the optimizer, because the old
spelling is evidence of the old order.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Reception, Resume
from ckptfix.core.wording import count
from ckptfix.rules.weights import weight_fixes

CODE = "keys-outdated"


def check(resume: Resume) -> Iterator[Finding]:
    if old := [(w, wanted) for w, wanted in resume.placed() if resume.loader.received(w) is Reception.OUTDATED]:
        weight, wanted = old[0]
        message = f"{count(len(old), 'key')} in an old spelling, which still loads"
        fix = weight_fixes.in_place_for_loader(resume, "rename the keys")
        yield Finding(CODE, Severity.WARNING, message, weight.file, fix, weight.key, wanted.key, premise=Fact.KEYS)
