"""The reports that people read: what it is, the verdict, the findings, and what to type next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ckptfix.cli.advice import Call, next_step, pasteable, typed
from ckptfix.cli.screen import Screen
from ckptfix.commands import exactness
from ckptfix.commands.inspect import Inspection
from ckptfix.core import wording
from ckptfix.core.checkpoint import Form
from ckptfix.core.findings import Verdict
from ckptfix.core.wording import count, listed
from ckptfix.models.lora.keys import is_text_encoder
from ckptfix.rules.files import file_damaged, file_missing, lone_file
from ckptfix.rules.optimizer import moments_underflowed
from ckptfix.targets import TargetOptions
from ckptfix.targets import diffusers_scripts as stock

if TYPE_CHECKING:
    from ckptfix.commands.apply_fixes import Change
    from ckptfix.commands.undo import Clean, Undo

_OF_FILES = (file_damaged.CODE, file_missing.CODE)
_GOOD, _MIXED, _BAD = "bold green", "bold yellow", "bold red"
_OUTCOMES = {  # Each command has words for a change that was done, refused, or not needed.
    "repair": ("Repaired.", "Not repaired", "Nothing to repair."),
    "rename-keys": ("Renamed.", "Not renamed", "Nothing to rename."),
    "upcast": ("Widened to fp32.", "Not widened", "Nothing to widen."),
    "consolidate": ("Consolidated.", "Not consolidated", "Nothing to consolidate."),
    "rebuild": ("Rebuilt.", "Not rebuilt", "No file is missing."),
}


def inspection(result: Inspection, call: Call, advice: str | None = None) -> None:
    screen = judgement(result)
    print_exactness(screen, result)
    _close(screen, result, advice or next_step(result, call))


def judgement(result: Inspection) -> Screen:
    """Print the title, the verdict and the findings, and return the screen for more."""
    screen = _titled(result)
    screen.hanging((), *_verdict(result))
    if result.resume and result.resume.checkpoint.form is Form.FILE:
        from ckptfix.cli import lone_lora  # Only a lone file needs the tables of other tools' names.

        lone_lora.show(screen, result.resume)
    screen.findings(result.findings)
    return screen


def print_exactness(screen: Screen, result: Inspection) -> None:
    """Print whether a checkpoint that resumes will give the same run as one that was never stopped."""
    found = exactness.of(result.resume) if result.resume and result.verdict.resumes else None
    if found is None:
        return
    reasons = "; ".join(found.reasons)
    if found.place is None:
        text = f"The position in it is left to the script, since {reasons}."
    elif found.is_exact and result.resume and result.resume.loader.choice.is_custom:
        text = f"Under `ckptfix run` it goes on {found.place.describe()}, unless the script finds its own place "
        text += "or the hook finds other data or counts. "
        text += "That is exact if the data and flags are the same, and the script restores its step, its epoch and all "
        text += "else that it keeps; `verify` checks more."
    elif found.is_exact:
        text = f"Under `ckptfix run` it resumes exactly, {found.place.describe()}, if the data and flags are the same."
    else:
        how = "not" if found.is_certain else "perhaps not"
        text = f"Under `ckptfix run` it goes on {found.place.describe()} if it can, but {how} exactly: {reasons}."
    screen.line()
    screen.hanging([("Data: ", "dim")], text, "dim")


def change(result: Change, call: Call, words: Sequence[str], dry_run: bool, *, is_last: bool = True) -> None:
    """Print the report of a change. `words` are the command and its own options, as they would be typed again."""
    done, refused, not_needed = _OUTCOMES[words[0]]
    screen = _titled(result.after or result.before)
    if result.rolled_back_first:
        screen.line("An interrupted change was taken back first.")
    if result.selection.blockers:
        _print_refused(screen, result, call, words, refused)
    elif result.result is None:
        _print_unwritten(screen, result, call, words, not_needed, is_last=is_last)
    else:
        has_errors = any(finding.is_error for finding in (result.after or result.before).findings)
        headline = done if result.selection.fixes else "Copied." if has_errors else f"Copied. {not_needed}"
        _print_written(screen, result, result.result, call, headline, is_last=is_last)


def _print_refused(screen: Screen, result: Change, call: Call, words: Sequence[str], headline: str) -> None:
    """Print why a change was refused, and what to do about it."""
    before, blockers = result.before, result.selection.blockers
    is_repair = words[0] == "repair"
    screen.hanging((), f"{headline}, and nothing was changed. {_verdict(before)[0] if is_repair else ''}", _BAD)
    screen.findings(before.findings if is_repair else blockers)
    if is_repair or before.resume is None:
        advice = next_step(before, call if before.resume else replace(call, output=None))
    elif words[0] == "upcast" and all(finding.code == moments_underflowed.CODE for finding in blockers):
        advice = call.line(*words, "--lossy")
    else:
        advice = next_step(replace(before, findings=blockers), replace(call, output=None))
    _close(screen, before, advice, show_assumptions=is_repair)


def _print_unwritten(
    screen: Screen, result: Change, call: Call, words: Sequence[str], not_needed: str, *, is_last: bool
) -> None:
    """Print the report of a dry run, or of a change that was not needed."""
    before, selection = result.before, result.selection
    new_findings = [finding for finding in selection.fixes if finding not in before.findings]
    verdict, style = _verdict(before)
    screen.hanging((), f"{'Dry run: nothing was changed.' if selection.fixes else not_needed} {verdict}", style)
    screen.findings([*before.findings, *new_findings, *selection.notes])
    _files(screen, ("Would write", result.written), ("Would set aside", result.removed))
    if is_last:
        advice = call.line(*words) if selection.fixes else next_step(before, replace(call, output=None))
        _close(screen, before, advice)


def _print_written(screen: Screen, result: Change, path: Path, call: Call, headline: str, *, is_last: bool) -> None:
    """Print the report of a change or a copy that was written to `path`."""
    after, selection = result.after, result.selection
    verdict, style = _verdict(after) if after else ("ckptfix can't judge the result.", _MIXED)
    remaining = after.findings if after else ()
    if [finding.code for finding in remaining if finding.is_error] == [lone_file.CODE]:
        # The user knows that it is a lone file, so that error is left out.
        verdict, style, after, remaining = "", _GOOD, None, ()
    screen.hanging((), f"{headline} {verdict}", style)
    screen.findings([*remaining, *selection.notes], fixed=selection.fixes)
    _files(screen, ("Wrote", result.written), ("Set aside" if result.is_in_place else "Left out", result.removed))
    if result.is_in_place:
        undo_line = pasteable(["ckptfix", "undo", typed(path)])
        screen.line("The originals are kept. To restore them: ", undo_line)
    if after and is_last:
        is_model = bool(after.resume and after.resume.checkpoint.form is Form.MODEL)
        is_from_lora_file = call.path.is_file() and path.is_dir()
        advice = next_step(after, Call(after.path, call.target))
        _close(screen, after, advice, show_assumptions=is_model or is_from_lora_file)
    elif is_last:
        screen.next(Call(path, call.target).line("inspect"))


def undo(result: Undo, dry_run: bool, output: Path | None) -> None:
    screen = Screen()
    if not result.repairs:
        copied = f" It was copied to {output}." if output and not dry_run else ""
        screen.line(f"{result.path} has no repairs to undo.", copied)
    else:
        screen.line(
            f"{result.path}: {'would undo' if dry_run else 'undid'} {count(result.repairs, 'repair')}",
            f" in {output}." if output else ".",
        )
        verbs = ("Would restore", "Would remove") if dry_run else ("Restored", "Removed")
        _files(screen, (verbs[0], result.restored), (verbs[1], result.removed))
    if dry_run and (result.repairs or output):
        screen.next(Call(result.path, TargetOptions(), output).line("undo"))
    else:
        screen.next(Call(output or result.path, TargetOptions()).line("inspect"))


def clean(result: Clean, dry_run: bool) -> None:
    verb = "would delete" if dry_run else "deleted"
    deleted = f": {verb} the backups of {count(result.repairs, 'repair')} ({wording.size(result.size)})."
    screen, has_backups = Screen(), result.repairs or result.size
    screen.line(f"{result.path}{deleted if has_backups else ' has no backups.'}")
    screen.next(pasteable(["ckptfix", "clean" if dry_run and has_backups else "inspect", typed(result.path)]))


def aside(message: str) -> None:
    """Print a side remark on stderr."""
    Screen(stderr=True).line((message, "yellow"))


def trouble(message: str) -> None:
    """Print an error on stderr."""
    Screen(stderr=True).line(("Error: ", _BAD), message)


def _titled(result: Inspection) -> Screen:
    """Print the title line, with the path and the checkpoint's main facts, and return the screen."""
    facts = []
    if checkpoint := result.resume and result.resume.checkpoint:
        ranks = checkpoint.adapter.ranks if checkpoint.adapter else {}
        used = result.resume.loader.choice.used if result.resume else frozenset()
        text_encoders = {
            name.component for name in checkpoint.tensors if is_text_encoder(name.component) and stock.TEXT in used
        }
        extras = []
        if text_encoders:
            extras.append("text encoders" if len(text_encoders) > 1 else "text encoder")
        if checkpoint.average:
            extras.append("EMA")
        dtypes = listed(tensor.dtype for tensor in checkpoint.tensors.values() if tensor.dtype.is_float)
        facts = [
            checkpoint.kind + (f" with {listed(extras)}" if extras else ""),
            ranks and f"rank {listed(sorted(frozenset[int]().union(*ranks.values())))}",
            checkpoint.step is not None and f"step {checkpoint.step}",
            listed(optimizer.title for optimizer in checkpoint.optimizers.values()),
            dtypes and f"{dtypes} weights",
        ]
    screen = Screen()
    screen.line(
        (str(result.path), "bold"), *(["   " + ", ".join(str(fact) for fact in facts if fact)] if facts else [])
    )
    return screen


