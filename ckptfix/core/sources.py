"""Where each fact about the target comes from. `rules.laws` uses that to decide what may be reported and changed."""

from enum import Enum, IntEnum


class Source(IntEnum):
    """Where a fact was learned. A lower number is more trusted."""

    PROCESS = 1  # It comes from the running process, or the hook's record of it.
    USER = 2  # It comes from an option, the training command, its config files, or the base model's config.
    RUN = 3  # It comes from the checkpoints beside this one, or a copy of the arguments that the run left.
    FILES = 4  # The files prove it, for example by a spelling that only one release wrote.
    GUESS = 5  # It is assumed from the stock script for this kind of run, with its default flags.


class Fact(Enum):
    """Something about the target that a finding or a fix can depend on."""

    SCRIPT = "script"  # Which script it is, and so what its flags mean and how it groups its parameters.
    KEYS = "keys"  # Which files the script loads its weights from, and under which keys.
    WRAPPERS = "wrappers"  # Whether the script compiles or wraps its model before it loads.
    ORDER = "order"  # The model's class, and so the order of the optimizer's parameters.
    ALPHA = "alpha"  # The alpha that the script gives its LoRA.
    OPTIMIZER = "optimizer"  # The kind of optimizer, and its settings.
    SCHEDULE = "schedule"  # The kind of scheduler, and how often it advances.
    REGISTERED = "registered"  # The objects that the script registers for checkpointing.
    LOADING = "loading"  # Whether a script that calls `torch.load` itself leaves the safe loader on.
    OTHER_FILES = "other-files"  # Whether the script keeps trained weights outside the checkpoint's one file.
