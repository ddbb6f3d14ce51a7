"""Read the copy of its arguments that a script's TensorBoard tracker leaves in the output folder at each start.

accelerate writes `LOGS/NAME/TIME/hparams.yml`. A script does so before it loads a checkpoint, so a later attempt that
never trained leaves one too, perhaps with other arguments. Only the start that wrote the checkpoint counts.
"""

import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptfix.core.checkpoint import Checkpoint
from ckptfix.saves.folder import step_in_name
from ckptfix.store import journal

Flags = Mapping[str, str | None]
_MAX_BYTES = 1_000_000
_SLACK_SECONDS = 60  # A start's clock may differ by this much from the times of the files that it writes first.
_RESUME = "resume_from_checkpoint"


@dataclass(frozen=True)
class Start:
    """One start of the training script."""

    file: Path
    began: float
    flags: Flags  # These are in the form in which a command line would give them.
    switched_off: frozenset[str] = frozenset()  # These arguments were false, and so are not among the flags.

    @property
    def tracker(self) -> str:
        return self.file.parent.parent.name

    @property
    def is_fresh(self) -> bool:
        return _RESUME not in self.flags

    @property
    def label(self) -> str:
        return "/".join(self.file.parts[-4:])


def start_that_wrote(checkpoint: Checkpoint) -> Start | None:
    """Return the start that wrote the checkpoint, or None if there are no logs or they don't tell."""
    step = checkpoint.step
    if step is None or not (all_starts := _starts(checkpoint.path.absolute().parent)):
        return None
    times = [path.stat().st_mtime for name in checkpoint.files if (path := checkpoint.path / name).is_file()]
    starts = [start for start in all_starts if times and start.began <= min(times) and _fits(start, checkpoint, step)]
    steps = {start.file: _logged_steps(start, all_starts) for start in starts}
    # A script logs a step after it has saved it.
    logged_this_step = [start for start in starts if {step - 1, step} & steps[start.file]]
    possible = [start for start in starts if start.is_fresh or min(steps[start.file], default=step + 1) <= step]
    if not possible:
        return None
    # A kill loses the last minutes of the log. The times then tell, unless a copy or a repair has changed them.
    has_original_times = abs(possible[-1].file.stat().st_mtime - possible[-1].began) < _SLACK_SECONDS
    if has_original_times and not journal.read_all(checkpoint.path):
        return possible[-1]
    if logged_this_step:
        return logged_this_step[-1]
    return possible[-1] if all(_settings(start) == _settings(possible[-1]) for start in possible) else None


def start_of_final_weights(file: Path) -> Start | None:
    """Return the start that wrote the weights at the top of a run's folder, or None if the logs don't tell."""
    possible = [start for start in _starts(file.absolute().parent) if start.began <= file.stat().st_mtime]
    if not possible:
        return None
    has_original_times = abs(possible[-1].file.stat().st_mtime - possible[-1].began) < _SLACK_SECONDS
    is_same = all(_settings(start) == _settings(possible[-1]) for start in possible)
    return possible[-1] if has_original_times or is_same else None


def _settings(start: Start) -> Flags:
    return {flag: value for flag, value in start.flags.items() if flag != _RESUME}


def _starts(run: Path) -> list[Start]:
    """Return the starts that are logged in a run's folder, oldest first."""
    starts = []
    for file in run.glob("[!.]*/*/[0-9]*/hparams.yml"):
        if re.fullmatch(r"\d{9,11}(\.\d+)?", file.parent.name) and (flags := as_flags(arguments := _arguments(file))):
            switched_off = frozenset(str(name) for name, value in arguments.items() if value is False)
            starts.append(Start(file, float(file.parent.name), flags, switched_off))
    return sorted(starts, key=lambda start: start.began)


def _arguments(file: Path) -> Mapping[Any, object]:
    import yaml

    try:
        arguments = yaml.safe_load(file.read_bytes()) if file.is_file() and file.stat().st_size < _MAX_BYTES else None
    except (OSError, yaml.YAMLError, RecursionError, ValueError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def as_flags(arguments: Mapping[Any, object]) -> Flags:
    """Return a script's plain arguments as a command line would give them. A switch that is on has no value."""
    flags: dict[str, str | None] = {}
    for name, value in arguments.items():
        if value is True and name != "scale_lr":  # The rate that is logged has been scaled already.
            flags[str(name)] = None
        elif value is False and str(name).startswith("prodigy_"):  # These are on unless they are given as empty.
            flags[name] = ""
        elif type(value) in (int, float, str):
            flags[str(name)] = str(value)
    return flags


def _fits(start: Start, checkpoint: Checkpoint, step: int) -> bool:
    """Return whether a start with these flags could have saved the checkpoint at this step."""

    def number(flag: str) -> int | None:
        value = start.flags.get(flag) or ""
        return int(value) if value.isdecimal() else None

    ranks = frozenset[int]().union(*checkpoint.adapter.ranks.values()) if checkpoint.adapter else None
    resumed_at = step_in_name(Path(start.flags.get(_RESUME) or "none"))
    return (
        step % (number("checkpointing_steps") or 1) == 0
        and step <= (number("max_train_steps") or step)
        and (resumed_at is None or resumed_at < step)
        and (not ranks or number("rank") in (None, *ranks))
    )


def _logged_steps(start: Start, all_starts: Sequence[Start]) -> set[int]:
    """Return the steps in a start's event files. A start opens its event file just before it writes its arguments."""
    earlier = max((other.began for other in all_starts if other.began < start.began), default=0.0)
    steps: set[int] = set()
    for file in start.file.parent.parent.glob("events.out.tfevents.*"):
        with suppress(OSError):
            events = _events(file)
            opened, _ = next(events, (0.0, 0))
            if earlier < opened <= start.began:
                steps.update(step for _, step in events if step)
    return steps


def _events(file: Path) -> Iterator[tuple[float, int]]:
    """Yield the time and the step of each event. They are the first two fields of a protobuf, inside a TFRecord."""
    with file.open("rb") as stream:
        while len(header := stream.read(12)) == 12:
            length = int.from_bytes(header[:8], "little")
            event = stream.read(min(length, 20))
            if length >= 1 << 31 or len(event) < 10 or event[0] != 0x09:
                return
            stream.seek(length - len(event) + 4, 1)
            yield struct.unpack_from("<d", event, 1)[0], _varint(event[10:]) if event[9] == 0x10 else 0


def _varint(data: bytes) -> int:
    value = 0
    for index, byte in enumerate(data):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            break
    return value
