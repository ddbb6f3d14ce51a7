"""The commands and their exit codes."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import click

from ckptfix import __version__, targets
from ckptfix.cli import json_report, options, text_report
from ckptfix.cli.advice import Call
from ckptfix.errors import CkptfixError
from ckptfix.findings import Severity
from ckptfix.formats.errors import DamagedFileError, UnknownFormatError
from ckptfix.operations import backups, inspection, renaming, verification
from ckptfix.operations import rebuild as rebuilding
from ckptfix.operations import repair as repairing
from ckptfix.operations import upcast as upcasting
from ckptfix.operations.changing import Change
from ckptfix.operations.verification import Outcome, Verification
from ckptfix.target import Precision
from ckptfix.targets import TargetOptions

DONE, DOES_NOT_RESUME, TROUBLE, UNVERIFIED = 0, 1, 2, 3
_EXIT_CODES = {Outcome.PROVED: DONE, Outcome.FAILED: DOES_NOT_RESUME, Outcome.UNVERIFIED: UNVERIFIED}


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="ckptfix")
def main() -> None:
    """Inspect, repair and verify training checkpoints that won't resume.

    \b
      ckptfix inspect out/checkpoint-500
      ckptfix repair out/checkpoint-500 -- accelerate launch train_dreambooth_lora.py ...
      ckptfix verify out/checkpoint-500 --base MODEL

    Exit codes: 0 resumes, or done; 1 does not resume correctly; 2 wrong call or I/O trouble; 3 could not be verified.
    """


@main.command()
@options.report
@click.option("--quick", is_flag=True, help="Read only headers: no CRCs, and no checks of the numbers.")
@click.option("--strict", is_flag=True, help="Exit 1 on warnings too.")
@options.target
def inspect(path: Path, as_json: bool, quick: bool, strict: bool, **stated: Any) -> None:
    """Say whether a checkpoint resumes, and why not. It changes nothing."""
    target = TargetOptions(**stated)
    with _troubles(path, as_json):
        result = inspection.inspect(path, targets.resolve(target), quick=quick)
    if as_json:
        json_report.inspection(result)
    else:
        text_report.inspection(result, Call(result.path, target))
    has_warnings = any(finding.severity is Severity.WARNING for finding in result.findings)
    sys.exit(DONE if result.verdict.resumes and not (strict and has_warnings) else DOES_NOT_RESUME)


@main.command()
@options.report
@click.option("--lossy", is_flag=True, help="Also apply fixes that drop or alter stored state.")
@click.option("--allow", multiple=True, metavar="CODE", help="Apply the lossy fix for this finding. Repeatable.")
@click.option("--verify", "then_verify", is_flag=True, help="Then verify the result, and exit as verify does.")
@options.device
@options.dry_run
@options.output
@options.target
def repair(
    path: Path,
    as_json: bool,
    lossy: bool,
    allow: tuple[str, ...],
    then_verify: bool,
    device: str | None,
    dry_run: bool,
    output: Path | None,
    **stated: Any,
) -> None:
    """Fix a checkpoint in place, keeping the originals. If an error would remain, nothing changes."""
    if (then_verify and dry_run) or (device and not then_verify):
        raise click.UsageError(
            "--verify needs a real repair, not --dry-run" if then_verify else "--device is for --verify"
        )
    words = ["repair", *["--lossy"] * lossy, *(word for code in allow for word in ("--allow", code))]
    follow_up = partial(_verified, device=device) if then_verify else None
    _change(
        partial(repairing.repair, lossy=lossy, allow=allow), words, path, as_json, dry_run, output, stated, follow_up
    )


@main.command("rename-keys")
@options.report
@click.option("--to", type=click.Choice(list(renaming.SPELLINGS)), help="The spelling to give a LoRA's keys.")
@click.option(
    "--map",
    "maps",
    multiple=True,
    metavar="OLD=NEW",
    help="Replace text in each key; ^OLD only at its start. Repeatable.",
)
@options.dry_run
@options.output
@options.target
def rename_keys(
    path: Path, as_json: bool, to: str | None, maps: tuple[str, ...], dry_run: bool, output: Path | None, **stated: Any
) -> None:
    """Respell the keys. With no option, take out a leaked module., _orig_mod. or .default."""
    words = ["rename-keys", *(["--to", to] if to else []), *(word for text in maps for word in ("--map", text))]
    _change(partial(renaming.rename_keys, to=to, maps=maps), words, path, as_json, dry_run, output, stated)


@main.command()
@options.report
@click.option(
    "--lossy", is_flag=True, help="Reset an optimizer whose moments have underflowed, which can't be widened."
)
@options.dry_run
@options.output
@options.target
def upcast(path: Path, as_json: bool, lossy: bool, dry_run: bool, output: Path | None, **stated: Any) -> None:
    """Widen trained weights and optimizer state to fp32."""
    words = ["upcast", *["--lossy"] * lossy]
    _change(partial(upcasting.upcast, lossy=lossy), words, path, as_json, dry_run, output, stated)


@main.command()
@options.report
@click.option("--step", type=click.IntRange(0, 2**53), metavar="N", help="The step that the weights were saved at.")
@options.dry_run
@options.output
@options.target
def rebuild(path: Path, as_json: bool, step: int | None, dry_run: bool, output: Path | None, **stated: Any) -> None:
    """Create a checkpoint's missing files. A lone LoRA file becomes a folder, checkpoint-N, beside it."""
    words = ["rebuild", *([] if step is None else ["--step", str(step)])]
    _change(partial(rebuilding.rebuild, step=step), words, path, as_json, dry_run, output, stated)


