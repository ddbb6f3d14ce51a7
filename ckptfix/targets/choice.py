"""Which of a layout's scripts will load a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ckptfix.core.errors import CkptfixError
from ckptfix.core.target import Choice, Script, Target
from ckptfix.targets import diffusers_scripts as stock

UNNAMED = "the script that wrote it"
_EVERY_OPTION = frozenset({stock.TEXT, stock.DORA, stock.RSLORA, stock.EMA, stock.OPTIMIZER, "lora_alpha"})


@dataclass(frozen=True)
class Clues:
    """What a folder tells of the script that wrote it."""

    family: str
    used: frozenset[str] = frozenset()  # The options that the run must have had.
    is_stock: bool = True  # It trained the layers that the family's scripts train.
    components: int = 1
    groups: int | None = None
    may_be_ungrouped: bool = False  # It is from before its script had a group for each component.


def generic(layout: str) -> Script:
    return Script(layout, UNNAMED, "", _EVERY_OPTION, stock.DEFAULTS, is_generic=True)


def named(target: Target) -> Script | None:
    """The stock script that --layout or else the command names."""
    if target.layout:
        return next((script for script in stock.ALL if script.layout == target.layout), None)
    return _of_command(target)


def knows_script(target: Target) -> bool:
    """Return whether it is known which parameters the script gives its optimizer, and in what order."""
    return named(target) is not None


def is_own_script(target: Target) -> bool:
    return target.command is not None and _of_command(target) is None


def choose(scripts: Sequence[Script], clues: Clues, target: Target) -> Choice:
    """`scripts` end with the layout's generic one. Files are never rearranged to suit the wrong model."""
    command, stated = target.command, named(target)
    family = [script for script in scripts if script.family == clues.family]
    if stated and stated not in family and target.layout:
        raise CkptfixError(f"--layout {target.layout} is for a run of {stated.family}, and this is {clues.family}")
    natural = [script for script in family if _fits(script, clues)]
    fitting = [stated] if stated in family and stated else [] if target.layout else natural
    script, *others = fitting or family[:1] or scripts[-1:]
    rivals = tuple(other for other in others if _groups(other, clues) != _groups(script, clues))
    alike = () if rivals else tuple(other for other in natural if other != script)
    choice = Choice(script, clues.used, alike, rivals and (script, *rivals), is_unusual=bool(family) and not natural)
    if not fitting:
        script = replace(script, group_per_component=(clues.groups or 1) > 1, is_generic=not choice.is_unusual)
    if is_own_script(target) or not fitting:
        file = command.script if command and is_own_script(target) else UNNAMED
        custom = replace(script, file=file, options=script.options | _EVERY_OPTION, twins=())
        return replace(choice, script=custom, alike=(), is_custom=True)
    return choice


def _of_command(target: Target) -> Script | None:
    if target.script_text and not target.script_text.is_as_stock:
        return None  # It is an edited copy, whatever its name.
    return next((script for script in stock.ALL if target.command and target.command.script in script.files), None)


def _groups(script: Script, clues: Clues) -> int:
    return clues.components if script.group_per_component else 1


def _fits(script: Script, clues: Clues) -> bool:
    has_groups = clues.groups in (None, _groups(script, clues)) or (clues.groups == 1 and clues.may_be_ungrouped)
    return clues.is_stock and clues.used <= script.options and has_groups
