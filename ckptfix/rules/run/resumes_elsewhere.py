"""As typed, the command would load another folder than this checkpoint, or none at all.

diffusers' scripts keep only the last part of `--resume_from_checkpoint`, and look for it in `--output_dir`. So they
don't load a copy that `--output` made elsewhere, and a trailing slash leaves them an empty name. Their `latest` takes
the highest name that starts with `checkpoint-`. transformers' Trainer and kohya take the path as it is. A script of
your own may sort the names as text, which puts 5 after 10, read its step from a path that ends in a slash, or never
give the flag to the Trainer's `train`.

This is said only of a script whose source shows its way, or which is absent and has a stock name. A checkpoint that is
one file, or a folder that a plain loop saves, is also compared with an argument such as `--resume out/last.pt`.
"""

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ckptfix.core.checkpoint import Form
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.label import Label
from ckptfix.core.target import Command, Resume, Target
from ckptfix.core.wording import listed
from ckptfix.rules import unchecked
from ckptfix.saves import run_names
from ckptfix.targets import TypedTarget
from ckptfix.targets.command import directory, unknown_flags
from ckptfix.targets.scripts import naming_slips, resuming, script_text, typed_file
from ckptfix.targets.scripts.flag_values import Flag
from ckptfix.targets.scripts.resuming import Resuming

CODE = "resumes-elsewhere"
LATEST = "latest"
_KEYWORDS = (LATEST, "last", "auto", "true", "false", "none")  # Each script gives these its own meaning.


def check(resume: Resume) -> Iterator[Finding]:
    target, folder = resume.target, resume.checkpoint.path
    if not isinstance(target, TypedTarget):
        return
    yield from map(unchecked.finding, target.unchecked)
    is_local_checkpoint = resume.checkpoint.form is Form.CHECKPOINT and not isinstance(folder, Label)
    if target.command and target.is_read and is_local_checkpoint and not resume.loader.picked:
        file = folder / resume.loader.gate if folder.is_dir() else folder
        typed = typed_file.of(target.command) if resume.checkpoint.is_one_file else None
        if resume.checkpoint.is_one_file and (flag := typed_file.folder_for_file(target.command)):
            message = f"{target.command.script} wants a file, so with a folder it would fail or start at step 0"
            yield _finding(message, f"{flag.spelling} {_typed(target.command, file)}")
        else:
            yield from _of_file(target.command, typed, file) if typed else _of_command(target.command, folder)


def pointed_at(target: Target, folder: Path) -> Target:
    """Return the target as it would be if its command's resume flag named this folder."""
    if target.command is None:
        return target
    if typed := typed_file.of(target.command):
        return replace(target, command=typed_file.pointed_at(target.command, typed, folder))
    command, path = target.command, str(folder.absolute())
    if own := _folder_flag(command):
        command = replace(command, words=(*command.words, own.spelling, path))
    flag = (resuming.of(command) or Resuming()).flag
    return replace(target, command=replace(command, flags={**command.flags, flag: path}))


def named_save(target: Target, run: Path) -> Path | None:
    """Return the one folder or file that the command is known to load. `latest` names none."""
    command = target.command
    if command and (typed := typed_file.of(command)):
        return typed_file.located(command, typed, run)
    way = command and resuming.of(command)
    if not (command and way):
        return directory(command) / flag.value if command and (flag := _folder_flag(command)) else None
    asked, output = resuming.value(command, way.flag), resuming.value(command, resuming.OUTPUT)
    if not asked or asked.lower() in _KEYWORDS or "resume_from_huggingface" in command.flags:
        return None
    if not way.keeps_only_name:
        return directory(command) / asked
    return directory(command) / output / _last_part(asked) if output else None


def typed_among(target: Target, saves: Sequence[Path]) -> Path | None:
    """Return the save that the resume flag names, by its path or its name, if the script's way is not known."""
    command = target.command
    asked = resuming.value(command, resuming.FLAG) if command and resuming.of(command) is None else None
    if not (command and asked):
        return None
    return next((save for save in saves if asked == save.name or _is_same(directory(command) / asked, save)), None)


