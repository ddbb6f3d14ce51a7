"""The training command would build another model or optimizer than the one that was saved.

The script, the rank, `--train_text_encoder`, `--use_dora` and the kind of optimizer can't change in the middle of a
run. The files are sound: restore the flag that the finding names.
"""

from collections.abc import Iterator

from ckptfix.checkpoint import Adapter, OptimizerKind
from ckptfix.findings import Finding, Severity
from ckptfix.lora.keys import is_text_encoder
from ckptfix.target import Loader, Resume

CODE = "command-differs"
_OPTIMIZER_FLAGS = {
    OptimizerKind.ADAMW: "remove --optimizer and --use_8bit_adam",
    OptimizerKind.ADAMW_8BIT: "add --use_8bit_adam, with no --optimizer",
    OptimizerKind.PRODIGY: "pass --optimizer prodigy",
}


def check(resume: Resume) -> Iterator[Finding]:
    adapter, command, loader = resume.checkpoint.adapter, resume.target.command, resume.loader
    if adapter is None:
        return
    if command and not loader.is_custom and command.script != loader.script.file:
        message = f"{command.script} doesn't train this {resume.checkpoint.kind}"
        yield Finding(CODE, Severity.WARNING, message, needs=f"resume with {loader.script.file}")
        return
    for message, option, advice in [*_adapter_differences(adapter, loader), *_optimizer_differences(resume)]:
        if option and option not in loader.script.options:
            advice = f"resume with a script that has --{option}; {loader.script.file} doesn't"
        yield Finding(CODE, Severity.WARNING, message, needs=advice)


def _adapter_differences(saved: Adapter, loader: Loader) -> Iterator[tuple[str, str | None, str]]:
    ranks = frozenset[int]().union(*saved.ranks.values())
    wanted = next(iter(loader.adapters.values()), None)
    if wanted and len(ranks) == 1 and wanted.rank not in ranks:
        yield (
            f"it was trained at rank {min(ranks)}, and the command has {wanted.rank}",
            None,
            f"pass --rank {min(ranks)}",
        )
    for option, subject, was, would in (
        (
            "train_text_encoder",
            "text encoder LoRA",
            any(map(is_text_encoder, saved.ranks)),
            any(map(is_text_encoder, loader.adapters)),
        ),
        ("use_dora", "DoRA", saved.is_dora, bool(wanted and wanted.is_dora)),
    ):
        if was and not would:
            yield f"it was trained with {subject}, and the command has none", option, f"add --{option}"
        elif would and not was:
            yield f"it was trained without {subject}, and the command adds it", None, f"remove --{option}"


def _optimizer_differences(resume: Resume) -> Iterator[tuple[str, str | None, str]]:
    for wanted in resume.loader.optimizers:
        saved = resume.checkpoint.optimizers.get(wanted.file)
        if saved and saved.state and saved.kind is not wanted.kind:
            yield (
                f"it was trained with {saved.kind.value}, and the command has {wanted.kind.value}",
                "optimizer" if saved.kind is OptimizerKind.PRODIGY else None,
                _OPTIMIZER_FLAGS.get(saved.kind, "resume with the optimizer of the original run"),
            )
