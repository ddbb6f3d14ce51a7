"""Split a training command into environment, launcher, script and flags."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from ckptfix.core.errors import CkptfixError
from ckptfix.core.target import Command
from ckptfix.targets import launcher, secrets, shell
from ckptfix.targets.shell_syntax import needs_shell, unresolved

ASSIGNMENT = shell.ASSIGNMENT
# argparse accepts any unambiguous start of a flag. These are the flags that ckptfix reads.
_READ_FLAGS = (
    *("pretrained_model_name_or_path", "revision", "variant", "mixed_precision", "push_to_hub"),
    *("rank", "lora_alpha", "use_dora", "train_text_encoder", "optimizer", "use_8bit_adam"),
    *("learning_rate", "text_encoder_lr", "scale_lr", "train_batch_size", "gradient_accumulation_steps"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "adam_weight_decay", "adam_weight_decay_text_encoder"),
    *("use_ema", "use_rslora", "use_adafactor", "lora_layers", "lora_blocks", "model_config_name_or_path"),
    *("prodigy_beta3", "prodigy_decouple", "prodigy_use_bias_correction", "prodigy_safeguard_warmup"),
)
_ALIASES = {"lora_rank": "rank", "lr": "learning_rate"}
# Other trainers have flags of these names, so they are not taken for abbreviations.
_WHOLE_FLAGS = ("text_encoder", "model", "model_config", "scale", "optim")
# These take no value, so a variable that follows one of them holds more flags.
_SWITCH = r"^--(use_|enable_|allow_|with_|train_text|push_to_hub|gradient_checkpointing|scale_lr|center_crop|random_)"


def parse(typed: Sequence[str]) -> Command:
    """Return the command's script, flags and launcher settings.

    A flag whose value can't be resolved is left out of `flags`. `unknown_flags` lists those.
    """
    words = shell.read(typed).words
    script_index = shell.script_at(words)
    if script_index is None:
        raise CkptfixError(
            f"the training command `{shlex.join(without_secrets(typed))}` names no .py script, and no module after "
            "-m. Give one PATH, then `--` and the line that starts the training, such as: "
            "accelerate launch train_dreambooth_lora.py --rank 4"
        )
    environment = {**os.environ, **dict(shell.assignments(words[:script_index]))}
    launch = launcher.read(words[:script_index], dict(_flags(words[:script_index])), environment)
    flags = {
        flag: value for flag, value in script_flags(words[script_index + 1 :]).items() if not unresolved(value or "")
    }
    script = words[script_index]
    name = PurePath(script).name if script.endswith(".py") else f"{script.rpartition('.')[2]}.py"
    return Command(name, flags, launch, words, script_index)


def script_flags(words: Sequence[str]) -> dict[str, str | None]:
    """Return the value of each flag by its full name. As in argparse, the last of a repeated flag counts."""
    return {_full_name(flag): value for flag, value in _flags(words)}


def unknown_flags(command: Command) -> dict[str, str]:
    """Map each of the script's flags whose value can't be resolved to the variable that is at fault.

    A variable that is not the value of a flag may hold any flags at all. It is listed under the empty name.
    """
    words = command.words[command.script_at + 1 :]
    unknown = {flag: found for flag, value in script_flags(words).items() if (found := unresolved(value or ""))}
    for previous, word in zip(("", *words), words, strict=False):
        takes_value = previous.startswith("--") and "=" not in previous and not re.search(_SWITCH, previous)
        if (found := unresolved(word)) and word == found and (not takes_value or "@" in word):
            unknown[""] = found
    return unknown


def directory(command: Command) -> Path:
    """Return the folder that the command's relative paths start from. It may not exist on this machine."""
    return shell.directory(command.words[: command.script_at])


def script_path(command: Command) -> Path:
    """Return where the script's file would be. A module is looked for as Python does, but nothing is imported."""
    word, start = command.words[command.script_at], directory(command)
    if word.endswith(".py") or not shell.MODULE.fullmatch(word):
        return start / word
    variables = {**os.environ, **dict(shell.assignments(command.words[: command.script_at]))}
    roots = [
        start,
        *(start / entry for entry in variables.get("PYTHONPATH", "").split(os.pathsep)),
        *map(Path, sys.path),
    ]
    stem = word.replace(".", "/")
    files = [root / file for root in roots for file in (f"{stem}/__main__.py", f"{stem}.py")]
    return next(filter(Path.is_file, files), files[1])


def without_secrets(typed: Sequence[str]) -> list[str]:
    """Return the command without its keys, tokens and passwords, for printing. ckptfix reads the same from it."""
    line = shell.read(typed)
    return secrets.removed(line.words, line.assigned)


def redacted(text: str, command: Command) -> str:
    """Mask the secrets in what the script printed or raised, which may repeat its flags."""
    return secrets.redacted(text, command.words)


def split(typed: Sequence[str]) -> list[str]:
    """Return the words to start the command with. Text that only a shell could run is refused."""
    if len(typed) != 1:
        return list(typed)
    line = shell.read(typed)
    outside_quotes = re.sub(r"'[^']*'|\\.", "", typed[0])
    has_unknown = any(found in outside_quotes for word in line.words if (found := unresolved(word)))
    if has_unknown or not line.is_alone or needs_shell(typed[0]):
        raise CkptfixError(
            "the quoted command has several programs, a redirection or a variable that is not exported. "
            "Let your shell read it: put `ckptfix run --` directly before the training command, without the quotes"
        )
    return list(line.words)


def _flags(words: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Yield the name of each long flag, with underscores for hyphens, and its value or None."""
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        if word.startswith("--") and " " not in word.partition("=")[0]:
            flag, equals, value = word[2:].partition("=")
            yield flag.replace("-", "_"), value if equals else None if _is_option(following) else following


def _is_option(word: str) -> bool:
    """Return whether the word is an option. A negative number is a value, and so is text with a space in it."""
    return bool(re.match(r"--|-[A-Za-z]", word)) and " " not in word.partition("=")[0]


def _full_name(flag: str) -> str:
    """Return the flag that an abbreviation or an alias stands for, and any other flag as it is."""
    completions = [known for known in _READ_FLAGS if known.startswith(flag)]
    is_abbreviation = len(completions) == 1 and len(flag) > 3 and flag not in _WHOLE_FLAGS
    return completions[0] if is_abbreviation else _ALIASES.get(flag, flag)
