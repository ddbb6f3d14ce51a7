"""The commands that use the Hub, and their exit codes."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import click

from ckptfix import targets
from ckptfix.cli import dispatch, exit_codes, hub_report, json_report, options, text_report, verify_report
from ckptfix.cli.advice import Call, typed
from ckptfix.cli.dispatch import DOES_NOT_RESUME, DONE, EXIT_CODES, TROUBLE, reporting_errors
from ckptfix.commands import download as downloading
from ckptfix.commands import upload as uploading
from ckptfix.commands.apply_fixes import Change
from ckptfix.commands.upload import Upload
from ckptfix.commands.verify import Verification
from ckptfix.core.label import Label
from ckptfix.hub import address as addresses
from ckptfix.targets import TargetOptions

_THE_HUB = Label("hf:")  # A report shows this as its path if the address can't be parsed.


@dataclass(frozen=True)
class Push:
    """The options for an upload, as the user typed them."""

    repo: str
    public: bool
    revision: str | None
    create_pr: bool
    path_in_repo: str | None

    @classmethod
    def take(cls, repo: str, stated: dict[str, Any]) -> "Push":
        """Remove the upload options from `stated`, and return them."""
        return cls(repo, *map(stated.pop, ("public", "revision", "create_pr", "path_in_repo")))

    @property
    def flags(self) -> list[str]:
        """Return the options as words of a command line."""
        return [
            *(["--public"] if self.public else []),
            *(["--revision", self.revision] if self.revision else []),
            *(["--create-pr"] if self.create_pr else []),
            *(["--path-in-repo", self.path_in_repo] if self.path_in_repo else []),
        ]

    def parsed(self) -> uploading.Options:
        address = addresses.parse(self.repo, self.revision, self.path_in_repo)
        return uploading.Options(address, self.public, self.create_pr)


@click.command()
@options.report
@click.argument("repo")
@click.option("--verify", "verifies", is_flag=True, help="Verify it first, and upload only after a pass.")
@options.device
@click.option("--force", is_flag=True, help="Upload it even if it would not resume, or can't be judged.")
@options.publishing
@options.dry_run
@options.target
def upload(
    path: Path, repo: str, as_json: bool, verifies: bool, device: str | None, force: bool, dry_run: bool, **stated: Any
) -> None:
    """Put a checkpoint that resumes in checkpoint-N/ of REPO, USER/NAME on the Hub, in one commit.

    A new repo is private. The token is that of `hf auth login`, or HF_TOKEN.
    """
    if (verifies and force) or (device and not verifies):
        raise click.UsageError("--force and --verify contradict each other" if verifies else "--device is for --verify")
    push = Push.take(repo, stated)
    call = Call(path, TargetOptions(**stated))
    with reporting_errors(path, as_json):
        upload_options = replace(push.parsed(), force=force, dry_run=dry_run)
        verify = _verifier(call, device, as_json) if verifies else None
        result = uploading.upload(path, targets.resolve(call.target), upload_options, text_report.aside, verify)
    if as_json:
        keys = hub_report.upload_keys(result, upload_options.address, dry_run)
        json_report.upload(
            result.path, result.inspection, result.verification, hub=keys, dry_run=dry_run, **_report_error(result)
        )
    else:
        upload_command = call.line(
            "upload", repo, *push.flags, *(["--force"] if force else []), *_verify_flags(verifies, device)
        )
        hub_report.upload(result, replace(call, path=result.path), upload_command, dry_run, is_judged_above=verifies)
    _exit_after_upload(result)


@click.command()
@click.argument("repo")
@click.argument("folder", metavar="DIR", type=options.PATH)
@options.as_json
@click.option("--checkpoint", metavar="N", help="Its step or its name. The default is the newest.")
@click.option("--revision", metavar="R", help="The branch, tag, commit or refs/pr/N to take it from.")
@click.option("--path-in-repo", metavar="FOLDER", help="The folder of the repo to look in, or . for its top.")
@options.dry_run
@options.target
def download(
    repo: str,
    folder: Path,
    as_json: bool,
    checkpoint: str | None,
    revision: str | None,
    path_in_repo: str | None,
    dry_run: bool,
    **stated: Any,
) -> None:
    """Fetch the newest checkpoint of REPO to DIR/checkpoint-N, check its hashes, and inspect it.

    REPO is USER/NAME on the Hub, or hf://USER/NAME/checkpoint-500.
    """
    target = TargetOptions(**stated)
    with reporting_errors(folder, as_json):
        address = addresses.parse(repo, revision, path_in_repo)
        result = downloading.download(
            address, folder, targets.resolve(target), text_report.aside, wanted=checkpoint, dry_run=dry_run
        )
    if as_json:
        hub_report.download_json(result, dry_run)
    else:
        source = result.found.address
        download_command = Call(source.label, target).line("download", *source.into(typed(folder))) if dry_run else None
        hub_report.download(result, Call(result.path, target), download_command)
    sys.exit(dispatch.inspection_code(result.inspection, strict=False) if result.inspection else DONE)


def inspect(path: Path, target: TargetOptions, as_json: bool, strict: bool) -> NoReturn:
    """Inspect a checkpoint on the Hub, report the result, and exit."""
    with reporting_errors(_THE_HUB, as_json):
        address = addresses.parse(path.as_posix())
    with reporting_errors(address.label, as_json):
        result = downloading.inspect(address, targets.resolve(target), text_report.aside)
    hub_report.inspection(result, Call(result.inspection.path, target), as_json)
    sys.exit(dispatch.inspection_code(result.inspection, strict))


def push_of(stated: dict[str, Any], dry_run: bool) -> Push | None:
    """Remove repair's options for the Hub from `stated` and return them, or None without --push-to-hub."""
    repo = stated.pop("push_to_hub")
    push = Push.take(repo or "", stated)
    if repo is None and push.flags:
        raise click.UsageError(f"{push.flags[0]} is for --push-to-hub")
    if repo is not None and dry_run:
        raise click.UsageError("--push-to-hub needs a real repair, not --dry-run")
    return None if repo is None else push


