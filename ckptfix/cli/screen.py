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

    def hanging(self, head: Sequence[tuple[str, str]], text: str, style: str = "", indent: int | None = None) -> None:
        start = sum(len(part) for part, _ in head)
        wrapper = textwrap.TextWrapper(self._width, " " * start, " " * (start if indent is None else indent))
        wrapper.break_long_words = wrapper.break_on_hyphens = False
        first, *rest = wrapper.wrap(_printable(text)) or [""]
        self.line(*head, (first[start:], style))
        for line in rest:
            self.line((line, style))

    def findings(self, findings: Sequence[Finding], fixed: Sequence[Finding] = ()) -> None:
        """Found and wanted are shown for the gravest only, to keep to one screen. `--json` has them all."""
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
