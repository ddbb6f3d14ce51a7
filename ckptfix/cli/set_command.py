"""The options and reports of the `set` command."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckptfix import targets
from ckptfix.cli import exit_codes, json_report, options, text_report
from ckptfix.cli.advice import Call, next_step, pasteable, typed
from ckptfix.cli.dispatch import reporting_errors
from ckptfix.cli.screen import Screen
from ckptfix.targets import TargetOptions

if TYPE_CHECKING:
    from ckptfix.commands.set_command import SetResult
    from ckptfix.commands.set_command.draft import Row


@click.command("set")
@options.report
@click.option("--lr", type=float, metavar="X", help="The new --learning_rate. Groups and schedule keep their ratios.")
@click.option("--num-processes", type=click.IntRange(1, 2**16), metavar="N", help="How many will resume it.")
@click.option("--step", type=click.IntRange(0, 2**24), metavar="N", help="The step that every counter is to say.")
@options.dry_run
@options.output
@options.target
def set_run(
    path: Path,
    as_json: bool,
    lr: float | None,
    num_processes: int | None,
    step: int | None,
    dry_run: bool,
    output: Path | None,
    **stated: Any,
) -> None:
    """Change a run's learning rate, number of processes or step, and keep its history.

    Where the step is in the folder's name, another --step makes a new folder, checkpoint-N, beside PATH.
    """
    from ckptfix.commands import set_command

    given = {"--lr": lr, "--num-processes": num_processes, "--step": step}
    words = [word for option, value in given.items() if value is not None for word in (option, str(value))]
    if not words:
        raise click.UsageError("give at least one of --lr, --num-processes and --step")
    target = TargetOptions(**stated)
    with reporting_errors(path, as_json):
        settings = set_command.Settings(lr, num_processes, step)
        result = set_command.set_run(path, targets.resolve(target), settings, dry_run=dry_run, output=output)
    if as_json:
        json_report.change(result.change, dry_run, result.output, settings=[asdict(row) for row in result.rows])
    else:
        _as_text(result, Call(path, target, output), words)
    sys.exit(exit_codes.of_change(result.change, result.output))


def _as_text(result: "SetResult", call: Call, words: list[str]) -> None:
    change, selection = result.change, result.change.selection
    inspection = change.after or change.before
    screen = text_report._titled(inspection)
    if change.rolled_back_first:
        screen.line("An interrupted change was taken back first.")
    if selection.blockers:
        screen.line(("Not set, and nothing was changed.", "bold red"))
        screen.findings(selection.blockers)
        advice = next_step(replace(inspection, findings=selection.blockers), replace(call, output=None))
        text_report._close(screen, inspection, advice, show_assumptions=False)
        return
    is_pending = change.result is None and bool(selection.fixes or result.output)
    verdict, style = text_report._verdict(inspection)
    if is_pending:
        screen.line(("Dry run: nothing was changed.", "bold"))
    else:
        done = "Set." if selection.fixes else "Copied." if change.result else "Nothing to set."
        screen.hanging((), f"{done} {verdict}", style)
    _table(screen, result.rows)
    screen.findings([*(() if is_pending else inspection.findings), *selection.notes])
    verbs = (
        ("Would write", "Would set aside") if is_pending else ("Wrote", "Left out" if result.output else "Set aside")
    )
    text_report._files(screen, *zip(verbs, (change.written, change.removed), strict=True))
    if change.is_in_place:
        screen.line("The originals are kept. To restore them: ", pasteable(["ckptfix", "undo", typed(inspection.path)]))
    advice = call.line("set", *words) if is_pending else next_step(inspection, Call(inspection.path, call.target))
    text_report._close(screen, inspection, advice, show_assumptions=False)


def _table(screen: Screen, rows: "tuple[Row, ...]") -> None:
    def shown(value: float | None) -> str:
        return "unknown" if value is None else str(value) if isinstance(value, int) else f"{value:.6g}"

    cells = [("", "before", "after", ""), *((r.setting, shown(r.before), shown(r.after), r.file or "") for r in rows)]
    widths = [max(len(line[column]) for line in cells) for column in range(3)]
    screen.line()
    for index, (name, before, after, file) in enumerate(cells):
        style = "" if before == after else "bold" if index else "dim"
        screen.line(
            (f" {name:<{widths[0]}}   {before:>{widths[1]}}", "" if index else "dim"),
            (f"   {after:>{widths[2]}}", style),
            *([(f"   {file}", "dim")] if file else []),
        )
