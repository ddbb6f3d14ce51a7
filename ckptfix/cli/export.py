"""The options and reports of the `export` command."""

import sys
from pathlib import Path

import click

from ckptfix.cli import json_report, options
from ckptfix.cli.advice import pasteable, typed
from ckptfix.cli.dispatch import DOES_NOT_RESUME, DONE, reporting_errors
from ckptfix.cli.examples import WORDS
from ckptfix.cli.screen import Screen
from ckptfix.commands import export as exporting
from ckptfix.commands.export import Export
from ckptfix.core.wording import count, listed
from ckptfix.models.lora import known_models
from ckptfix.models.lora.known_models import KnownModel
from ckptfix.models.lora.layers import Lora

lora_alpha = click.option(
    "--lora-alpha",
    type=click.FloatRange(0, min_open=True),
    metavar="X",
    help="The alpha that the LoRA was trained with, where no file records it.",
)


@click.command()
@options.report
@click.option("--to", "tool", required=True, type=click.Choice(list(exporting.TOOLS)), help="The tool to load it.")
@click.option("--output", required=True, type=options.PATH, metavar="DIR", help="A new or empty folder for the result.")
@click.option(
    "--model",
    type=click.Choice(list(known_models.BY_OPTION)),
    metavar="NAME",
    help=f"The model that the LoRA is for, where its layers don't tell: {', '.join(known_models.BY_OPTION)}.",
)
@click.option("--base", metavar="MODEL", help="The base model, a folder or a Hub id, in place of --model.")
@lora_alpha
@click.option("--lossy", is_flag=True, help="Leave out the keys that the tool can't take, and export the rest.")
@options.dry_run
def export(
    path: Path,
    as_json: bool,
    tool: str,
    output: Path,
    model: str | None,
    base: str | None,
    lora_alpha: float | None,
    lossy: bool,
    dry_run: bool,
) -> None:
    """Write a LoRA for kohya, ComfyUI, diffusers or PEFT, at the same strength. PATH is never changed."""
    family = known_models.BY_OPTION[model] if model else None
    with reporting_errors(path, as_json):
        result = exporting.export(
            path, tool, output, family=family, base=base, alpha=lora_alpha, lossy=lossy, dry_run=dry_run
        )
    (_as_json if as_json else _as_text)(result, dry_run)
    sys.exit(DOES_NOT_RESUME if result.is_refused else DONE)


def _as_json(result: Export, dry_run: bool) -> None:
    lora = result.lora
    json_report.other(
        result.path,
        result.findings,
        verdict="refused" if result.is_refused else "proved",
        assumptions=result.assumptions,
        to=result.tool,
        model=result.family and result.family.option,
        read=result.sources,
        ranks={name: sorted({layer.rank for layer in lora.of(name).values()}) for name in lora.components},
        scales={name: sorted({layer.scale for layer in lora.of(name).values()}) for name in lora.components},
        layers_proved=result.proved,
        largest_error=result.error,
        left_out=result.left_out,
        written=result.written,
        dry_run=dry_run,
        output=str(result.output),
    )


def _as_text(result: Export, dry_run: bool) -> None:
    screen = Screen()
    screen.line((str(result.path), "bold"), "   ", _describe_lora(result.lora, result.family))
    if result.is_refused:
        screen.line((f"Not exported for {result.tool}. Nothing was written.", "bold red"))
    else:
        error = f"to within {result.error:.0e}" if result.error else "exactly"
        has_magnitudes = any(layer.magnitude for layer in result.lora.layers.values())
        same = f"scale x B x A{' and the magnitudes are' if has_magnitudes else ' is'} the same"
        screen.line(
            (f"{'Would be exported' if dry_run else 'Exported'} for {result.tool}.", "bold green"),
            f" In {count(result.proved, 'layer')}, {same}, {error}.",
        )
    screen.findings(result.findings)
    screen.assumptions(result.assumptions)
    if result.written:
        screen.line()
    if result.written and result.path.is_dir():
        screen.hanging([("Read: ", "")], ", ".join(result.sources))
    for name in result.written:
        screen.line("Would write: " if dry_run else "Wrote: ", (str(result.output / name), "bold"))
    screen.next(_next_step(result, dry_run))


def _next_step(result: Export, dry_run: bool) -> str:
    if result.is_refused:
        needs = (finding.needs for finding in result.findings if finding.is_error and finding.needs)
        return next(needs, pasteable(["ckptfix", "inspect", typed(result.path)]))
    if dry_run:
        words = click.get_current_context().meta[WORDS]
        return pasteable(["ckptfix", "export", *(word for word in words if word != "--dry-run")])
    check = pasteable(["ckptfix", "diff", typed(result.path), typed(result.output), "--weights-only"])
    return f"load it in {result.tool}. To compare it with its source again: {check}"


def _describe_lora(lora: Lora, family: KnownModel | None) -> str:
    layers = lora.layers.values()
    if not layers:
        return "no layer was read"
    kind = "DoRA" if any(layer.magnitude for layer in layers) else "rsLoRA" if lora.stabilized else "LoRA"
    ranks = listed(sorted({layer.rank for layer in layers}))
    scales = listed(f"{scale:.4g}" for scale in sorted({layer.scale for layer in layers}))
    return f"{f'{family} ' if family else ''}{kind} of the {listed(lora.components, 4)}, rank {ranks}, scale {scales}"
