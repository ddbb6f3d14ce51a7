"""Keys carry a wrapper's prefix: `module.` from DDP, or `_orig_mod.` from torch.compile.

They load only if the script wraps the model in the same way before it gives it to accelerate. Otherwise it stops with
"Missing key(s) in state_dict". After the fix they load into the bare model; `undo` it if your script does wrap.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.rules import weight_fixes
from ckptfix.target import Reception, Resume
from ckptfix.wording import count

CODE = "keys-leaked"


def check(resume: Resume) -> Iterator[Finding]:
    if leaked := [(w, wanted) for w, wanted in resume.placed() if resume.loader.received(w) is Reception.LEAKED]:
        weight, wanted = leaked[0]
        message = f"{count(len(leaked), 'key')} would load only into a model that is wrapped as the saved one was"
        fix = weight_fixes.in_place_for_loader(resume, "rename them for the bare model")
        severity = Severity.WARNING if resume.loader.choice.is_custom else Severity.ERROR
        needs = "wrap the model as before, or repair" if severity is Severity.WARNING else None
        yield Finding(CODE, severity, message, weight.file, fix, weight.key, wanted.key, needs)
