"""The options and reports of the `diff` command."""

import math
import sys
from pathlib import Path

import click

from ckptfix import targets
from ckptfix.cli import json_report, options
from ckptfix.cli.advice import pasteable
from ckptfix.cli.dispatch import DOES_NOT_RESUME, DONE, reporting_errors
from ckptfix.cli.examples import WORDS
from ckptfix.cli.export import lora_alpha
from ckptfix.cli.screen import Screen
from ckptfix.commands import diff as diffing
from ckptfix.commands.diff import Diff, Likeness
from ckptfix.core.wording import count, listed
from ckptfix.hub.address import is_address
from ckptfix.targets import TargetOptions

_VERDICTS = {
    Likeness.IDENTICAL: ("They hold the same.", "bold green"),
    Likeness.SAME_NUMBERS: ("They hold the same numbers, stored differently.", "bold green"),
    Likeness.DIFFERENT: ("They differ.", "bold red"),
}
_NOUNS = {"layers": "LoRA layer", "weights": "weight", "optimizers": "optimizer", "files": "other file"}
_MAX_EXAMPLES = 3


@click.command()
@click.argument("first", metavar="A", type=options.PATH)
@click.argument("second", metavar="B", type=options.PATH)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with every difference.")
@click.option("--weights-only", is_flag=True, help="Compare only the weights.")
@click.option("--strict", is_flag=True, help="Exit 1 on other keys, types or order too.")
@lora_alpha
def diff(first: Path, second: Path, as_json: bool, weights_only: bool, strict: bool, lora_alpha: float | None) -> None:
    """Compare two checkpoints, LoRAs or files, parameter by parameter. Exit 0 if they hold the same numbers."""
    with reporting_errors(second if is_address(second) else first, as_json):
        target = targets.resolve(TargetOptions(lora_alpha=lora_alpha))
        result = diffing.diff(first, second, target, weights_only=weights_only)
    (_as_json if as_json else _as_text)(result)
    is_same = result.likeness is Likeness.IDENTICAL or (result.likeness is Likeness.SAME_NUMBERS and not strict)
    sys.exit(DONE if is_same else DOES_NOT_RESUME)


def _as_json(result: Diff) -> None:
    items = [
        [
            {"name": gap.name, "detail": gap.detail, "size": gap.size if math.isfinite(gap.size) else None}
            for gap in difference.gaps
        ]
        for difference in result.differences
    ]
    json_report.other(
        result.paths[0],
        [difference.finding for difference in result.differences],
        items,
        verdict=result.likeness.value,
        assumptions=result.assumptions,
        other=str(result.paths[1]),
        compared=result.compared,
    )


def _as_text(result: Diff) -> None:
    screen = Screen()
    for label, path in zip("AB", result.paths, strict=True):
        screen.line(f"{label}  ", (str(path), "bold"))
    compared = listed((count(number, _NOUNS[kind]) for kind, number in result.compared.items() if number), 4)
    screen.line(_VERDICTS[result.likeness], f" Compared {compared}." if compared else "")
    if result.differences:
        screen.line()
    for difference in result.differences:
        finding = difference.finding
        head = (" numbers ", "bold red") if finding.is_error else (" form    ", "cyan")
        screen.hanging([head, (f"{finding.code}  ", "bold")], finding.message, indent=11)
        for gap in difference.gaps[: _MAX_EXAMPLES if finding.is_error else 1]:
            screen.hanging([(" " * 11, "")], f"{gap.name}: {gap.detail}" if gap.name else gap.detail, "dim", 13)
    screen.assumptions(result.assumptions)
    again = pasteable(["ckptfix", "diff", "--json", *click.get_current_context().meta[WORDS]])
    screen.next(f"to list every difference, {again}" if result.differences else "use either of them")
