"""Find the flags that a script passes on to the libraries' classes, under whatever names it has for them."""

import ast
import re
from collections import Counter

from ckptfix.core.target import Command, Precision
from ckptfix.targets.scripts import config_values, flag_values, script_text
from ckptfix.targets.scripts.flag_values import Flag, Flags
from ckptfix.targets.scripts.script_edits import name_of

TRAINER = r"\w*TrainingArguments|(SFT|DPO|ORPO|KTO|GRPO|Reward)Config"
LORA = "LoraConfig"


def keywords_of(classes: str, command: Command | None) -> dict[str, Flag]:
    """Return the keyword arguments that come straight from one flag in all of the script's calls of these classes."""
    flags = flag_values.of(command)
    given = _shared_keywords(classes, flags)
    passed = {name: flags.read_by(_unsplit(value)) for name, value in given.items() if name not in flags.assigned}
    return {name: flag for name, flag in passed.items() if flag}


def factors_of_alpha(command: Command) -> list[Flag]:
    """Return the flags other than the rank that the script's `LoraConfig` has its alpha computed from."""
    flags = flag_values.of(command)
    given = _shared_keywords(LORA, flags)
    if "lora_alpha" not in given or "lora_alpha" in flags.assigned:
        return []
    rank = flags.read_by(given["r"]) if "r" in given else None
    return [flag for flag in map(flags.read_by, ast.walk(given["lora_alpha"])) if flag and flag != rank]


def not_given(classes: str, command: Command) -> frozenset[str]:
    """Return the script's own flags that are sure not to reach its one such class under their own names."""
    flags, text = flag_values.of(command), script_text.read(command)
    match flags.calls(classes):
        case [ast.Call(keywords=keywords)] if text and all(keyword.arg for keyword in keywords):
            plain = {keyword.arg for keyword in keywords if isinstance(keyword.value, ast.Name | ast.Attribute)}
            return frozenset(text.flags - plain - flags.assigned) if "setattr" not in text.names else frozenset()
    return frozenset()


def _decided(value: ast.expr, flags: Flags) -> ast.expr:
    """Return the part of an expression that counts with these flags, as of `args.alpha or args.rank`."""
    match value:
        case ast.BoolOp(ast.Or(), [first, other]) if (holds := _holds(first, flags)) is not None:
            return _decided(first if holds else other, flags)
        case ast.IfExp(test, first, other) if (holds := _holds(test, flags)) is not None:
            return _decided(first if holds else other, flags)
    return value


def _holds(test: ast.expr, flags: Flags) -> bool | None:
    """Return whether a flag is on, is None or is some text, as the test asks. Return None if that is not known."""
    match test:
        case ast.Compare(left, [ast.Is() | ast.IsNot() as operator], [ast.Constant(None)]):
            is_known = flags.is_unset(left) or flags.read_by(left)
            return flags.is_unset(left) == isinstance(operator, ast.Is) if is_known else None
        case ast.Compare(left, [ast.Eq() | ast.NotEq() as operator], [ast.Constant(str(text))]):
            flag = flags.read_by(left)
            return (flag.value == text) == isinstance(operator, ast.Eq) if flag else None
    if flag := flags.read_by(test):
        return flag.is_on and flag.value != "0.0"
    return False if flags.is_unset(test) else None


def assigned_to(value: ast.expr, flags: Flags) -> ast.expr:
    """Return the one value that the script ever gives this variable, or else the expression as it is."""
    if not isinstance(value, ast.Name) or any(isinstance(n, ast.arg) and n.arg == value.id for n in flags.nodes):
        return value
    stores = [n for n in flags.nodes if isinstance(n, ast.Name) and n.id == value.id and isinstance(n.ctx, ast.Store)]
    values = [node.value for node in flags.nodes if isinstance(node, ast.Assign) and node.targets == stores]
    has_methods_called = any(isinstance(n, ast.Attribute) and name_of(n.value) == value.id for n in flags.nodes)
    return values[0] if len(values) == 1 and not has_methods_called else value


def fixed_numbers(classes: str, command: Command | None) -> dict[str, float]:
    """Return the keyword arguments that every call of these classes has the same constant or product of flags for."""
    flags = flag_values.of(command)
    found = [
        {name: _number(value, flags) for name, value in _keywords(call, flags).items() if not flags.read_by(value)}
        for call in flags.calls(classes)
    ]
    return {
        name: number
        for name, number in (found[0].items() if found else ())
        if number and name not in flags.assigned and all(other.get(name) == number for other in found)
    }


def pattern_ranks(command: Command | None) -> set[int] | None:
    """Return the ranks in the `rank_pattern` of the script's `LoraConfig`, if they are written out."""
    flags = flag_values.of(command)
    match _shared_keywords(LORA, flags).get("rank_pattern"):
        case ast.Dict(_, values) if all(ranks := [_number(value, flags) for value in values]):
            return {int(rank or 0) for rank in ranks}
    return None


