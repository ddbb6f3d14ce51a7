"""Signs that a save over a folder such as `latest` stopped after the weights, for a run that the hook didn't record."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ckptfix.core.checkpoint import Address, Checkpoint
from ckptfix.core.label import Label
from ckptfix.core.target import Resume
from ckptfix.formats.detect import value_of
from ckptfix.saves import siblings, step_counts
from ckptfix.saves.accelerate_state import OPTIMIZER, RANDOM_STATE
from ckptfix.saves.file_times import SAME_TIME_SECONDS, SLOWEST_WRITE
from ckptfix.saves.siblings import Sibling
from ckptfix.store import journal
from ckptfix.targets.scripts import plain_loop


def signs(resume: Resume) -> Iterator[tuple[str, str]]:
    """Yield a file and a message if the weights are newer than the files that a save writes after them."""
    checkpoint = resume.checkpoint
    written_after = (resume.loader.gate,) * 2 if resume.loader.behavior.is_by_hand else (OPTIMIZER, RANDOM_STATE)
    folder, files = checkpoint.path, sorted({Address.named(weight.file).file for weight in checkpoint.weights})
    if isinstance(folder, Label) or siblings.number_in_name(folder) is not None or journal.read_all(folder):
        return
    if resume.loader.behavior.is_by_hand:
        names = {*files, *(Address.named(name).file for name in checkpoint.optimizers)}
        held = {name: value_of(siblings.content_of(folder, name)) for name in sorted(names)}
        may_differ = plain_loop.entries_that_differ(resume.target.command)
        yield from filter(None, [step_counts.of_other_saves(held, may_differ)])
    with suppress(OSError):
        optimizer, last = ((folder / name).stat().st_mtime for name in written_after)
        files = [name for name in files if name not in written_after] or files
        weights = [(folder / name).stat() for name in files]
        lead = min(status.st_mtime for status in weights) - last
        if optimizer > last or lead <= 0:
            return
        stopped = "as when a save over this folder was stopped half-way"
        if origin := _origin(checkpoint, files, written_after[0]):
            yield files[0], f"the weights are those of {origin.name}, and the optimizer is older, {stopped}"
        elif lead > SAME_TIME_SECONDS + sum(status.st_size for status in weights) / SLOWEST_WRITE:
            advice = f"If the weights were only edited or copied later, `touch` {written_after[0]}"
            yield files[0], f"the weights were written {lead:,.0f} s after the optimizer, {stopped}. {advice}"


def _origin(checkpoint: Checkpoint, files: list[str], state_file: str) -> Path | None:
    """Return a save beside this one that has the same weights, and another optimizer."""
    for optimizer in checkpoint.path.absolute().parent.glob(f"*/{state_file}"):
        other = Sibling(optimizer.parent, 0)
        if all(other.has_copy(checkpoint, name) for name in files) and not other.has_copy(checkpoint, state_file):
            return other.path
    return None
