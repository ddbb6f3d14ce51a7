"""The flags that a script passes on to the libraries' classes, under whatever names it has for them."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile

from ckptfix.immutable import immutable
from ckptfix.target import Command, Precision, ScriptText
from ckptfix.targets import script_text
from ckptfix.targets.command import script_flags, unknown_flags
from ckptfix.targets.script_edits import name_of

TRAINER = r"\w*TrainingArguments|(SFT|DPO|ORPO|KTO|GRPO|Reward)Config"
LORA = "LoraConfig"


@immutable
class Passed:
    flag: str  # As the script spells it, with its dashes.
    value: str  # What the command gives for it, or its default. The items of a list are joined with commas.


def to(classes: str, command: Command | None) -> dict[str, Passed]:
    """Return the keyword arguments that come straight from a flag, if the script has one call of these classes."""
    text = script_text.read(command) if command else None
    tree = script_text.syntax_tree(script_text.source(command) or "") if command else None
    if not (command and text and tree and _takes_only_flags(command, text)):
        return {}
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    built = [call for call in calls if re.fullmatch(classes, name_of(call.func) or "")]
    assigned = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    assigned.update(keyword.arg or "" for call in calls if name_of(call.func) == "replace" for keyword in call.keywords)
    flags = {name: passed for name, passed in _declared(calls, command) if name not in assigned}
    parsed = _namespaces(nodes)
    return {
        keyword.arg: flags[source.attr]
        for keyword in (built[0].keywords if len(built) == 1 else ())
        if keyword.arg and keyword.arg not in assigned
        if isinstance(source := _unsplit(keyword.value), ast.Attribute)
        if source.attr in flags and name_of(source.value) in parsed
    }


def _takes_only_flags(command: Command, text: ScriptText) -> bool:
    has_config = any(re.search(r"(^|_)(config|cfg)(_file|_path)?$", flag) for flag in command.flags)
    return text.takes_only_flags and not has_config and "" not in unknown_flags(command)


def _namespaces(nodes: Sequence[ast.AST]) -> set[str | None]:
    """Return the variables that hold the parsed flags."""
    assignments = [(node.targets, node.value) for node in nodes if isinstance(node, ast.Assign)]
    return {"args"} | {
        name_of(targets[0])
        for targets, value in assignments
        if isinstance(value, ast.Call) and re.search(r"^parse$|_args$", name_of(value.func) or "")
    }


def _unsplit(value: ast.expr) -> ast.expr:
    """Return `x` for `x.split(",")`, and any other expression as it is."""
    match value:
        case ast.Call(func=ast.Attribute(value=whole, attr="split"), args=[ast.Constant(value=",")]):
            return whole
    return value


def _declared(calls: Sequence[ast.Call], command: Command) -> Iterator[tuple[str, Passed]]:
    """Yield the attribute and the value of each flag whose value is certain."""
    words = command.words[command.script_at + 1 :]
    declarations = [
        ([str(arg.value) for arg in call.args if isinstance(arg, ast.Constant)], call.keywords)
        for call in calls
        if name_of(call.func) == "add_argument"
    ]
    known = {spelling for spellings, _ in declarations for spelling in spellings}
    others = {word.partition("=")[0] for word in words if word.startswith("-")} - known
    for spellings, keywords in declarations:
        flag = next((spelling for spelling in spellings if spelling.startswith("--")), None)
        options = {keyword.arg or "": keyword.value for keyword in keywords}
        # argparse accepts the start of a flag, and a short flag with its value attached.
        is_abbreviated = any(s.startswith(other) or other[:2] == s for s in spellings for other in others)
        if flag is None or is_abbreviated or "dest" in options or script_flags([flag]).keys() & unknown_flags(command):
            continue
        if (value := _value(_typed(words, spellings), options)) is not None:
            yield flag[2:].replace("-", "_"), Passed(flag, value)


def _typed(words: Sequence[str], spellings: Sequence[str]) -> list[str] | None:
    """Return the values after the flag's last use, or None if the command doesn't have it."""
    for at in reversed(range(len(words))):
        flag, equals, value = words[at].partition("=")
        if flag in spellings:
            return [value] if equals else [*takewhile(lambda word: not re.match(r"-\D", word), words[at + 1 :])]
    return None


def _value(typed: Sequence[str] | None, options: Mapping[str, ast.expr]) -> str | None:
    action = ast.unparse(options["action"]) if "action" in options else None
    if action == "'store_true'" and "default" not in options:
        return "false" if typed is None else "true"
    if action or ("type" in options and name_of(options["type"]) not in ("int", "float", "str")):
        return None
    if typed is not None:
        return ",".join(typed if "nargs" in options else typed[:1]) or None
    default = options.get("default")
    items = default.elts if isinstance(default, ast.List | ast.Tuple) else [default]
    values = [item.value if isinstance(item, ast.Constant) else None for item in items]
    return None if None in values else ",".join(map(str, values)) or None


def precision(command: Command) -> str | None:
    """Return the precision that the script gives its one `Accelerator`, in its code or as a flag's default."""
    text = script_text.source(command) or ""
    tree = script_text.syntax_tree(text) if "mixed_precision" in text else None
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)] if tree else []
    built = [call for call in calls if name_of(call.func) == "Accelerator"]
    given = [word.value for call in built for word in call.keywords if word.arg == "mixed_precision"]
    if len(built) != 1 or not given:
        return None
    passed = to("Accelerator", command).get("mixed_precision")
    value = given[0].value if isinstance(given[0], ast.Constant) else passed and passed.value
    return next((known.value for known in Precision if known.value == value), None)