def repair(
    operation: Callable[..., Change],
    words: Sequence[str],
    call: Call,
    push: Push,
    as_json: bool,
    verifies: bool,
    device: str | None,
) -> NoReturn:
    """Repair a checkpoint, upload it, and exit. The repair is finished and reported whatever becomes of the upload."""
    with reporting_errors(call.path, as_json):
        upload_options, target = push.parsed(), targets.resolve(call.target)
        change = operation(call.path, target, dry_run=False, output=call.output)
    if not as_json:
        text_report.change(change, call, words, False, is_last=bool(change.selection.blockers))
    if change.selection.blockers:
        if as_json:
            json_report.change(change, False, call.output, hub=None)
        sys.exit(DOES_NOT_RESUME)

    repaired = Call(change.result or call.path, call.target)
    upload_command = repaired.line("upload", push.repo, *push.flags, *_verify_flags(verifies, device))

    def report(result: Upload) -> None:
        if as_json:
            keys = hub_report.upload_keys(result, upload_options.address, dry_run=False)
            json_report.change(change, False, call.output, result.verification, hub=keys, **_report_error(result))
        else:
            hub_report.upload(result, repaired, upload_command, dry_run=False, is_judged_above=True)

    with reporting_errors(repaired.path, as_json, lambda message: report(Upload(repaired.path, None, trouble=message))):
        if verifies and not as_json:
            click.echo()
        verify = _verifier(repaired, device, as_json) if verifies else None
        fixed = [finding.code for finding in change.selection.fixes]
        result = uploading.upload(repaired.path, target, upload_options, text_report.aside, verify, fixed)
    report(result)
    _exit_after_upload(result)


def _verifier(call: Call, device: str | None, as_json: bool) -> Callable[[Path], Verification]:
    def verify(path: Path) -> Verification:
        result = dispatch.verified(path, call.target, device)
        if not as_json:
            verify_report.verification(result, call, is_last=False)
        return result

    return verify


def _verify_flags(verifies: bool, device: str | None) -> list[str]:
    return [*(["--verify"] if verifies else []), *(["--device", device] if device else [])]


def _report_error(result: Upload) -> dict[str, Any]:
    """Print the upload's error, if any, on stderr, and return it as a field for the JSON report."""
    if result.trouble:
        text_report.trouble(result.trouble)
    return {"error": result.trouble} if result.trouble else {}


def _exit_after_upload(result: Upload) -> NoReturn:
    if result.trouble:
        sys.exit(TROUBLE)
    refusal = (result.verification and EXIT_CODES[result.verification.outcome]) or DOES_NOT_RESUME
    if not result.publication:
        sys.exit(refusal)
    # `--force` publishes a checkpoint that has errors. A command that would resume wrongly still exits 1.
    is_judged = result.inspection is not None and result.inspection.verdict.resumes
    sys.exit(exit_codes.of_inspection(result.inspection) if result.inspection and is_judged else DONE)
