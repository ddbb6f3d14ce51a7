"""Cut shell text into simple commands, and expand their words. Nothing is run.

`shlex` can't do this: it starts a comment in the middle of a word, joins the lines after one, and forgets which
quotes a `$` was in.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ckptfix.core.errors import CkptfixError

_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_EXPANSION = rf"\${_PARENTHESES}|\$\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}|\$[A-Za-z_]\w*(?!\w)|\$[0-9@*#?!$]|`[^`]*`"
_SINGLE = r"'[^']*'"
_ESCAPED_SINGLE = r"\$'(?:\\.|[^'\\])*'"
_DOUBLE = rf'"(?:\\.|{_EXPANSION}|\$(?![A-Za-z_0-9@*#?!$({{])|[^"\\$`])*"'
_PIECE = rf"""\\.|{_ESCAPED_SINGLE}|{_SINGLE}|{_DOUBLE}|{_EXPANSION}|(?<==){_PARENTHESES}|[^ \t\n\\'"`;&|<>()]"""
_WORD = rf"(?:{_PIECE})+"
_TOKEN = (
    r"(?P<skipped>[ \t]+|\\\n|\\\Z|#[^\n]*"
    r"""|<<-?[ \t]*['"]?(?P<end>\w+)['"]?[^\n]*(?=\n).*?\n\t*(?P=end)(?=\n|\Z))"""  # This is a here-document.
    rf"|(?P<redirection>(?:[0-9]*(?:<<<|[<>]&|>>|>\||[<>])|&>>?)[ \t]*(?:[<>]?{_PARENTHESES}|{_WORD})?)"
    r"|(?P<operator>&&|\|\||\|&|[;&|()\n])"
    rf"|(?P<word>{_WORD})"
)
# This matches a variable or a command substitution that is left in a word because its value is not known.
_UNRESOLVED = r"\$[A-Za-z_]\w*|\$\{.*\}|\$\(.*\)|^\$[0-9@*]$|`.*`"


def commands(text: str) -> Iterator[tuple[list[str], str]]:
    """Yield the words of each simple command as they were written, and the operator that ends it.

    Comments and redirections are left out. As in a shell, a comment ends a command that backslashes had continued.
    """
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\r")
    token, position = re.compile(_TOKEN, re.DOTALL), 0
    words: list[str] = []
    while position < len(text):
        match = token.match(text, position)
        if match is None:
            line = text.count("\n", 0, position) + 1
            raise CkptfixError(f"the training command can't be split into words: a quote in line {line} is not closed")
        position = match.end()
        if match["word"]:
            words.append(match["word"])
        elif match["operator"]:
            yield words, match["operator"]
            words = []
    yield words, "\n"


def needs_shell(text: str) -> bool:
    """Return whether the text has a redirection, or sends a command to the background."""
    tokens = re.finditer(_TOKEN, text, re.DOTALL)
    return any(match["redirection"] or match["operator"] == "&" for match in tokens)


def unresolved(word: str) -> str | None:
    """Return the variable or command substitution that is still in an expanded word."""
    match = re.search(_UNRESOLVED, word, re.DOTALL)
    return match[0] if match else None


def expand(word: str, variables: Mapping[str, str], *, splits: bool = True) -> list[str]:
    """Return the arguments that a written word becomes. What can't be resolved stays as it was written."""
    fields: list[str] = []
    current: str | None = None
    if word == "~" or word.startswith("~/"):
        current, word = variables.get("HOME") or str(Path.home()), word[1:]
    for piece in re.findall(_PIECE, word, re.DOTALL):
        if piece == "\\\n":
            continue
        if not re.fullmatch(_EXPANSION, piece, re.DOTALL):
            current = (current or "") + _unquoted(piece, variables)
            continue
        value = _value(piece, variables)
        if value is None or not splits or unresolved(value):
            current = (current or "") + (piece if value is None else value)
            continue
        for index, part in enumerate(re.split(r"[ \t\n]+", value)):
            if index and current is not None:
                fields.append(current)
                current = None
            if part:
                current = (current or "") + part
    return fields if current is None else [*fields, current]


def _unquoted(piece: str, variables: Mapping[str, str]) -> str:
    def replacement(match: re.Match[str]) -> str:
        if match[0].startswith("\\"):
            return match[0][1].strip("\n")
        value = _value(match[0], variables)
        return match[0] if value is None else value

    if piece.startswith('"'):
        return re.sub(rf'\\[\\"$`\n]|{_EXPANSION}', replacement, piece[1:-1], flags=re.DOTALL)
    if piece.startswith("$'"):
        return piece[2:-1].replace("\\n", "\n").replace("\\t", "\t").replace("\\'", "'")
    if piece.startswith("'"):
        return piece[1:-1]
    return piece.removeprefix("\\")


def _value(expansion: str, variables: Mapping[str, str]) -> str | None:
    """Return the value of an expansion, or None if only a running shell could tell.

    A variable that is not set here may be set in that shell.
    """
    if re.fullmatch(r"`\s*#[^\n]*`", expansion):  # This is the usual way to put a comment between continued lines.
        return ""
    if expansion in ("$(pwd)", "`pwd`"):
        return variables.get("PWD")
    match = re.fullmatch(r"\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)(?:(:?)[-=](.*))?\}", expansion, re.DOTALL)
    if match is None:
        return None
    value = variables.get(match[1] or match[2])
    if match[4] is not None and (value is None or (match[3] and not value)):
        return "".join(expand(f'"{match[4]}"' if " " in match[4] and '"' not in match[4] else match[4], variables))
    return value
