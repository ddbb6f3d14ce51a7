"""Find the training command in what the user typed, as a shell would start it.

The result is a flat list of words. Exported variables become assignments in front of it, and `cd` becomes `env -C`.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from ckptfix.targets import shell_syntax

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_KEYWORDS = ("if", "then", "elif", "else", "while", "until", "do", "{", "!", "time", "exec")
_OPENERS, _CLOSERS = ("if", "case", "for", "while", "until"), ("fi", "esac", "done")
_SHELLS = ("sh", "bash", "zsh", "dash")
# These may name a script without running it.
_TOOLS = ("echo", "cat", "cp", "mv", "ln", "ls", "rm", "wget", "curl", "chmod", "sed", "git", "test", "[", "[[")
_LAUNCHERS = ("accelerate", "torchrun", "deepspeed")
MODULE = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*")
_PYTHON = re.compile(r"(python[\d.]*|py|uv|accelerate(-launch)?|torchrun|deepspeed)(\.exe)?")
# These modules run another program, or train nothing.
_RUNNERS = ("accelerate", "torch", "deepspeed", "pdb", "cProfile", "debugpy", "ckptfix", "pip", "venv")
_LAUNCHER_SWITCH = re.compile(r"module|multi_gpu|cpu|tpu|use_\w+|standalone|debug|quiet|same_network|no_\w+")


@dataclass(frozen=True)
class Line:
    """One program that shell text starts, with what the rest of that text shows about it."""

    words: tuple[str, ...]  # These are the words of the training command.
    is_alone: bool = True  # The text runs no other program.
    cut_off: str | None = None  # This is the first flag that the shell would run as a separate command.
    assigned: tuple[str, ...] = ()  # This has every NAME=VALUE before the command, exported or not.


@dataclass
class _Shell:
    """The variables and the working directory that earlier commands have set."""

    variables: dict[str, str] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    directory: str = ""

    def expand(self, word: str, *, splits: bool = True) -> list[str]:
        here = {"PWD": str(Path(self.directory).absolute())}
        return shell_syntax.expand(word, {**os.environ, **here, **self.variables}, splits=splits)

    def assignment(self, word: str) -> tuple[str, str]:
        name, _, value = word.partition("=")
        if value.startswith("(") or name.endswith("+"):  # Arrays and appending are not followed.
            return name.rstrip("+"), f"${name.rstrip('+')}"
        return name, "".join(self.expand(value, splits=False))

    def prefix(self) -> list[str]:
        """Return the words that give a command this shell's exported variables and working directory."""
        names = [name for name in self.variables if name in self.exported or name in os.environ]
        assignments = [f"{name}={self.variables[name]}" for name in names]
        return [*assignments, "env", "-C", self.directory] if self.directory else assignments


def read(typed: Sequence[str]) -> Line:
    """Return the training command in what the user typed.

    A single word is read as shell text. Several words have been through the user's shell already, and are taken as they
    are, unless a shell operator is among them. The text of `sh -c` is read too.
    """
    if len(typed) == 1:
        line = _training_line_in(typed[0])
    elif any(word in ("&&", "||", "2>&1") for word in typed):  # No shell has seen these, as in a list from Python.
        line = _training_line_in(" ".join(map(_as_text, typed)))
    else:
        line = Line(tuple(typed))
    words = line.words
    for at in range(len(words) - 2):
        if PurePath(words[at]).name in _SHELLS and re.fullmatch(r"-[a-z]*c", words[at + 1]):
            inner = _training_line_in(words[at + 2], _Shell(dict(assignments(words[:at]))))
            return replace(inner, words=(*words[:at], *inner.words), assigned=(*line.assigned, *inner.assigned))
    return line


def script_at(words: Sequence[str]) -> int | None:
    """Return the index of the word that names the script, as a .py file or as a module after `-m`, or None."""
    has_python = takes_module = False
    for at, word in enumerate(words):
        if word.startswith("-") or ASSIGNMENT.fullmatch(word):
            takes_module |= has_python and word in ("-m", "--module")
        elif word.endswith(".py"):
            return at
        elif takes_module and MODULE.fullmatch(word) and not _takes_value(words[at - 1]):
            if word.partition(".")[0] not in _RUNNERS:
                return at
            takes_module = False
        else:
            has_python |= bool(_PYTHON.fullmatch(PurePath(word).name))
    return None


def _takes_value(word: str) -> bool:
    """Return whether this is one of a launcher's options that the next word belongs to."""
    return word.startswith("--") and "=" not in word and not _LAUNCHER_SWITCH.fullmatch(word[2:].replace("-", "_"))


