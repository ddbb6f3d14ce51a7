"""Read from a script's source which layers its denoiser's LoRA goes on."""

import ast
import re
from collections.abc import Sequence

from ckptfix.core.target import LayerChoice
from ckptfix.targets.scripts.script_edits import name_of

_NARROWING = {"exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"}
_WHOLE_MODEL = re.compile(r"^(model|transformer|unet|dit|text_encoder\w*)$")
_MOST_BLOCKS = 1000


def choice(nodes: Sequence[ast.AST]) -> LayerChoice | None:
    """Return the script's default layers and the flag that replaces them, or None unless the source leaves no doubt."""
    configs = [
        node.value
        for node in nodes
        if isinstance(node, ast.Assign | ast.keyword | ast.Return) and "text" not in _assigned_name(node)
        if isinstance(node.value, ast.Call) and name_of(node.value.func) == "LoraConfig"
    ]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    configs += [a for call in calls for a in call.args if isinstance(a, ast.Call) and name_of(a.func) == "LoraConfig"]
    branches = (node for node in nodes if isinstance(node, ast.If | ast.Try) and not _is_main_guard(node))
    if len(configs) != 1 or any(part is configs[0] for branch in branches for part in ast.walk(branch)):
        return None
    keywords = {keyword.arg: keyword.value for keyword in configs[0].keywords}
    if "target_modules" not in keywords or is_narrowed(nodes):
        return None
    value = keywords["target_modules"]
    return _of_variable(value.id, nodes) if isinstance(value, ast.Name) else _of_expression(value)


def is_narrowed(nodes: Sequence[ast.AST]) -> bool:
    """Return whether the script may adapt other layers than its `target_modules` select, or change those later."""
    configs = [node for node in nodes if isinstance(node, ast.Call) and name_of(node.func) == "LoraConfig"]
    holders = {name_of(node.targets[0]) for node in nodes if isinstance(node, ast.Assign) and node.value in configs}
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    attributes = (node for node in nodes if isinstance(node, ast.Attribute) and node.attr == "target_modules")
    owners = (name_of(node.value) or "config" for node in attributes)
    return (
        any(keyword.arg is None for call in configs for keyword in call.keywords)
        or not _NARROWING.isdisjoint([*map(name_of, nodes), *constants])
        or any("config" in owner.lower() or owner in holders for owner in owners)
        or _adapts_a_part(nodes)
    )


def _adapts_a_part(nodes: Sequence[ast.AST]) -> bool:
    """Return whether the script puts its adapter on one part of a model, such as a block."""
    counters = {name_of(part) for node in nodes if isinstance(node, ast.For) for part in ast.walk(node.target)} - {None}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        match name_of(call.func), call.args:
            case ("get_peft_model", [model, *_]) | ("inject_adapter_in_model", [_, model, *_]):
                is_inner = isinstance(model, ast.Attribute) and not _WHOLE_MODEL.search(model.attr)
                if is_inner or isinstance(model, ast.Subscript) or name_of(model) in counters:
                    return True
    return False


def _assigned_name(node: ast.AST) -> str:
    return ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else ""


def _is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)


def _of_variable(variable: str, nodes: Sequence[ast.AST]) -> LayerChoice | None:
    """Return what a variable holds, if it is set once, or once in each branch of a test of a flag."""
    # SD3's script narrows the layers by `--lora_blocks`, which is applied later.
    narrowing = (node for node in nodes if isinstance(node, ast.If) and _tested_flag(node.test) == "lora_blocks")
    skipped = {id(part) for node in narrowing for part in ast.walk(node)}
    nodes = [node for node in nodes if id(node) not in skipped]
    stores = [
        node for node in nodes if isinstance(node, ast.Name) and node.id == variable and isinstance(node.ctx, ast.Store)
    ]
    values = {
        id(node): node.value for node in nodes if isinstance(node, ast.Assign) and _assigned_name(node) == variable
    }
    is_parameter = any(isinstance(node, ast.arg) and node.arg == variable for node in nodes)
    is_changed = any(isinstance(node, ast.Attribute) and name_of(node.value) == variable for node in nodes)
    if is_parameter or is_changed or len(stores) != len(values):
        return None
    if len(values) == 1:
        return _of_expression(*values.values())
    for node in nodes:
        match node:
            case ast.If(test, [given], [default]) if values.keys() == {id(given), id(default)}:
                return _of_expression(ast.IfExp(test, values[id(given)], values[id(default)]))
    return None


def _of_expression(value: ast.expr) -> LayerChoice | None:
    """Return the choice that a list makes, or `split flag if flag else list`."""
    flag = None
    if isinstance(value, ast.IfExp):
        flag = _tested_flag(value.test)
        if flag is None or not _is_split(value.body, flag):
            return None
        value = value.orelse
    default = _strings(value)
    return LayerChoice(tuple(default), flag) if default else None


def _tested_flag(test: ast.expr) -> str | None:
    """Return the flag of `args.flag` or `args.flag is not None`."""
    match test:
        case ast.Attribute(ast.Name("args"), flag):
            return flag
        case ast.Compare(ast.Attribute(ast.Name("args"), flag), [ast.IsNot()], [ast.Constant(None)]):
            return flag
    return None


def _is_split(value: ast.expr, flag: str) -> bool:
    """Return whether this splits the flag at its commas, and at most strips each part."""
    match value:
        case ast.ListComp(ast.Call(ast.Attribute(ast.Name(), "strip"), []), [ast.comprehension(iter=parts, ifs=[])]):
            value = parts
    return ast.unparse(value) == f"args.{flag}.split(',')"


def _strings(value: ast.expr) -> list[str] | None:
    """Return the strings of a list, a sum of lists, or a comprehension that numbers a name over a `range`."""
    match value:
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            parts = [_item(item) for item in items]
        case ast.BinOp(left, ast.Add(), right):
            parts = [_strings(left), _strings(right)]
        case ast.ListComp(ast.JoinedStr(pieces), [ast.comprehension(ast.Name(counter), numbers, [])]):
            return _numbered(pieces, counter, numbers)
        case _:
            return None
    return None if None in parts else [text for part in parts for text in part or ()]


def _item(item: ast.expr) -> list[str] | None:
    if isinstance(item, ast.Starred):
        return _strings(item.value)
    return [item.value] if isinstance(item, ast.Constant) and isinstance(item.value, str) else None


def _numbered(pieces: Sequence[ast.expr], counter: str, numbers: ast.expr) -> list[str] | None:
    """Return the strings of `[f"a{i}b" for i in range(n)]`."""
    match pieces, numbers:
        case (
            [ast.Constant(str(start)), ast.FormattedValue(ast.Name(name), -1, None), ast.Constant(str(end))],
            ast.Call(ast.Name("range"), [ast.Constant(int(length))]),
        ) if name == counter and length <= _MOST_BLOCKS:
            return [f"{start}{index}{end}" for index in range(length)]
    return None
