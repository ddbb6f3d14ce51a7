"""Write out the short and the abbreviated flags of a command, as the script's own argparse would read them."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence

from ckptfix.core.target import Command
from ckptfix.targets.scripts import script_text
from ckptfix.targets.scripts.script_edits import name_of

_PLAIN_OPTIONS = {"prog", "usage", "description", "epilog", "formatter_class", "add_help"}


def words_of(command: Command) -> tuple[str, ...]:
    """Return the command's words with each flag in its long form, if the script shows all the flags that it has."""
    tree = script_text.syntax_tree(script_text.source(command) or "")
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)] if tree else []
    if not declares_all(calls):
        return command.words
    declared = dict(_spellings(calls))
    arguments = command.words[command.script_at + 1 :]
    return (*command.words[: command.script_at + 1], *(_in_full(word, declared) for word in arguments))


def declares_all(calls: Sequence[ast.Call]) -> bool:
    """Return whether the script builds one plain parser, and gives it to no function that may add flags to it."""
    parsers = [call for call in calls if name_of(call.func) == "ArgumentParser"]
    declarations = [call for call in calls if name_of(call.func) == "add_argument"]
    owners = {name_of(call.func.value) for call in declarations if isinstance(call.func, ast.Attribute)} - {None}
    return (
        len(parsers) == 1
        and {keyword.arg for keyword in parsers[0].keywords} <= _PLAIN_OPTIONS
        and all(isinstance(argument, ast.Constant) for call in declarations for argument in call.args)
        and not any(name_of(call.func) in ("parse_known_args", "add_subparsers") for call in calls)
        and not any(name_of(given) in owners for call in calls for given in (*call.args, *call.keywords))
    )


def _spellings(calls: Sequence[ast.Call]) -> Iterator[tuple[str, tuple[str, bool]]]:
    """Yield each way to type a flag, with its long form and whether it takes exactly one value."""
    for call in (call for call in calls if name_of(call.func) == "add_argument"):
        given = [str(argument.value) for argument in call.args if isinstance(argument, ast.Constant)]
        has_one_value = not any(keyword.arg in ("action", "nargs") for keyword in call.keywords)
        first_long = next((spelling for spelling in given if spelling.startswith("--")), None)
        for spelling in given:
            yield spelling, (spelling if spelling.startswith("--") else first_long or spelling, has_one_value)


def _in_full(word: str, declared: Mapping[str, tuple[str, bool]]) -> str:
    flag, equals, value = word.partition("=")
    if not re.fullmatch(r"--?[A-Za-z][^ ]*", flag):
        return word
    completions = [flag] if flag in declared else [spelling for spelling in declared if spelling.startswith(flag)]
    if len(completions) == 1:
        return f"{declared[completions[0]][0]}{equals}{value}"
    long, has_one_value = declared.get(word[:2], ("", False))  # As in `-r8`.
    return f"{long}={word[2:]}" if has_one_value and long.startswith("--") and not completions else word
