"""A SimpleTuner checkpoint lacks `.guard`, the mark that its save has ended.

With `delete_invalid_checkpoints`, its `latest` deletes such a folder if an older one has the mark. A copy with `cp *`
leaves the mark behind, since its name starts with a dot. It is written only along with a repair after which nothing
else is wrong.
"""

from collections.abc import Iterator

from ckptfix.core.edits import PutText
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.trainers.simpletuner.marks import GUARD, MANIFEST, STATE

CODE = "guard-missing"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, progress = resume.checkpoint, resume.loader.progress
    if not (progress and progress.file == STATE and checkpoint.weights) or GUARD in checkpoint.listing:
        return
    if any(checkpoint.path.absolute().parent.glob(f"checkpoint-*/{GUARD}")):
        cause = "" if MANIFEST in checkpoint.listing else ", so its save may not have ended"
        message = f"there is no {GUARD}{cause}. With delete_invalid_checkpoints, SimpleTuner would delete it"
        fix = Fix(Safety.EXACT, "mark it as finished", (PutText(GUARD, "complete\n"),))
        yield Finding(CODE, Severity.WARNING, message, GUARD, fix)
