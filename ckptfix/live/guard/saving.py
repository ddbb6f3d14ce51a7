"""Around a save: refuse to save a run that has gone bad, and record what the files leave out."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ckptfix.errors import ResumeError
from ckptfix.hook import voice
from ckptfix.layouts.accelerate_state import RANDOM_STATE
from ckptfix.live.compare import Process
from ckptfix.live.guard import describing
from ckptfix.process import Record, Setup
from ckptfix.rules import scaler_collapsed
from ckptfix.store import aside, disk, record
from ckptfix.wording import count


def require_health(accelerator: Any) -> None:
    trained = describing.parameters(accelerator._optimizers)
    kept = "Nothing was saved or deleted, so the last good checkpoint is still there."
    if spoiled := sum(not _is_finite(parameter) for parameter in trained):
        raise ResumeError(f"{spoiled:,} of {count(len(trained), 'trained weight')} have become NaN or infinite. {kept}")
    buffers = filter(_has_numbers, _saved_buffers(accelerator._models))
    if spoiled := sum(bool(buffer.isnan().any()) for buffer in buffers):  # A mask may hold infinity.
        raise ResumeError(f"NaN has got into {count(spoiled, 'buffer')}, such as a batch norm's statistics. {kept}")
    if accelerator.scaler and scaler_collapsed.is_collapsed(scale := accelerator.scaler.get_scale()):
        raise ResumeError(
            f"the fp16 loss scale has fallen to {scale:.3g}: step after step overflows and is skipped. {kept} "
            "Try --mixed_precision bf16."
        )


def _saved_buffers(models: Iterable[torch.nn.Module]) -> Iterator[torch.Tensor]:
    for module in (module for model in models for module in model.modules()):
        buffers = module.named_buffers(recurse=False)
        yield from (buffer for key, buffer in buffers if key not in module._non_persistent_buffers_set)


def _is_finite(tensor: torch.Tensor) -> bool:
    """NaN and infinity show in the extremes, which take no memory to find."""
    return not _has_numbers(tensor) or bool(torch.stack(torch.aminmax(tensor.detach())).isfinite().all())


def _has_numbers(tensor: torch.Tensor) -> bool:
    is_plain = tensor.layout is torch.strided and not tensor.is_meta and tensor.element_size() > 1
    return is_plain and tensor.is_floating_point() and tensor.numel() > 0


def set_aside(folder: Path) -> None:
    """One that was skipped, before a save takes its name."""
    voice.say(f"the {folder.name} that was skipped is kept in {aside.put(folder)}")


def note_overwriting(folder: Path, last: str = RANDOM_STATE) -> None:
    """If the save stops half-way, the folder holds a mix that would load. `last` is what a save writes last."""
    if (folder / last).is_file():
        old = record.read(folder) or Record(Setup((), ()), "", None, {}, 1, {})
        if not (old.is_overwritten and record.is_unchanged(old, last, disk.listing(folder))):
            is_current = old.files == (files := _fingerprints(folder))
            _write(
                folder,
                replace(old if is_current else Record(Setup((), ()), "", None, {}, 1, files), is_overwritten=True),
            )


def note_save(folder: Path, accelerator: Any, process: Process) -> None:
    target = describing.target(accelerator, process)
    assert target.setup
    assert target.command
    base = target.base.location if target.base else _base_of(process)
    versions = target.libraries.versions
    _write(
        folder,
        Record(target.setup, target.command.script, base, versions, accelerator.num_processes, _fingerprints(folder)),
    )


def _base_of(process: Process) -> str | None:
    names = (getattr(getattr(model, "config", None), "_name_or_path", None) for model in process.models)
    return next((name for name in names if name and isinstance(name, str)), None)


def _fingerprints(folder: Path) -> dict[str, str]:
    """Other ranks may still be writing their random states."""
    files = disk.listing(folder).items()
    own = {
        name: path
        for name, path in files
        if name == RANDOM_STATE or not name.startswith(("random_states", "rng_state_"))
    }
    return {name: record.fingerprint(path) for name, path in own.items() if path.is_file()}


def _write(folder: Path, own: Record) -> None:
    try:
        record.write(folder, own)
    except OSError as error:  # The checkpoint is whole without it.
        voice.say(f"the record of {folder} could not be written: {error}")
