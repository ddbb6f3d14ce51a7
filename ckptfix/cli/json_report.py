"""Print `--json` reports, each as one object on stdout.

Keys may be added; none is removed or changed while `schema` stays the same.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckptfix.commands import exactness
from ckptfix.commands.inspect import Inspection
from ckptfix.commands.verify import Verification
from ckptfix.core.checkpoint import Form
from ckptfix.core.findings import Finding
from ckptfix.targets import secrets

if TYPE_CHECKING:
    from ckptfix.commands.apply_fixes import Change
    from ckptfix.commands.runs.survey import Survey
    from ckptfix.commands.undo import Clean, Undo

SCHEMA = 1


def inspection(result: Inspection) -> None:
    more = {}
    if result.resume and result.resume.checkpoint.form is Form.FILE:
        from ckptfix.cli import lone_lora  # Only a lone file needs the tables of other tools' names.

        more = lone_lora.as_json(result.resume)
    _print(result.path, **_inspection(result), **more)


def judged(path: Path, result: Inspection | None, **more: Any) -> None:
    """Print the report of an inspection, which may be missing, with more fields."""
    _print(path, **(_inspection(result) if result else {"libraries": None, "checkpoint": None}), **more)


def other(path: Path, findings: Iterable[Finding], items: Iterable[object] = (), **more: Any) -> None:
    """Print the report of a command that doesn't judge a resume.

    `items` has, for each finding, the things that it stands for.
    """
    rows = _findings(findings)
    for row, finding_items in zip(rows, items, strict=False):
        row["items"] = finding_items
    _print(path, findings=rows, **more)


def upload(path: Path, result: Inspection | None, proof: Verification | None, **more: Any) -> None:
    judged(path, result, verification=proof and _verification(proof), **more)


def change(result: Change, dry_run: bool, output: Path | None, proof: Verification | None = None, **more: Any) -> None:
    selection = result.selection
    report = _inspection(result.after or result.before)
    if result.result and not result.after:
        report |= {"verdict": None, "assumptions": [], "findings": [], "checkpoint": None}
    change_findings = [
        finding
        for finding in (*selection.blockers, *selection.fixes)
        if result.result or finding not in result.before.findings
    ]
    report["findings"] = (
        _findings(change_findings, fixed=bool(result.result)) + report["findings"] + _findings(selection.notes)
    )
    changes = {"written": result.written, "removed": result.removed, "unmapped": selection.unmapped}
    report["verification"] = proof and _verification(proof)
    _print(result.before.path, **report, **changes, dry_run=dry_run, output=output and str(output), **more)


def survey(result: Survey, **more: Any) -> None:
    good = result.newest_good
    rows = [
        {
            "path": str(row.path),
            "step": row.step,
            "verdict": row.verdict and row.verdict.value,
            "findings": _findings(row.findings),
            "weight_norm": _finite(row.weight_norm),
            "loss_scale": _finite(row.loss_scale),
            "being_written": row.is_being_written,
            "error": row.trouble,
        }
        for row in result.rows
    ]
    _print(
        result.path,
        verdict=result.verdict.value,
        assumptions=good.inspection.assumptions if good and good.inspection else [],
        findings=_findings(result.findings),
        checkpoints=rows,
        latest=str(result.picks[0]) if len(result.picks) == 1 else None,
        newest_good=good and str(good.path),
        **more,
    )


def _finite(number: float | None) -> float | None:
    """Return the number, or None in place of NaN and infinity, which JSON lacks."""
    return number if number is not None and math.isfinite(number) else None


def verification(result: Verification) -> None:
    _print(result.inspection.path, **_verification(result))


def _verification(result: Verification) -> dict[str, Any]:
    proof = result.proof
    return _inspection(result.inspection) | {
        "verdict": result.outcome.value,
        "findings": _findings(result.findings),
        "strength": proof.strength and proof.strength.value,
        "device": proof.device,
        "load_precision": proof.load_precision and proof.load_precision.value,
        "step_precision": proof.step_precision and proof.step_precision.value,
        "peak_memory": proof.peak_memory,
        "proved": proof.proved,
        "not_proved": proof.not_proved,
        "guessed": proof.guessed,
        "obstacle": proof.obstacle,
    }


def undo(result: Undo, dry_run: bool, output: Path | None) -> None:
    changes = {"repairs": result.repairs, "restored": result.restored, "removed": result.removed}
    _print(result.path, **changes, dry_run=dry_run, output=output and str(output))


def clean(result: Clean, dry_run: bool) -> None:
    _print(result.path, repairs=result.repairs, bytes=result.size, dry_run=dry_run)


def trouble(path: Path, message: str) -> None:
    """Print the report of an error.

    A path that doesn't exist has its secrets masked: if PATH was forgotten, the quoted training command is in its
    place.
    """
    shown = str(path) if os.path.lexists(path) else secrets.redacted(str(path))
    _print(shown, error=message)


def _print(path: Path | str, **fields: Any) -> None:
    always = {"schema": SCHEMA, "path": str(path), "verdict": None, "assumptions": [], "findings": []}
    click.echo(secrets.without_tokens(json.dumps(always | fields, indent=2)))


def _inspection(result: Inspection) -> dict[str, Any]:
    checkpoint = result.resume and result.resume.checkpoint
    return {
        "verdict": result.verdict.value,
        "assumptions": result.assumptions,
        "findings": _findings(result.findings),
        "libraries": result.target.libraries.versions,
        "checkpoint": checkpoint
        and {
            "kind": checkpoint.kind,
            "step": checkpoint.step,
            "ranks": checkpoint.adapter and {name: sorted(ranks) for name, ranks in checkpoint.adapter.ranks.items()},
            "optimizers": [
                {"file": file, "kind": saved.kind.value, "order": saved.certainty.value, "evidence": saved.evidence}
                for file, saved in checkpoint.optimizers.items()
            ],
            "data": _data(result),
        },
    }


def _data(result: Inspection) -> dict[str, Any] | None:
    found = exactness.of(result.resume) if result.resume else None
    if found is None:
        return None
    place = found.place
    return {
        "exact": found.is_exact and result.verdict.resumes,
        "next_batch": place and (1 if place.is_over else place.taken + 1),
        "batches": (place and place.batches) or None,
        "reasons": found.reasons,
    }


def _findings(findings: Iterable[Finding], fixed: bool = False) -> list[dict[str, Any]]:
    return [
        {
            "code": finding.code,
            "severity": finding.severity.value,
            "message": finding.message,
            "file": finding.file,
            "fix": finding.fix and {"safety": finding.fix.safety.value, "description": finding.fix.description},
            "found": finding.found,
            "wanted": finding.wanted,
            "needs": None if fixed else finding.needs,
            "fixed": fixed,
            "command": None if fixed else finding.command,
        }
        for finding in findings
    ]
