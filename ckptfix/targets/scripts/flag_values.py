"""Find the value of each flag that a script declares, with argparse or as a field for `HfArgumentParser`."""

import ast
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from ckptfix.core.target import Command, ScriptText
from ckptfix.targets.command import script_flags, unknown_flags
from ckptfix.targets.scripts import script_text, spelled_out
from ckptfix.targets.scripts.script_edits import fallbacks, name_of

TRUE_WORDS = ("true", "t", "yes", "y", "1")  # `HfArgumentParser` reads these as true.
_CHANGING = ("append", "extend", "insert", "remove", "pop", "clear", "add", "discard", "update")
_SWITCHES = ("switch", "inverse", "negatable", "bool", "truthy")


@dataclass(frozen=True)
class Flag:
    """A flag that the script declares, and the value that it has for this command."""

    spelling: str  # This includes the dashes.
    value: str  # This is the command's value, or else the default. The items of a list are joined with commas.
    is_on: bool  # This is what `if args.flag:` makes of the value.
    is_typed: bool
    is_list: bool = False  # Its items are separate words on the command line.
    dest: str | None = None
    is_integer: bool = False
    is_inverse: bool = False  # Typing it turns its attribute off, as `--no_dora` does.

    @property
    def name(self) -> str:
        """The attribute that holds it, under which a tracker logs it too."""
        return self.dest or self.spelling[2:].replace("-", "_")

    def turned(self, is_on: bool) -> str:
        """Return the advice that gives a switch's attribute this value."""
        return f"turn {self.spelling} {'on' if is_on != self.is_inverse else 'off'}"

    def with_items(self, items: Iterable[str]) -> str:
        """Return the flag with this list as its value, as the script takes it."""
        return f"{self.spelling} {(' ' if self.is_list else ',').join(map(shlex.quote, items))}"


@dataclass(frozen=True)
class _Declaration:
    spellings: Sequence[str]  # The first is a long one.
    kind: str  # This is switch, inverse, negatable, bool, truthy, list, int, float, str or unknown.
    default: ast.expr | None
    dest: str | None = None
    is_argparses: bool = False  # A dataclass's field may have a `default_factory` instead of a default.

    @property
    def name(self) -> str:
        """The attribute that holds it."""
        return self.dest or self.spellings[0][2:].replace("-", "_")


@dataclass(frozen=True)
class Flags:
    """A script's syntax tree, and the flags whose values are certain."""

    nodes: Sequence[ast.AST]
    values: Mapping[str, Flag]  # The key is the attribute that holds the flag.
    namespaces: frozenset[str | None]  # These variables have those attributes.
    assigned: frozenset[str]  # The script sets these attributes itself, on any object.
    unset: frozenset[str] = frozenset()  # These flags are sure to be None.
    command: Command | None = None

    def read_by(self, node: ast.AST) -> Flag | None:
        """Return the flag if this expression is one, as `args.rank` is."""
        is_parsed = isinstance(node, ast.Attribute) and name_of(node.value) in self.namespaces
        return self.values.get(name_of(node) or "") if is_parsed else None

    def is_unset(self, node: ast.AST) -> bool:
        """Return whether this expression is a flag whose value is None."""
        return isinstance(node, ast.Attribute) and name_of(node.value) in self.namespaces and node.attr in self.unset

    def calls(self, names: str) -> list[ast.Call]:
        """Return the calls of each function or method whose name matches the regular expression `names`."""
        calls = (node for node in self.nodes if isinstance(node, ast.Call))
        return [call for call in calls if re.fullmatch(names, name_of(call.func) or "")]


def of(command: Command | None) -> Flags:
    """Return the syntax tree and the certain flags of the command's script. Both are empty if it can't be read."""
    text = script_text.read(command) if command else None
    tree = script_text.syntax_tree(script_text.source(command) or "") if command else None
    if not (command and text and tree):
        return Flags((), {}, frozenset(), frozenset())
    nodes = list(ast.walk(tree))
    replacing = (node for node in nodes if isinstance(node, ast.Call) and name_of(node.func) == "replace")
    unused = {node for node in fallbacks(nodes) if command.flags.get(name_of(node) or "") not in (None, "0")}
    stores = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    assigned = {node.attr for node in stores if node not in unused}
    assigned.update(keyword.arg or "" for call in replacing for keyword in call.keywords)
    assigned.update(changed_in_place(nodes))
    is_certain = has_only_flags(command, text) or _keeps_config_apart(command, text, nodes)
    found = _values([*_of_argparse(nodes), *_of_dataclasses(nodes)], command) if is_certain else ()
    certain = {name: flag for name, flag in found if name not in assigned}
    values = {name: flag for name, flag in certain.items() if flag}
    unset = frozenset(certain.keys() - values.keys())
    return Flags(nodes, values, _namespaces(nodes), frozenset(assigned), unset, command)


