"""The exit codes. Exit 0 means go ahead: a training command that was given would resume correctly as it is."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ckptfix.commands.inspect import Inspection
from ckptfix.commands.verify import Outcome, Verification
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Target
from ckptfix.rules.run import resumes_elsewhere

if TYPE_CHECKING:
    from ckptfix.commands.apply_fixes import Change

DONE, DOES_NOT_RESUME, TROUBLE, UNVERIFIED = 0, 1, 2, 3
STOPPED = 130  # A shell reports Ctrl-C with this code.
EXIT_CODES = {Outcome.PROVED: DONE, Outcome.FAILED: DOES_NOT_RESUME, Outcome.UNVERIFIED: UNVERIFIED}


def of_findings(findings: Iterable[Finding], target: Target, *, strict: bool = False) -> int:
    """Return the exit code for these findings.

    An error always exits 1. So does a condition if there is a command, since that command doesn't meet it. With
    `strict`, so does a warning.
    """
    for finding in findings:
        is_unmet = finding.is_condition and target.command is not None
        if finding.is_error or is_unmet or (strict and finding.severity is Severity.WARNING):
            return DOES_NOT_RESUME
    return DONE


def of_inspection(result: Inspection, strict: bool = False) -> int:
    return of_findings(result.findings, result.target, strict=strict)


def of_change(result: Change, output: Path | None = None) -> int:
    """Return the exit code for a change.

    Without a training command it is enough that the change was made. With one, the result must resume under it.
    """
    before, selection = result.before, result.selection
    if selection.blockers:
        return DOES_NOT_RESUME
    if before.target.command is None:
        return DONE
    if result.result:
        return of_inspection(result.after) if result.after else DONE
    findings = list(before.findings)  # This is a dry run, or there was nothing to do.
    if output and before.resume:
        moved = replace(before.resume, checkpoint=replace(before.resume.checkpoint, path=output))
        findings = [finding for finding in findings if finding.code != resumes_elsewhere.CODE]
        findings += resumes_elsewhere.check(moved)
    if selection.fixes:
        fixed = {finding.code for finding in selection.fixes}
        findings = [finding for finding in findings if finding.is_condition and finding.code not in fixed]
    return of_findings(findings, before.target)


def of_verification(result: Verification) -> int:
    """Return the exit code for a verification.

    A proof that holds only once a condition is met doesn't clear the command as it was typed.
    """
    if result.outcome is Outcome.PROVED:
        return of_findings(result.findings, result.inspection.target)
    return EXIT_CODES[result.outcome]
