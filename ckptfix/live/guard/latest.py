"""Make a script's `latest` the last good checkpoint, by changing its argument, so that its step counter follows."""

import argparse
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckptfix.core.errors import CkptfixError, ResumeError
from ckptfix.live.guard import messages

RESUME_FLAGS = ("resume_from_checkpoint", "resume_from", "resume")
OUTPUT_FLAGS = ("output_dir", "out_dir", "save_dir", "checkpoint_dir")


@dataclass
class ResumeChoice:
    """What this process was told to resume from, and what the hook made of that."""

    run: Path | None = None
    asked: str | None = None
    picked: Path | None = None
    was_loaded: bool = False  # Some Accelerator of this process has loaded a checkpoint.
    skipped: dict[Path, bool] = field(default_factory=dict)  # The value says whether the save had finished.
    chosen: dict[Path, str] = field(default_factory=dict)  # This maps a run to the value that replaces `latest`.


CHOICE = ResumeChoice()


def is_typed(folder: Path) -> bool:
    """Return whether the command line names this folder, which means that the user wants this very one."""
    return any(Path(word.rpartition("=")[2]).name == folder.name for word in sys.argv[1:])


def pick(run: Path, *, lossy: bool) -> Path | None:
    """Choose the checkpoint of `run` to resume from, print what was skipped, and note the choice in `CHOICE`."""
    from ckptfix.live.guard import fallback
    from ckptfix.targets import running

    try:
        found = fallback.pick(run, running.target(), lossy=lossy)
    except (CkptfixError, OSError) as error:
        stop = messages.stopping(error)
        keep_all(stop, run)
        raise stop from None
    for line in found.told() if found.path else [f"{run} has no checkpoint yet, so training starts at step 0"]:
        messages.say(line)
    CHOICE.picked = found.path and found.path.resolve()
    CHOICE.skipped |= {skip.path.resolve(): skip.is_whole for skip in found.skipped}
    return found.path


def keep_all(stop: ResumeError, run: Path) -> None:
    """Protect all checkpoints of a run in which none resumes as it is. A lossy repair may yet save one."""
    from ckptfix.live.guard import deletions
    from ckptfix.trainers import run_folder

    with suppress(CkptfixError, OSError):
        if checkpoints := run_folder.to_resume(run):
            deletions.keep(stop, checkpoints[-1], is_refused=True, damaged=checkpoints)


def intercept(*, lossy: bool) -> None:
    """Rewrite the script's resume argument, both in `sys.argv` and in what argparse returns.

    Changing the command line works for any parser. argparse also shows the defaults, and what came from a config file.
    """
    if "--multiprocessing-fork" in sys.orig_argv:  # A data loader's worker, for one, may parse the arguments again.
        return
    parse = argparse.ArgumentParser.parse_known_args

    def parse_known_args(*args: Any, **kwargs: Any) -> Any:
        namespace, rest = parse(*args, **kwargs)
        for flag, value in _changes(getattr(namespace, "__dict__", {}), lossy).items():
            setattr(namespace, flag, Path(value) if isinstance(getattr(namespace, flag), Path) else value)
        return namespace, rest

    argparse.ArgumentParser.parse_known_args = parse_known_args  # type: ignore[method-assign]
    if sys.argv[0].endswith(".py") and not any(word.endswith(".py") for word in sys.argv[1:]):  # It is no launcher.
        _change_command_line(lossy)


def _change_command_line(lossy: bool) -> None:
    value_positions = {}
    for index, word in enumerate(sys.argv[1:], 1):
        flag, equals, _ = word.partition("=")
        if equals or (word.startswith("--") and index + 1 < len(sys.argv)):
            value_positions[flag.lstrip("-").replace("-", "_")] = (index, len(flag) + 1) if equals else (index + 1, 0)
    for flag, value in _changes(
        {flag: sys.argv[at][start:] for flag, (at, start) in value_positions.items()}, lossy
    ).items():
        at, start = value_positions[flag]
        sys.argv[at] = sys.argv[at][:start] + value


def _changes(values: Mapping[str, Any], lossy: bool) -> dict[str, str]:
    """Note the run and the requested checkpoint in `CHOICE`, and return the resume flag's new value, if any."""
    flag = next((flag for flag in RESUME_FLAGS if values.get(flag) and isinstance(values[flag], str | Path)), None)
    output = next((values[flag] for flag in OUTPUT_FLAGS if isinstance(values.get(flag), str | Path)), None)
    run = CHOICE.run = Path(output).absolute() if output else CHOICE.run
    if flag is None:
        return {}
    asked = CHOICE.asked = str(values[flag])
    if asked == "latest" and output and run:
        if run not in CHOICE.chosen:
            CHOICE.chosen[run] = _in_place_of_latest(run, lossy)
        value = CHOICE.chosen[run]
    else:
        value = asked.rstrip("/") if asked.endswith("/") and _cannot_take_slash() else asked
    return {flag: value} if value and value != asked else {}


def _cannot_take_slash() -> bool:
    from ckptfix.targets import running
    from ckptfix.targets.scripts import naming_slips

    command = running.target().command
    return command is not None and naming_slips.cannot_take_trailing_slash(command)


def _in_place_of_latest(run: Path, lossy: bool) -> str:
    """Return the last good checkpoint's absolute path, or "latest" if the choice is left to the script.

    An absolute path serves scripts that keep only its name, those that join it to their folder, and all others.
    """
    from ckptfix.trainers import run_folder

    try:
        # With a save of that very name, or saves that ckptfix can't put in order, the script knows which it means.
        if (run / "latest").is_dir():
            return "latest"
        if not all(map(run_folder.is_for_load_state, run_folder.to_resume(run))):
            return "latest"
    except (CkptfixError, OSError):
        return "latest"
    try:
        path = pick(run, lossy=lossy)
        listing = run_folder.read(path.parent) if path else None
    except ResumeError:
        raise
    except Exception as error:  # Its load is still checked like any other.
        messages.say(f"the choice of the latest checkpoint is NOT guarded: ckptfix could not check it ({error!r})")
        return "latest"
    return str(path) if listing and (listing.picks not in ((), (path,)) or listing.unparsable) else "latest"
