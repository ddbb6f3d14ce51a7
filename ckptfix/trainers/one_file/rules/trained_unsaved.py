"""The optimizer trains tensors that are not in the file.

A loss with weights of its own, or a head outside the model, is easily left out of the dict that is saved. It then
starts again at each resume, with the old one's moments. If the script saves it in another file, all is well.
A numbered file beside this one that has such tensors, as `g_500.pth` beside `do_500.pth`, must be sound.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ckptfix.core.checkpoint import OptimizerKind
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume
from ckptfix.core.tensor import tensors_in
from ckptfix.core.wording import count
from ckptfix.formats import values
from ckptfix.formats.torchzip import TorchZip
from ckptfix.models.optimizers import moments
from ckptfix.rules import unchecked
from ckptfix.trainers.one_file import companions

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
            if others := companions.holding(
                checkpoint.path / file.name if checkpoint.path.is_dir() else checkpoint.path, unsaved
            ):
                yield _of_companions(resume, name, others, unsaved)
                continue
            message = f"the optimizer trains {count(unsaved.total(), 'tensor')} that the file doesn't hold"
            found = f"a state of shape {list(next(iter(unsaved)))}"
            yield Finding(CODE, Severity.ERROR, message, name, found=found, is_silent=True, premise=Fact.OTHER_FILES)


def _of_companions(resume: Resume, optimizer: str, files: Sequence[Path], shapes: companions.Shapes) -> Finding:
    """Return a note if one of these files holds the trained tensors, and an error if none is sound."""
    faults = {file: _fault(file, shapes, reads_values=resume.reads_values) for file in files}
    if sound := [file.name for file, fault in faults.items() if not fault]:
        return unchecked.finding(f"{optimizer} trains weights that are in {sound[0]}, which the script must load too")
    message = f"{files[0].name}, which holds weights that the optimizer trains, {faults[files[0]]}"
    needs = "put back a sound copy, or resume from an earlier save"
    return Finding(CODE, Severity.ERROR, message, optimizer, needs=needs, is_of_lost_file=True)


def _fault(file: Path, shapes: companions.Shapes, *, reads_values: bool) -> str | None:
    if not (tensors := companions.tensors_of(file)):
        return "is damaged" if file.exists() else "is missing"
    has_nan = reads_values and any(
        values.has_nan(tensor) for tensor in tensors if tensor.shape in shapes and tensor.shape
    )
    return "has NaN" if has_nan else None
