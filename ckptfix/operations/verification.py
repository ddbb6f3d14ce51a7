"""Inspect, then load the checkpoint for real and take a step. The folder is only read."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from ckptfix.findings import Finding
from ckptfix.layouts import diffusers_scripts as stock
from ckptfix.operations.inspection import Inspection, inspect
from ckptfix.proof import Proof, UnverifiableError
from ckptfix.target import Precision, Resume, Target
from ckptfix.targets import libraries

# The oldest releases that have everything that `live` calls.
_OLDEST = {"torch": (2, 3), "diffusers": (0, 30), "peft": (0, 9), "accelerate": (0, 25), "transformers": (4, 36)}


class Outcome(Enum):
    PROVED = "proved"
    FAILED = "failed"
    UNVERIFIED = "unverified"


@dataclass(frozen=True)
class Verification:
    inspection: Inspection
    proof: Proof

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (*self.proof.failures, *self.inspection.findings)

    @property
    def outcome(self) -> Outcome:
        # One step can't show that the alpha or the schedule is not the run's, so those conditions count as they are.
        if any(finding.is_error or (finding.is_condition and finding.is_silent) for finding in self.findings):
            return Outcome.FAILED
        return Outcome.UNVERIFIED if self.proof.obstacle else Outcome.PROVED


def verify(
    path: Path, target: Target, *, device: str | None = None, precision: Precision = Precision.FP16
) -> Verification:
    inspection = inspect(path, target)
    if inspection.resume is None or any(f.is_error and not f.is_silent for f in inspection.findings):
        # It is known to crash, and a pickle that asks for code must never reach torch.
        return Verification(inspection, Proof(not_proved=["it was not loaded, since the errors above would stop that"]))
    try:
        _require_environment(inspection.resume)
        from ckptfix.live.prove import prove
    except UnverifiableError as error:
        return Verification(inspection, Proof(obstacle=str(error)))
    except (ImportError, RuntimeError) as error:  # diffusers imports lazily, and wraps what goes wrong then.
        cause = str(error).strip().rpartition("\n")[2]
        return Verification(inspection, Proof(obstacle=f"the training libraries can't be imported: {cause}"))
    return Verification(inspection, prove(inspection.resume, device, precision))


def can_build(resume: Resume) -> bool:
    return resume.loader.script.family in (stock.SD, stock.SDXL) and resume.loader.casts_trained


def _require_environment(resume: Resume) -> None:
    if not can_build(resume):
        raise UnverifiableError("it can build only SD and SDXL LoRA runs, as today's scripts load them")
    if resume.target.base is None:
        raise UnverifiableError("it needs the base model: add --base with a folder or a Hub id")
    installed = libraries.read()
    if installed != resume.target.libraries:
        raise UnverifiableError(
            "--python has other library versions than these; install ckptfix there, and verify there"
        )
    for library, oldest in _OLDEST.items():
        if library not in installed.versions or not installed.at_least(library, *oldest):
            found = installed.versions.get(library, "none")
            raise UnverifiableError(f"it needs {library} {'.'.join(map(str, oldest))} or later, and found {found}")
