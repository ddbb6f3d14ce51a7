"""The public Python API. `ckptfix` exports each of these, and docs/python.md describes them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict

from ckptfix import targets
from ckptfix.commands import inspect as inspection
from ckptfix.commands import paths
from ckptfix.commands import repair as repairing
from ckptfix.commands.runs import run_changes, survey
from ckptfix.core import findings
from ckptfix.core.errors import CkptfixError
from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.core.target import Precision, Target
from ckptfix.live.verify import verification

if TYPE_CHECKING:
    from typing_extensions import Unpack

Verdict = Literal["resumes", "resumes-if", "repairable", "needs-decision", "lost"]


class TargetOptions(TypedDict, total=False):
    """What will load the checkpoint, as the command line's options of the same names say."""

    base: str | os.PathLike[str]
    base_revision: str
    base_variant: str
    mixed_precision: Literal["no", "fp16", "bf16"]
    layout: str
    python: str | os.PathLike[str]
    lora_alpha: float
    command: str | Sequence[str]


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Literal["error", "warning", "info"]
    message: str
    file: str | None
    fix: str | None
    safety: Literal["exact", "rebuilt", "lossy"] | None
    found: str | None
    wanted: str | None
    needs: str | None


@dataclass(frozen=True)
class Report:
    path: Path
    verdict: Verdict
    findings: tuple[Finding, ...]
    assumptions: tuple[str, ...]
    fixed: tuple[Finding, ...] = ()  # By `repair`, or in a dry run, to be fixed.
    checkpoints: tuple["Report", ...] = ()  # Of a run folder, oldest first: those that have a verdict.

    @property
    def resumes(self) -> bool:
        return findings.Verdict(self.verdict).resumes


@dataclass(frozen=True)
class Verification:
    path: Path
    verdict: Literal["proved", "failed", "unverified"]
    findings: tuple[Finding, ...]
    assumptions: tuple[str, ...]
    proved: tuple[str, ...]
    not_proved: tuple[str, ...]
    device: str | None
    obstacle: str | None


def inspect(path: str | os.PathLike[str], *, quick: bool = False, **target: "Unpack[TargetOptions]") -> Report:
    """Say whether a checkpoint resumes, and why not. For a run folder, whether its `latest` does."""
    with _troubles(path):
        path = paths.below_project(Path(path))
        if paths.is_run(Path(path), target.get("layout")):
            return _of_run(survey.survey(Path(path), _target(target), quick=quick))
        return _report(inspection.inspect(Path(path), _target(target), quick=quick))


def repair(
    path: str | os.PathLike[str],
    *,
    lossy: bool = False,
    allow: Iterable[str] = (),
    dry_run: bool = False,
    output: str | os.PathLike[str] | None = None,
    **target: "Unpack[TargetOptions]",
) -> Report:
    """Fix a checkpoint, keeping the originals. The report is of the result, or of the folder if nothing was written."""
    codes, destination = [allow] if isinstance(allow, str) else list(allow), Path(output) if output else None
    with _troubles(path):
        path = paths.below_project(Path(path))
        if destination is None and paths.is_run(Path(path), target.get("layout")):
            run_repair = run_changes.repair_run(Path(path), _target(target), lossy=lossy, allow=codes, dry_run=dry_run)
            return _of_run(run_repair.survey)
        change = repairing.repair(
            Path(path), _target(target), lossy=lossy, allow=codes, dry_run=dry_run, output=destination
        )
    return _report(change.after or change.before, change.selection.fixes)


def verify(
    path: str | os.PathLike[str], *, device: str | None = None, **target: "Unpack[TargetOptions]"
) -> Verification:
    """Load a checkpoint for real, compare it with its files, and take one training step."""
    with _troubles(path):
        resolved_target = _target(target)
        precision = Precision(target.get("mixed_precision") or Precision.FP16)
        result = verification.verify(Path(path), resolved_target, device=device, precision=precision)
    proof, inspected = result.proof, result.inspection
    proof_fields = tuple(proof.proved), tuple(proof.not_proved), proof.device, proof.obstacle
    return Verification(
        inspected.path, result.outcome.value, _findings(result.findings), inspected.assumptions, *proof_fields
    )


def _target(options: TargetOptions) -> Target:
    command = options.get("command") or ()
    path_options = {key: os.fspath(value) for key, value in options.items() if isinstance(value, os.PathLike)}
    words = [command] if isinstance(command, str) else [str(word) for word in command]
    return targets.resolve(targets.TargetOptions(**{**options, **path_options, "command": words}))


def _report(result: inspection.Inspection, fixed: Iterable[findings.Finding] = ()) -> Report:
    return Report(result.path, result.verdict.value, _findings(result.findings), result.assumptions, _findings(fixed))


def _of_run(run: survey.Survey) -> Report:
    rows = tuple(_report(row.inspection) for row in run.rows if row.inspection and row.verdict)
    assumptions = next((row.assumptions for row in reversed(rows) if row.resumes), ())
    return Report(run.path, run.verdict.value, _findings(run.findings), assumptions, checkpoints=rows)


def _findings(found: Iterable[findings.Finding]) -> tuple[Finding, ...]:
    return tuple(
        Finding(
            finding.code,
            finding.severity.value,
            finding.message,
            finding.file,
            finding.fix.description if finding.fix else None,
            finding.fix.safety.value if finding.fix else None,
            finding.found,
            finding.wanted,
            finding.needs,
        )
        for finding in found
    )


@contextmanager
def _troubles(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (DamagedFileError, UnknownFormatError) as error:  # Met while copying or computing, after the headers.
        raise CkptfixError(f"a file in {path} {error}") from error
