"""Learn a LoRA's alpha and model from the checkpoint around it: the hook's record and the tracker's logs."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ckptfix import targets
from ckptfix.commands.paths import locate
from ckptfix.core.checkpoint import Certainty, Name
from ckptfix.core.errors import CkptfixError
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Resume
from ckptfix.models.lora.reading import RunAlphas
from ckptfix.store import record
from ckptfix.targets import TargetOptions, base_model
from ckptfix.trainers import reading, recognition


@dataclass(frozen=True)
class RunFacts:
    """What the training run has recorded about its LoRA, outside that LoRA's files."""

    alphas: RunAlphas = field(default_factory=RunAlphas)
    classes: tuple[str, ...] = ()  # These are the classes of the run's models.
    order: tuple[Name, ...] = ()  # The optimizer has its parameters in this order, if its state shows that.
    script: str | None = None  # The stock script that the logs name trains this class.


def read(path: Path, files: Collection[str], *, wants_order: bool = False) -> RunFacts:
    """Return what is known of these files, if they are the weights of the checkpoint at or around `path`.

    With `wants_order`, the optimizer's moments are read too.
    """
    folder = path if path.is_dir() else path.parent
    if not recognition.is_one_save(folder):
        return RunFacts()
    with suppress(CkptfixError):
        target = targets.resolve(TargetOptions())
        resume = reading.read(folder, locate(folder).files(), target, reads_values=wants_order)
        if any(weight.file in files for weight in resume.checkpoint.weights):
            script = resume.loader.script.transformer if resume.loader.source_of(Fact.SCRIPT) is Source.RUN else None
            return RunFacts(alphas(resume), _classes(resume), _order(resume), script)
    return RunFacts()


def alphas(resume: Resume) -> RunAlphas:
    """Return the alphas that `inspect` takes a checkpoint to have been trained with."""
    adapter = resume.checkpoint.adapter
    return RunAlphas(adapter.alphas if adapter else {}, resume.target.lora_alpha)


def _order(resume: Resume) -> tuple[Name, ...]:
    """Return the order of the first optimizer's parameters, or nothing if that is only assumed."""
    saved = next(iter(resume.checkpoint.optimizers.values()), None)
    return saved.names if saved and saved.certainty is Certainty.DECIDED else ()


def _classes(resume: Resume) -> tuple[str, ...]:
    """Return the classes that the hook recorded, and that of the run's base model if it is a local folder."""
    checkpoint = resume.checkpoint
    recorded = record.read(checkpoint.path)
    names = [model.kind for model in recorded.setup.models] if recorded else []
    of_base = base_model.transformer(checkpoint.base) if checkpoint.base else None
    return (*names, of_base) if of_base else tuple(names)