def modules_to_save(command: Command | None) -> set[str] | None:
    """Return the `modules_to_save` that the script's `LoraConfig` gets with these flags, if it is written out."""
    flags = flag_values.of(command)
    if any(isinstance(node, ast.Attribute) and node.attr == "modules_to_save" for node in flags.nodes):
        return None  # The script may change it on the config.
    match _shared_keywords(LORA, flags).get("modules_to_save"):
        case ast.Constant(None):
            return set()
        case ast.List(names) if all(isinstance(name, ast.Constant) for name in names):
            return {str(ast.literal_eval(name)) for name in names}
    return None


def adapter_start(command: Command | None) -> str | None:
    """Return the `init_lora_weights` that the script's `LoraConfig` gets with these flags, if that is certain."""
    flags = flag_values.of(command)
    given = _shared_keywords(LORA, flags).get("init_lora_weights")
    if given is None or "init_lora_weights" in flags.assigned:
        return None
    if flag := flags.read_by(given):
        return flag.value
    return str(given.value) if isinstance(given, ast.Constant) else None


def _number(value: ast.expr, flags: Flags) -> float | None:
    """Return the value of a positive constant, a flag, a config file's entry, or a product of those. `True` is 1."""
    match value:
        case ast.Constant(int() | float() as number):
            return float(number) if 0 < number < 1e18 else None
        case ast.BinOp(left, ast.Mult(), right):
            return (_number(left, flags) or 0) * (_number(right, flags) or 0)
    if flag := flags.read_by(value):
        return float(flag.value) if re.fullmatch(r"\d{1,9}(\.\d*)?", flag.value) else None
    return config_values.number(value, flags.command, flags.nodes) if flags.command else None


def _shared_keywords(classes: str, flags: Flags) -> dict[str, ast.expr]:
    """Return the keyword arguments that are spelled alike in all of the script's calls of these classes."""
    first, *others = [_keywords(call, flags) for call in flags.calls(classes)] or [{}]
    return {
        name: value
        for name, value in first.items()
        if all(name in other and ast.dump(other[name]) == ast.dump(value) for other in others)
    }


def _keywords(call: ast.Call, flags: Flags) -> dict[str, ast.expr]:
    """Return a call's keyword arguments, with those of each `**dict` that the script spells out."""
    given: dict[str, ast.expr] = {}
    for keyword in call.keywords:
        given |= {keyword.arg: keyword.value} if keyword.arg else _entries(keyword.value, flags)
    return {name: _decided(assigned_to(value, flags), flags) for name, value in given.items()}


def _entries(variable: ast.expr, flags: Flags) -> dict[str, ast.expr]:
    """Return what a dict is built with, less the keys that the script names again and so may change."""
    name = variable.id if isinstance(variable, ast.Name) else None
    stores = [n for n in flags.nodes if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store)]
    values = [node.value for node in flags.nodes if isinstance(node, ast.Assign) and node.targets == stores]
    entries: dict[str, ast.expr] = {}
    match values:
        case [ast.Call(ast.Name("dict"), [], keywords)]:
            entries = {keyword.arg: keyword.value for keyword in keywords if keyword.arg}
        case [ast.Dict(keys, items)] if None not in keys:
            entries = {
                str(key.value): item for key, item in zip(keys, items, strict=True) if isinstance(key, ast.Constant)
            }
    updates = [call for call in flags.calls("update") if ast.unparse(call.func) == f"{name}.update"]
    if any(call.args or any(keyword.arg is None for keyword in call.keywords) for call in updates):
        return {}
    mentions = Counter(
        node.value if isinstance(node, ast.Constant) else getattr(node, "arg", None) for node in flags.nodes
    )
    return {key: value for key, value in entries.items() if mentions[key] == 1}


def _unsplit(value: ast.expr) -> ast.expr:
    """Return `x` for `x.split(",")`, also with its parts stripped, and any other expression as it is."""
    match value:
        case ast.ListComp(ast.Call(ast.Attribute(ast.Name(), "strip"), []), [ast.comprehension(iter=parts, ifs=[])]):
            return _unsplit(parts)
        case ast.Call(func=ast.Attribute(value=whole, attr="split"), args=[ast.Constant(value=",")]):
            return whole
    return value


def precision(command: Command) -> str | None:
    """Return the precision that the script gives its one `Accelerator`, in its code or by a flag of any name."""
    if "mixed_precision" not in (script_text.source(command) or ""):
        return None
    flags = flag_values.of(command)
    built = flags.calls("Accelerator")
    given = [keyword.value for call in built for keyword in call.keywords if keyword.arg == "mixed_precision"]
    if len(built) != 1 or not given:
        return None
    flag = flags.read_by(given[0])
    value = given[0].value if isinstance(given[0], ast.Constant) else flag and flag.value
    return next((known.value for known in Precision if known.value == value), None)
