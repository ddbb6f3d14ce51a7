"""What was found for one seed."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Outcome:
    seed: int
    excluded: str | None = None  # Why the libraries themselves can't run or resume the recipe.
    failures: list[str] = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)

    def check(self, name, fault):
        """Count one check. `fault` is None if it passed, and otherwise says in one line what went wrong."""
        self.counts["checks"] += 1
        if fault:
            self.failures.append(f"{name}: {fault}")


def call_name(action, with_command):
    return f"{action} with the command" if with_command else f"{action} alone"


def summary(output):
    """Return one line for what a ckptfix command said."""
    report = output.report
    if not report or report.get("error"):
        return f"exit {output.status}, {output.last_words}"
    findings = [finding for finding in report["findings"] if finding["severity"] != "info"]
    causes = [finding for finding in findings if finding["severity"] == "error" or finding["needs"]] or findings
    cause = f" [{causes[0]['code']}] {causes[0]['message'][:200]}" if causes else ""
    return f"exit {output.status}, {report['verdict']}{cause}"
