"""`best_model_checkpoint` in `trainer_state.json` names a folder that isn't there, or whose weights can't be loaded.

The run was moved, or that checkpoint was deleted or not copied. `load_best_model_at_end` then keeps the last model
unless a later one beats the old metric, and rotation may delete the real best one. With `save_total_limit=1`, older
releases stop with `FileNotFoundError` when training ends. If a folder of that name is beside this one, the fix points
there. Otherwise it clears the path, and keeps the metric. With `--output`, the copy and its neighbours come first.

If the folder is there and its weights are damaged or gone, the run resumes, and `load_best_model_at_end` fails when it
ends. Put back a sound copy, or use `--lossy` to forget that checkpoint and its metric.
"""

import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from ckptfix.core.edits import AmendJson
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.saves import siblings
from ckptfix.store import disk
from ckptfix.trainers.transformers import trainer_state as files

CODE = "best-missing"
_WEIGHTS = ("*.safetensors", "*model*.bin")


def check(resume: Resume, output: Path | None = None) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    best = checkpoint.settings.get(files.STATE, {}).get(files.BEST)
    if best is not None and (finding := _of_weights(resume, PureWindowsPath(str(best)).name)):
        yield finding
        return
    if best is None or (isinstance(best, str) and os.path.isdir(best)):  # noqa: PTH112  It never raises.
        return
    recorded, folder = PureWindowsPath(str(best)), Path(os.path.abspath(checkpoint.path))  # noqa: PTH100
    if str(folder) == best:  # A copy that is about to be written.
        return
    beside = folder.parent / recorded.name
    is_beside = recorded.name.startswith("checkpoint") and (beside == folder or os.path.isdir(beside))  # noqa: PTH112
    downward = tuple(part for part in recorded.parts if part != "..")
    if is_beside and "/" in str(best) and beside.parts[-len(downward) :] == downward:
        return  # It is relative, and leads there from the folder that the run was started in.
    if output:
        copy = Path(os.path.abspath(output))  # noqa: PTH100
        near = copy.parent / recorded.name
        if beside == folder:
            beside = copy
        elif recorded.name.startswith("checkpoint") and os.path.isdir(near):  # noqa: PTH112
            beside, is_beside = near, True
    edit = AmendJson(files.STATE, {files.BEST: str(beside) if is_beside else None})
    fix = Fix(Safety.EXACT, f"point it at {beside}" if is_beside else "clear it", (edit,))
    crashes = files.number(checkpoint, resume.target, "save_total_limit") == 1
    crashes &= not (is_beside and "best_global_step" in checkpoint.settings[files.STATE])  # The next save finds it.
    if crashes and not resume.target.libraries.at_least("transformers", 5, 27):
        message = "the best checkpoint isn't there, so the run would crash at its end unless it finds a better one"
        yield Finding(CODE, Severity.ERROR, message, files.STATE, fix, str(best))
    else:
        message = "the best checkpoint isn't there, so it can't be kept from rotation or loaded at the end"
        yield Finding(CODE, Severity.WARNING, message, files.STATE, fix, str(best))


def _of_weights(resume: Resume, name: str) -> Finding | None:
    """Return a warning if the run will load its best checkpoint, which is beside this one, and can't."""
    checkpoint = resume.checkpoint
    is_loaded = files.is_on(checkpoint, resume.target, "load_best_model_at_end") and not checkpoint.sharding
    beside = (each.path for each in siblings.named_alike(checkpoint) if each.path.name == name)
    if not (is_loaded and checkpoint.weights and (best := next(beside, None))):
        return None
    weights = [file for pattern in _WEIGHTS for file in best.rglob(pattern) if disk.HOME not in file.parts]
    if any(siblings.content_of(file.parent, file.name) is None for file in weights):
        message = f"the weights of the best checkpoint, {name}, are damaged, so the run would crash at its end"
    elif not weights:
        message = f"the weights of the best checkpoint, {name}, are gone, so the run would end with its last ones"
    else:
        return None
    forgotten = dict.fromkeys(checkpoint.settings[files.STATE].keys() & files.OF_BEST)
    fix = Fix(Safety.LOSSY, "forget that checkpoint and its metric", (AmendJson(files.STATE, forgotten),))
    message, needs = f"{message}, unless it finds a better one", "put back a sound copy, or repair this with --lossy"
    return Finding(CODE, Severity.WARNING, message, files.STATE, fix, needs=needs)
