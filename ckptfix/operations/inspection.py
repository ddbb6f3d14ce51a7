"""Read a folder and check it. Nothing is changed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ckptfix import layouts, rules
from ckptfix.findings import Finding, Verdict, verdict_of
from ckptfix.operations.paths import Place, locate
from ckptfix.rules import backups_remain, backups_uploaded, interrupted
from ckptfix.store import copy, rollback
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
        quick = () if self.resume.reads_values else ("Nothing is wrong with the values, which --quick doesn't read.",)
        return (*self.resume.loader.assumptions, *quick)

    def with_backups(self) -> "Inspection":
        more = (*backups_remain.given_backups(self.findings), *backups_uploaded.given_backups(self.target))
        return replace(self, findings=(*self.findings, *more))


def inspect(path: Path, target: Target, *, quick: bool = False) -> Inspection:
    return inspect_place(locate(path), target, quick=quick)


def inspect_place(place: Place, target: Target, *, quick: bool = False, step: int | None = None) -> Inspection:
    journals = place.journals()
    if copy.is_incomplete(place.folder):
        return Inspection(place.path, target, (interrupted.copy(),))
    if rollback.is_interrupted(journals):
        return Inspection(place.path, target, (interrupted.in_place(),))
    files = {name: file.absolute() for name, file in place.files().items()}  # A watched script may change folder.
    inspection = inspect_files(place.path, files, target, quick=quick, is_lone=place.is_lone, step=step)
    return inspection.with_backups() if journals else inspection


def inspect_files(
    path: Path,
    files: Mapping[str, Path],
    target: Target,
    *,
    quick: bool = False,
    is_lone: bool = False,
    step: int | None = None,
) -> Inspection:
    """`step` is the user's word for it, in place of the folder's name."""
    resume = layouts.read(path, files, target, reads_values=not quick, is_lone=is_lone)
    if step is not None:
        resume = replace(resume, checkpoint=replace(resume.checkpoint, step=step))
    return Inspection(path, target, rules.check_all(resume), resume)