def leaves_choice_to_script(target: Target) -> bool:
    """Return whether the command has a word such as `latest`, which the script resolves in a way of its own."""
    asked = resuming.value(target.command, resuming.FLAG) if target.command else None
    return bool(asked and asked.lower() in _KEYWORDS) and has_own_way(target)


def has_own_way(target: Target) -> bool:
    """Return whether the script's source is here, and doesn't show that it resolves `latest` as diffusers' do."""
    command = target.command
    way = command and resuming.of(command)
    return command is not None and script_text.source(command) is not None and not (way and way.knows_latest)


def _of_command(command: Command, folder: Path) -> Iterator[Finding]:
    way = resuming.of(command)
    if slip := _slip(command, folder):
        yield _finding(slip, f"--{resuming.FLAG} {_typed(command, folder)}")
        return
    if resuming.value(command, resuming.FLAG) and resuming.never_resumes_trainer(command):
        message = f"{command.script} never gives --{resuming.FLAG} to `train`, so the Trainer would start at step 0"
        needs = f"have the script call `train({resuming.FLAG}=...)`"
        yield Finding(CODE, Severity.WARNING, message, needs=needs, is_silent=True)
        return
    if way is None and (flag := _folder_flag(command)) and folder.is_dir():
        if not _is_same(named := directory(command) / flag.value, folder):
            yield _finding(f"{command.script} would {_attempt(named)}", f"{flag.spelling} {_typed(command, folder)}")
        return
    if way is None:
        is_found = script_text.source(command) is not None
        yield _not_checked(f"ckptfix can't tell from {command.script}" if is_found else f"{command.script} is not here")
        return
    asked = resuming.value(command, way.flag)
    if not asked:
        if way.flag not in unknown_flags(command):
            yield _not_checked(f"it has no --{way.flag}")
    elif way.keeps_only_name and (asked != LATEST or way.knows_latest):
        yield from _by_name(command, asked, folder)
    elif _is_keyword(command, asked) or "resume_from_huggingface" in command.flags:
        yield _not_checked(f"ckptfix doesn't know where {command.script} finds {asked}")
    elif folder.is_file() and (directory(command) / asked).is_dir():
        yield _not_checked(f"ckptfix doesn't know which file {command.script} takes from {asked}")
    elif not _is_same(directory(command) / asked, folder):
        if _starts_elsewhere(command, Path(asked).parent):
            yield _not_checked(f"there is no {asked} here")
        else:
            message = f"{command.script} would {_attempt(directory(command) / asked)}"
            yield _finding(message, f"--{way.flag} {_typed(command, folder)}")


def _folder_flag(command: Command) -> Flag | None:
    flag = typed_file.folder_flag(command)
    return flag if flag and flag.value.lower() not in _KEYWORDS else None


def _of_file(command: Command, typed: typed_file.TypedFile, file: Path) -> Iterator[Finding]:
    named = typed_file.located(command, typed, file.parent)
    if named is None:
        yield _not_checked(f"ckptfix doesn't know where {command.script} finds {typed.path}, or what for")
    elif not _is_same(named, file):
        instead = f"load {named}" if named.exists() else f"not find {named}, and then fail or start at step 0"
        yield _finding(f"{command.script} would {instead}", f"{typed.key}{_typed(command, file)}")
    elif not _is_same(directory(command) / typed.path, file):
        yield _not_checked(f"there is no {typed.path} here, so {command.script} must join it to its output folder")


def _slip(command: Command, folder: Path) -> str | None:
    """Return how a script of the user's own would miss this folder by the way that it handles names, or None."""
    asked, output = resuming.value(command, resuming.FLAG) or "", resuming.value(command, resuming.OUTPUT)
    if asked.endswith("/") and naming_slips.parses_end_of_path(command):
        return f"{command.script} takes its step from the end of the path, and would fail on the slash there"
    is_in_run = output and _is_same(directory(command) / output, folder.parent) and folder.parent.is_dir()
    if asked == LATEST and is_in_run and naming_slips.sorts_as_text(command):
        last = max(path.name for path in (folder, *folder.parent.glob("checkpoint[-_][0-9]*")))
        if last != folder.name:
            return f"{command.script} sorts the names as text, so `latest` would take {last}"
    return None


