"""The consolidate command."""

from functools import partial
from pathlib import Path

import click

from ckptfix.cli import dispatch, options
from ckptfix.commands import consolidate as consolidation


@click.command()
@options.report
@click.option("--output", type=options.PATH, metavar="DIR", required=True, help="The new folder to write.")
@click.option("--lossy", is_flag=True, help="Write the weights even if optimizer state is lost.")
@options.dry_run
def consolidate(path: Path, as_json: bool, output: Path, lossy: bool, dry_run: bool) -> None:
    """Join the shards of FSDP or DeepSpeed into a plain checkpoint, optimizer included. PATH is left alone."""
    operation = partial(consolidation.consolidate, lossy=lossy)
    words = ["consolidate", "--lossy"] if lossy else ["consolidate"]
    dispatch.change(operation, words, path, as_json, dry_run, output, {})
