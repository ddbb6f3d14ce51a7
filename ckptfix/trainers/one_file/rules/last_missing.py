"""The script resumes from a file of a fixed name, such as `last.ckpt`, and would find none, or an older one.

Lightning's `"last"` then starts at step 0 with only a warning, whatever other checkpoints there are. It looks only in
the folder that it saves to, and with the default logger each start has a new `version_N`. A plain script often starts
again in the same way once `repair` has set its damaged file aside. Copy the checkpoint to go on from to that name, or
pass its path.
"""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Command, Resume
from ckptfix.store import aside
from ckptfix.targets.scripts import script_text, typed_file
from ckptfix.trainers.one_file import run_files

CODE = "last-missing"
_TYPED = re.compile(r"(resume|ckpt|checkpoint|restore|continue)[\w.-]*[ =]last( |$)")  # Also Hydra's `key=value`.
_FIXED = re.compile(r"""ckpt_path\s*=\s*["']last["']\s*[,)]""")
# With one of these, Lightning may save to the same folder at each start.
_SAME_FOLDER = re.compile(r"dirpath|\bversion\s*=|[.-]version\b|config|hydra|SLURM", re.IGNORECASE)


def check(resume: Resume) -> Iterator[Finding]:
    command, path = resume.target.command, resume.checkpoint.path
    path = path / resume.loader.gate if path.is_dir() else path
    if command is None or not resume.checkpoint.is_one_file or not path.is_file() or typed_file.of(command):
        return
    typed, source = " ".join(command.words[command.script_at + 1 :]), script_text.source(command) or ""
    if resume.loader.behavior.name != "Lightning" or not (_TYPED.search(typed) or _FIXED.search(source)):
        yield from _of_files_set_aside(command, path)
    elif _is_in_numbered_version(path) and "ModelCheckpoint(" in source and not _SAME_FOLDER.search(source + typed):
        message = 'the script looks for "last" in a new version folder, so it would start at step 0'
        yield Finding(CODE, Severity.WARNING, message, needs=f'give it {path} in place of "last"', is_silent=True)
    elif not (taken := max(path.parent.glob("last*.ckpt"), key=lambda file: file.lstat().st_mtime, default=None)):
        yield _of_absent(path, "last.ckpt", 'the script resumes from "last", and with no last.ckpt it would')
    elif run_files.is_further(path, taken):
        message = f'"last" is the last*.ckpt with the newest time, so the script would take {taken.name} instead'
        yield Finding(CODE, Severity.WARNING, message, needs=f'give it {path} in place of "last"', is_silent=True)


def _is_in_numbered_version(path: Path) -> bool:
    return path.absolute().match("version_[0-9]*/checkpoints/*")


def _of_files_set_aside(command: Command, path: Path) -> Iterator[Finding]:
    """Yield a finding if the command or the script names a file that was set aside, and hasn't been written again."""
    typed = {Path(word.rpartition("=")[2]).name for word in command.words[command.script_at + 1 :]}
    for name in sorted({file.name for file in aside.listing(path.parent)}):
        is_named = name in typed or script_text.names_file(command, name)
        if is_named and path.name not in typed and not path.with_name(name).exists():
            yield _of_absent(path, name, f"{name} was set aside, and if the script resumes from that name it may")


def _of_absent(path: Path, name: str, beginning: str) -> Finding:
    needs = shlex.join(["cp", str(path), str(path.with_name(name))])
    return Finding(CODE, Severity.WARNING, f"{beginning} start at step 0", needs=needs, is_silent=True)
