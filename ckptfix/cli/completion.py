"""Shell completion: the script for each shell, and the values that click can't list by itself."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

Complete = Callable[[click.Context, click.Parameter, str], Any]


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that makes a shell complete commands, options and finding codes."""
    from click.shell_completion import get_completion_class

    writer = get_completion_class(shell)
    assert writer
    click.echo(writer(context.find_root().command, {}, "ckptfix", "_CKPTFIX_COMPLETE").source())


def one_of(values: Iterable[str]) -> Complete:
    """Return a completer of these values, for an option that checks its value later with a message of its own."""
    return lambda _, __, start: [value for value in values if value.startswith(start)]


def file(_: click.Context, __: click.Parameter, start: str) -> "list[CompletionItem]":
    """Let the shell complete a file name."""
    from click.shell_completion import CompletionItem

    return [CompletionItem(start, type="file")]


def rule(_: click.Context, __: click.Parameter, start: str) -> list[str]:
    """Return the rule codes that begin with `start`."""
    from ckptfix.trainers.registry import all_rules

    return [known_rule.code for known_rule in all_rules() if known_rule.code.startswith(start)]


def code_or_file(context: click.Context, parameter: click.Parameter, start: str) -> "list[CompletionItem]":
    from click.shell_completion import CompletionItem

    from ckptfix.commands.explain.catalogue import codes

    return [CompletionItem(code) for code in codes() if code.startswith(start)] or file(context, parameter, start)
