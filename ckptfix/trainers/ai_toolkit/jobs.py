"""Read an ai-toolkit job's folder as one checkpoint: its newest sound weights, and its one optimizer."""

from dataclasses import replace

from ckptfix.core.behavior import Behavior, HowToResume, Part, Reaction
from ckptfix.core.checkpoint import Name, Weight
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Choice, Loader, Resume, Target, WantedWeight
from ckptfix.core.wording import count
from ckptfix.formats import values
from ckptfix.formats.detect import state_dict
from ckptfix.rules import rule
from ckptfix.rules.files import file_damaged
from ckptfix.rules.weights import weights_not_finite
from ckptfix.saves import foreign_optimizers, model_files, waivers
from ckptfix.saves.folder import Folder
from ckptfix.targets import choice
from ckptfix.trainers.ai_toolkit import config, saves
from ckptfix.trainers.ai_toolkit.checkpoint import JobCheckpoint
from ckptfix.trainers.ai_toolkit.rules import weights_exploded
from ckptfix.trainers.ai_toolkit.saves import CONFIG, OPTIMIZER
from ckptfix.trainers.interface import Trainer

_SCRIPT = replace(choice.generic("ai-toolkit"), file="ai-toolkit", options=frozenset())
_BEHAVIOR = Behavior(
    name="ai-toolkit",
    library="torch",
    optimizer=Part(Reaction.SILENT),
    how_to_resume=HowToResume(call="the same job, which goes on by itself"),
    swallows=r"optimizer\.pt",
    safe_loading_since={},
    arrays_since=None,
)


def read(folder: Folder, target: Target) -> Resume | None:
    """Read a job's folder, or return None if the folder is of another kind."""
    job = saves.read(folder)
    if job is None:
        return None
    later: dict[str, tuple[str, str] | None] = {}
    for save in reversed(job.saves):
        faults = {file: _fault(folder.again(), file, job.saves[0].files[0]) for file in save.files}
        if not any(faults.values()):
            break
        later |= faults
    else:
        save, later = job.saves[-1], {}
    weights = tuple(
        Weight(file, key, tensor, Name(f"model_{index}" if index else "model", *key.rpartition(".")[::2]))
        for index, file in enumerate(save.files)
        for key, tensor in (folder.use(file, model_files.tensors_of) or {}).items()
    )
    optimizers = foreign_optimizers.read(folder, OPTIMIZER, weights)
    settings = config.read(config.named_by(target.command) or folder.files.get(CONFIG))
    checkpoint = JobCheckpoint(
        path=folder.path,
        kind=f"ai-toolkit job with {count(len(job.saves), 'save')}",
        step=save.step,
        listing=frozenset(folder.files),
        files=folder.used,
        weights=weights,
        optimizers=optimizers,
        settings=waivers.settings(folder),
        job=job,
        save=save,
        config=settings,
        later=later,
    )
    averaged = ["With its EMA on, the files hold only the averaged weights, and training goes on from those."]
    loader = Loader(
        choice=Choice(_SCRIPT, is_custom=True),
        gate=save.files[-1],
        behavior=_BEHAVIOR,
        picked=save.files[-1],
        weights={weight.name: WantedWeight(weight.file, weight.key) for weight in weights if weight.name},
        trained=frozenset(weight.name for weight in weights if weight.name and weight.name.part != "alpha"),
        required=frozenset(save.files),
        unread=frozenset(folder.files.keys() - folder.used.keys()),
        starts_afresh={OPTIMIZER: "the optimizer"},
        optimizers=(foreign_optimizers.wanted(OPTIMIZER, optimizers.get(OPTIMIZER)),),
        assumptions=(
            "It is resumed by ai-toolkit, with the same network and optimizer.",
            *(averaged if settings.has_ema else ()),
        ),
        sources=dict.fromkeys((Fact.KEYS, Fact.WRAPPERS, Fact.ORDER), Source.FILES),
    )
    return Resume(checkpoint, target, loader, folder.reads_values)


def _fault(folder: Folder, file: str, oldest: str) -> tuple[str, str] | None:
    """Return the code and the message of what makes a weights file unfit to go on from, or None if it is fit."""
    tensors = folder.use(file, model_files.tensors_of)
    if tensors is None:
        return file_damaged.CODE, f"{file} {folder.used[file].damage}"
    if spoiled := sum(not values.is_finite(tensor) for tensor in tensors.values() if folder.reads_values):
        return weights_not_finite.CODE, f"{file} has NaN or infinity in {spoiled:,} of {count(len(tensors), 'tensor')}"
    first = state_dict(folder.peek(oldest).content) or {}
    explosion = weights_exploded.of_file(file, tensors.values(), first.values()) if folder.reads_values else None
    return (weights_exploded.CODE, explosion) if explosion else None


TRAINER = Trainer(
    "ai-toolkit's jobs",
    (_SCRIPT,),
    read,
    rules=rule.in_package("ckptfix.trainers.ai_toolkit.rules"),
    by_age=saves.by_age,
)
