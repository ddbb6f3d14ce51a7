"""The reports of upload, download and an inspection on the Hub, as text and as JSON keys."""

import shlex
from typing import Any

from ckptfix.cli import json_report, text_report
from ckptfix.cli.advice import Call, next_step, resume_step, typed
from ckptfix.cli.screen import Screen
from ckptfix.commands.download import Download, RemoteInspection
from ckptfix.commands.upload import Upload
from ckptfix.core import wording
from ckptfix.core.checkpoint import Form
from ckptfix.core.findings import Verdict
from ckptfix.core.wording import count, listed
from ckptfix.hub.address import Address
from ckptfix.hub.lookup import Found
from ckptfix.hub.publishing import Publication

_GOOD, _BAD = "bold green", "bold red"


def upload(result: Upload, call: Call, again: str, dry_run: bool, *, is_judged_above: bool) -> None:
    """Print the report of an upload. `again` is the command that would upload the checkpoint for real."""
    screen, inspection, published = Screen(), result.inspection, result.publication
    if is_judged_above:
        screen.line()
    elif inspection:
        text_report.judgement(inspection)
        screen.line()
    if published:
        _print_publication(screen, result, published, dry_run)
        advice = (
            again
            if dry_run
            else shlex.join(["ckptfix", "download", str(published.address.label), *published.address.into("out")])
        )
    elif result.trouble:
        screen.hanging((), "The upload failed. Your own files, and any repair, are untouched by it.", _BAD)
        text_report.trouble(result.trouble)
        advice = again
    else:
        can_force = inspection and inspection.resume and not result.verification
        why = "only a pass lets it go up" if result.verification else "it does not resume"
        hint = " --force uploads it as it is." if can_force else ""
        screen.hanging((), f"Not uploaded: {why}.{hint}", _BAD)
        advice = next_step(inspection, call) if inspection and not inspection.verdict.resumes else _remedy(result)
    screen.next(advice or call.line("verify"))


def _remedy(result: Upload) -> str:
    return (
        next((finding.needs for finding in result.verification.findings if finding.needs), "")
        if result.verification
        else ""
    )


def _print_publication(screen: Screen, result: Upload, published: Publication, dry_run: bool) -> None:
    plan = published.plan
    kind = f"{'new, ' if published.is_new_repo else ''}{'private' if published.is_private else 'PUBLIC'} repo"
    how = ", on a new branch" if published.is_new_branch else ""
    if published.is_pr and plan:
        how += ", as a pull request"
    where = f"{published.address.label} (a {kind}{how})"
    files = f"{count(len(plan.writes), 'file')}, {wording.size(sum(file.size for file in plan.writes.values()))},"
    if not plan:
        screen.hanging((), f"Nothing to upload: {where} has these files already.", _GOOD)
    elif dry_run:
        screen.hanging((), f"Dry run: nothing was sent. Would upload {files} to {where}.", _GOOD)
    else:
        screen.hanging((), f"Uploaded {files} to {where}. The Hub's hashes match.", _GOOD)
    rows = [
        ("to send" if dry_run else "sent", listed(plan.writes, 8)),
        ("unchanged", plan.unchanged and plan and count(len(plan.unchanged), "file")),
        ("to delete" if dry_run else "deleted", plan.deletions and f"{listed(plan.deletions, 8)}, as stale"),
        ("left out", listed(result.left_out, 5)),
        ("paths cut", result.scrubbed and f"in the Hub's copy of {listed(result.scrubbed, 5)}"),
        ("page", published.url),
    ]
    for label, text in rows:
        if text:
            screen.hanging([(f" {label:<11}", "dim")], str(text))


def upload_keys(result: Upload, address: Address, dry_run: bool) -> dict[str, Any]:
    """Return the `hub` object of an upload's JSON report."""
    published = result.publication
    plan = published.plan if published else None
    return _address_keys(published.address if published else address, published.commit if published else None) | {
        "uploaded": bool(published) and not dry_run,
        "url": published and published.url,
        "private": published and published.is_private,
        "new_repo": published and published.is_new_repo,
        "sent": list(plan.writes) if plan else [],
        "unchanged": [] if plan is None else list(plan.unchanged),
        "deleted": list(plan.deletions) if plan else [],
        "card": None if plan is None else plan.card,
        "left_out": result.left_out,
        "scrubbed": result.scrubbed,
    }


def download(result: Download, call: Call, again: str | None) -> None:
    """Print the report of a download. `again` is given for a dry run, and is the command that would download."""
    screen, found, inspection = Screen(), result.found, result.inspection
    what = f"{found.address.label} ({count(len(found.files), 'file')}, {wording.size(_size(found))})"
    if result.was_there:
        screen.hanging((), f"Nothing to download: {result.path} is {what} already.", _GOOD)
    elif again:
        screen.hanging((), f"Dry run: nothing was written. Would download {what} to {result.path}.", _GOOD)
    else:
        screen.hanging((), f"Downloaded {what} to {result.path}. The hashes match.", _GOOD)
    screen.line()
    if inspection:
        resume = inspection.resume
        is_ready = inspection.verdict.resumes and not any(
            finding.needs or finding.fix for finding in inspection.findings
        )
        advice = None
        if is_ready and resume and resume.checkpoint.form is Form.CHECKPOINT:
            advice = resume_step(inspection)
            if resume.loader.counts_steps:
                advice += f" --output_dir {shlex.quote(typed(result.path.parent))}"
        text_report.inspection(inspection, call, advice)
    elif again:
        screen.line(("Next: ", "bold"), again)
    else:
        screen.hanging((), f"It was not inspected: {result.unjudged}", "yellow")
        screen.next("resume your training from it, under `ckptfix run`")


def download_json(result: Download, dry_run: bool) -> None:
    keys = _found_keys(result.found) | {"downloaded": not (dry_run or result.was_there)}
    json_report.judged(result.path, result.inspection, hub=keys, dry_run=dry_run)


def inspection(result: RemoteInspection, call: Call, as_json: bool) -> None:
    """Print the report of an inspection on the Hub."""
    found = result.found
    if as_json:
        json_report.judged(
            result.inspection.path, result.inspection, hub=_found_keys(found) | {"fetched": result.fetched}
        )
        return
    text_report.aside(f"Read {wording.size(result.fetched)} of {wording.size(_size(found))}: only headers, as --quick.")
    advice = None if result.inspection.verdict is Verdict.LOST else call.line("download", *found.address.into("out"))
    text_report.inspection(result.inspection, call, advice)


def _size(found: Found) -> int:
    return sum(entry.size for entry in found.files.values())


def _found_keys(found: Found) -> dict[str, Any]:
    return _address_keys(found.address, found.commit) | {"files": list(found.files), "bytes": _size(found)}


def _address_keys(address: Address, commit: str | None) -> dict[str, Any]:
    return {"repo": address.repo, "revision": address.revision or "main", "path": address.path, "commit": commit}
