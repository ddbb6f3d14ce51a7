"""A file is cut short, fails its CRC, or is not what its name says.

`torch.load` doesn't check CRCs, so a flipped bit would load. A damaged optimizer, scheduler or scaler can be replaced
by a new one, which is lossy. Damaged weights are lost, unless the folder holds another copy.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.rules import fixes
from ckptfix.target import Precision, Resume

CODE = "file-damaged"


def check(resume: Resume) -> Iterator[Finding]:
    loader = resume.loader
    for file in resume.checkpoint.files.values():
        if file.damage:
            is_optional = file.name.startswith("random_states") or (
                file.name == loader.scaler_file and loader.precision is not Precision.FP16
            )
            severity = Severity.WARNING if is_optional else Severity.ERROR
            yield Finding(CODE, severity, f"{file.name} {file.damage}", file.name, fixes.replacement(resume, file.name))