def changed_in_place(nodes: Sequence[ast.AST]) -> Iterator[str]:
    """Yield the name of each attribute whose list or set the script changes, as `args.layers.append(...)` does."""
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(ast.Attribute(attr=name), method)) if method in _CHANGING:
                yield name
            case ast.Subscript(ast.Attribute(attr=name), ctx=ast.Store() | ast.Del()):
                yield name


def has_only_flags(command: Command, text: ScriptText) -> bool:
    """Return whether the script's arguments all come from its flags and their defaults, and none from a file."""
    words = command.words[command.script_at + 1 :]
    has_config = any(re.search(r"(^|_)(config|cfg|args)(_file|_path)?$", flag) for flag in command.flags)
    has_file = bool(words) and words[0].endswith((".json", ".yaml", ".yml"))
    return text.takes_only_flags and not (has_config or has_file or "" in unknown_flags(command))


def _keeps_config_apart(command: Command, text: ScriptText, nodes: Sequence[ast.AST]) -> bool:
    """Return whether a script that also reads a config file has no way to put its values in place of the flags'."""
    namespaces, calls = _namespaces(nodes), [node for node in nodes if isinstance(node, ast.Call)]
    names = [node for node in nodes if isinstance(node, ast.Name) and node.id in namespaces]
    owners = {node.value for node in nodes if isinstance(node, ast.Attribute) and not node.attr.startswith("_")}
    is_only_read = [type(node.ctx) for node in names if node not in owners] == [ast.Store]
    parses = [call for call in calls if ast.unparse(call.func).endswith(".parse_args")]
    is_plain = spelled_out.declares_all(calls) and [(call.args, call.keywords) for call in parses] == [([], [])]
    return text.takes_only_flags and is_only_read and is_plain and "" not in unknown_flags(command)


def _namespaces(nodes: Sequence[ast.AST]) -> frozenset[str | None]:
    """Return `args` and the names of the other variables that are assigned parsed arguments."""
    names: set[str | None] = {"args"}
    for node in nodes:
        match node:
            case ast.Assign([target], ast.Call(parse)) if re.search(r"^parse$|_args($|_into)", name_of(parse) or ""):
                names.update(map(name_of, target.elts if isinstance(target, ast.Tuple) else [target]))
    return frozenset(names - {None})


def _of_argparse(nodes: Sequence[ast.AST]) -> Iterator[_Declaration]:
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    reset = {keyword.arg for call in calls if name_of(call.func) == "set_defaults" for keyword in call.keywords}
    for call in (call for call in calls if name_of(call.func) == "add_argument"):
        given = [str(argument.value) for argument in call.args if isinstance(argument, ast.Constant)]
        spellings = sorted(given, key=lambda spelling: not spelling.startswith("--"))
        options = {keyword.arg: keyword.value for keyword in call.keywords}
        if not (spellings and spellings[0].startswith("--")):
            continue
        kind = ast.unparse(options["type"]) if "type" in options else "str"
        kind = "str" if re.fullmatch(r"lambda (\w+): \1\.split\(','\)", kind) else kind
        if name_of(options.get("action", call)) == "BooleanOptionalAction":
            spellings, kind = [*spellings, f"--no-{spellings[0][2:]}"], "negatable"
        elif "action" in options:
            kinds = {"'store_true'": "switch", "'store_false'": "inverse"} if "default" not in options else {}
            kind = kinds.get(ast.unparse(options["action"]), "unknown")
        elif kind == "bool" and "nargs" not in options:
            kind = "truthy"  # argparse makes any word true, even "False".
        elif kind not in ("int", "float", "str"):
            kind = "unknown"
        elif "nargs" in options:
            kind = "list"
        dest = options.get("dest")
        declared = _Declaration(spellings, kind, options.get("default"), _text(dest), is_argparses=True)
        yield replace(declared, kind="unknown") if declared.name in reset or (dest and not declared.dest) else declared


