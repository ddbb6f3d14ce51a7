"""The command has `--use_ema`, and no EMA was saved.

diffusers 0.11 never saved it. It starts again from the weights, with its decay warming up as at the start of a run.
If the checkpoint before has an EMA, then this one has lost its own: a new one needs `--lossy`, and `latest` and the
hook go back to a whole checkpoint. The settings of an EMA in a script of your own are not known, so none is made.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Safety, Severity
from ckptfix.core.target import Method, Resume
from ckptfix.rules.weights import weight_fixes
from ckptfix.saves import accelerate_state, siblings
from ckptfix.targets import diffusers_scripts as stock
from ckptfix.targets.scripts import script_text

CODE = "ema-missing"


def check(resume: Resume) -> Iterator[Finding]:
    wanted = resume.loader.average
    if wanted and resume.checkpoint.average is None:
        was_saved = _was_saved_before(resume, wanted.file)
        fix = weight_fixes.new_ema(resume, Safety.LOSSY if was_saved else Safety.REBUILT)
        needs = None if fix else "the model's config, from --base"
        message = f"there is no {wanted.component}/, which --use_ema needs"
        yield Finding(CODE, Severity.ERROR, message, wanted.file, fix, needs=needs, is_of_lost_file=was_saved)
    elif wanted is None and (home := _folder_in_script(resume)):
        message = f"there is no {home}/, which the script names and --use_ema asks for"
        config = f"{home}/config.json"
        needs = "put it back, or leave out --use_ema. If the script keeps its EMA elsewhere, resume under `ckptfix run`"
        yield Finding(
            CODE, Severity.ERROR, message, config, needs=needs, is_of_lost_file=_was_saved_before(resume, config)
        )


def _was_saved_before(resume: Resume, file: str) -> bool:
    """Return whether the run's previous checkpoint has this file of the EMA."""
    previous = siblings.previous(resume.checkpoint)
    return bool(previous and (previous.path / file).is_file() and siblings.is_of_same_run(previous, resume.checkpoint))


def _folder_in_script(resume: Resume) -> str | None:
    """Return the EMA's folder, if the user's own script has its name and nothing in the checkpoint can be the EMA."""
    checkpoint, command = resume.checkpoint, resume.target.command
    if resume.target.setup or command is None or command.flags.get(stock.EMA, "") is not None:
        return None
    if resume.loader.method is not Method.FOLDERS or checkpoint.custom_objects or accelerate_state.unread(checkpoint):
        return None
    homes = {f"{name.component}_ema" for name in checkpoint.tensors}
    home = homes.pop() if len(homes) == 1 else None
    if home is None or not script_text.names_file(command, home):
        return None
    return None if (checkpoint.path.absolute().parent / home).exists() else home  # It may be kept beside the saves.
