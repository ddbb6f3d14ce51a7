"""Writing the step into the file that a trainer takes it from."""

from ckptfix.core.edits import AmendJson
from ckptfix.core.findings import Fix, Safety
from ckptfix.core.target import Resume

NEEDS_BATCH = "give your training command after --, with its --per_device_train_batch_size"


def recording(resume: Resume, step: int) -> tuple[AmendJson, ...]:
    """Return the edits that make trainer_state.json or train_state.json say `step`.

    There are none for a trainer that has no such file, or if it must be made anew and nothing supplies the rest of it.
    """
    wanted = resume.loader.progress
    if wanted is None:
        return ()
    saved = resume.checkpoint.settings.get(wanted.file)
    if saved is None or wanted.key not in saved:
        rest = wanted.fresh if saved is None else {k: v for k, v in (wanted.fresh or {}).items() if k not in saved}
        return () if rest is None else (AmendJson(wanted.file, {**rest, wanted.key: step}, section=wanted.section),)
    history = saved.get("log_history")
    logs = [log for log in history if isinstance(log, dict)] if isinstance(history, list) else []
    epoch = next(({"epoch": log["epoch"]} for log in logs if log.get("step") == step and "epoch" in log), {})
    counts = wanted.fresh if wanted.is_fresh_exact and step == resume.checkpoint.step else None
    return (AmendJson(wanted.file, {**(counts or {}), wanted.key: step, **epoch}, section=wanted.section),)


def new_progress(resume: Resume, safety: Safety) -> Fix | None:
    """Return a fix that writes the trainer's step file anew, or None if the step or the rest of it is not known."""
    step = resume.checkpoint.step
    edits = () if step is None else recording(resume, step)
    description = f"a new one, at step {step}"
    for key, caveat in resume.loader.behavior.step_file_caveats.items():
        if edits and key not in edits[0].entries:
            description += f"; {caveat}"
    if edits and resume.loader.progress and resume.loader.progress.lacks:
        description += f"; {resume.loader.progress.lacks}"
    return Fix(safety, description, edits) if edits else None
