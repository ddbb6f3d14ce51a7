"""The run was saved with another base model than the one that is named now.

The earlier name is from the hook's record, or from an adapter's config. Only the last part of the two names is
compared, so it may be the same model under another name, and this is only a warning. If both are folders on this
machine and their weights differ, it is a condition. An adapter on another base loads without a word, and has learned
nothing about it.
"""

from collections.abc import Iterator
from pathlib import Path

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Command, Resume
from ckptfix.saves import peft_files
from ckptfix.store.record import fingerprint, last_part
from ckptfix.targets.command import directory, script_flags
from ckptfix.targets.scripts import script_text
from ckptfix.targets.shell_syntax import unresolved

CODE = "base-changed"
_FLAGS = ("model_name_or_path", "model_name", "model_id", "model_path", "base_model")


def check(resume: Resume) -> Iterator[Finding]:
    command, base = resume.target.command, resume.target.base
    in_config = peft_files.config_of(resume.checkpoint)[1].get("base_model_name_or_path")
    # Under the hook the command's `flags` are the Trainer's arguments, so only its words show what was typed.
    flags = {**script_flags(command.words[command.script_at + 1 :]), **command.flags} if command else {}
    typed = next((name for flag in _FLAGS if (name := flags.get(flag)) and not unresolved(name)), None)
    old_base, new_base = resume.checkpoint.base, base and base.location
    if command and isinstance(in_config, str) and typed:
        if _mentions_model(command, in_config):  # Then the flag is for another model, such as a teacher.
            return
        old_base, new_base = in_config, typed
    if not (old_base and new_base) or last_part(old_base) == last_part(new_base):
        return
    message = f"it was trained on {last_part(old_base)}, and the base is now {last_part(new_base)}"
    if command and _have_other_weights(directory(command) / old_base, directory(command) / new_base):
        needs = f"resume on {last_part(old_base)}"
        yield Finding(CODE, Severity.WARNING, f"{message}, whose weights differ", needs=needs, is_silent=True)
    else:
        yield Finding(CODE, Severity.WARNING, message)


def _mentions_model(command: Command, model: str) -> bool:
    """Return whether another flag gives this model, or the script names it and has no flag whose default it is."""
    text = script_text.read(command)
    is_default = text is not None and any(text.defaults.get(flag) == model for flag in _FLAGS)
    is_in_source = text is not None and bool(text.flags) and script_text.names_file(command, model) and not is_default
    return is_in_source or any(word.rpartition("=")[2] == model for word in command.words)


def _have_other_weights(old_folder: Path, new_folder: Path) -> bool:
    """Return whether two model folders have a safetensors file of the same name and size, but with other bytes.

    Files of one name and size have the same tensors in the same dtype, so other bytes mean other numbers.
    """
    try:
        pairs = [(file, new_folder / file.name) for file in old_folder.glob("*.safetensors")]
        alike = [(a, b) for a, b in pairs if b.is_file() and a.stat().st_size == b.stat().st_size]
        return any(fingerprint(a) != fingerprint(b) for a, b in alike)
    except (OSError, ValueError):
        return False
