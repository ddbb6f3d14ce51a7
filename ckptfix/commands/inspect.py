"""Read a folder and check it. Nothing is changed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckptfix.commands.paths import Place, locate_resumed
from ckptfix.core.findings import Finding, Severity, Verdict, verdict_of
from ckptfix.core.target import Resume, Target
from ckptfix.rules import laws
from ckptfix.rules.files import (
    backups_remain,
    backups_uploaded,
    file_misnamed,
    files_misplaced,
    interrupted,
    save_unfinished,
)
from ckptfix.saves import misplaced, run_names, torn
from ckptfix.store import copy, disk, journal, rollback
from ckptfix.trainers import reading, recognition, registry


@dataclass(frozen=True)
class Inspection:
    """The findings for one checkpoint, with what was read from it."""

    path: Path
    target: Target
    findings: tuple[Finding, ...]
    resume: Resume | None = None  # None if a change or copy is unfinished, or if the files are nested or packed.
    # Maps the name that a misnamed file has in `resume` to the name that it has on disk.
    aliases: Mapping[str, str] = field(default_factory=dict)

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
        """Return a copy with the extra findings that apply when the folder holds backups."""
        more = (*backups_remain.given_backups(self.findings), *backups_uploaded.given_backups(self.target))
        return replace(self, findings=(*self.findings, *more))


def inspect(path: Path, target: Target, *, quick: bool = False) -> Inspection:
    return inspect_place(locate_resumed(path), target, quick=quick)


def inspect_place(place: Place, target: Target, *, quick: bool = False, step: int | None = None) -> Inspection:
    """Inspect a folder or a lone file, first checking for interrupted changes and misplaced files."""
    journals = place.journals()
    if copy.is_incomplete(place.folder):
        return Inspection(place.path, target, (interrupted.copy(),))
    if rollback.is_interrupted(journals):
        return Inspection(place.path, target, (interrupted.in_place(),))
    inner = None if place.is_lone else misplaced.nested(place.folder)
    if not place.is_lone and _is_saved_over(save := inner or place.folder):
        return Inspection(place.path, target, (save_unfinished.beside_whole_copy(save),))
    if inner:
        return Inspection(place.path, target, (files_misplaced.nested(place.folder, inner),))
    if not place.is_lone and (archive := misplaced.packed(place.folder)):
        return Inspection(place.path, target, (files_misplaced.packed(archive),))
    files = {name: file.absolute() for name, file in place.files().items()}  # A watched script may change folder.
    inspection = inspect_files(place.path, files, target, quick=quick, is_lone=place.is_lone, step=step)
    if (leftovers := journal.leftovers(place.folder)) and not disk.is_locked_by_another(place.folder):
        size = sum(file.lstat().st_size for home in leftovers if home.is_dir() for file in disk.listing(home).values())
        inspection = replace(inspection, findings=_by_severity(*inspection.findings, interrupted.leftovers(size)))
    return inspection.with_backups() if journals else inspection


def _is_saved_over(folder: Path) -> bool:
    """Return whether a folder such as `last` is an unfinished save, and the hook has kept what it held before."""
    is_numbered = run_names.position(folder) is not None or recognition.has_reused_name(folder)
    return not is_numbered and torn.whole_copy(folder) is not None


def inspect_files(
    path: Path,
    files: Mapping[str, Path],
    target: Target,
    *,
    quick: bool = False,
    is_lone: bool = False,
    step: int | None = None,
    staged: Collection[str] = (),
) -> Inspection:
    """Read these files as one checkpoint and run every rule on it.

    `step` is the step that the user gave, which overrides the one in the folder's name. `staged` names the files that a
    change has just written.
    """
    strays = [] if is_lone else list(misplaced.strays(files))
    aliases = {
        stray.meant: stray.name
        for stray in strays
        if stray.cause is misplaced.Cause.RENAMED and stray.meant not in files
    }
    by_expected_name = {name: file for name, file in files.items() if name not in aliases.values()} | {
        name: files[aliases[name]] for name in aliases
    }
    resume = reading.read(path, by_expected_name, target, reads_values=not quick, is_lone=is_lone)
    if step is not None:
        resume = replace(resume, checkpoint=replace(resume.checkpoint, step=step))
    if staged:
        resume = replace(resume, checkpoint=replace(resume.checkpoint, staged=frozenset(staged)))
    damaged = {file.name for file in resume.checkpoint.files.values() if file.damage}
    naming_findings = list(file_misnamed.of(strays, files, damaged))
    # A file that is only packed, say, is not lost, and nothing may be built in its place.
    expected_elsewhere = {stray.meant for stray in strays} - by_expected_name.keys()
    are_weights_elsewhere = not resume.checkpoint.weights and expected_elsewhere
    rule_findings = (
        []
        if are_weights_elsewhere
        else [finding for finding in laws.check(resume, registry.all_rules()) if finding.file not in expected_elsewhere]
    )
    return Inspection(path, target, _by_severity(*naming_findings, *rule_findings), resume, aliases)


def _by_severity(*findings: Finding) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: list(Severity).index(finding.severity)))
