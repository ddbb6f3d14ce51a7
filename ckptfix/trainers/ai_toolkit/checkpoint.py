"""A job's folder, as its rules see it."""

from dataclasses import dataclass, field

from ckptfix.core.checkpoint import Checkpoint
from ckptfix.trainers.ai_toolkit.config import Config
from ckptfix.trainers.ai_toolkit.saves import Job, Save


@dataclass(frozen=True, kw_only=True)
class JobCheckpoint(Checkpoint):
    """A checkpoint whose weights are those of a job's newest sound save."""

    job: Job
    save: Save
    config: Config
    # This has each file of the later saves, with the code of what is wrong with it and a message, if anything is.
    later: dict[str, tuple[str, str] | None] = field(default_factory=dict)
