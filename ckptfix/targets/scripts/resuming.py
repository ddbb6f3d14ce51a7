"""Find how a script turns its resume flag into a folder, from its source or its stock name. It is never run."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ckptfix.core.target import Command
from ckptfix.targets import diffusers_scripts as stock
from ckptfix.targets.scripts import kohya_flags
from ckptfix.targets.scripts.script_text import source, syntax_tree

FLAG, OUTPUT = "resume_from_checkpoint", "output_dir"
_DIFFUSERS = r"train_dreambooth_lora_(flux|sdxl|sd15)_advanced\.py"
_TRANSFORMERS = r"run_(clm|mlm|plm|fim|glue|ner|qa|swag|summarization|translation|(image_|audio_)?classification)\.py"
_LIBRARIES = ("accelerate", "transformers", "trl", "sentence_transformers")


@dataclass(frozen=True)
class Resuming:
    """The way in which a script finds the checkpoint to resume from."""

    flag: str = FLAG
    keeps_only_name: bool = False  # It looks for the path's last part in --output_dir. Otherwise it takes the path.
    knows_latest: bool = False  # It resolves `latest` as diffusers' scripts do.


def of(command: Command) -> Resuming | None:
    """Return how the script finds its checkpoint, or None if that is not known.

    People edit the stock scripts, so the source counts before the name.
    """
    if kohya_flags.is_for_kohya(command):  # These leave the loading to a library.
        return Resuming("resume")
    text = source(command)
    if text is not None:
        return _of_source(text)
    if is_diffusers(command):
        return Resuming(keeps_only_name=True, knows_latest=True)
    return Resuming() if re.fullmatch(_TRANSFORMERS, command.script) else None


def takes_step_from_name(command: Command) -> bool:
    """Return whether the script is known to take its step from the number after the first hyphen of the name."""
    text = source(command)
    if text is None:
        return is_diffusers(command)
    return bool(re.search(r"""(?m)^[^#\n]*step\w* = int\(.*\.split\(["']-["']\)\[1\]\) *(#.*)?$""", text))


def never_resumes_trainer(command: Command) -> bool:
    """Return whether the script only ever calls `train()` on a library's Trainer, with no checkpoint to resume from.

    The Trainer doesn't look at the `resume_from_checkpoint` of its own arguments.
    """
    tree = syntax_tree(source(command) or "")
    nodes = list(ast.walk(tree)) if tree else []
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom) and node.module in _LIBRARIES)
    classes = {alias.name for node in imports for alias in node.names if alias.name.endswith("Trainer")}
    built = (node for node in nodes if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call))
    trainers = {ast.unparse(node.targets[0]) for node in built if ast.unparse(node.value).partition("(")[0] in classes}
    calls = [node for node in nodes if isinstance(node, ast.Call) and _called_name(node) == "train"]
    is_started = any(ast.unparse(call.func).removesuffix(".train") in trainers for call in calls)
    return is_started and not any(call.args or call.keywords for call in calls)


def takes_as_path(command: Command, word: str) -> bool:
    """Return whether the script is known to take a word such as `latest` or `True` for the name of a folder."""
    text = source(command) or ""
    tree = syntax_tree(text)
    if (
        tree is None
        or _of_source(text) != Resuming()
        or re.search(rf"(?m)def (train|load_state)\(|setattr|^\s*{FLAG}\s*:", text)
    ):
        return False
    nodes = list(ast.walk(tree))
    texts = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    if word.lower() in map(str.lower, texts):
        return False
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom) and node.module in _LIBRARIES)
    from_libraries = {alias.name for node in imports for alias in node.names}
    trainer_classes = {
        name for call in calls if re.fullmatch(r"\w*Trainer|Accelerator", name := _called_name(call) or "")
    }
    declarations = [call for call in calls if _called_name(call) == "add_argument" and FLAG in _spellings(call)]
    types = {ast.unparse(kw.value) for call in declarations for kw in call.keywords if kw.arg in ("type", "action")}
    is_text = types <= {"str", "Path"} and bool(declarations or "HfArgumentParser" in from_libraries)
    return is_text and bool(trainer_classes) and trainer_classes <= from_libraries


def _spellings(declaration: ast.Call) -> set[str]:
    return {ast.unparse(argument).strip("'-").replace("-", "_") for argument in declaration.args}


def leaves_engine_to_launcher(command: Command) -> bool:
    """Return whether the script is known not to turn on DeepSpeed or FSDP in its own code."""
    text = source(command)
    if text is None:
        return is_diffusers(command)
    chooses = re.search(r"(?i)(deepspeed|fsdp|parallel)_?plugin|\b(deepspeed|fsdp)\s*=|ACCELERATE_USE_", text)
    return not chooses and bool(re.search(r"\bAccelerator\((?![^)]*\*\*)", text))


def value(command: Command, flag: str) -> str | None:
    """Return a flag's value, also if it was abbreviated, as argparse allows."""
    typed = [name for name in command.flags if len(name) >= 6 and flag.startswith(name)]
    return command.flags.get(flag if flag in command.flags or not typed else typed[-1])