def _verdict(result: Inspection) -> tuple[str, str]:
    """Return the verdict as a sentence, and its style."""
    names = result.resume.libraries if result.resume else ("diffusers", "transformers")
    on = f"on {result.target.libraries.describe(*names)}"
    if sharding := result.resume and result.resume.checkpoint.sharding:
        on = f"under {sharding.engine.value}"
    form = result.resume.checkpoint.form if result.resume else Form.CHECKPOINT
    verb = "load" if form is Form.MODEL else "resume"
    match result.verdict:
        case Verdict.RESUMES:
            return f"It {verb}s {on}.", _GOOD
        case Verdict.RESUMES_IF if any(finding.code in _OF_FILES for finding in result.findings):
            return f'It {verb}s {on} ONLY IF you do what "needs" says below.', _MIXED
        case Verdict.RESUMES_IF:
            return f'The files are sound, but it {verb}s {on} ONLY IF you do what "needs" says below.', _MIXED
        case Verdict.NEEDS_DECISION if form is Form.FILE:
            return "It is a weights file, and not a checkpoint that can be resumed.", _MIXED
        case Verdict.LOST:
            return "It is LOST: no repair can bring this checkpoint back.", _BAD
    if all(finding.is_guess for finding in result.findings if finding.is_error):
        return f"It may {verb} wrongly, with no error, {on}. The files don't tell, so it needs your answer.", _MIXED
    is_silent = all(finding.is_silent for finding in result.findings if finding.is_error)
    problem = f"It would {verb} WRONGLY, with no error, {on}" if is_silent else f"It would FAIL to {verb} {on}"
    outlook = "It can be repaired" if result.verdict is Verdict.REPAIRABLE else "Repair needs a decision from you"
    return f"{problem}. {outlook}.", _BAD


def _files(screen: Screen, *lists: tuple[str, tuple[str, ...]]) -> None:
    """Print each list of file names after its verb, leaving out the empty lists."""
    if sentences := [f"{verb} {listed(names, 8)}." for verb, names in lists if names]:
        screen.line()
        screen.hanging((), " ".join(sentences))


def _close(screen: Screen, result: Inspection, advice: str, *, show_assumptions: bool = True) -> None:
    """End a report with the assumptions and the next step."""
    screen.assumptions(result.assumptions if show_assumptions else ())
    screen.next(advice)
