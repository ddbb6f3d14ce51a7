"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from ckptfix.cli import completion
from ckptfix.core.target import Precision
from ckptfix.trainers.registry import LAYOUTS

F = TypeVar("F", bound=Callable[..., Any])
PATH = click.Path(path_type=Path, readable=False)


def _together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def report(function: F) -> F:
    """Add the PATH argument and --json."""
    return _together(click.argument("path", type=PATH), as_json)(function)


def as_json(function: F) -> F:
    return click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of the report.")(
        function
    )


def dry_run(function: F) -> F:
    return click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")(function)


def device(function: F) -> F:
    text = "cpu, cuda, cuda:N or mps. The default is CUDA where there is one."
    return click.option("--device", metavar="D", help=text, shell_complete=completion.one_of(["cpu", "cuda", "mps"]))(
        function
    )


def output(function: F) -> F:
    text = "Leave PATH alone, and make this new folder the result."
    return click.option("--output", type=PATH, metavar="DIR", help=text)(function)


def publishing(function: F) -> F:
    """Add the options that say where and how to upload to the Hub."""
    return _together(
        click.option("--public", is_flag=True, help="If the repo is new, make it public."),
        click.option("--revision", metavar="BRANCH", help="The branch to commit to. It is made if need be."),
        click.option("--create-pr", is_flag=True, help="Open a pull request, and leave the branch alone."),
        click.option("--path-in-repo", metavar="FOLDER", help="The folder of the repo to put checkpoint-N in."),
    )(function)


def target(function: F) -> F:
    """Add the options that say what will load the checkpoint. Their names are those of `TargetOptions`."""
    return _together(
        click.option(
            "--base", metavar="MODEL", shell_complete=completion.file, help="The base model: a folder or a Hub id."
        ),
        click.option("--base-revision", metavar="R", help="The base model's branch, tag or commit."),
        click.option("--base-variant", metavar="V", help="The base model's variant, such as fp16."),
        click.option(
            "--mixed-precision",
            type=click.Choice([precision.value for precision in Precision]),
            help="The precision that the run will resume in.",
        ),
        click.option(
            "--layout",
            metavar="NAME",
            shell_complete=completion.one_of(LAYOUTS),
            help=f"The loader that will resume it: {', '.join(LAYOUTS)}.",
        ),
        click.option(
            "--python",
            metavar="EXE",
            shell_complete=completion.file,
            help="Judge for the library versions of this Python.",
        ),
        click.option(
            "--lora-alpha",
            type=click.FloatRange(0, min_open=True),
            metavar="X",
            help="The alpha that the LoRA was trained with, where no file records it.",
        ),
        click.argument(
            "command", nargs=-1, type=click.UNPROCESSED, metavar="[-- TRAINING COMMAND]", shell_complete=completion.file
        ),
    )(function)
