"""A training command, split into environment, launcher, script and flags."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import PurePath

from ckptfix.errors import CkptfixError
from ckptfix.target import Command
from ckptfix.targets import launcher

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SECRET = re.compile(r"(--[\w-]*token|[A-Z_]*(TOKEN|KEY|SECRET|PASSWORD))(=.*)?", re.DOTALL)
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


def parse(typed: Sequence[str]) -> Command:
    words = split(typed)
    at = next((i for i, word in enumerate(words) if word.endswith(".py") and not word.startswith("-")), None)
    if at is None:
        raise CkptfixError(
            f"the training command `{shlex.join(without_secrets(words))}` names no .py script. Give one PATH, then "
            "`--` and the line that starts the training, such as: accelerate launch train_dreambooth_lora.py --rank 4"
        )
    environment = dict(os.environ) | {m[1]: m[2] for word in words[:at] if (m := ASSIGNMENT.fullmatch(word))}
    launch = launcher.read(words[:at], _flags(words[:at]), environment)
    flags = script_flags(words[at + 1 :])
    return Command(PurePath(words[at]).name, flags, launch, tuple(words), at)


def script_flags(words: Sequence[str]) -> dict[str, str | None]:
    return {_full_name(flag): value for flag, value in _flags(words).items()}


def without_secrets(typed: Sequence[str]) -> list[str]:
    """The command less its tokens, for printing. ckptfix reads the same from it."""
    words, kept = iter(split(typed)), []
    for word in words:
        if not (match := _SECRET.fullmatch(word)):
            kept.append(word)
        elif word.startswith("--") and not match[3]:
            next(words, None)
    return kept


def redacted(text: str, command: Command) -> str:
    """For what the script printed, which may repeat its flags."""
    for word in set(command.words) - set(without_secrets(command.words)):
        if (secret := word.rpartition("=")[2]) and not secret.startswith("--"):
            text = text.replace(secret, "***")
    return text


def split(typed: Sequence[str]) -> list[str]:
    if len(typed) != 1:
        return list(typed)
    try:  # The whole command in quotes.
        return shlex.split(typed[0].replace("\\\n", " "))
    except ValueError as error:
        raise CkptfixError(f"the training command can't be split into words: {error}") from error


def _flags(words: Sequence[str]) -> dict[str, str | None]:
    flags: dict[str, str | None] = {}
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            flags[flag.replace("-", "_")] = value if equals else None if following.startswith("--") else following
    return flags


def _full_name(flag: str) -> str:
    completions = [known for known in _READ_FLAGS if known.startswith(flag)]
    return completions[0] if len(completions) == 1 and len(flag) > 3 else _ALIASES.get(flag, flag)
