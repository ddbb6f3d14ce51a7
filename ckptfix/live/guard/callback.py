"""The hook as a callback of transformers' Trainer. `ckptfix` exports it."""

import transformers

from ckptfix.live.guard import trainer


class TrainerCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Repair and check what a Trainer resumes from, and watch over its saves.

    Give it to the Trainer in `callbacks`, or with `add_callback`. Whatever must stop the run raises `ResumeError`.
    """

    def __init__(self, *, lossy: bool = False) -> None:
        self.ckptfix_lossy = lossy

    def __new__(cls, *_: object, **__: object) -> "TrainerCallback":
        # No event comes before the load, so `train` itself looks for this callback. A copy or a pickle needs that too.
        trainer.patch(transformers.Trainer)
        return super().__new__(cls)  # type: ignore[no-any-return]
