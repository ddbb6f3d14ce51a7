"""The run was saved with another base model than the one that is named now, by the hook's record.

Only the last part of the two names is compared, so it may be the same model under another name. An adapter on another
base loads without a word, and has learned nothing about it.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.store.record import last_part
from ckptfix.target import Resume

CODE = "base-changed"


def check(resume: Resume) -> Iterator[Finding]:
    then, now = resume.checkpoint.base, resume.target.base
    if then and now and last_part(then) != last_part(now.location):
        message = f"it was trained on {last_part(then)}, and the base is now {last_part(now.location)}"
        yield Finding(CODE, Severity.WARNING, message)
