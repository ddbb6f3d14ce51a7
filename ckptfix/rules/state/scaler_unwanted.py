"""There is a `scaler.pt`, and the run that would load it is not fp16.

transformers' Trainer loads that file whenever it is there, and with no scaler of its own stops with `AttributeError:
'NoneType' object has no attribute 'load_state_dict'`. A loss scale means nothing outside fp16, so it is set aside.
"""

from collections.abc import Iterator

from ckptfix.core.behavior import Reaction
from ckptfix.core.edits import RemoveFile
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.target import Precision, Resume

CODE = "scaler-unwanted"


def check(resume: Resume) -> Iterator[Finding]:
    loader, file = resume.loader, resume.loader.scaler_file
    is_loaded = loader.behavior.scaler.if_unexpected is Reaction.STOPS and file in resume.checkpoint.listing
    if file and is_loaded and loader.precision is not Precision.FP16:
        fix = Fix(Safety.EXACT, "set it aside", (RemoveFile(file),))
        yield Finding(CODE, Severity.ERROR, f"{file} would stop the load of a run that is not fp16", file, fix)
