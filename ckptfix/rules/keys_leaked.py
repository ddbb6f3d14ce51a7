"""Keys carry a wrapper's prefix: `module.` from DDP, or `_orig_mod.` from torch.compile.

They load only if the script wraps the model in the same way before it gives it to accelerate. Otherwise it stops with
"Missing key(s) in state_dict". After the fix they load into the bare model; `undo` it if your script does wrap.
Given a script of your own as the command, `repair` leaves the keys, and `rename-keys` takes the prefix out.
"""

from collections.abc import Iterator
from dataclasses import replace

from ckptfix.findings import Finding, Severity
from ckptfix.layouts import choice
from ckptfix.rules import weight_fixes
from ckptfix.target import Reception, Resume
from ckptfix.wording import count

CODE = "keys-leaked"


def check(resume: Resume) -> Iterator[Finding]:
    if leaked := [(w, wanted) for w, wanted in resume.placed() if resume.loader.received(w) is Reception.LEAKED]:
        weight, wanted = leaked[0]
        message = f"{count(len(leaked), 'key')} would load only into a model that is wrapped as the saved one was"
        finding = Finding(CODE, Severity.WARNING, message, weight.file, found=weight.key, wanted=wanted.key)
        if choice.is_own_script(resume.target):
            yield replace(finding, needs="if your script no longer wraps the model itself, run `ckptfix rename-keys`")
        elif resume.loader.choice.is_custom:
            fix = weight_fixes.in_place_for_loader(
                resume, "rename them; undo that if your script wraps the model itself"
            )
            yield replace(finding, fix=fix, needs="wrap the model as before, or repair")
        else:
            yield replace(finding, severity=Severity.ERROR, fix=weight_fixes.in_place_for_loader(resume, "rename them"))