def _text(value: ast.expr | None) -> str | None:
    return str(value.value) if isinstance(value, ast.Constant) else None


def _of_dataclasses(nodes: Sequence[ast.AST]) -> Iterator[_Declaration]:
    parsers = (node for node in nodes if isinstance(node, ast.Call) and name_of(node.func) == "HfArgumentParser")
    parsed = {name_of(part) for call in parsers for part in ast.walk(call)}
    classes = (node for node in nodes if isinstance(node, ast.ClassDef) and node.name in parsed)
    for field in (line for node in classes for line in node.body if isinstance(line, ast.AnnAssign)):
        name, default = name_of(field.target) or "", field.value
        if isinstance(default, ast.Call):
            default = next((keyword.value for keyword in default.keywords if keyword.arg == "default"), None)
        types = re.findall(r"\b(list|bool|int|float|str)\b", ast.unparse(field.annotation).lower())
        yield _Declaration([f"--{name}", f"--{name.replace('_', '-')}"], types[0] if types else "unknown", default)


def _values(declarations: Sequence[_Declaration], command: Command) -> Iterator[tuple[str, Flag | None]]:
    """Yield the attribute name and the value of each declared flag whose value is certain, even if that is None."""
    words = command.words[command.script_at + 1 :]
    known = [spelling for declared in declarations for spelling in set(declared.spellings)]
    undeclared = {word.partition("=")[0] for word in words if word.startswith("-")}.difference(known)
    for declared in declarations:
        spelling = declared.spellings[0]
        name = declared.name
        # argparse accepts the start of a flag, and a short flag with its value attached.
        is_abbreviated = any(s.startswith(other) or other[:2] == s for s in declared.spellings for other in undeclared)
        is_negated = any(other.replace("-", "_") == f"__no_{name}" for other in undeclared)
        is_unresolved = script_flags([spelling]).keys() & unknown_flags(command)
        is_shared = known.count(spelling) > 1 or sum(other.name == name for other in declarations) > 1
        if declared.kind == "unknown" or is_shared or is_abbreviated or is_negated or is_unresolved:
            continue
        typed = _typed_words(words, declared.spellings)
        value = _default(declared) if typed is None else _typed_value(typed, declared.kind)
        if declared.kind == "negatable" and typed is not None:
            last = [word for word in words if word in declared.spellings][-1:]
            value = "false" if last == declared.spellings[-1:] else "true"
        if value is not None:
            is_off = value == ("false" if declared.kind in _SWITCHES else "0" if declared.kind == "int" else None)
            is_list, is_integer = declared.kind == "list", declared.kind == "int"
            flag = Flag(spelling, value, not is_off, typed is not None, is_list, declared.dest, is_integer)
            yield name, replace(flag, is_inverse=declared.kind == "inverse")
        elif typed is None and declared.is_argparses and ast.unparse(declared.default or ast.Constant(None)) == "None":
            yield name, None


def _typed_words(words: Sequence[str], spellings: Sequence[str]) -> list[str] | None:
    """Return the values after the flag's last use, or None if the command doesn't have it."""
    for at in reversed(range(len(words))):
        flag, equals, value = words[at].partition("=")
        if flag in spellings:
            return [value] if equals else [*takewhile(lambda word: not re.match(r"-\D", word), words[at + 1 :])]
    return None


def _typed_value(typed: Sequence[str], kind: str) -> str | None:
    """Return the value that the words after a flag of this kind give it."""
    if kind in ("switch", "bool"):
        return "true" if kind == "switch" or not typed or typed[0].lower() in TRUE_WORDS else "false"
    if kind in ("truthy", "inverse"):
        return "true" if kind == "truthy" and any(typed[:1]) else "false"
    if kind == "list" and any("," in word for word in typed):
        return None  # The script may split it, or take it for one item.
    return ",".join(typed if kind == "list" else typed[:1]) or None


def _default(declared: _Declaration) -> str | None:
    if declared.kind in ("switch", "inverse"):
        return "false" if declared.kind == "switch" else "true"
    items = declared.default.elts if isinstance(declared.default, ast.List | ast.Tuple) else [declared.default]
    values = [item.value if isinstance(item, ast.Constant) else None for item in items]
    text = None if None in values else ",".join(map(str, values))
    return (text.lower() if text and declared.kind in _SWITCHES else text) or None
