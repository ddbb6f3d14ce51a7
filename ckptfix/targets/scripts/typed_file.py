"""Find the save that a command names for a script that loads by itself, as with `--resume out/last.pt`."""

import ast
import re
from dataclasses import dataclass, replace
from pathlib import Path

from ckptfix.core.target import Command
from ckptfix.targets.command import directory
from ckptfix.targets.scripts import flag_values
from ckptfix.targets.scripts.flag_values import Flag
from ckptfix.targets.shell_syntax import unresolved

_ARGUMENT = re.compile(
    r"(?P<key>(--|\+*)(([\w-]+\.)*(resume|restore|continue)[\w-]*|(trainer\.|fit\.)?ckpt[_-]path)[ =])"
    r"(?P<path>[^-].*\.(pt|pth|ckpt|tar))"
)
_JOINED_DEPTH = 3  # A script may join the path to its output folder, which lies at most this far above its saves.


@dataclass(frozen=True)
class TypedFile:
    """An argument that names a file to resume from."""

    key: str  # This is what was typed before the path, with its space or its `=`.
    path: str
    words: slice  # The argument is these of the command's words.


def of(command: Command | None) -> TypedFile | None:
    """Return the command's argument for a file to resume from, if it has just one."""
    words, found = command.words if command else (), []
    for start in range(command.script_at + 1 if command else 0, len(words)):
        place = slice(start, start + (1 if "=" in words[start] else 2))
        match = _ARGUMENT.fullmatch(" ".join(words[place]))
        if match and not unresolved(match["path"]):
            found.append(TypedFile(match["key"], match["path"], place))
    return found[0] if len(found) == 1 else None


def located(command: Command, typed: TypedFile, run: Path) -> Path | None:
    """Return the file that the argument leads to, which may be absent, or None if that is not known."""
    as_typed, run = directory(command) / typed.path, run.resolve()
    name = typed.key.strip("-= ").replace("-", "_")
    if name in _loaded_as_typed(command) and (not as_typed.is_file() or as_typed.parent.resolve() == run):
        return as_typed
    joined = (folder / typed.path for folder in (run, *run.parents)[:_JOINED_DEPTH])
    found = next((path for path in (as_typed, *joined) if path.is_file()), None)
    if (found or as_typed).parent.resolve() == run:
        return found or as_typed
    return None if "ckpt" in typed.key else found  # A `ckpt_path` elsewhere may be the pretrained model's.


def folder_for_file(command: Command) -> Flag | None:
    """Return the resume flag if it names a folder, and the script would give that to a loader of files."""
    may_look_inside = flag_values.of(command).calls("isdir|is_dir|listdir|glob|iterdir")
    flags = (flag for name, flag in _loaded_as_typed(command).items() if re.match("resum|ckpt_path", name))
    folders = (flag for flag in flags if flag.is_typed and (directory(command) / flag.value).is_dir())
    return None if may_look_inside else next(folders, None)


def folder_flag(command: Command) -> Flag | None:
    """Return the resume flag if it was typed, and the script loads files from the folder that it names."""
    flags = flag_values.of(command)
    paths = (call.args[0] for call in flags.calls("load") if call.args and ast.unparse(call.func) == "torch.load")
    found = {flag for path in paths if (start := _folder_of(path)) and (flag := flags.read_by(start))}
    match [flag for flag in found if flag.is_typed and "resum" in flag.name]:
        case [flag] if not flags.calls("chdir"):
            return flag
    return None


def _folder_of(path: ast.expr) -> ast.expr | None:
    """Return the folder that an expression joins a file's name to."""
    match path:
        case ast.Call(ast.Attribute(attr="join"), [folder, _]) | ast.BinOp(
            ast.Call(ast.Name("Path"), [folder]), ast.Div()
        ):
            return folder
        case ast.BinOp(folder, ast.Add(), ast.Constant(str(rest))) | ast.JoinedStr(
            [ast.FormattedValue(folder), ast.Constant(str(rest)), *_]
        ) if rest.startswith("/"):
            return folder
    return None


def _loaded_as_typed(command: Command) -> dict[str, Flag]:
    """Return the flags that the script gives straight to `torch.load` or to Lightning's `fit`, by their names."""
    flags = flag_values.of(command)
    given = [call.args[0] for call in flags.calls("load") if call.args and ast.unparse(call.func) == "torch.load"]
    given += [keyword.value for call in flags.calls("fit") for keyword in call.keywords if keyword.arg == "ckpt_path"]
    found = () if flags.calls("chdir") else filter(None, map(flags.read_by, given))
    return {flag.spelling[2:].replace("-", "_"): flag for flag in found}


def pointed_at(command: Command, typed: TypedFile, file: Path) -> Command:
    """Return the command as it would be if the argument named this file."""
    words = list(command.words)
    words[typed.words] = [f"{typed.key[:-1]}={file.absolute()}"]
    return replace(command, words=tuple(words))
