"""The weights were saved with `save_only_model`, and the optimizer beside them is left from an earlier run.

The Trainer saves into a folder that exists without clearing it, and at a resume it loads whatever lies there. The new
weights would go on with the other run's moments and learning rate. Once those files are moved away, `repair` gives the
checkpoint a warm start.
"""

import math
import shlex
from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.core.wording import listed
from ckptfix.formats import values
from ckptfix.saves.accelerate_state import SCALER
from ckptfix.trainers.transformers import trainer_state as files

CODE = "state-leftover"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    arguments, saved = checkpoint.settings.get(files.ARGUMENTS, {}), checkpoint.optimizers.get(files.OPTIMIZER)
    if checkpoint.sharding or not arguments.get("save_only_model"):
        return
    if saved is None or not saved.state:  # A warm start that ckptfix wrote has no history.
        return
    rate, due = values.number(saved.groups[0].settings.get("initial_lr")), values.number(arguments.get("learning_rate"))
    has_other_rate = rate is not None and due is not None and not math.isclose(rate, due)
    # A callback may save the optimizer itself. A whole save by the Trainer has also left its random state.
    if not (checkpoint.random_states or has_other_rate):
        return
    left = [name for name in (files.OPTIMIZER, files.SCHEDULER, SCALER) if name in checkpoint.listing]
    left += sorted(checkpoint.random_states)
    message = f"it was saved with save_only_model, so {files.OPTIMIZER} is from an earlier run in this folder"
    repair = f"ckptfix repair {shlex.quote(str(checkpoint.path))}"
    needs = f"move {listed(left, len(left))} out of the folder, and run `{repair}` for a warm start"
    yield Finding(CODE, Severity.ERROR, message, files.OPTIMIZER, needs=needs, is_silent=True)
