"""Putting text on the terminal. Whatever came from a checkpoint stays text: no markup, no control characters."""

import textwrap
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from ckptfix.findings import Finding, Safety

_STYLES = {"error": "bold red", "warning": "yellow", "info": "cyan", "fixed": "green"}
_WIDTH_IN_A_PIPE = 120


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


class Screen:
    def __init__(self, *, stderr: bool = False) -> None:
        self._console = Console(stderr=stderr, soft_wrap=True)
        self._width = max(self._console.width, 60) if self._console.is_terminal else _WIDTH_IN_A_PIPE

    def line(self, *parts: str | tuple[str, str]) -> None:
        """Never wrapped, so that a command can be pasted."""
        styled = [(part, "") if isinstance(part, str) else part for part in parts]
        encoding = self._console.encoding
        self._console.print(
            Text.assemble(
                *((_printable(t).encode(encoding, "backslashreplace").decode(encoding), s) for t, s in styled)
            )
        )

    def hanging(self, head: Sequence[tuple[str, str]], text: str, style: str = "") -> None:
        indent = sum(len(part) for part, _ in head)
        room = max(self._width - indent, 30)
        first, *rest = textwrap.wrap(_printable(text), room, break_long_words=False, break_on_hyphens=False) or [""]
        self.line(*head, (first, style))
        for line in rest:
            self.line(" " * indent, (line, style))

    def findings(self, findings: Sequence[Finding], fixed: Sequence[Finding] = ()) -> None:
        rows = [("fixed", finding) for finding in fixed] + [(finding.severity.value, finding) for finding in findings]
        if rows:
            self.line()
        for label, finding in rows:
            head = [(f" {label:<8}", _STYLES[label]), (f"{finding.code}  ", "bold")]
            self.hanging(head, finding.message)
            details = [] if label == "fixed" else [("found", finding.found, "dim"), ("wanted", finding.wanted, "dim")]
            if fix := finding.fix:
                safety_style = "yellow" if fix.safety is Safety.LOSSY else "green"
                details.append((f"{fix.safety.value}", fix.description, safety_style))
            for name, text, style in [*details, ("needs", finding.needs, "bold")]:
                if text:
                    self.hanging([(f"{'':11}{name:<9}", style)], text)
