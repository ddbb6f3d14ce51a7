"""A file is missing or cut short, fails its CRC, or is not what its name says.

`torch.load` doesn't check CRCs, so a flipped bit would load. A damaged optimizer, scheduler, scaler, EMA or config
can be replaced, which is lossy. Damaged weights are lost, unless the folder holds another copy. A file that only stands
for the real one, such as a Git LFS pointer, is never replaced. A sound file that ckptfix doesn't understand is not
damaged: it is listed as unchecked. A file of the script's own is reported if it is cut short, if only the saves
before have it, or if it is absent and the script always loads it. It is never replaced.
"""

import re
from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Precision, Resume
from ckptfix.rules import unchecked
from ckptfix.rules.files import replacements, script_files
from ckptfix.saves.folder import UncheckedFile

CODE = "file-damaged"


def check(resume: Resume) -> Iterator[Finding]:
    loader = resume.loader
    for file in resume.checkpoint.files.values():
        if isinstance(file, UncheckedFile):
            yield unchecked.finding(f"{file.name} {file.reason}", file.name)
        if file.damage:
            is_spare_scaler = file.name == loader.scaler_file and loader.precision is not Precision.FP16
            is_optional = file.name.startswith("random_states") or file.name in loader.unread or is_spare_scaler
            severity = Severity.WARNING if is_optional else Severity.ERROR
            fix = None if file.remedy and not is_optional else replacements.of(resume, file.name)
            needs = file.remedy
            if file.name.endswith(".json") and not (needs or is_optional):
                needs = "correct it, or put back a sound copy"
                if file.name in loader.configs:
                    needs += f"; or {replacements.config_advice(file.name)}"
            message, is_silent = f"{file.name} {file.damage}", bool(re.fullmatch(loader.behavior.swallows, file.name))
            yield Finding(CODE, severity, message, file.name, fix, needs=None if fix else needs, is_silent=is_silent)
    yield from script_files.faults(resume, CODE)
