"""The `run` command."""

from pathlib import Path

import click

from ckptfix.cli import completion
from ckptfix.cli.dispatch import reporting_errors
from ckptfix.live.launch import guarded


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--lossy", is_flag=True, help="Also apply fixes that drop or alter stored state.")
@click.argument(
    "command", nargs=-1, type=click.UNPROCESSED, metavar="-- TRAINING COMMAND", shell_complete=completion.file
)
def run(lossy: bool, command: tuple[str, ...]) -> None:
    """Run a training command, unmodified, with the hook in each of its processes.

    Before a load the hook repairs the checkpoint, and after it compares the process with the files. It stops a run
    that would resume wrongly, or that has gone NaN. The exit code is the command's.
    """
    with reporting_errors(Path(), as_json=False):
        guarded.replace_process(command, lossy=lossy)
