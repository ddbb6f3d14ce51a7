"""How transformers' Trainer loads a checkpoint, whether that is plain or sharded."""

from ckptfix.core.behavior import Behavior, HowToResume, Part, RandomStates, Reaction
from ckptfix.core.checkpoint import Checkpoint
from ckptfix.trainers.transformers import trainer_schedule, trainer_siblings, trainer_state


def _was_never_restarted(checkpoint: Checkpoint, optimizer_steps: int) -> bool:
    """Return whether the logged learning rates follow the whole schedule, and not one that was started again."""
    behind = (checkpoint.step or 0) - optimizer_steps
    return (
        bool(trainer_schedule.follows_to_the_end(checkpoint))
        and trainer_schedule.follows_to_the_end(checkpoint, behind=behind) is False
    )


BEHAVIOR = Behavior(
    name="the Trainer",
    library="transformers",
    state_suffix=".pt",
    last_file=trainer_state.STATE,
    optimizer=Part(Reaction.SILENT),
    scheduler=Part(Reaction.SILENT),
    scaler=Part(Reaction.HARMLESS, if_unexpected=Reaction.STOPS),
    step_file=Part(Reaction.STOPS),
    random_states=RandomStates(
        file="rng_state_{rank}.pth",
        lone_file=trainer_state.RANDOM_STATE,
        numpy_key="numpy",
        cuda_key="cuda",
        has_step=False,
        arrays_since={"transformers": (4, 48)},
        if_unreadable=Reaction.STOPS,
    ),
    how_to_resume=HowToResume(
        call="trainer.train(resume_from_checkpoint={path!r})", newest="resume_from_checkpoint=True"
    ),
    runs_loop=True,
    saves_each_rank=True,
    schedules_each_process=False,
    safe_loading_since={"transformers": (4, 51)},
    arrays_since=None,
    step_file_caveats={"save_steps": "it saves and logs every 500 steps, unless the training command has --save_steps"},
    was_never_restarted=_was_never_restarted,
    is_same_attempt=trainer_siblings.is_same_attempt,
)