@main.command()
@options.report
@options.device
@options.target
def verify(path: Path, as_json: bool, device: str | None, **stated: Any) -> None:
    """Load a checkpoint for real, compare it with its files, and take one training step.

    With a training command, that is run up to its first step. Otherwise the step is fp16, unless --mixed-precision
    says otherwise, on the model of --base or on stand-ins. The folder is never changed.
    """
    target = TargetOptions(**stated)
    with _troubles(path, as_json):
        result = _verified(path, target, device)
    if as_json:
        json_report.verification(result)
    else:
        text_report.verification(result, Call(result.inspection.path, target))
    sys.exit(_EXIT_CODES[result.outcome])


@main.command()
@options.report
@options.dry_run
@options.output
def undo(path: Path, as_json: bool, dry_run: bool, output: Path | None) -> None:
    """Take back every repair, restoring the original files to the byte."""
    with _troubles(path, as_json):
        result = backups.undo(path, dry_run=dry_run, output=output)
    (json_report if as_json else text_report).undo(result, dry_run, output)


@main.command()
@options.report
@options.dry_run
def clean(path: Path, as_json: bool, dry_run: bool) -> None:
    """Delete the backups that repairs made. They can't be undone after that."""
    with _troubles(path, as_json):
        result = backups.clean(path, dry_run=dry_run)
    (json_report if as_json else text_report).clean(result, dry_run)


def _change(
    operation: Callable[..., Change],
    words: Sequence[str],
    path: Path,
    as_json: bool,
    dry_run: bool,
    output: Path | None,
    stated: Mapping[str, Any],
    follow_up: Callable[[Path, TargetOptions], Verification] | None = None,
) -> None:
    target = TargetOptions(**stated)
    with _troubles(path, as_json):
        result = operation(path, targets.resolve(target), dry_run=dry_run, output=output)
    follow_up = None if result.selection.blockers else follow_up
    if not as_json:
        text_report.change(result, Call(path, target, output), words, dry_run, is_last=follow_up is None)
    with _troubles(path, as_json):
        proof = follow_up(result.result or path, target) if follow_up else None
    if as_json:
        json_report.change(result, dry_run, output, proof)
    elif proof:
        click.echo()
        text_report.verification(proof, Call(proof.inspection.path, target))
    sys.exit(_EXIT_CODES[proof.outcome] if proof else DOES_NOT_RESUME if result.selection.blockers else DONE)


def _verified(path: Path, target: TargetOptions, device: str | None) -> Verification:
    precision = Precision(target.mixed_precision or Precision.FP16)
    with redirect_stdout(sys.stderr):  # Some optimizers print.
        return verification.verify(path, targets.resolve(target), device=device, precision=precision)


@contextmanager
def _troubles(path: Path, as_json: bool) -> Iterator[None]:
    try:
        yield
    except CkptfixError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename or path}: {error.strerror or error}"
    except (DamagedFileError, UnknownFormatError) as error:  # Met while copying or computing, after the headers.
        message = f"a file in {path} {error}"
    except (MemoryError, RecursionError):
        message = f"a file in {path} claims more data, or deeper nesting, than can be held in memory"
    else:
        return
    if as_json:
        json_report.trouble(path, message)
    text_report.trouble(message)
    sys.exit(TROUBLE)