def assignments(words: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each word of the form NAME=VALUE."""
    return ((match[1], match[2]) for word in words if (match := ASSIGNMENT.fullmatch(word)))


def directory(launcher: Sequence[str]) -> Path:
    """Return the folder that the words before the script make it start in."""
    folder = Path()
    for at, word in enumerate(launcher):
        option, equals, value = word.partition("=")
        if option in ("--chdir", "--directory") or (word == "-C" and "env" in launcher[:at]):
            folder /= value if equals else "".join(launcher[at + 1 : at + 2])
    return folder


def _as_text(word: str) -> str:
    """Return a word as shell text, quoted unless it is an operator. Only the value of an assignment is quoted."""
    if match := ASSIGNMENT.fullmatch(word):
        return f"{match[1]}={shlex.quote(match[2])}"
    return word if re.fullmatch(r"&&?|\|\|?|;|[0-9&]?>>?|2>&1", word) else shlex.quote(word)


def _training_line_in(text: str, shell: _Shell | None = None) -> Line:
    """Return the program in shell text that looks most like the training, or of equals the last."""
    lines = list(_programs(text, shell or _Shell()))
    if not lines:
        return Line(())
    at = max(range(len(lines)), key=lambda index: (_training_rank(lines[index]), index))
    flags = (word for line in lines[at + 1 : at + 2] for word in _program_words(line)[:1] if word.startswith("--"))
    cut_off = next((flag.partition("=")[0] for flag in flags), None)
    return replace(lines[at], is_alone=len(lines) == 1, cut_off=cut_off)


def _program_words(line: Line) -> list[str]:
    """Return a line's words without its assignments and its leading `env -C FOLDER`."""
    words = [word for word in line.words if not ASSIGNMENT.fullmatch(word)]
    return words[3:] if words[:2] == ["env", "-C"] else words


def _training_rank(line: Line) -> tuple[bool, ...]:
    """Return a sort key that ranks the programs of one text by how much each looks like the training."""
    words = _program_words(line)
    at = script_at(words)
    return (
        bool(words) and words[0] not in _TOOLS and not words[0].startswith("--"),
        any(word.startswith("--resume") for word in words),
        any(PurePath(word).name in _LAUNCHERS for word in words[:at]) and (at is not None or "launch" in words),
        at is not None and "train" in PurePath(words[at]).name,
        at is not None,
        any(".py" in word for word in words),
    )


def _programs(text: str, shell: _Shell) -> Iterator[Line]:
    """Yield each program that the text starts, and follow the commands that only change the shell."""
    outer_shells: list[_Shell] = []
    depth, previous = 0, "\n"
    for written, operator in shell_syntax.commands(text):
        words = list(written)
        while words and words[0] in (*_KEYWORDS, *_OPENERS, *_CLOSERS):
            keyword = words.pop(0)
            depth += (keyword in _OPENERS) - (keyword in _CLOSERS)
            if keyword in ("for", "case"):
                shell.variables |= {name: f"${name}" for name in words[:1] if keyword == "for"}
                words = []
        is_certain = depth <= 0 and previous not in ("||", "test &&")
        if words and not _apply_to_shell(words, shell, is_certain):
            yield _line(words, shell)
        if operator == "(":
            outer_shells.append(replace(shell, variables=dict(shell.variables), exported=set(shell.exported)))
        elif operator == ")" and outer_shells:
            shell = outer_shells.pop()
        previous = f"test {operator}" if operator == "&&" and words[:1] in (["["], ["[["], ["test"]) else operator


def _apply_to_shell(words: list[str], shell: _Shell, is_certain: bool) -> bool:
    """Apply the command if it is an assignment, `export` or `cd`, and return whether it was.

    One that runs only under some condition leaves its result unknown.
    """
    if words[0] in ("cd", "pushd"):
        places = [place for word in words[1:] or ["~"] for place in shell.expand(word)]
        is_known = is_certain and places and places[-1] != "-"
        shell.directory = str(Path(shell.directory, places[-1] if is_known else "$OLDPWD"))
        return True
    is_declaration = words[0] in ("export", "declare", "local", "readonly")
    assigned = [word for word in words if re.match(r"[A-Za-z_]\w*\+?=", word)]
    if not is_declaration and assigned != words:
        return False
    for word in assigned:
        name, value = shell.assignment(word)
        shell.variables[name] = value if is_certain else f"${name}"
    if words[0] == "export":
        shell.exported |= {word.partition("=")[0] for word in words[1:]}
    return True


def _line(written: list[str], shell: _Shell) -> Line:
    start = next(at for at, word in enumerate(written) if not re.match(r"[A-Za-z_]\w*\+?=", word))
    local = ["=".join(shell.assignment(word)) for word in written[:start]]
    arguments = [argument for word in written[start:] for argument in shell.expand(word)]
    assigned = tuple(f"{name}={value}" for name, value in shell.variables.items())
    return Line((*shell.prefix(), *local, *arguments), assigned=assigned)
