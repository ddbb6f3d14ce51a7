"""The script resumes Lightning from `"last"`, and the folder has no `last.ckpt`.

Lightning then starts at step 0 with only a warning, whatever other checkpoints there are. Copy the one to go on from to
`last.ckpt`, or pass its path.
"""

import re
import shlex
from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.targets.scripts import script_text

CODE = "last-missing"
_TYPED = re.compile(r"(resume|ckpt|checkpoint|restore|continue)[\w.-]*[ =]last( |$)")  # Also Hydra's `key=value`.


def check(resume: Resume) -> Iterator[Finding]:
    command, path = resume.target.command, resume.checkpoint.path
    path = path / resume.loader.gate if path.is_dir() else path
    if command is None or resume.loader.behavior.name != "Lightning" or not path.is_file():
        return
    is_typed = _TYPED.search(" ".join(command.words[command.script_at + 1 :]))
    is_fixed = re.search(r"""ckpt_path\s*=\s*["']last["']\s*[,)]""", script_text.source(command) or "")
    if (is_typed or is_fixed) and not any(path.parent.glob("last*.ckpt")):
        needs = shlex.join(["cp", str(path), str(path.with_name("last.ckpt"))])
        message = 'the script resumes from "last", and with no last.ckpt it would start at step 0'
        yield Finding(CODE, Severity.WARNING, message, needs=needs, is_silent=True)
