"""List the saves in an ai-toolkit job's folder, and tell which of them its one optimizer belongs to.

A job keeps the weights of several steps, and overwrites `optimizer.pt` after each. It resumes unasked, from the entry
whose name starts with the job's and that has the newest change time (ctime). Copying or renaming a file changes that.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptfix.core.errors import UnsupportedError
from ckptfix.formats.safetensors import Safetensors
from ckptfix.saves import step_counts
from ckptfix.saves.folder import Folder
from ckptfix.saves.save_order import COPY_SECONDS

OPTIMIZER, CONFIG = "optimizer.pt", "config.yaml"
# Wan 2.2 has two transformers, and so two files in each save.
_FILE = re.compile(r"(.+?)(?:_([0-9]{9}))?(?:_(?:high|low)_noise)?\.safetensors")
_CLOCK_STEPS = 0.2  # Times that are fewer seconds apart may differ only by the steps of the clock.
OF_OTHER_MODELS = ("_LoRA", "_refiner", "_t2i", "_cn")  # ai-toolkit passes over paths with these in them.


@dataclass(frozen=True)
class Save:
    """The weights of one step."""

    files: tuple[str, ...]
    step: int | None  # This is None for a final file that can't be read.
    is_final: bool
    written: float

    @property
    def updates(self) -> float:
        """Return how many steps the weights have had. Steps count from 0, and the final file follows the last."""
        return math.inf if self.step is None else self.step + (not self.is_final)


@dataclass(frozen=True)
class Job:
    """The saves of one job, with the one to go on from last."""

    name: str
    saves: tuple[Save, ...]
    owner: Save | None  # The files' times show that the optimizer was written with this save.


def read(folder: Folder) -> Job | None:
    """Return the job in this folder, or None if it holds none."""
    files = folder.files
    matches = [match for name in files if "/" not in name and (match := _FILE.fullmatch(name))]
    if not (CONFIG in files or (OPTIMIZER in files and any(match[2] for match in matches))):
        return None
    headers = {match[0]: _header(folder, match[0]) for match in matches}
    stems = {match[1] for match in matches}
    own = {
        match: header for match in matches if "ai-toolkit" in (header := headers[match[0]] or {}).get("software", "")
    }
    # A job's folder has the job's name. The header's name may be a title, or that of the job that this is a copy of.
    names = [folder.path.absolute().name for match in own if match[1] == folder.path.absolute().name]
    names += [header[key] for key in ("ss_output_name", "name") for header in own.values() if key in header]
    names += [match[1] for match in matches if match[2] and CONFIG in files and headers[match[0]] is None]
    name = next((stem for name in names for stem in (f"{name}_LoRA", name) if stem in stems), None)
    if name is None:
        return None
    by_step: dict[tuple[int | None, bool], list[str]] = {}
    for match in (match for match in matches if match[1] == name):
        step = _step(headers[match[0]] or {})
        step = int(match[2]) if step is None and match[2] else step
        by_step.setdefault((step, not match[2]), []).append(match[0])
    saves = [Save(tuple(group), *key, _time(files[group[-1]])) for key, group in by_step.items()]
    owner = _written_with(saves, _time(files[OPTIMIZER])) if OPTIMIZER in files else None
    return Job(name, _in_order(saves, owner), owner)


def _in_order(saves: Sequence[Save], owner: Save | None) -> tuple[Save, ...]:
    """Sort saves by their steps. If the job went back to an earlier step and trained on, its newest save is last."""
    newest = max(save.written for save in saves)

    def key(save: Save) -> tuple[bool, float, bool]:
        is_left_over = save.step is None and save.written < newest - COPY_SECONDS  # The job was made longer since.
        return save is owner and save.written == newest, 0 if is_left_over else save.updates, save.is_final

    return tuple(sorted(saves, key=key))


def _written_with(saves: Sequence[Save], optimizer_time: float) -> Save | None:
    """Return the save that the optimizer's file follows closely, if the saves' times are as training left them."""
    save = max((save for save in saves if save.written <= optimizer_time), key=lambda s: s.written, default=None)
    if save is None:
        return None
    gaps = [abs(other.written - save.written) for other in saves if abs(other.updates - save.updates) > 1]
    gap, delay = min(gaps, default=0), optimizer_time - save.written
    # A copy gives short gaps too, but takes at least as long over the optimizer as over a save.
    by_time = [other.updates for other in sorted(saves, key=lambda other: other.written)]
    is_as_trained = by_time == sorted(by_time) and save.updates == by_time[-1] and gap > _CLOCK_STEPS
    is_close = delay < gap / 2 if gap > COPY_SECONDS else is_as_trained and delay < gap / 4
    return save if is_close else None


def _header(folder: Folder, file: str) -> Mapping[str, str] | None:
    """Return the metadata of a safetensors file, or None if it can't be read."""
    with suppress(UnsupportedError):
        if isinstance(content := folder.peek(file).content, Safetensors):
            return content.metadata or {}
    return None


def _step(header: Mapping[str, str]) -> int | None:
    with suppress(ValueError):
        info: Any = json.loads(header.get("training_info", ""))
        return step_counts.count_in(info, "step") if isinstance(info, dict) else None
    return None


def _time(path: Path) -> float:
    with suppress(OSError, AttributeError):  # A file on the Hub has no time.
        return path.stat().st_mtime
    return 0


def candidates(folder: Path, name: str) -> list[Path]:
    """Return the entries that ai-toolkit chooses among, in its order, which decides between those of one ctime."""
    entries = [entry for entry in folder.iterdir() if entry.name.startswith(name) and entry.exists()]
    entries = [e for e in entries if not any(word in e.name and word not in name for word in OF_OTHER_MODELS)]
    return sorted(entries, key=lambda entry: (entry.suffix != ".safetensors", entry.suffix != ".pt"))


def by_age(folder: Path) -> list[Path]:
    """Return the candidates in the order that makes ai-toolkit resume from the right save, and delete the oldest."""
    if not ((folder / OPTIMIZER).exists() or (folder / CONFIG).exists()):
        return []
    job = read(Folder(folder, {entry.name: entry for entry in folder.iterdir() if entry.is_file()}, reads_values=False))
    if job is None:
        return []
    saved = [folder / file for save in job.saves for file in save.files]
    strays = [entry for entry in candidates(folder, job.name) if entry not in saved]
    return [*sorted(strays, key=lambda entry: entry.stat().st_ctime_ns), *saved]