def _is_keyword(command: Command, asked: str) -> bool:
    return asked.lower() in _KEYWORDS and not resuming.takes_as_path(command, asked)


def _by_name(command: Command, asked: str, folder: Path) -> Iterator[Finding]:
    """Yield the findings for a script that keeps only the checkpoint's name, and looks for it in `--output_dir`."""
    folder = Path(os.path.abspath(folder)) if folder.name in ("", "..") else folder  # noqa: PTH100
    output, name = resuming.value(command, resuming.OUTPUT), _last_part(asked)
    run = directory(command) / output if output else None
    is_placed = bool(output) and not _starts_elsewhere(command, Path(output or ""))
    naming = f"--{resuming.FLAG} {shlex.quote(folder.name)}"
    if run and is_placed and not _is_same(run / folder.name, folder):
        naming = f"--{resuming.OUTPUT} {_typed(command, folder.parent)} {naming}"

    if not name:
        message = f"{command.script} keeps only what follows the last slash of --{resuming.FLAG}, which is nothing"
        yield _finding(message, naming)
    elif not (run and is_placed):
        if asked != LATEST and name != folder.name:
            yield _finding(f"{command.script} would load {name}, and not this checkpoint", naming)
        elif resuming.OUTPUT not in unknown_flags(command):
            yield _not_checked(f"there is no {output} here" if output else f"it has no --{resuming.OUTPUT}")
    elif asked == LATEST:
        if instead := _of_latest(run, folder):
            yield _finding(instead, naming)
    elif not _is_same(run / name, folder):
        way = "keeps only the checkpoint's name, and looks for it in --output_dir"
        yield _finding(f"{command.script} {way}, so it would {_attempt(run / name)}", naming)


def _of_latest(run: Path, folder: Path) -> str | None:
    """Return what `latest` would do in place of loading the folder, or None if it would load it.

    The folder may not have been written yet.
    """
    entries = set(run.iterdir()) if run.is_dir() else set()
    if _is_same(run, folder.parent):
        entries.add(run / folder.name)
    picks, unparsable = run_names.as_diffusers_lists(entries)
    if unparsable:
        return f"`latest` would crash on {listed(path.name for path in unparsable)}"
    if not picks:
        return f"`latest` finds no name in {run} that starts with `checkpoint`, so training would start at step 0"
    if all(_is_same(pick, folder) for pick in picks):
        return None
    return f"`latest` would take {listed(picks, conjunction='or')}"


def _starts_elsewhere(command: Command, needed: Path) -> bool:
    """Return whether the command is meant for another directory or machine.

    That is assumed if neither the script nor the `needed` folder is here.
    """
    return script_text.source(command) is None and not os.path.isdir(directory(command) / needed)  # noqa: PTH112


def _last_part(path: str) -> str:
    """Return the last part of a path. Unlike `Path.name`, it is empty after a trailing slash."""
    return os.path.basename(path)  # noqa: PTH119


def _is_same(first: Path, second: Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def _attempt(path: Path) -> str:
    """Return the words for what the script would do with this path: load it, or fail on it."""
    return f"load {path}" if os.path.exists(path) else f"fail on {path}, which doesn't exist"  # noqa: PTH110


def _typed(command: Command, path: Path) -> str:
    """Return a path as it must be typed in this command, quoted for the shell."""
    return shlex.quote(str(path.absolute() if directory(command).parts else path))


def _finding(message: str, flags: str) -> Finding:
    return Finding(CODE, Severity.WARNING, message, needs=f"pass {flags}")


def _not_checked(reason: str) -> Finding:
    return unchecked.finding(f"which folder the command loads is not checked: {reason}")
