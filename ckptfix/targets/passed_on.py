"""The flags that a script passes on to the libraries' classes, under whatever names it has for them."""

import ast

from ckptfix.target import Command, Precision
from ckptfix.targets import flag_values, script_text
from ckptfix.targets.flag_values import Flag

TRAINER = r"\w*TrainingArguments|(SFT|DPO|ORPO|KTO|GRPO|Reward)Config"
LORA = "LoraConfig"


def to(classes: str, command: Command | None) -> dict[str, Flag]:
    """Return the keyword arguments that come straight from a flag, if the script has one call of these classes."""
    flags = flag_values.of(command)
    built = flags.calls(classes)
    return {
        keyword.arg: flag
        for keyword in (built[0].keywords if len(built) == 1 else ())
        if keyword.arg and keyword.arg not in flags.assigned and (flag := flags.read_by(_unsplit(keyword.value)))
    }


def _unsplit(value: ast.expr) -> ast.expr:
    """Return `x` for `x.split(",")`, and any other expression as it is."""
    match value:
        case ast.Call(func=ast.Attribute(value=whole, attr="split"), args=[ast.Constant(value=",")]):
            return whole
    return value


def precision(command: Command) -> str | None:
    """Return the precision that the script gives its one `Accelerator`, in its code or by a flag of any name."""
    if "mixed_precision" not in (script_text.source(command) or ""):
        return None
    flags = flag_values.of(command)
    built = flags.calls("Accelerator")
    given = [word.value for call in built for word in call.keywords if word.arg == "mixed_precision"]
    if len(built) != 1 or not given:
        return None
    flag = flags.read_by(given[0])
    value = given[0].value if isinstance(given[0], ast.Constant) else flag and flag.value
    return next((known.value for known in Precision if known.value == value), None)
