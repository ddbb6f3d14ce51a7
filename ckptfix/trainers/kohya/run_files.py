"""Read a kohya or musubi output folder: its states in their true order, and the notes in the LoRA files beside them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ckptfix.formats.safetensors import Safetensors
from ckptfix.saves import run_names, save_order, siblings
from ckptfix.saves.run_names import Listing

_STATE = re.compile(r"(.*?)(?:-(?:step)?[0-9]{6,8})?-state")
_NEAREST = 8


@dataclass(frozen=True)
class Notes:
    """What the trainer wrote about its run in the header of a LoRA file."""

    entries: Mapping[str, str]

    def count(self, key: str) -> int | None:
        """Return the entry `ss_KEY` if it is a whole number above 0."""
        text = self.entries.get(f"ss_{key}", "")
        return (int(text) or None) if re.fullmatch(r"[0-9]{1,15}", text) else None

    @property
    def flags(self) -> dict[str, str]:
        """The run's kind of schedule, under the name of its flag."""
        return {"lr_scheduler": kind} if (kind := self.entries.get("ss_lr_scheduler")) else {}

    @property
    def steps_per_epoch(self) -> int | None:
        batches = self.count("num_batches_per_epoch")
        return batches and -(-batches // (self.count("gradient_accumulation_steps") or 1))

    @property
    def processes(self) -> int | None:
        """The number of processes, which only a run without a dataset config tells."""
        total, each = self.count("total_batch_size"), self.count("batch_size_per_device")
        return (total // (each * (self.count("gradient_accumulation_steps") or 1)) or None) if total and each else None


def is_state(path: Path) -> bool:
    return bool(_STATE.fullmatch(path.name))


def _output_names(state: str) -> set[str]:
    """Return each `--output_name` that gives a state this name. It may end in a number itself, such as a date."""
    match = _STATE.fullmatch(state)
    return {match[1], state.removesuffix("-state")} if match else set()


def _lora_file(state: Path) -> Path:
    return state.with_name(f"{state.name.removesuffix('-state')}.safetensors")


def notes(state: Path) -> Notes:
    """Return the notes of the LoRA file that was saved with this state. There are none if that file is gone."""
    file = _lora_file(state.absolute())
    content = siblings.content_of(file.parent, file.name)
    return Notes(content.metadata or {} if isinstance(content, Safetensors) else {})


def notes_of_run(state: Path) -> list[Notes]:
    """Return the notes of this state, and then of a few other LoRA files of the same name, the oldest first."""
    names = _output_names(state.absolute().name)
    files = [
        file for file in state.absolute().parent.glob("*.safetensors") if names & _output_names(f"{file.stem}-state")
    ]
    oldest = sorted(files, key=lambda file: file.lstat().st_mtime)[:_NEAREST]
    found = [notes(state), *(notes(file.with_name(f"{file.stem}-state")) for file in oldest)]
    return [each for each in found if each.entries]


def saves(run: Path) -> Listing | None:
    """List the states of one run by their true steps. Their names count from the last resume, so those don't tell."""
    states = [entry for entry in run.glob("[!.]*-state") if entry.is_dir()]
    if run_names.numbered(run) or not (states and set.intersection(*(_output_names(state.name) for state in states))):
        return None
    ordered, doubt = save_order.by_counters(sorted(states, key=lambda state: (save_order.time_written(state), state)))
    exports = {state: file for state in ordered if (file := _lora_file(state)).is_file()}
    return Listing(ordered, ordered[-1:], (), is_automatic=False, has_latest=False, doubt=doubt, exports=exports)