def is_diffusers(command: Command) -> bool:
    """Return whether the script has the name of one of diffusers' examples."""
    name = Path(command.script).name
    return any(name in script.files for script in stock.ALL) or bool(re.fullmatch(_DIFFUSERS, name))


@lru_cache(maxsize=2)
def _of_source(text: str) -> Resuming | None:
    if "resum" not in text or (tree := syntax_tree(text)) is None:
        return None
    flow = Flow(tree)
    if FLAG not in text:
        return _of_own_flag(tree, flow)
    ways = {flow.way_of(argument) for argument in flow.loaded}
    if ways == {"name"} and not flow.is_changed(OUTPUT) and not flow.is_changed(FLAG):
        knows_latest = all(re.search(mark, text) for mark in (r"[\"']latest[\"']", r"startswith\(.checkpoint.\)"))
        return Resuming(keeps_only_name=True, knows_latest=knows_latest and "int(x.split(" in text)
    return Resuming() if ways == {"path"} and not flow.is_changed(FLAG) else None


def _of_own_flag(tree: ast.AST, flow: Flow) -> Resuming | None:
    """Return the way of a script that gives a plain flag of another name, such as `--resume`, to `load_state`."""
    loaded = {ast.unparse(argument) for argument in flow.loaded}
    flag = re.sub(r"^\w+\.", "", loaded.pop()) if len(loaded) == 1 else ""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and _called_name(node) == "add_argument"]
    # A shorter flag would be taken for an abbreviation of this one.
    match [call for call in calls if any(len(name) > 5 and flag.startswith(name) for name in _spellings(call))]:
        case [declared] if "resum" in flag and f"'--{flag}'" in map(ast.unparse, declared.args):
            options = {ast.unparse(option) for option in declared.keywords if option.arg not in ("help", "default")}
            if options <= {"type=str", "type=Path"} and not flow.is_changed(flag):
                return Resuming(flag)
    return None


class Flow:
    """The values that a script assigns to each name, and those that it hands to `load_state` or to the Trainer."""

    def __init__(self, tree: ast.AST) -> None:
        self.assigned: list[tuple[ast.expr, ast.expr]] = []
        self.loaded: list[ast.expr] = []
        self.sorts_in_place = False
        for node in ast.walk(tree):
            if isinstance(node, ast.Assign):
                self.assigned += [(target, node.value) for target in node.targets]
            elif isinstance(node, ast.NamedExpr):
                self.assigned.append((node.target, node.value))
            elif isinstance(node, ast.Call) and _called_name(node) == "load_state":
                self.loaded += [*node.args, *(keyword.value for keyword in node.keywords)][:1]
            elif isinstance(node, ast.Call) and _called_name(node) in ("sort", "reverse"):
                self.sorts_in_place = True
            elif isinstance(node, ast.Call) and _called_name(node) == "train":
                self.loaded += [keyword.value for keyword in node.keywords if keyword.arg == FLAG]

    def way_of(self, loaded: ast.expr) -> str | None:
        """Return `path` for the flag itself, `name` for its last part joined to --output_dir, and otherwise None."""
        ways: set[str | None] = set()
        for origin in self._origins(loaded):
            parts = _joined_parts(origin)
            if _is_argument(origin, FLAG):
                ways.add("path")
            elif (
                len(parts) == 2
                and _is_argument(parts[0], OUTPUT)
                and any(map(self._is_basename_of_flag, self._origins(parts[1])))
            ):
                ways.add("name")
            elif self._mentions_flag(origin):
                ways.add(None)
        return ways.pop() if len(ways) == 1 else None

    def is_changed(self, argument: str) -> bool:
        """Return whether the script assigns anything but None to this argument."""
        return any(_is_argument(target, argument) and not _is_none(new) for target, new in self.assigned)

    def _is_basename_of_flag(self, node: ast.expr) -> bool:
        """Return whether the expression is the `basename` of the resume flag."""
        if not (isinstance(node, ast.Call) and _called_name(node) == "basename" and node.args):
            return False
        origins = [origin for origin in self._origins(node.args[0]) if self._mentions_flag(origin)]
        return bool(origins) and all(_is_argument(origin, FLAG) for origin in origins)

    def _mentions_flag(self, node: ast.expr) -> bool:
        names = (inner for inner in ast.walk(node) if isinstance(inner, ast.Name | ast.Attribute))
        return any(_is_argument(origin, FLAG) for name in names for origin in self._origins(name))

    def _origins(self, node: ast.expr) -> Iterator[ast.expr]:
        """Yield the values that a variable is given, or else the expression itself."""
        name = node.id if isinstance(node, ast.Name) else None
        values = [new for target, new in self.assigned if isinstance(target, ast.Name) and target.id == name]
        yield from values or [node]


def _called_name(call: ast.Call) -> str | None:
    function = call.func
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", None)


def _joined_parts(node: ast.expr) -> list[ast.expr]:
    return node.args if isinstance(node, ast.Call) and _called_name(node) in ("join", "Path") else []


def _is_argument(node: ast.expr, name: str) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == name


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None
