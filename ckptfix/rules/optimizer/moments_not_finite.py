"""The optimizer's state holds NaN or infinity.

The next step would pass a NaN on to the weights, and an infinite second moment freezes its weight. If the weights are
still finite, a warm start saves them. Infinity outside the moments, as in a lowest loss so far, may be by design.
"""

import re
from collections.abc import Iterator

from ckptfix.core.findings import Finding, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count
from ckptfix.formats import values
from ckptfix.formats.torchzip import TorchZip
from ckptfix.rules.optimizer import state_fixes
from ckptfix.rules.weights import not_finite

CODE = "moments-not-finite"
_MOMENT = re.compile(r"exp_avg|exp_inf|momentum|square_avg|acc_delta|^(state|absmax)[12]$|_var$|^(variance|sum|step)$")


def check(resume: Resume) -> Iterator[Finding]:
    if not resume.reads_values:
        return
    for saved, wanted in state_fixes.fitting_optimizers(resume):
        bad = {
            name: tensor for name, state in saved.state.items() if (tensor := next(_non_finite_tensors(state), None))
        }
        if bad:
            message = f"there is NaN or infinity in {count(len(bad), 'optimizer state')}"
            fix = state_fixes.warm_start(resume, wanted, Safety.LOSSY)
            found = not_finite.named(list(bad), next(iter(bad.values())))
            yield Finding(CODE, Severity.ERROR, message, wanted.file, fix, found, is_silent=True)
    for wanted in resume.loader.optimizers:
        file = resume.checkpoint.files.get(wanted.file)
        if wanted.file in resume.checkpoint.optimizers or not (file and isinstance(file.content, TorchZip)):
            continue
        if tensors := list(
            _non_finite_tensors(file.content.value)
        ):  # Its form is not known, so there is no warm start for it.
            message = f"there is NaN or infinity in {count(len(tensors), 'tensor')} of the optimizer's state"
            needs = "resume from an earlier checkpoint, or have the script load only the weights"
            yield Finding(CODE, Severity.ERROR, message, wanted.file, needs=needs, is_silent=True)


def _non_finite_tensors(state: object) -> Iterator[Tensor]:
    """Yield the moments that are not finite, and any other tensor that has NaN and more than one element."""
    pending: list[tuple[object, object]] = [("", state)]
    seen = set()
    while pending:
        key, item = pending.pop()
        if isinstance(item, Tensor) and not values.is_finite(item):
            if _MOMENT.search(str(key)) or (item.numel > 1 and values.has_nan(item)):
                yield item
        elif isinstance(item, dict | list | tuple) and id(item) not in seen:
            seen.add(id(item))
            pending += item.items() if isinstance(item, dict) else ((key, element) for element in item)
