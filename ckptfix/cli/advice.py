"""Build the last line of a report, which says what to type next."""

import os
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ckptfix.cli.screen import printable
from ckptfix.commands.inspect import Inspection
from ckptfix.core.behavior import HowToResume
from ckptfix.core.checkpoint import Form
from ckptfix.core.errors import CkptfixError
from ckptfix.core.findings import Safety, Verdict
from ckptfix.core.label import Label
from ckptfix.core.sharding import Engine
from ckptfix.core.target import Method
from ckptfix.rules.files import backups_remain
from ckptfix.saves import lora_files
from ckptfix.targets import TargetOptions, choice
from ckptfix.targets.command import without_secrets
from ckptfix.targets.scripts import resuming
from ckptfix.trainers import run_folder


@dataclass(frozen=True)
class Call:
    """What the user typed, so that the next command keeps it."""

    path: Path
    target: TargetOptions
    output: Path | None = None

    def line(self, verb: str, *extra: str) -> str:
        """Return the ckptfix command `verb` with the same path and options, without secrets and quoted for a shell."""
        words = ["ckptfix", verb, typed(self.path), *extra]
        if self.output:
            words += ["--output", typed(self.output)]
        for option, value in asdict(self.target).items():
            if value and option != "command":
                words += [f"--{option.replace('_', '-')}", str(value)]
        if self.target.command:
            words += ["--", *without_secrets(self.target.command)]
        return pasteable(words)


def pasteable(words: Iterable[str]) -> str:
    """Join words into a line for a shell.

    What can't be shown goes as `$'\\xNN'`, which bash and zsh turn back into the same bytes.
    """

    def quoted(word: str) -> str:
        if printable(word) == word:
            return shlex.quote(word)
        plain = {char for char in word if printable(char) == char} - set("\\'!")
        return "$'" + "".join(c if c in plain else "".join(f"\\x{b:02x}" for b in os.fsencode(c)) for c in word) + "'"

    return " ".join(map(quoted, words))


def typed(path: Path) -> str:
    """Return the path as an argument, with `./` in front if it would look like an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def next_step(result: Inspection, call: Call) -> str:
    """Return the most pressing thing to do after this inspection, as a command or as advice."""
    errors = [finding for finding in result.findings if finding.is_error]
    if remains := [finding.needs for finding in result.findings if finding.code == backups_remain.CODE]:
        return remains[0] or ""
    if result.verdict is Verdict.LOST:
        advice = "go back to an earlier checkpoint, or to another copy of this one"
        run = _run_with_others(result.path)
        return f"{advice}; `{pasteable(['ckptfix', 'latest', typed(run)])}` finds the newest" if run else advice
    if unanswered := [finding.needs for finding in errors if finding.needs and not finding.fix]:
        return unanswered[0]
    if any(finding.fix and finding.fix.safety is Safety.LOSSY for finding in errors):
        return call.line("repair", "--lossy")
    if any(finding.fix and finding.fix.safety is not Safety.LOSSY for finding in result.findings):
        return call.line("repair")
    if needs := [finding.needs for finding in result.findings if finding.needs]:
        return "; ".join(needs)
    if sharding := result.resume and result.resume.checkpoint.sharding:
        if sharding.empty_files:
            return Call(call.path, TargetOptions()).line("consolidate", "--output", "DIR")
        if sharding.engine is Engine.ZERO:
            return resume_step(result)
    if result.resume and result.resume.checkpoint.form is Form.MODEL:
        has_lora = lora_files.WEIGHTS in result.resume.checkpoint.listing
        return "load it with from_pretrained" + (f", then load_lora_weights({str(result.path)!r})" if has_lora else "")
    loader = result.resume and result.resume.loader
    can_use_base = loader and loader.adapters and loader.method is not Method.ACCELERATE
    wants_base = can_use_base and not (result.target.base or result.target.command)
    logged_base = result.resume and result.resume.checkpoint.logged_base
    return call.line("verify", *(["--base", logged_base or "MODEL"] if wants_base else []))


def _run_with_others(save: Path) -> Path | None:
    """Return the folder that a save lies in, if that is a run with other saves."""
    with suppress(CkptfixError, OSError):
        saves = () if isinstance(save, Label) else run_folder.read(save.parent).checkpoints
        return save.parent if save in saves and len(saves) > 1 else None
    return None


def resume_step(result: Inspection) -> str:
    """Return the advice on how to resume training from this checkpoint."""
    how = result.resume.loader.behavior.how_to_resume if result.resume else HowToResume()
    if how.call:
        return f"resume with {how.call.format(path=str(result.path))}"
    if how.flag:
        return f"train with {how.flag} {pasteable([typed(result.path)])}"
    way = resuming.of(result.target.command) if result.target.command else None
    takes_path = choice.is_own_script(result.target) and not (way and way.keeps_only_name)
    if takes_path or (result.resume and not result.resume.loader.counts_steps):
        return "resume your training from this folder"
    return f"train with --resume_from_checkpoint {pasteable([result.path.absolute().name])}"
