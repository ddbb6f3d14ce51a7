"""Tell whether a checkpoint, resumed under the hook, gives the same run as one that was never stopped."""

from collections.abc import Iterator
from dataclasses import dataclass

from ckptfix.core.checkpoint import Form, OptimizerKind
from ckptfix.core.position import Place, Position
from ckptfix.core.target import Resume

_BATCH_SIZE_FLAGS = ("train_batch_size", "batch_size")


@dataclass(frozen=True)
class Exactness:
    """Where the hook goes on in the data, and what keeps the run from being exact."""

    place: Place | None  # This is None if the hook leaves the data as the script has it.
    reasons: tuple[str, ...]
    is_certain: bool = True  # Otherwise the reasons may not matter, or the script may make up for them.

    @property
    def is_exact(self) -> bool:
        return self.place is not None and not self.reasons


def of(resume: Resume) -> Exactness | None:
    """Return how exactly the checkpoint resumes, or None if it is of a kind for which the hook keeps no position."""
    checkpoint, position = resume.checkpoint, resume.checkpoint.position
    if checkpoint.form is not Form.CHECKPOINT or checkpoint.sharding or resume.loader.behavior.library != "accelerate":
        return None
    if position is None:
        return Exactness(None, ("only a save under `ckptfix run` records it",))
    if position.place is None:
        return Exactness(None, (position.obstacle or "the script trained on no DataLoader that ckptfix follows",))
    if changes := tuple(_changes(resume, position, position.place)):
        return Exactness(None, changes)
    reasons = position.caveats()
    is_warm = any(not saved.state and saved.kind is not OptimizerKind.SGD for saved in checkpoint.optimizers.values())
    if is_warm:
        reasons.append("the optimizer has no history")
    doubts = [position.doubt_of_epoch_step]
    if position.modes:
        doubts.append("the script has switched a model between train and eval mode, and may resume in the other")
    if position.settings:
        doubts.append("the script has changed its frozen layers, dropout rates or hooks, and may resume with others")
    if position.loop:
        doubts.append(position.loop.doubts)
    return Exactness(position.place, (*reasons, *filter(None, doubts)), is_certain=is_warm)


def _changes(resume: Resume, position: Position, place: Place) -> Iterator[str]:
    """Yield what the command changes that makes the recorded position void."""
    command, ranks = resume.target.command, len(position.ranks)
    if command is None:
        return
    if command.launch.processes not in (None, ranks):
        yield f"the number of processes is {command.launch.processes}, and was {ranks}"
    size = next(filter(None, map(command.flags.get, _BATCH_SIZE_FLAGS)), "")
    if size.isdecimal() and int(size) not in (place.batch_size, place.batch_size * ranks):  # Ranks may split a batch.
        yield f"the batch size is {size}, and was {place.batch_size}"
