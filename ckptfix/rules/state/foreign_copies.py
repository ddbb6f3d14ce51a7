"""Signs that a backup's weights, or another trainer's EMA, are those of the save before."""

from collections.abc import Iterator

from ckptfix.core.target import Resume
from ckptfix.formats import values
from ckptfix.rules.state import several_models
from ckptfix.saves import siblings, step_counts
from ckptfix.saves.siblings import Sibling
from ckptfix.targets.scripts.averaging import is_average


def signs(resume: Resume) -> Iterator[tuple[str, str]]:
    """Yield the name and a message for each file that repeats the previous save's, and must have changed."""
    checkpoint, previous = resume.checkpoint, _after_training(resume)
    if previous is None:
        return
    files = sorted({weight.file for weight in checkpoint.weights})
    rates = (values.number(saved.groups[0].settings.get("lr")) or 0 for saved in checkpoint.optimizers.values())
    is_visible = min(rates, default=0) >= several_models.least_visible_rate(checkpoint.weights)
    if resume.loader.previous and is_visible and all(previous.has_original(checkpoint, file) for file in files):
        yield files[0], f"the weights are those of {previous.path.name}, although the optimizer has gone on"
    for file in _averages(resume, previous):
        saved = previous.read(file, lambda value: value)
        counted = step_counts.count_in(saved, "optimization_step") if isinstance(saved, dict) else None
        if counted == previous.number != checkpoint.step:
            yield file, f"the EMA is that of {previous.path.name}, and its count has stopped there"


def doubts(resume: Resume) -> Iterator[tuple[str, str]]:
    """Yield each EMA that repeats the previous save's, with a sentence. A trainer may update it only now and then."""
    if previous := _after_training(resume):
        for file in _averages(resume, previous):
            yield file, f"{file} is the same as in {previous.path.name}, which is right only if no update was due"


def _after_training(resume: Resume) -> Sibling | None:
    """Return the save before this one, if the optimizer has taken a step since."""
    checkpoint, loader = resume.checkpoint, resume.loader
    if not loader.starts_afresh:
        return None
    previous = Sibling(loader.previous, -1) if loader.previous else siblings.previous(checkpoint)
    has_stepped = previous and not all(previous.has_copy(checkpoint, file) for file in checkpoint.optimizers)
    return previous if has_stepped else None


def _averages(resume: Resume, previous: Sibling) -> list[str]:
    files = filter(is_average, resume.loader.starts_afresh)
    return [file for file in files if previous.has_original(resume.checkpoint, file)]
