"""The commands and their exit codes. What `inspect` doesn't need is imported only by the command that does."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from ckptfix import __version__, targets
from ckptfix.cli import (
    completion,
    dispatch,
    examples,
    exit_codes,
    json_report,
    lazy,
    options,
    text_report,
    verify_report,
)
from ckptfix.cli.advice import Call
from ckptfix.cli.dispatch import reporting_errors
from ckptfix.commands import inspect as inspection
from ckptfix.commands import paths
from ckptfix.hub.address import is_address
from ckptfix.models.lora.keys import SPELLINGS
from ckptfix.targets import TargetOptions

# These commands are defined in other modules of `cli/`, which are imported on demand.
_ELSEWHERE = {
    "completion": "completion.completion",
    "consolidate": "consolidate.consolidate",
    "diff": "diff.diff",
    "download": "hub_commands.download",
    "explain": "explain.explain",
    "export": "export.export",
    "run": "run.run",
    "set": "set_command.set_run",
    "upload": "hub_commands.upload",
}


@click.group(
    cls=examples.Commands,
    commands=lazy.Commands(_ELSEWHERE, examples.described),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="ckptfix")
def main() -> None:
    """Inspect, repair and verify training checkpoints that won't resume.

    \b
      ckptfix inspect out/checkpoint-500
      ckptfix repair out/checkpoint-500 -- accelerate launch train_dreambooth_lora.py ...
      ckptfix verify out/checkpoint-500 --base MODEL
      ckptfix explain "Attempting to unscale FP16 gradients"

    Exit codes: 0 resumes, or done; 1 does not resume correctly; 2 wrong call or I/O trouble; 3 could not be verified.
    """


@main.command()
@options.report
@click.option("--quick", is_flag=True, help="Read only headers: no CRCs, and no checks of the numbers.")
@click.option("--strict", is_flag=True, help="Exit 1 on warnings too.")
@options.target
def inspect(path: Path, as_json: bool, quick: bool, strict: bool, **stated: Any) -> None:
    """Say whether a checkpoint resumes, and why not. For a folder of checkpoints, show a row for each.

    PATH may be on the Hub, as hf://USER/NAME/checkpoint-500. Only its headers are fetched.
    """
    target = TargetOptions(**stated)
    if is_address(path):
        from ckptfix.cli import hub_commands

        hub_commands.inspect(path, target, as_json, strict)
    path = paths.below_project(path)
    if dispatch.is_run(path, as_json, target.layout):
        dispatch.inspect_run(path, target, as_json, quick, strict)
    with reporting_errors(path, as_json):
        result = inspection.inspect(path, targets.resolve(target), quick=quick)
    if as_json:
        json_report.inspection(result)
    else:
        text_report.inspection(result, Call(result.path, target))
    sys.exit(dispatch.inspection_code(result, strict))


@main.command()
@options.report
@click.option("--lossy", is_flag=True, help="Also apply fixes that drop or alter stored state.")
@click.option(
    "--allow",
    multiple=True,
    metavar="CODE",
    shell_complete=completion.rule,
    help="Apply the lossy fix for this finding. Repeatable.",
)
@click.option("--verify", "then_verify", is_flag=True, help="Then verify the result, and exit as verify does.")
@options.device
@click.option("--push-to-hub", metavar="REPO", help="Then upload the result, as the upload command does.")
@options.publishing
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
    from ckptfix.cli import hub_commands
    from ckptfix.commands import repair as repairing

    if (then_verify and dry_run) or (device and not then_verify):
        raise click.UsageError(
            "--verify needs a real repair, not --dry-run" if then_verify else "--device is for --verify"
        )
    push = hub_commands.push_of(stated, dry_run)
    words = ["repair", *(["--lossy"] if lossy else []), *(word for code in allow for word in ("--allow", code))]
    operation = partial(repairing.repair, lossy=lossy, allow=allow)
    if push:
        hub_commands.repair(
            operation, words, Call(path, TargetOptions(**stated), output), push, as_json, then_verify, device
        )
    path = paths.below_project(path)
    if not (output or then_verify) and dispatch.is_run(path, as_json, stated["layout"]):
        dispatch.repair_run(
            Call(path, TargetOptions(**stated)), words, as_json, lossy=lossy, allow=allow, dry_run=dry_run
        )
    follow_up = partial(dispatch.verified, device=device) if then_verify else None
    dispatch.change(operation, words, path, as_json, dry_run, output, stated, follow_up)


@main.command("rename-keys")
@options.report
@click.option("--to", type=click.Choice(list(SPELLINGS)), help="The spelling to give a LoRA's keys.")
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
    from ckptfix.commands import rename_keys as renaming

    words = ["rename-keys", *(["--to", to] if to else []), *(word for text in maps for word in ("--map", text))]
    dispatch.change(partial(renaming.rename_keys, to=to, maps=maps), words, path, as_json, dry_run, output, stated)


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
    from ckptfix.commands import upcast as upcasting

    words = ["upcast", "--lossy"] if lossy else ["upcast"]
    dispatch.change(partial(upcasting.upcast, lossy=lossy), words, path, as_json, dry_run, output, stated)


@main.command()
@options.report
@click.option("--step", type=click.IntRange(0, 2**53), metavar="N", help="The step that the weights were saved at.")
@options.dry_run
@options.output
@options.target
def rebuild(path: Path, as_json: bool, step: int | None, dry_run: bool, output: Path | None, **stated: Any) -> None:
    """Create a checkpoint's missing files. A lone LoRA file becomes a folder, checkpoint-N, beside it."""
    from ckptfix.commands import rebuild as rebuilding

    words = ["rebuild", *([] if step is None else ["--step", str(step)])]
    dispatch.change(partial(rebuilding.rebuild, step=step), words, path, as_json, dry_run, output, stated)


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
    with reporting_errors(path, as_json):
        result = dispatch.verified(path, target, device)
    if as_json:
        json_report.verification(result)
    else:
        verify_report.verification(result, Call(result.inspection.path, target))
    sys.exit(exit_codes.of_verification(result))


@main.command(cls=dispatch.LatestCommand)
@click.argument("run", type=options.PATH)
@options.target
def latest(run: Path, **stated: Any) -> None:
    """Print the newest checkpoint in RUN that resumes, or nothing if it has none yet.

    If all are broken, print a path that doesn't exist and exit 1, so that a script given it fails.
    """
    dispatch.latest(run, TargetOptions(**stated))


@main.command()
@options.report
@options.dry_run
@options.output
def undo(path: Path, as_json: bool, dry_run: bool, output: Path | None) -> None:
    """Take back every repair, restoring the original files to the byte."""
    from ckptfix.commands import undo as backups
    from ckptfix.commands.runs import run_changes

    path = paths.below_project(path)
    with reporting_errors(path, as_json):
        if output is None and run_changes.has_backups_of_run(path):
            result = run_changes.undo_run(path, dry_run=dry_run)
        else:
            result = backups.undo(path, dry_run=dry_run, output=output)
    (json_report if as_json else text_report).undo(result, dry_run, output)


@main.command()
@options.report
@options.dry_run
def clean(path: Path, as_json: bool, dry_run: bool) -> None:
    """Delete the backups that repairs made. They can't be undone after that."""
    from ckptfix.commands import undo as backups
    from ckptfix.commands.runs import run_changes

    path = paths.below_project(path)
    with reporting_errors(path, as_json):
        result = (run_changes.clean_run if run_changes.has_backups_of_run(path) else backups.clean)(
            path, dry_run=dry_run
        )
    (json_report if as_json else text_report).clean(result, dry_run)
