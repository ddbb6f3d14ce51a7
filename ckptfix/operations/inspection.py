"""Read a folder and check it. Nothing is changed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ckptfix import layouts, rules
from ckptfix.findings import Finding, Verdict, verdict_of
from ckptfix.operations.paths import checkpoint_folder
from ckptfix.rules import backups_uploaded, interrupted
from ckptfix.store import copy, disk, journal, rollback
from ckptfix.target import Resume, Target


@dataclass(frozen=True)
class Inspection:
    path: Path
    target: Target
    findings: tuple[Finding, ...]
    resume: Resume | None = None  # None while the folder is between two states.

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings)

    @property
    def assumptions(self) -> tuple[str, ...]:
        if self.resume is None:
            return ()
        quick = () if self.resume.reads_values else ("The values are sound: --quick reads only headers.",)
        return (*self.resume.loader.assumptions, *quick)

    def with_backups(self) -> "Inspection":
        return replace(self, findings=(*self.findings, *backups_uploaded.given_backups(self.target)))


def inspect(path: Path, target: Target, *, quick: bool = False) -> Inspection:
    folder = checkpoint_folder(path)
    if copy.is_incomplete(folder):
        return Inspection(folder, target, (interrupted.copy(),))
    if rollback.is_interrupted(folder):
        return Inspection(folder, target, (interrupted.in_place(),))
    inspection = inspect_files(folder, disk.listing(folder), target, quick=quick)
    return inspection.with_backups() if journal.homes(folder) else inspection


def inspect_files(folder: Path, files: Mapping[str, Path], target: Target, *, quick: bool = False) -> Inspection:
    resume = layouts.read(folder, files, target, reads_values=not quick)
    return Inspection(folder, target, rules.check_all(resume), resume)
