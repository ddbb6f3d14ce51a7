"""Print text on the terminal. Whatever came from a checkpoint stays text: no markup, no control characters."""

import os
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Sequence

import click

from ckptfix.core.findings import Finding, Safety
from ckptfix.targets.secrets import without_tokens

_STYLES = {"error": "bold red", "warning": "yellow", "info": "cyan", "fixed": "green"}
_WIDTH_IN_A_PIPE = 120
_JOINERS = "\u200c\u200d"  # Persian and the Indic scripts spell with them.


def printable(text: str) -> str:
    """Return `text` with its unprintable characters escaped."""
    if text.isprintable():
        return text
    return "".join(char if _is_plain(char) else char.encode("unicode_escape").decode() for char in text)


def _is_plain(char: str) -> bool:
    return char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"


def _styled(text: str, style: str) -> str:
    """Return `text` with terminal codes for `style`, which is a colour, `bold` and `dim`, in any mix."""
    words = style.split()
    colour = next((word for word in words if word not in ("bold", "dim")), None)
    return click.style(text, colour, bold="bold" in words or None, dim="dim" in words or None) if words else text


class Screen:
    """A writer of styled lines to stdout or stderr.

    It does without rich, whose import would be a fifth of the time that a small checkpoint takes.
    """

    def __init__(self, *, stderr: bool = False) -> None:
        stream = sys.stderr if stderr else sys.stdout
        is_terminal = stream is not None and stream.isatty()
        is_wanted = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._has_colour = is_wanted and (is_terminal or bool(os.environ.get("FORCE_COLOR")))
        self._stderr, self._encoding = stderr, getattr(stream, "encoding", None) or "utf-8"
        self._width = max(shutil.get_terminal_size().columns, 60) if is_terminal else _WIDTH_IN_A_PIPE

    def line(self, *parts: str | tuple[str, str]) -> None:
        """Print one line of parts, each a text or a (text, style) pair.

        The line is never wrapped, so that a command can be pasted.
        """
        styled = [(part, "") if isinstance(part, str) else part for part in parts]
        shown = ((printable(without_tokens(part)), style if self._has_colour else "") for part, style in styled)
        text = "".join(_styled(part, style) for part, style in shown)
        text = text.encode(self._encoding, "backslashreplace").decode(self._encoding)
        click.echo(text, err=self._stderr, color=self._has_colour)

    def hanging(self, head: Sequence[tuple[str, str]], text: str, style: str = "", indent: int | None = None) -> None:
        """Print `head` and then `text`, wrapped with a hanging indent that defaults to the width of `head`."""
        start = sum(len(part) for part, _ in head)
        wrapper = textwrap.TextWrapper(self._width, " " * start, " " * (start if indent is None else indent))
        wrapper.break_long_words = wrapper.break_on_hyphens = False
        first, *rest = wrapper.wrap(printable(text)) or [""]
        self.line(*head, (first[start:], style))
        for line in rest:
            self.line((line, style))

    def next(self, advice: str) -> None:
        """End a report with what to type next."""
        self.line()
        self.line(("Next: ", "bold"), advice)

    def assumptions(self, sentences: Sequence[str]) -> None:
        if sentences:
            self.line()
        for index, sentence in enumerate(sentences):
            self.hanging([("Assumed: " if index == 0 else " " * 9, "dim")], sentence, "dim")

    def findings(self, findings: Sequence[Finding], fixed: Sequence[Finding] = ()) -> None:
        """Print the findings, after those that were fixed.

        Found and wanted are shown for the gravest only, to keep to one screen. `--json` has them all.
        """
        rows = [("fixed", finding) for finding in fixed] + [(finding.severity.value, finding) for finding in findings]
        if rows:
            self.line()
        for label, finding in rows:
            details = []
            if findings and label == findings[0].severity.value:
                details = [("found", finding.found, "dim"), ("wanted", finding.wanted, "dim")]
            message = finding.message
            if (fix := finding.fix) and fix.safety is Safety.EXACT:
                message += f" [exact fix: {fix.description}]"
            elif fix:
                details.append((fix.safety.value, fix.description, "yellow" if fix.safety is Safety.LOSSY else "green"))
            self.hanging([(f" {label:<8}", _STYLES[label]), (f"{finding.code}  ", "bold")], message, indent=11)
            for name, text, style in [*details, ("needs", None if label == "fixed" else finding.needs, "bold")]:
                if text:
                    self.hanging([(f"{'':11}{name:<9}", style)], text)
            if finding.command and label != "fixed":
                self.line((f"{'':11}{'or type' if finding.needs or fix else 'to set':<9}", "bold"), finding.command)
