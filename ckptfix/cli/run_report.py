"""The report on a folder of checkpoints: a row for each, and what `latest` would do."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ckptfix.cli import text_report
from ckptfix.cli.advice import Call
from ckptfix.cli.screen import Screen
from ckptfix.commands.runs.run_changes import RunRepair
from ckptfix.commands.runs.survey import Row, Survey
from ckptfix.core.findings import Finding, Safety, Severity, Verdict
from ckptfix.core.wording import count, listed
from ckptfix.rules import unchecked
from ckptfix.rules.state import random_state_missing
from ckptfix.trainers.one_file.run_files import SUFFIXES

_BAR_WIDTH = 8
_STYLES = {Verdict.RESUMES: "green", Verdict.RESUMES_IF: "yellow", None: "dim"}


def survey(result: Survey, call: Call, done: str = "", advice: str | None = None) -> None:
    """Print the report on a run. `done` goes before the verdict, and `advice` replaces the usual next step."""
    screen, good = Screen(), result.newest_good
    kinds = listed(r.inspection.resume.checkpoint.kind for r in result.rows[:1] if r.inspection and r.inspection.resume)
    kinds_suffix = f", {kinds}" if kinds else ""
    screen.line((str(result.path), "bold"), f"   {count(len(result.rows), 'checkpoint')}{kinds_suffix}")
    picked = result.picked
    if result.verdict.resumes and picked and picked.verdict:
        condition = ' ONLY IF you do what "needs" says below' if picked.verdict is Verdict.RESUMES_IF else ""
        summary = f"{result.chooser} would take {picked.path.name}, which resumes{condition}."
        screen.hanging((), done + summary[0].upper() + summary[1:], f"bold {_STYLES[picked.verdict]}")
    elif picked and picked.is_in_question and sum(finding.is_error for finding in result.findings) == 1:
        summary = f"The files don't tell whether {picked.path.name} resumes with your script, so it needs your answer."
        screen.hanging((), done + summary, "bold yellow")
    else:
        later = [row for row in result.rows[result.rows.index(good) + 1 :] if row.verdict] if good else []
        summary = f"The newest that resumes is {good.path.name}" if good else "None of them resumes as it is"
        lost = [row for row in later if row.verdict is Verdict.LOST]
        summary += f"; the run went bad by {lost[0].path.name}" if lost else ""
        way = "with this command" if result.is_named else "from `latest`" if result.has_latest else "from the newest"
        screen.hanging((), f"{done}Resuming {way} would go WRONG. {summary}.", "bold red")
    _table(screen, result.rows)
    inspection = picked.inspection if picked and picked.resumes else None
    notes = filter(_is_worth_showing, inspection.findings if inspection else ())
    screen.findings([*result.findings, *notes])
    if inspection and result.verdict.resumes:
        text_report.print_exactness(screen, inspection)
    screen.assumptions(inspection.assumptions if inspection else ())
    screen.next(advice or _next_step(result, call))


def repair(result: RunRepair, call: Call, words: Sequence[str], dry_run: bool) -> None:
    """Print what a repair did to a run, with the report on the run."""
    verbs = ("Would repair", "Would set aside") if dry_run else ("Repaired", "Set aside")
    sentences = [
        f"{verb} {listed(names, 5)}. "
        for verb, names in zip(verbs, (result.repaired, result.set_aside), strict=True)
        if names
    ]
    sentences += [f"For {description}. " for description in result.rebuilt]
    sentences += [f"Lossy: {loss}. " for loss in dict.fromkeys(result.losses)]
    loaders = (row.inspection.resume.loader for row in result.survey.rows if row.inspection and row.inspection.resume)
    if result.set_aside and not dry_run and any(each.choice.is_custom and not each.progress for each in loaders):
        sentences.append("If your script takes every entry of this folder for a save, move .ckptfix out of it. ")
    fixed = [name for name in result.set_aside if name.endswith(SUFFIXES) and not any(map(str.isdecimal, name))]
    if fixed and result.survey.picked and not call.target.command:
        sentences.append(f"A script that resumes from {fixed[-1]} must now be given {result.survey.picked.path.name}. ")
    undo_command = replace(call, target=type(call.target)()).line("undo")
    undo_hint = f"To take that back, run `{undo_command}`. " if sentences and not dry_run else ""
    survey(
        result.survey,
        call,
        "".join(sentences) + undo_hint or "Nothing was changed. ",
        call.line(*words) if sentences and dry_run else None,
    )


def _is_worth_showing(finding: Finding) -> bool:
    """Return whether a finding on the checkpoint that the run goes on from belongs in the report on the run."""
    return finding.severity is Severity.WARNING or finding.code in (unchecked.CODE, random_state_missing.CODE)


def _next_step(result: Survey, call: Call) -> str:
    errors, good = [finding for finding in result.findings if finding.is_error], result.newest_good
    if result.is_named and result.picked and result.picked.resumes:
        good = result.picked
    if needs := [finding.needs for finding in errors if finding.needs]:
        return needs[0]
    if fixes := [finding.fix for finding in errors if finding.fix]:
        return call.line("repair", "--lossy") if fixes[0].safety is Safety.LOSSY else call.line("repair")
    if good is None:
        return "go back to another copy of the run"
    if conditions := [finding.needs for finding in good.findings if finding.needs]:
        return "; ".join(conditions)
    return replace(call, path=good.path).line("verify")


def _table(screen: Screen, rows: Sequence[Row]) -> None:
    norms, scales = [row.weight_norm for row in rows], [row.loss_scale for row in rows]
    columns = [
        ["", *(row.path.name for row in rows)],
        ["step", *("" if row.step is None else str(row.step) for row in rows)],
        ["verdict", *(_verdict(row) for row in rows)],
        ["weight norm", *_plotted(norms, norms)],
        ["loss scale", *_plotted(scales, [math.log2(s) + 24 if s and s > 0 else s for s in scales])],
        ["", *(listed((f.code for f in row.findings if f.is_error or f.is_condition), 2) for row in rows)],
    ]
    shown = [column for column in columns if any(column[1:])]
    screen.line()
    for index, style in enumerate(["dim", *(_STYLES.get(row.verdict, "red") for row in rows)]):
        cells = (column[index].ljust(max(map(len, column))) for column in shown)
        screen.line((f" {'  '.join(cells)}".rstrip(), style))


def _verdict(row: Row) -> str:
    return row.verdict.value if row.verdict else "being written" if row.is_being_written else "not judged"


def _plotted(numbers: Sequence[float | None], lengths: Sequence[float | None]) -> list[str]:
    """Return a cell for each number: a bar in proportion to its entry in `lengths`, then the number.

    For a loss scale, the length is its logarithm.
    """
    longest = max((length for length in lengths if length is not None and math.isfinite(length)), default=0)

    def cell(number: float | None, length: float | None) -> str:
        if number is None or length is None:
            return ""
        filled = round(_BAR_WIDTH * max(length, 0) / longest) if longest > 0 and math.isfinite(length) else 0
        return f"{'#' * filled:.<{_BAR_WIDTH}} {number:.5g}"

    return list(map(cell, numbers, lengths))
