"""Run a command's work, print its report, and exit with its code."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from ckptfix import targets
from ckptfix.cli import after_trouble, exit_codes, json_report, progress_bar, text_report, verify_report
from ckptfix.cli.advice import Call, next_step
from ckptfix.cli.exit_codes import DOES_NOT_RESUME, DONE, EXIT_CODES, STOPPED, TROUBLE
from ckptfix.cli.screen import Screen
from ckptfix.commands import paths
from ckptfix.commands.inspect import Inspection
from ckptfix.commands.verify import Verification
from ckptfix.core.errors import CkptfixError
from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError
from ckptfix.core.findings import Verdict
from ckptfix.core.label import Label
from ckptfix.core.proof import Proof
from ckptfix.core.target import Precision
from ckptfix.hub.address import is_address
from ckptfix.targets import TargetOptions, secrets, shell

if TYPE_CHECKING:
    from ckptfix.commands.apply_fixes import Change

__all__ = ["DOES_NOT_RESUME", "DONE", "EXIT_CODES", "TROUBLE"]  # The commands import these from here.


def change(
    operation: Callable[..., Change],
    words: Sequence[str],
    path: Path,
    as_json: bool,
    dry_run: bool,
    output: Path | None,
    stated: Mapping[str, Any],
    follow_up: Callable[[Path, TargetOptions], Verification] | None = None,
) -> None:
    """Run a command that changes a checkpoint, report the result, and exit.

    `words` are the command and its own options, `stated` holds the target options, and `follow_up` verifies the result.
    """
    target = TargetOptions(**stated)
    with reporting_errors(path, as_json):
        result = operation(path, targets.resolve(target), dry_run=dry_run, output=output)
    follow_up = None if result.selection.blockers else follow_up
    if not as_json:
        text_report.change(result, Call(path, target, output), words, dry_run, is_last=follow_up is None)
    with reporting_errors(path, as_json):
        verify_result = follow_up(result.result or path, target) if follow_up else None
    if as_json:
        json_report.change(result, dry_run, output, verify_result)
    elif verify_result:
        click.echo()
        verify_report.verification(verify_result, Call(verify_result.inspection.path, target))
    sys.exit(exit_codes.of_verification(verify_result) if verify_result else exit_codes.of_change(result, output))


def verified(path: Path, target: TargetOptions, device: str | None) -> Verification:
    """Verify a checkpoint, and return the result with the command's secrets masked."""
    precision = Precision(target.mixed_precision or Precision.FP16)
    from ckptfix.live.verify import verification

    with redirect_stdout(sys.stderr):  # Some optimizers print.
        result = verification.verify(path, targets.resolve(target), device=device, precision=precision)
    return replace(result, proof=_without_secrets(result.proof, shell.read(target.command).words))


def _without_secrets(proof: Proof, words: Sequence[str]) -> Proof:
    """Return the proof with secrets masked.

    A proof quotes the exceptions that it met, and those may repeat the command's flags or a request's headers.
    """
    findings = [replace(finding, message=secrets.redacted(finding.message, words)) for finding in proof.findings]
    return replace(proof, findings=findings, obstacle=proof.obstacle and secrets.redacted(proof.obstacle, words))


@contextmanager
def reporting_errors(path: Path, as_json: bool, report: Callable[[str], None] | None = None) -> Iterator[None]:
    """Show progress during the block, and turn an expected error or Ctrl-C into a message and an exit code.

    `report` prints the message in its own way, for a command that has done part of its work.
    """
    code = TROUBLE
    cause: BaseException | None = None
    try:
        with progress_bar.shown():
            yield
    except CkptfixError as error:
        message, cause = str(error), error
    except OSError as error:
        message, cause = f"{error.filename or path}: {error.strerror or error}", error
    except (DamagedFileError, UnknownFormatError) as error:  # These arise in copying or computing, after the headers.
        message = f"a file in {path} {error}"
    except (MemoryError, RecursionError):
        message = f"a file in {path} claims more data, or deeper nesting, than can be held in memory"
    except KeyboardInterrupt as error:
        message, code, cause = "stopped by Ctrl-C", STOPPED, error
    else:
        return
    if code == TROUBLE and is_address(path) and not isinstance(path, Label):
        message = "only inspect reads from the Hub; fetch the checkpoint with `ckptfix download` first"
    if not os.path.lexists(path):  # If PATH was forgotten, the quoted training command is in its place.
        message = secrets.redacted(message)
    if report:
        report(message)
    else:
        if as_json:
            json_report.trouble(path, message)
        text_report.trouble(message)
        Screen(stderr=True).next(after_trouble.advice(path, cause))
    sys.exit(code)


