"""Keys carry a wrapper's prefix: `module.` from DDP, or `_orig_mod.` from torch.compile.

They load only if the script wraps the model in the same way before it gives it to accelerate, as the script that saved
them did. Otherwise it stops with "Missing key(s) in state_dict". `repair` takes the prefix out only if the script is
known not to wrap. `ckptfix rename-keys` takes it out in any case.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Reception, Resume
from ckptfix.core.wording import count
from ckptfix.rules.weights import weight_fixes

CODE = "keys-leaked"


def check(resume: Resume) -> Iterator[Finding]:
    if leaked := [(w, wanted) for w, wanted in resume.placed() if resume.loader.received(w) is Reception.LEAKED]:
        weight, wanted = leaked[0]
        message = f"{count(len(leaked), 'key')} with a wrapper's prefix would not load"
        fix = weight_fixes.in_place_for_loader(resume, "rename them")
        is_silent = not resume.loader.is_strict
        yield Finding(
            CODE,
            Severity.ERROR,
            message,
            weight.file,
            fix,
            weight.key,
            wanted.key,
            is_silent=is_silent,
            premise=Fact.WRAPPERS,
        )
