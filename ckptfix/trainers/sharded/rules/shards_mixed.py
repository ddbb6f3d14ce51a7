"""The ranks' files are from different saves, or one is under another rank's name.

A save into the same folder stopped, two copies were merged, or files were renamed. They have the same sizes, so the
engine loads them without a word. The step counts in them give it away; for ZeRO, so do the name that each file was
first saved under, and any whole copy of the weights. FSDP's shards of weights hold none of these, so a mix of those
alone can't be seen.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sharding import Caller
from ckptfix.core.target import Resume

CODE = "shards-mixed"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, sharding = resume.checkpoint, resume.checkpoint.sharding
    if sharding is None:
        return
    needs = "put the files of one save together"
    for steps in sharding.steps:
        if len(set(steps.values())) > 1:
            old, new = min(steps, key=steps.__getitem__), max(steps, key=steps.__getitem__)
            message = f"{old} was saved at step {steps[old]}, and {new} at step {steps[new]}"
            yield Finding(CODE, Severity.ERROR, message, old, needs=needs, is_silent=True)
            return
    for file, message in sharding.mixes[:1]:
        rename_advice = "put each rank's own file of this save under its name"
        yield Finding(CODE, Severity.ERROR, message, file, needs=rename_advice, is_silent=True)
        return
    saved = {file: step for steps in sharding.steps for file, step in steps.items()}
    # If the script calls the engine itself, the checkpoint's step is the engine's own count. An optimizer may be
    # behind that count, by the steps that fp16 skipped.
    if sharding.trainer is Caller.SCRIPT and checkpoint.step is not None:
        for file in [file for file, step in saved.items() if step > checkpoint.step][:1]:
            message = f"{file} was saved at step {saved[file]}, and the run would go on from step {checkpoint.step}"
            yield Finding(CODE, Severity.ERROR, message, file, needs=needs, is_silent=True)