def inspection_code(result: Inspection, strict: bool) -> int:
    return exit_codes.of_inspection(result, strict)


def is_run(path: Path, as_json: bool, layout: str | None) -> bool:
    with reporting_errors(path, as_json):
        return paths.is_run(path, layout)


def inspect_run(path: Path, target: TargetOptions, as_json: bool, quick: bool, strict: bool) -> NoReturn:
    """Report on every checkpoint of a run, and exit."""
    from ckptfix.cli import run_report
    from ckptfix.commands.runs import survey

    with reporting_errors(path, as_json):
        resolved = targets.resolve(target)
        result = survey.survey(path, resolved, quick=quick)
    if as_json:
        json_report.survey(result)
    else:
        run_report.survey(result, Call(path, target))
    sys.exit(exit_codes.of_findings(result.all_findings, resolved, strict=strict))


def repair_run(
    call: Call, words: Sequence[str], as_json: bool, *, lossy: bool, allow: Sequence[str], dry_run: bool
) -> NoReturn:
    """Repair a run's folder of checkpoints, report the result, and exit."""
    from ckptfix.cli import run_report
    from ckptfix.commands.runs import run_changes

    with reporting_errors(call.path, as_json):
        resolved = targets.resolve(call.target)
        result = run_changes.repair_run(call.path, resolved, lossy=lossy, allow=allow, dry_run=dry_run)
    if as_json:
        json_report.survey(result.survey, repaired=result.repaired, set_aside=result.set_aside, dry_run=dry_run)
    else:
        run_report.repair(result, call, words, dry_run)
    sys.exit(exit_codes.of_findings(result.conditions, resolved) if result.resumes else DOES_NOT_RESUME)


def latest(run: Path, target: TargetOptions) -> NoReturn:
    """Print the newest checkpoint of `run` that resumes, and exit.

    A script that is given an empty path trains from the start, so every failure prints a path that doesn't exist.
    """
    answer: Path | None = nowhere(run)
    try:
        from ckptfix.commands import latest as newest

        with reporting_errors(run, as_json=False):
            resolved = targets.resolve(target)
            found = newest.find(run, resolved)
        for row in found.skipped:
            reasons = [finding.message for finding in newest.obstacles(row, resolved) or newest.torn_files(row)]
            text_report.aside(f"Skipped {row.path}: {(reasons or ['it is still being written'])[0]}")
        for doubt in found.doubts:
            advice = "" if resolved.command else " To see whether that matters, add -- COMMAND."
            text_report.aside(f"In {found.path}, {doubt.message}.{advice}")
        if refused := found.refused:
            is_job = refused.inspection and refused.inspection.resume and refused.inspection.resume.loader.picked
            reason = "its trainer picks the save by itself" if is_job else "an older one would lose training"
            text_report.aside(f"{refused.path} would not resume correctly, and {reason}.")
            screen = Screen(stderr=True)
            screen.findings(newest.obstacles(refused, resolved))
            verb = "repair" if refused.verdict is Verdict.REPAIRABLE else "inspect"
            call = Call(refused.path, target)
            screen.next(next_step(refused.inspection, call) if is_job and refused.inspection else call.line(verb))
        elif found.skipped and not found.path:
            Screen(stderr=True).next(Call(run, target).line("inspect"))
        if found.path or found.is_none_yet:
            answer = found.path
    finally:
        if answer:
            print_path(answer)
    sys.exit(DONE if found.path or found.is_none_yet else DOES_NOT_RESUME)


def nowhere(run: Path) -> Path:
    """Return a path that makes a script fail, also one that keeps only its last part."""
    return run / "no-checkpoint-resumes" / "checkpoint-none"


def print_path(path: Path) -> None:
    """Write the name's own bytes, which a shell hands on unchanged whatever the encoding of stdout is."""
    click.echo(os.fsencode(path))


class LatestCommand(click.Command):
    """The `latest` command, which prints a path that doesn't exist after a mistake in its own arguments too."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            if args[:1] == [""]:  # A variable was not set, and the current folder is not what was meant.
                raise click.UsageError("RUN is empty", ctx)
            return super().parse_args(ctx, args)
        except click.UsageError:
            print_path(nowhere(Path()))
            raise
