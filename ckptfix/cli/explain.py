"""The input and reports of the `explain` command."""

import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ckptfix.cli import completion, json_report, options
from ckptfix.cli.advice import pasteable, typed
from ckptfix.cli.dispatch import DOES_NOT_RESUME, DONE, reporting_errors
from ckptfix.cli.screen import Screen
from ckptfix.core.wording import listed

if TYPE_CHECKING:
    from ckptfix.commands.explain.catalogue import Explanation

_TAIL_BYTES = 1 << 20  # Only this much of a long log is read, since the error is at its end.
_PLACEHOLDERS = {
    "PATH": "the checkpoint",
    "RUN": "the output folder",
    "COMMAND": "your training command",
    "MODEL": "the base model",
    "DIR": "a new folder",
}


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, metavar="[CODE | TEXT | LOG-FILE]", shell_complete=completion.code_or_file)
@options.as_json
def explain(words: tuple[str, ...], as_json: bool) -> None:
    """Say what an error or a finding means, what is at fault, and what to type.

    With no argument, or -, it reads stdin, which may be a whole traceback or log. It exits 1 if it knows none of it.
    """
    from ckptfix.commands.explain import matching

    with reporting_errors(Path(" ".join(words)[:200] or "-"), as_json):
        text = _read_input(words)
    if not text.strip():
        raise click.UsageError("give a finding's code or an error's text, as an argument or on stdin")
    found, folder = matching.explanations(text), _checkpoint_in(text)
    similar = [] if found else matching.similar_codes(text)
    if as_json:
        always = {"schema": json_report.SCHEMA, "path": folder and str(folder), "verdict": None}
        fields = {"explanations": [_as_json(explanation, folder) for explanation in found], "similar": similar}
        click.echo(json.dumps({**always, "assumptions": [], "findings": [], **fields}, indent=2))
    elif found:
        _as_text(found, folder)
    else:
        screen = Screen()
        hint = f"Did you mean {listed(similar, conjunction='or')}?" if similar else "The files may tell more."
        screen.line(("ckptfix doesn't know this text. ", "bold yellow"), hint)
        screen.line(("Next: ", "bold"), _with_paths("ckptfix inspect PATH", folder))
    sys.exit(DONE if found else DOES_NOT_RESUME)


def _read_input(words: tuple[str, ...]) -> str:
    """Return the text to explain: the end of stdin, the end of the file that the words name, or the words."""
    if words in ((), ("-",)):
        if sys.stdin.isatty():
            click.echo("Paste the error, then press Enter and Ctrl-D (on Windows, Ctrl-Z and Enter).", err=True)
        stream, data = sys.stdin.buffer, b""
        while piece := stream.read(_TAIL_BYTES):
            data = (data + piece)[-_TAIL_BYTES:]
            if len(piece) < _TAIL_BYTES:  # A terminal would wait for a second Ctrl-D.
                break
        return data.decode(errors="replace")
    text = " ".join(words)
    if not os.path.isfile(text):  # noqa: PTH113  (pathlib raises for text that is too long to be a name)
        return text
    with Path(text).open("rb") as log:
        log.seek(max(Path(text).stat().st_size - _TAIL_BYTES, 0))
        return log.read().decode(errors="replace")


def _checkpoint_in(text: str) -> Path | None:
    """Return a checkpoint folder on this machine that the text names, trying the last lines first."""
    for line in reversed([line[:2000] for line in text.splitlines() if "checkpoint-" in line][-50:]):
        for match in re.finditer(r"checkpoint-\d+(?![\w.-]*\w)", line):
            starts = [0, *(separator.end() for separator in re.finditer(r"[\s'\"(=]", line[: match.start()]))]
            for start in starts:
                with suppress(OSError, ValueError):
                    if (path := Path(line[start : match.end()])).is_dir():
                        return path
    return None


def _with_paths(command: str, folder: Path | None) -> str:
    """Return `command` with PATH and RUN filled in, if the checkpoint's folder is known."""
    known = {"PATH": folder, "RUN": folder.parent} if folder else {}
    return " ".join(pasteable([typed(known[word])]) if word in known else word for word in command.split(" "))


def _as_json(explanation: "Explanation", folder: Path | None) -> dict[str, object]:
    return {
        "title": explanation.title,
        "happened": explanation.happened,
        "fault": explanation.fault.value,
        "commands": [_with_paths(command, folder) for command in explanation.commands],
        "codes": explanation.findings,
    }


def _as_text(found: "list[Explanation]", folder: Path | None) -> None:
    screen, words = Screen(), set[str]()
    for explanation in found:
        screen.hanging((), explanation.title, "bold")
        for paragraph in explanation.happened.split("\n\n"):
            screen.line()
            screen.hanging([("  ", "")], " ".join(paragraph.split()))
        screen.line()
        screen.line(("  At fault  ", "yellow"), explanation.fault.told)
        if explanation.findings and explanation.findings != (explanation.title,):
            screen.line(("  Findings  ", "dim"), ", ".join(explanation.findings))
        for index, command in enumerate(explanation.commands):
            screen.line((f"  {'Or' if index else 'Type':<10}", "green"), (_with_paths(command, folder), "bold"))
            words.update(_with_paths(command, folder).split())
        if explanation is not found[-1]:
            screen.line()
    if meanings := [f"{word} is {meaning}" for word, meaning in _PLACEHOLDERS.items() if word in words]:
        screen.line()
        screen.hanging((), f"{listed(meanings, len(meanings))}.", "dim")
