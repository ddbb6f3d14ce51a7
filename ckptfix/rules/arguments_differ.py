"""The command gives transformers' Trainer another argument than the saved run had, by its `training_args.bin`.

The Trainer finds its place in the data from the step alone, so with another batch size, accumulation or seed it repeats
some examples and skips others. With another schedule or length, the rate jumps. Another kind of optimizer can't take
the saved state at all.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.layouts import trainer_state as files
from ckptfix.target import Resume
from ckptfix.wording import listed

CODE = "arguments-differ"
_EFFECTS = {
    "it goes on from another place in the data": (files.BATCH, "gradient_accumulation_steps", "seed"),
    "the rate may jump": ("lr_scheduler_type", "warmup_steps", "max_steps", "num_train_epochs"),
}


def check(resume: Resume) -> Iterator[Finding]:
    saved, target = resume.checkpoint.settings.get(files.ARGUMENTS, {}), resume.target
    then, now = saved.get("optim"), files.stated(target, "optim")
    has_state = any(own.state for own in resume.checkpoint.optimizers.values())
    if has_state and then and now and files.optimizer_kind(str(then)) is not files.optimizer_kind(now):
        message = f"it was trained with the optimizer {then}, and would be given to {now}"
        yield Finding(CODE, Severity.WARNING, message, files.OPTIMIZER, needs=f"pass --optim {then}")
    for effect, keys in _EFFECTS.items():
        pairs = ((key, saved.get(key), files.stated(target, key)) for key in keys)
        if changed := [f"{key} was {old} and is {new}" for key, old, new in pairs if _differ(old, new)]:
            yield Finding(CODE, Severity.WARNING, f"{listed(changed)}, so {effect}")


def _differ(old: object, new: str | None) -> bool:
    if old is None or new is None:
        return False
    try:
        return float(str(old)) != float(new)
    except ValueError:
        return str(old) != new
