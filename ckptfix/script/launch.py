"""Start the training command with ckptfix's watcher in it, and make sure that it ends."""

import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptfix.proof import UnverifiableError
from ckptfix.script import arming, environment, sandbox
from ckptfix.target import Command, Precision
from ckptfix.targets import trainer_arguments
from ckptfix.targets.command import script_path

_RESUME_FLAG = "--resume_from_checkpoint"
_PATIENCE = 20  # Seconds until the watcher has started. Without it, the script would train on, and write.
_UNWATCHED = "the command doesn't let its Python read PYTHONPATH and sitecustomize, so it can't be watched"


def prepared(
    command: Command, work: Path, name: str, device: str | None, precision: Precision | None
) -> tuple[list[str], dict[str, str]]:
    launcher, flags = list(command.words[: command.script_at + 1]), list(command.words[command.script_at + 1 :])
    if environment.keeps_out(launcher):
        raise UnverifiableError(_UNWATCHED)
    source = script_path(command).read_text(encoding="utf-8", errors="replace")
    values: dict[str, str | None] = {"--push_to_hub": None}
    if "output_dir" in command.flags or "--output_dir" in source:
        values["--output_dir"] = str(work / "out")
    if "resume_from_checkpoint" in command.flags or _RESUME_FLAG in source:
        values[_RESUME_FLAG] = str(work / "out" / name)
    if Path(command.flags.get("logging_dir") or "").is_absolute():
        values["--logging_dir"] = str(work / "logs")
    if precision and "mixed_precision" in command.flags:
        values["--mixed_precision"] = precision.value
    if trainer_arguments.file_of(command):  # Such a script takes the file as its only argument.
        values = {}

    orders = sandbox.NO_TRACKERS | {"CKPTFIX_WATCH": str(work), "PYTHONDONTWRITEBYTECODE": "1"}
    launcher, variables = environment.of(launcher, orders)
    if device == "cpu":
        variables |= {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": ""}
    elif device and ":" in device:
        visible = variables.get("CUDA_VISIBLE_DEVICES", "").split(",")
        index = int(device.partition(":")[2])
        variables["CUDA_VISIBLE_DEVICES"] = visible[index] if any(visible) and index < len(visible) else str(index)
    return [*launcher, *_with_flags(flags, values)], variables


def _with_flags(words: Sequence[str], values: Mapping[str, str | None]) -> list[str]:
    """A flag whose value is None is taken out. Each keeps the spelling that it was given in."""
    kept, spellings, is_dropping = [], {}, False
    for word in words:
        if word.startswith("--"):
            typed = word.partition("=")[0]
            spellings[flag := f"--{typed[2:].replace('-', '_')}"] = typed
            is_dropping = flag in values
        if not is_dropping:
            kept.append(word)
    return kept + [f"{spellings.get(flag, flag)}={value}" for flag, value in values.items() if value is not None]


def run(
    words: Sequence[str], variables: Mapping[str, str], work: Path, redact: Callable[[str], str]
) -> tuple[int, list[str]]:
    """Its exit status and last lines. They are all shown on a terminal, where a long load would look like a hang."""
    tail: deque[str] = deque(maxlen=2)
    try:
        process = subprocess.Popen(
            words,
            env=variables,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        raise UnverifiableError(f"{words[0]} can't be run: {error.strerror}") from error

    def kill() -> None:
        with suppress(OSError):  # Its data loaders' workers too.
            os.killpg(process.pid, signal.SIGKILL) if sys.platform != "win32" else process.kill()

    watchdog = threading.Timer(_PATIENCE, lambda: None if (work / arming.ARMED).exists() else kill())
    with process, _exiting_on_signals():
        watchdog.start()
        try:
            for data in process.stdout or ():
                line = redact(data.decode(errors="replace"))
                tail.extend(line.strip().splitlines()[-1:])  # A progress bar's last state.
                if sys.stderr.isatty():
                    sys.stderr.write(line)
            status = process.wait()
        finally:
            watchdog.cancel()
            kill()
    if not (work / arming.ARMED).exists() and status <= 0:
        raise UnverifiableError(_UNWATCHED)
    return status, list(tail)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """The command has a session of its own, so it would outlive a ckptfix that just died."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if is_main and hasattr(signal, name)]
    previous = {number: signal.signal(number, lambda own, _: sys.exit(128 + own)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
