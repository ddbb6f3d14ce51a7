"""The reports that people read: what it is, the verdict, the findings, and what to type next."""

import shlex
from dataclasses import replace
from pathlib import Path

from ckptfix import wording
from ckptfix.cli.advice import Call, next_step, typed
from ckptfix.cli.screen import Screen
from ckptfix.findings import Safety, Verdict
from ckptfix.operations.backups import Clean, Undo
from ckptfix.operations.inspection import Inspection
from ckptfix.operations.repair import Repair
from ckptfix.operations.verification import Outcome, Verification
from ckptfix.target import Precision
from ckptfix.wording import count, listed

_GOOD, _MIXED, _BAD = "bold green", "bold yellow", "bold red"


def inspection(result: Inspection, call: Call) -> None:
    screen = _titled(result)
    screen.hanging((), *_verdict(result))
    screen.findings(result.findings)
    _close(screen, result, next_step(result, call))


def repair(result: Repair, call: Call, dry_run: bool) -> None:
    before, after = result.before, result.after
    screen = _titled(after or before)
    if result.has_settled:
        screen.line("An interrupted change was taken back first.")
    if result.blockers:
        screen.hanging((), f"Not repaired, and nothing was changed. {_verdict(before)[0]}", _BAD)
        screen.findings(before.findings)
        _close(screen, before, next_step(before, call if before.resume else replace(call, output=None)))
    elif after is None:
        is_idle = not result.fixes
        screen.hanging(
            (),
            f"{'Nothing to repair.' if is_idle else 'Dry run: nothing was changed.'} {_verdict(before)[0]}",
            _verdict(before)[1],
        )
        screen.findings(before.findings)
        _files(screen, ("Would write", result.written), ("Would set aside", result.removed))
        is_lossy = any(finding.fix and finding.fix.safety is Safety.LOSSY for finding in result.fixes)
        _close(screen, before, next_step(before, call) if is_idle else call.line("repair", *["--lossy"] * is_lossy))
    else:
        verdict, style = _verdict(after)
        screen.hanging((), f"{'Repaired' if result.fixes else 'Copied, with nothing to repair'}. {verdict}", style)
        screen.findings(after.findings, fixed=result.fixes)
        _files(screen, ("Wrote", result.written), ("Left out" if call.output else "Set aside", result.removed))
        if call.output is None:
            screen.line("The originals are kept. To restore them: ", shlex.join(["ckptfix", "undo", typed(after.path)]))
        _close(screen, after, next_step(after, Call(after.path, call.target)), show_assumptions=False)


def verification(result: Verification, call: Call) -> None:
    checked, proof = result.inspection, result.proof
    screen = _titled(checked)
    if result.outcome is Outcome.PROVED:
        names = {p: "fp32" if p is Precision.NO else p.value for p in Precision}
        load, step = (names[precision or Precision.NO] for precision in (proof.load_precision, proof.step_precision))
        screen.hanging((), f"PROVED on {proof.device}: it loads in {load} and trains a step in {step}.", _GOOD)
    elif result.outcome is Outcome.FAILED:
        screen.hanging(
            (), f"FAILED{f' on {proof.device}' if proof.device else ''}: it would not resume correctly.", _BAD
        )
    else:
        screen.hanging((), f"NOT VERIFIED: {proof.obstacle}", _MIXED)
    screen.findings(result.findings)
    obstacles = [f"the rest: {proof.obstacle}"] if proof.obstacle and result.outcome is Outcome.FAILED else []
    rows = [(" proved      ", "green", text) for text in proof.proved]
    rows += [(" not proved  ", "yellow", text) for text in [*proof.not_proved, *obstacles]]
    if rows:
        screen.line()
    for label, style, text in rows:
        screen.hanging([(label, style)], text)
    has_advice = not checked.verdict.resumes or any(finding.needs for finding in checked.findings)
    if has_advice or checked.target.base is None:
        _close(screen, checked, next_step(checked, call))
    elif result.outcome is Outcome.PROVED:
        folder = checked.path.absolute()
        _close(screen, checked, f"train with --resume_from_checkpoint {shlex.quote(folder.name)}")


def undo(result: Undo, dry_run: bool, output: Path | None) -> None:
    screen = Screen()
    if not result.repairs:
        screen.line(f"{result.path} has no repairs to undo.")
    else:
        screen.line(
            f"{result.path}: {'would undo' if dry_run else 'undid'} {count(result.repairs, 'repair')}",
            f" in {output}." if output else ".",
        )
        verbs = ("Would restore", "Would remove") if dry_run else ("Restored", "Removed")
        _files(screen, (verbs[0], result.restored), (verbs[1], result.removed))


def clean(result: Clean, dry_run: bool) -> None:
    verb = "would delete" if dry_run else "deleted"
    deleted = f": {verb} the backups of {count(result.repairs, 'repair')} ({wording.size(result.size)})."
    Screen().line(f"{result.path}{deleted if result.repairs or result.size else ' has no backups.'}")


def trouble(message: str) -> None:
    Screen(stderr=True).line(("Error: ", _BAD), message)


def _titled(result: Inspection) -> Screen:
    facts = []
    if checkpoint := result.resume and result.resume.checkpoint:
        ranks = checkpoint.adapter.ranks if checkpoint.adapter else {}
        encoders = {1: " with text encoder", 2: " with text encoders"}.get(len(ranks) - 1, "")
        facts = [
            checkpoint.kind + encoders,
            ranks and f"rank {listed(sorted(frozenset[int]().union(*ranks.values())))}",
            checkpoint.step is not None and f"step {checkpoint.step}",
            listed(optimizer.kind.value for optimizer in checkpoint.optimizers.values()),
            checkpoint.weights and f"{listed(tensor.dtype for tensor in checkpoint.tensors.values())} weights",
        ]
    screen = Screen()
    screen.line(
        (str(result.path), "bold"), *(["   " + ", ".join(str(fact) for fact in facts if fact)] if facts else [])
    )
    return screen


def _verdict(result: Inspection) -> tuple[str, str]:
    on = f"on {result.target.libraries.describe('diffusers', 'transformers')}"
    match result.verdict:
        case Verdict.RESUMES:
            return f"It resumes {on}.", _GOOD
        case Verdict.RESUMES_IF:
            return f"The files are sound, but it resumes {on} ONLY IF it gets what it needs below.", _MIXED
        case Verdict.LOST:
            return "It is LOST: no repair can bring this checkpoint back.", _BAD
    is_silent = all(finding.is_silent for finding in result.findings if finding.is_error)
    problem = f"It would resume WRONGLY, with no error, {on}" if is_silent else f"It would FAIL to resume {on}"
    outlook = "It can be repaired" if result.verdict is Verdict.REPAIRABLE else "Repair needs a decision from you"
    return f"{problem}. {outlook}.", _BAD


def _files(screen: Screen, *lists: tuple[str, tuple[str, ...]]) -> None:
    if told := [f"{verb} {listed(names, 8)}." for verb, names in lists if names]:
        screen.line()
        screen.hanging((), " ".join(told))


def _close(screen: Screen, result: Inspection, advice: str, *, show_assumptions: bool = True) -> None:
    if show_assumptions and result.assumptions:
        screen.line()
        for index, assumption in enumerate(result.assumptions):
            screen.hanging([("Assumed: " if index == 0 else " " * 9, "dim")], assumption, "dim")
    screen.line()
    screen.line(("Next: ", "bold"), advice)
