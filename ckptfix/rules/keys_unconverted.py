"""transformers 5 saved this model under its older keys, and its own Trainer doesn't convert them back.

`save_pretrained` writes some models, such as ViT and mixtures of experts, as transformers 4 did. `from_pretrained`
converts that. The Trainer only logs the keys that don't fit, and those layers keep the values that the script started
with. The files are sound. Resume under `ckptfix run`, or have the script load its model from this checkpoint with
`from_pretrained`. The files show it only for some models; `verify` shows it for any.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.target import Reception, Resume
from ckptfix.wording import count

CODE = "keys-unconverted"


def check(resume: Resume) -> Iterator[Finding]:
    if old := [w for w in resume.checkpoint.weights if resume.loader.received(w) is Reception.UNCONVERTED]:
        message = f"the Trainer would ignore {count(len(old), 'tensor')}, which only from_pretrained converts"
        needs = "resume under `ckptfix run`, or have the script load its model from this checkpoint"
        yield Finding(CODE, Severity.WARNING, message, old[0].file, found=old[0].key, needs=needs, is_silent=True)
