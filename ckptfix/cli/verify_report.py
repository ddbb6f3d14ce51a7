"""The report of `ckptfix verify`: the outcome, what was proved and what was not, and what to type next."""

from __future__ import annotations

from ckptfix.cli.advice import Call, next_step, pasteable, resume_step, typed
from ckptfix.cli.text_report import _BAD, _GOOD, _MIXED, _close, _titled
from ckptfix.commands.verify import Outcome, Verification
from ckptfix.core import wording
from ckptfix.core.findings import Safety, Verdict
from ckptfix.core.proof import Strength
from ckptfix.core.target import Precision
from ckptfix.targets.command import without_secrets

_NOT_MENDED = "strength-not-restored"  # The hook would only stop for this.
_STAND_IN = "bold cyan"
_PRECISIONS: dict[Precision | None, str] = {Precision.NO: "fp32", Precision.FP16: "fp16", Precision.BF16: "bf16"}
_STRENGTHS = {
    Strength.STAND_IN: "with stand-ins",
    Strength.MODEL: "with the real model",
    Strength.SCRIPT: "by your script",
}


def _headline(result: Verification) -> tuple[str, str]:
    """Return the first line and its style. It names every part of the run that was guessed."""
    proof = result.proof
    where = f" on {proof.device}" if proof.device else ""
    where += f", {_STRENGTHS[proof.strength]}" if proof.strength else ""
    if result.outcome is Outcome.UNVERIFIED:
        return f"NOT VERIFIED: {proof.obstacle}", _MIXED
    if result.outcome is Outcome.FAILED:
        if any(finding.is_error for finding in result.findings):
            return f"FAILED{where}: it would not resume correctly.", _BAD
        return 'FAILED: your command would not resume it correctly, unless you do what "needs" says below.', _BAD
    load, step = (
        _PRECISIONS.get(precision, "its own precision") for precision in (proof.load_precision, proof.step_precision)
    )
    has_precision = proof.load_precision or proof.step_precision
    claim = f"loads in {load} and trains a step in {step}." if has_precision else "loads and trains a step."
    if "the step" in proof.guessed:
        claim = f"loads in {load}." if has_precision else "loads."
    if is_conditional := any(finding.is_condition for finding in result.findings):
        claim += ' Your own run will resume ONLY IF you do what "needs" says below.'
    if proof.strength is Strength.STAND_IN:
        others = [subject for subject in proof.guessed if subject != "the model"]
        rest = f" Also not proved: {wording.listed(others, len(others))}." if others else ""
        return f"STAND-INS ONLY, your model was not run. On {proof.device or 'them'}, it {claim}{rest}", _STAND_IN
    if not proof.guessed:
        return f"PROVED{where}: it {claim}", _MIXED if is_conditional else _GOOD
    guessed = wording.listed(proof.guessed, len(proof.guessed))
    return f"PROVED IN PART (not proved: {guessed}){where}: it {claim}", _MIXED


def verification(result: Verification, call: Call, *, is_last: bool = True) -> None:
    """Print the report of a verification. Without `is_last`, the assumptions and the next step are left out."""
    inspection, proof = result.inspection, result.proof
    screen = _titled(inspection)
    screen.hanging((), *_headline(result))
    screen.findings(result.findings)
    obstacles = [f"the rest: {proof.obstacle}"] if proof.obstacle and result.outcome is Outcome.FAILED else []
    rows = [(" proved      ", "green", text) for text in proof.proved]
    rows += [(" not proved  ", "yellow", text) for text in [*proof.not_proved, *obstacles]]
    if proof.peak_memory:
        precision = f"{_PRECISIONS[proof.step_precision]}, " if proof.step_precision else ""
        rows += [(" ran with    ", "dim", f"{precision}a peak of {wording.size(proof.peak_memory)} of memory")]
    if rows:
        screen.line()
    for label, style, text in rows:
        screen.hanging([(label, style)], text)
    if not is_last:
        return
    advice, repair = _advice(result, call), _repair(result, call)
    if advice and repair and advice != repair:
        screen.line()
        screen.line(("To fix what ckptfix can: ", "bold"), repair)
    is_asking = result.outcome is Outcome.UNVERIFIED and proof.is_asking
    shows_assumptions = is_asking or proof.strength is not Strength.SCRIPT
    _close(screen, inspection, advice or repair or _last_resort(result, call), show_assumptions=shows_assumptions)


def _last_resort(result: Verification, call: Call) -> str:
    """Return what to type after a verification that has not passed, if no finding says."""
    if not call.target.command:
        return f"{pasteable(['ckptfix', 'verify', typed(result.inspection.path)])} -- YOUR TRAINING COMMAND"
    resume = result.inspection.resume
    is_beyond_hook = any(failure.code == _NOT_MENDED for failure in result.proof.failures)
    if result.outcome is Outcome.FAILED and (is_beyond_hook or (resume and resume.loader.behavior.loads_itself)):
        return f"correct the script or its flags, and then run {call.line('verify')}"
    if result.outcome is Outcome.FAILED:
        hooked = pasteable(["ckptfix", "run", "--", *without_secrets(call.target.command)])
        return f"correct the script, or resume under `{hooked}`, which mends what it can"
    return f"remove that obstacle, and then run {call.line('verify')}"


def _advice(result: Verification, call: Call) -> str | None:
    """Return the most pressing thing to do after this verification, if there is any besides a repair."""
    inspection, proof = result.inspection, result.proof
    if result.outcome is Outcome.UNVERIFIED and proof.is_asking:
        return f"{pasteable(['ckptfix', 'verify', typed(inspection.path)])} -- YOUR TRAINING COMMAND"
    if not inspection.verdict.resumes or any(finding.needs for finding in inspection.findings):
        return next_step(inspection, call)
    if needs := [finding.needs for finding in proof.findings if finding.needs]:
        return needs[0]
    return resume_step(inspection) if result.outcome is Outcome.PROVED else None


def _repair(result: Verification, call: Call) -> str | None:
    """Return the command that fixes what was found, if there is one. Only an error is worth a lossy fix."""
    if result.inspection.verdict is Verdict.LOST:
        return None
    fixes = [(finding.fix.safety, finding.is_error) for finding in result.findings if finding.fix]
    if (Safety.LOSSY, True) in fixes:
        return call.line("repair", "--lossy")
    return call.line("repair") if any(safety is not Safety.LOSSY for safety, _ in fixes) else None
