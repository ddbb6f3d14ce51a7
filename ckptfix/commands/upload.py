"""Judge a checkpoint, and publish it if it resumes. The local folder is only read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ckptfix.commands import paths
from ckptfix.commands.inspect import Inspection, inspect_place
from ckptfix.commands.paths import Place, locate
from ckptfix.commands.verify import Outcome, Verification
from ckptfix.core.checkpoint import Form
from ckptfix.core.errors import CkptfixError, UnsupportedError
from ckptfix.core.target import Resume, Target
from ckptfix.core.wording import listed
from ckptfix.hub import card, outgoing, publishing
from ckptfix.hub.address import Address, is_hidden, is_plain
from ckptfix.hub.client import Repo, Tell
from ckptfix.hub.failures import HubError
from ckptfix.hub.publishing import Publication, Request
from ckptfix.saves import run_names
from ckptfix.saves.folder import step_in_name
from ckptfix.store import activity, disk, fingerprints
from ckptfix.trainers import run_folder


@dataclass(frozen=True)
class Options:
    address: Address
    is_public: bool = False
    as_pr: bool = False
    force: bool = False
    dry_run: bool = False


@dataclass(frozen=True)
class Upload:
    """The result of `upload`: how the checkpoint was judged, and what was published."""

    path: Path
    inspection: Inspection | None  # None if it can't be judged, which only --force lets through.
    verification: Verification | None = None
    publication: Publication | None = None  # None if the checkpoint was refused, or if `trouble` is set.
    trouble: str | None = None  # The message of an error from the Hub.
    left_out: tuple[str, ...] = ()
    scrubbed: tuple[str, ...] = ()


def upload(
    path: Path,
    target: Target,
    options: Options,
    tell: Tell,
    verify: Callable[[Path], Verification] | None = None,
    repairs: Sequence[str] = (),
) -> Upload:
    """Inspect or verify a checkpoint, and publish it on the Hub if it passes.

    `repairs` are the codes of fixes that left no journal, because they were made in a copy.
    """
    if paths.is_run(path, target.layout):
        names = listed(reversed(run_folder.read(path).checkpoints), conjunction="or")
        raise CkptfixError(f"{path} is a folder of checkpoints; name one of them: {names}")
    place = locate(path)
    with disk.locked(place.folder, shared=True), TemporaryDirectory(prefix="ckptfix-") as scratch:
        stamps = _stamps(place)
        verification = verify(path) if verify else None
        inspection = verification.inspection if verification else _inspect_for_upload(place, target, options.force)
        result = Upload(place.path, inspection, verification)
        if verification and verification.outcome is not Outcome.PROVED:
            return result
        # A folder whose change was interrupted lacks files that only its backups have, so --force can't upload it.
        if inspection and not (inspection.verdict.resumes or (options.force and inspection.resume)):
            return result
        resume = inspection.resume if inspection else None
        is_complete = resume is not None and (
            bool(resume.checkpoint.random_states) or resume.checkpoint.form is not Form.CHECKPOINT
        )
        if not (is_complete or place.is_lone) and activity.is_being_written(place.folder):
            raise CkptfixError(f"{place.path} is still being written; wait for the save to end")

        def check_files() -> None:
            if _stamps(place) != stamps:
                raise CkptfixError(f"{place.path} changed after it was inspected, so nothing was committed")

        sound_files = [name for name, file in resume.checkpoint.files.items() if not file.damage] if resume else []
        to_upload = outgoing.select(place.folder, place.files(), sound_files, Path(scratch))
        if not place.is_lone:
            to_upload = outgoing.with_record(to_upload, place.folder, place.files())
        facts = card.Facts(
            resume,
            inspection.verdict if inspection else None,
            verification.findings if verification else inspection.findings if inspection else (),
            [*_recorded_repairs(place), *repairs],
            verification.proof if verification else None,
        )
        address, files = _destination(options.address, place, resume), to_upload.files
        if place.is_lone:
            files = {(address.path or "").rpartition("/")[2]: content for content in files.values()}
        request = Request(address, files, facts, place.is_lone, options.is_public, options.as_pr)
        result = replace(result, left_out=to_upload.left_out, scrubbed=to_upload.scrubbed)
        try:
            published = publishing.publish(Repo(address.repo, tell), request, check_files, dry_run=options.dry_run)
        except HubError as error:
            return replace(result, trouble=str(error))
    return replace(result, publication=published)


def _inspect_for_upload(place: Place, target: Target, force: bool) -> Inspection | None:
    """Inspect the checkpoint. With `force`, return None instead of raising if it can't be judged."""
    try:
        return inspect_place(place, target)
    except UnsupportedError as error:
        if not force:
            raise UnsupportedError(f"{error}. To upload it unjudged, give --force") from error
        return None


def _stamps(place: Place) -> dict[str, tuple[int, int]]:
    """Return the size and modification time of each file that may be uploaded.

    Other files are left out, since a log beside the weights may well grow during the upload.
    """
    files = place.files().items()
    return disk.stamps({name: path.resolve() for name, path in files if outgoing.may_go(name) and path.exists()})


def _destination(address: Address, place: Place, resume: Resume | None) -> Address:
    """Return the address in the repo to upload to.

    A saved model goes to the top of the repo by default, where `from_pretrained` looks.
    """
    name = place.path.name if place.path.name not in ("", "..") else place.path.resolve().name
    if place.is_lone:
        is_named = bool(address.path and address.path.endswith(place.path.suffix))
        return address if is_named else address.at(address.child(name))
    is_model = resume is not None and resume.checkpoint.form is Form.MODEL
    step = step_in_name(place.path) if resume and resume.loader.counts_steps else None
    if is_model:
        return address.at(address.path or "")
    if not address.path or run_names.number(Path(address.path)) is None:  # The path is the parent folder.
        address = address.at(address.child(name if step is None else f"checkpoint-{step}"))
    elif step is not None and step_in_name(Path(address.path)) != step:
        raise CkptfixError(f"{place.path} is of step {step}, and a script would take another from {address.path}")
    if address.path and (not is_plain(address.path) or is_hidden(address.path)):
        raise CkptfixError(f"{name} is no name for a folder in a repo; give another as --path-in-repo")
    return address


def _recorded_repairs(place: Place) -> list[str]:
    """Return the codes of the fixes in the journals, or none if a file is no longer as the journals last left it."""
    journals = place.journals()
    after = {entry.name: entry.after for record in journals for entry in record.entries}
    for name, fingerprint in after.items():
        if not fingerprints.matches(place.folder / name, fingerprint, {}):
            return []
    return [str(reason) for record in journals for reason in record.reasons]
