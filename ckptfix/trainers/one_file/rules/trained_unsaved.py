"""The optimizer trains tensors that are not in the file.

A loss with weights of its own, or a head outside the model, is easily left out of the dict that is saved. It then
starts again at each resume, with the old one's moments. If the script saves it in another file, all is well.
"""

from collections import Counter
from collections.abc import Iterator

from ckptfix.core.checkpoint import OptimizerKind
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume
from ckptfix.core.tensor import tensors_in
from ckptfix.core.wording import count
from ckptfix.formats.torchzip import TorchZip
from ckptfix.models.optimizers import moments

CODE = "trained-unsaved"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    file = checkpoint.files.get(resume.loader.gate)
    if not (checkpoint.is_one_file and file and isinstance(file.content, TorchZip)):
        return
    of_optimizers = {id(tensor) for saved in checkpoint.optimizers.values() for tensor in tensors_in(saved.state)}
    saved_shapes = Counter(t.shape for t in tensors_in(file.content.value) if id(t) not in of_optimizers)
    for name, saved in checkpoint.optimizers.items():
        shapes = Counter(shape for state in saved.state.values() if (shape := moments.shape(state)) is not None)
        # Optimizers that flatten or factor their state have shapes of their own.
        if saved.kind in (OptimizerKind.ADAMW, OptimizerKind.SGD) and (unsaved := shapes - saved_shapes):
            message = f"the optimizer trains {count(unsaved.total(), 'tensor')} that the file doesn't hold"
            found = f"a state of shape {list(next(iter(unsaved)))}"
            yield Finding(CODE, Severity.ERROR, message, name, found=found, is_silent=True, premise=Fact.OTHER_FILES)
