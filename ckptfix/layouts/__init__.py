"""A file per trainer: what its folder holds and what its loader wants. The rest is what they share. Nothing writes."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from ckptfix.errors import CkptfixError, UnsupportedError
from ckptfix.layouts import (
    attention_processors,
    kohya,
    live_loader,
    lone_file,
    lora,
    peft_adapter,
    pipeline,
    plain_accelerate,
    pretrained,
    recorded,
    textual_inversion,
    trainer,
)
from ckptfix.layouts.folder import Folder
from ckptfix.layouts.layout import Layout
from ckptfix.target import Resume, Target
from ckptfix.wording import listed

# The first to recognise a folder has it.
LAYOUTS: tuple[Layout, ...] = (
    trainer.LAYOUT,
    kohya.LAYOUT,
    pipeline.LAYOUT,
    peft_adapter.LAYOUT,
    pretrained.LAYOUT,
    attention_processors.LAYOUT,
    lora.LAYOUT,
    textual_inversion.LAYOUT,
    plain_accelerate.LAYOUT,
)
NAMES = tuple(script.layout for layout in LAYOUTS for script in layout.scripts)
# These trainers' folders look like accelerate's, but are loaded by other rules.
_FOREIGN = {
    "FSDP": r".*\.distcp|pytorch_model_fsdp.*",
    "DeepSpeed": r"zero_to_fp32\.py|.*_(model|optim)_states\.pt",
}


def read(path: Path, files: Mapping[str, Path], target: Target, *, reads_values: bool, is_lone: bool = False) -> Resume:
    """`files` says where each file of the folder lies, which for a staged repair is partly elsewhere."""
    if target.layout and target.layout not in NAMES:
        raise CkptfixError(f"--layout {target.layout} is none of {', '.join(NAMES)}")
    folder = Folder(path, files, reads_values, is_lone)
    if is_lone:
        return lone_file.read(folder, target)
    for engine, pattern in _FOREIGN.items():
        if folder.names(pattern):
            raise UnsupportedError(f"{path} was saved by {engine}, whose checkpoints ckptfix can't judge")
    for layout in LAYOUTS:
        is_open = target.layout in (None, *(script.layout for script in layout.scripts))
        if is_open and (resume := layout.read(folder.again(), target)):
            resume = recorded.applied(resume, folder, partial(_for_other, layout, folder))
            return live_loader.applied(resume, target.setup) if target.setup else resume
    holds = f"it holds {listed(files, 5) or 'nothing'}"
    if target.layout:
        raise UnsupportedError(f"{path} has no weights that --layout {target.layout} can be given ({holds})")
    raise UnsupportedError(
        f"{path} is a kind of checkpoint that ckptfix can't judge ({holds}). "
        f"It knows {listed((layout.title for layout in LAYOUTS if layout.title), len(LAYOUTS))}"
    )


def _for_other(layout: Layout, folder: Folder, target: Target) -> Resume | None:
    with suppress(CkptfixError):
        return layout.read(folder.again(), target)
    return None
