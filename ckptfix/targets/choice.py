"""Choose which of a layout's scripts will load a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckptfix.core.checkpoint import Form
from ckptfix.core.errors import CkptfixError
from ckptfix.core.target import Choice, Resume, Script, Target
from ckptfix.targets import diffusers_scripts as stock

UNNAMED = "the script that wrote it"
_EVERY_OPTION = frozenset({stock.TEXT, stock.DORA, stock.RSLORA, stock.EMA, stock.OPTIMIZER, "lora_alpha"})


@dataclass(frozen=True)
class Clues:
    """The facts that a checkpoint folder shows about the script that wrote it."""

    family: str
    used: frozenset[str] = frozenset()  # The options that the run must have had.
    is_stock: bool = True  # The run trained the layers that the family's scripts train.
    components: int = 1
    groups: int | None = None
    may_be_ungrouped: bool = False  # The run may predate its script's use of a group for each component.


def generic(layout: str) -> Script:
    """Return a stand-in for any script that saves in this layout. It accepts every option."""
    return Script(layout, UNNAMED, "", _EVERY_OPTION, stock.DEFAULTS, is_generic=True)


def named(target: Target) -> Script | None:
    """Return the stock script that --layout names, or without --layout, the one that the command names."""
    if target.layout:
        return next((script for script in stock.ALL if script.layout == target.layout), None)
    return _stock_script_of_command(target)


def knows_script(target: Target) -> bool:
    """Return whether it is known which parameters the script gives its optimizer, and in what order."""
    return named(target) is not None


def is_own_script(target: Target) -> bool:
    """Return whether the command runs a script that is not a stock one, or is an edited copy of one."""
    return target.command is not None and _stock_script_of_command(target) is None


def choose(scripts: Sequence[Script], clues: Clues, target: Target) -> Choice:
    """Return the script that will load the checkpoint, with the others that fit too.

    The last of `scripts` must be the layout's generic one. A --layout for another model family is an error, because
    files are never rearranged to suit the wrong model.
    """
    command, stated = target.command, named(target)
    family = [script for script in scripts if script.family == clues.family]
    if stated and stated not in family and target.layout:
        raise CkptfixError(f"--layout {target.layout} is for a run of {stated.family}, and this is {clues.family}")
    matching_clues = [script for script in family if _fits(script, clues)]
    fitting = [stated] if stated in family and stated else [] if target.layout else matching_clues
    script, *others = fitting or family[:1] or scripts[-1:]
    rivals = tuple(other for other in others if _group_count(other, clues) != _group_count(script, clues))
    alike = () if rivals else tuple(other for other in matching_clues if other != script)
    choice = Choice(
        script, clues.used, alike, rivals and (script, *rivals), is_unusual=bool(family) and not matching_clues
    )
    if not fitting:
        script = replace(script, group_per_component=(clues.groups or 1) > 1, is_generic=not choice.is_unusual)
    if is_own_script(target) or not fitting:
        file = command.script if command and is_own_script(target) else UNNAMED
        custom = replace(script, file=file, options=script.options | _EVERY_OPTION, twins=())
        return replace(choice, script=custom, alike=(), is_custom=True)
    return choice


def _stock_script_of_command(target: Target) -> Script | None:
    command, text = target.command, target.script_text
    if command is None or (text and stock.is_edited(command.script, text)):
        return None
    return next((script for script in stock.ALL if command.script in script.files), None)


def _group_count(script: Script, clues: Clues) -> int:
    return clues.components if script.group_per_component else 1


def _fits(script: Script, clues: Clues) -> bool:
    has_groups = clues.groups in (None, _group_count(script, clues)) or (clues.groups == 1 and clues.may_be_ungrouped)
    return clues.is_stock and clues.used <= script.options and has_groups


def is_for_plain_load_state(resume: Resume) -> bool:
    """Return whether a script of the user's own, which was found and is not running, loads this with accelerate."""
    checkpoint, target = resume.checkpoint, resume.target
    is_plain = checkpoint.form is Form.CHECKPOINT and not (checkpoint.sharding or resume.loader.progress)
    is_plain &= not resume.loader.behavior.loads_itself
    return is_plain and bool(checkpoint.weights and target.script_text) and not (target.setup or knows_script(target))
