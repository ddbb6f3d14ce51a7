"""Keep keys, tokens and passwords out of what ckptfix prints. People paste its reports into public issues."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

MASK = "***"
_SECRET_WORD = (
    r".*(token|secrets?|password|passwd|passphrase|credentials?|webhook|cookies?)"
    r"|(api|access|private|secret|wandb)?key|pass|auth|authorization|sig|signature|sas|dsn|pat|pwd|pw|passcode|login|jwt|bearer"
)
# In training, a token is more often part of a text, and a key is more often a column or the name of a tensor.
_HARMLESS_BEFORE = frozenset(
    "placeholder initializer modifier trigger special pad eos bos eot unk sep cls mask class instance concept new "  # noqa: SIM905
    "start end stop per max min num image video audio prompt caption text label input target data dataset column "
    "metric monitor sort model state dict cache first second single two forward backward".split()
)
_HARMLESS_AFTER = frozenset(
    "length len count abstraction warmup string dropout drop merging merge dim size type ids weight weights loss "  # noqa: SIM905
    "level ratio path file dir name prefix column error frame frames".split()
)
_ABBREVIATED = ("--hub_token", "--hf_token")  # argparse accepts any unambiguous start of a flag.
_URL_LOGIN = r"(?<=://)[^/\s'\"]+@"
# These are the value of an HTTP header, and the path of a chat service's webhook.
_IN_HEADER = (
    r"(?i)(\b(?:authorization|cookie|[\w-]*(?:api-?key|-token)): *(?:(?:basic|bearer|token) )?|^Bearer )[^\s'\"]+"
)
_IN_WEBHOOK = r"(?i)(://hooks\.[^/\s]+/|://[^\s'\"]*?/(?:webhooks?/|bot(?=[0-9]+:)))[^\s'\"]+"
_HUB_TOKEN = r"\bhf_(?:oauth_[\w.-]+|[A-Za-z0-9]{30,})"
# GitHub, GitLab, Slack, AWS, Google, W&B, OpenAI and Anthropic mark their keys with a prefix, and a JWT has one too.
_MARKED_KEY = (
    r"(?<![\w-])(?:gh[pousr]_\w{30,}|github_pat_\w{20,}|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}"
    r"|AIza[\w-]{35}|wandb_v1_\w{20,}|sk-(?=[\w-]*[A-Z])[\w-]{32,}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]+)"
)
# Under these names, a random word is a label that the command needs.
_LABEL = r"revision|commit|hash|sha|md5|checksum|id$|ids$|name|tag|run$|job|dir|path|folder|out|resum|seed|version"
_SHORT_HUB_TOKEN = r"\bhf_(?:[A-Za-z0-9]{20,}|(?=[a-z0-9]*[A-Z])[A-Za-z0-9]{8,})\b"
_NAMED_VALUE = (
    r"""(?<![\w.-])(?P<name>[\w.-]{1,80})(?:=(?!=)|(?<=\w)["']\s*[:,]\s*(?=["'])|(?P<blank> +))"""
    r"""(?=(?P<value>"[^"]*"|'[^']*'|[^\s,&'")]+))"""
)


def is_secret(name: str) -> bool:
    """Return whether a flag or a variable of this name holds a secret, as `--wandb_api_key` and `HF_TOKEN` do."""
    if name.lstrip("-") == "id_token":  # This is the trigger word of the CogVideoX scripts.
        return False
    if name.startswith("--") and len(name) > 6 and any(flag.startswith(name) for flag in _ABBREVIATED):
        return True
    parts = ["", *re.split(r"[^a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z0-9])", "_", name).lower()), ""]
    for before, part, after in zip(parts, parts[1:], parts[2:], strict=False):
        if part == "sig" and (before or after or name.startswith("-")):  # Outside a URL, this is short for sigma.
            continue
        if name == "PWD" or (part in ("pw", "pat") and not before):  # These may be a folder, a weight or a patience.
            continue
        if not (re.fullmatch(_SECRET_WORD, part) or (before, part) == ("api", "keys") or (part, after) == ("api", "")):
            continue
        is_training_term = part in ("token", "key", "pass") and before in _HARMLESS_BEFORE
        if not is_training_term and after not in _HARMLESS_AFTER:
            return True
    return False


def without_tokens(text: str) -> str:
    """Mask what can only be a secret, whatever surrounds it. Everything that is printed goes through this."""
    if "hf_" in text:
        text = re.sub(_HUB_TOKEN, MASK, text)
    if "://" in text:
        text = re.sub(r"(?<=://)[^/\s:'\"]*:[^/\s'\"]+@", f"{MASK}@", text)
    return re.sub(_MARKED_KEY, MASK, text)


def redacted(text: str, words: Sequence[str] = ()) -> str:
    """Mask the secrets in an exception's text or a script's output, with those of this command and the environment."""
    # A short value such as `1` would be found in every number, so it is masked only where it stands alone.
    for value in sorted({*values(words), *_environment_secrets()}, key=len, reverse=True):
        pattern = re.escape(value) if len(value) >= 6 else rf"(?<![\w.]){re.escape(value)}(?![\w.])"
        text = re.sub(pattern, MASK, text)
    text = re.sub(_IN_WEBHOOK, rf"\1{MASK}", text)
    text = re.sub(r"(?i)(\bBearer |\bauthorization\W+(?:basic|token) )[\w.~+/=-]{8,}", rf"\1{MASK}", text)
    return _masked(re.sub(_SHORT_HUB_TOKEN, MASK, without_tokens(text)))


def removed(words: Sequence[str], assigned: Sequence[str] = ()) -> list[str]:
    """Return a command without its secrets, so that it can be printed and still be run.

    `assigned` has the variables that were expanded in it, as NAME=VALUE.
    """
    secret_values = [value for value in (*values(assigned), *_environment_secrets()) if len(value) >= 8]
    dropped = {at for positions, _ in _secret_arguments(words) for at in positions}
    kept = []
    for at, word in enumerate(words):
        if at not in dropped:
            shown = re.sub(_URL_LOGIN, "", word)
            shown = re.sub(_IN_WEBHOOK, rf"\1{MASK}", re.sub(_IN_HEADER, rf"\1{MASK}", shown))
            for value in secret_values if not os.path.exists(word) else ():  # noqa: PTH110
                shown = re.sub(rf"(?<![\w/-]){re.escape(value)}(?![\w/-])", MASK, shown)
            kept.append(_masked(without_tokens(shown)))
    return kept


def values(words: Sequence[str]) -> set[str]:
    """Return the secrets that a command holds."""
    found = {value for _, value in _secret_arguments(words)}
    for word in words:
        found |= {match["value"].strip("'\"") for match in _named_secrets(word)}
        found |= {match[0].removeprefix(match[1]) for match in re.finditer(_IN_HEADER, word)}
        found |= {login[:-1].rpartition(":")[2] for login in re.findall(_URL_LOGIN, word) if ":" in login}
    return found - {"", MASK}


def _secret_arguments(words: Sequence[str]) -> Iterator[tuple[Iterable[int], str]]:
    """Yield the positions of each flag or assignment that gives a secret, and that secret."""
    for at, word in enumerate(words):
        name, equals, value = word.partition("=")
        following = words[at + 1] if at + 1 < len(words) else "--"
        if equals and re.fullmatch(r"[\w.+-]+", name) and _gives_secret(name, value):
            is_option_value = at > 0 and words[at - 1] in ("-e", "--env", "-x", "--export", "--set", "--override")
            yield (at - 1, at) if is_option_value else (at,), value
        elif re.fullmatch(r"--?[\w.-]+", word) and not following.startswith("--") and not following.endswith(".py"):
            if _gives_secret(word, following):
                yield (at, at + 1), following
        elif _is_override(words, at) and _gives_secret(word, following):
            yield (at, at + 1), following
        elif re.fullmatch(_SHORT_HUB_TOKEN, word) and _gives_secret("", word):
            yield (at,), word


def _is_override(words: Sequence[str], at: int) -> bool:
    """Return whether this word may be the key of a `KEY VALUE` pair, as in `--opts WANDB.API_KEY x`."""
    has_value = at + 1 < len(words) and not words[at + 1].startswith("-")
    is_key = re.fullmatch(r"\w+([._]\w+)+", words[at]) and not words[at].endswith((".py", ".sh"))
    return has_value and bool(is_key)


def _gives_secret(name: str, value: str) -> bool:
    """Return whether the value looks like a key, or has a secret's name and is not true, false or none."""
    if re.fullmatch(_SHORT_HUB_TOKEN, value):
        return not os.path.exists(value)  # noqa: PTH110
    if re.fullmatch(_MARKED_KEY, value) or ("wandb" in name.lower() and re.fullmatch(r"[0-9a-f]{40}", value)):
        return True
    if _is_random(value) and not re.search(_LABEL, name.lower()):
        return True
    if name.lstrip("-") in ("pw", "pat"):  # As a weight or a patience, it is a number.
        return not re.fullmatch(r"[\d.,e+-]{1,7}", value)
    return is_secret(name) and value.lower() not in ("true", "false", "none")


def _is_random(value: str) -> bool:
    """Return whether a value looks generated, as a key does. Its letters and digits alternate too often to be words."""
    if not re.fullmatch(r"[\w+=-]{20,}", value) or os.path.exists(value):  # noqa: PTH110
        return False
    if re.fullmatch(r"[0-9a-f-]{32,}", value):
        return True
    longest = max(re.split(r"[\W_]", value), key=len)
    pieces = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+", longest)
    is_jumbled = len(longest) < 3.5 * len(pieces) or sum(map(str.isdecimal, pieces)) >= 3
    return is_jumbled and (len(longest) >= 16 or (len(longest) >= 10 and len(value) >= 40 and not value.islower()))


def _named_secrets(text: str) -> Iterator[re.Match[str]]:
    """Yield a match for each secret that is written as `token=X`, `"token": "X"` or `--token X`."""
    for match in re.finditer(_NAMED_VALUE, text):
        is_plain_word = match["blank"] and not match["name"].startswith("--")
        value = match["value"].strip("'\"")
        if not is_plain_word and not value.startswith("--") and _gives_secret(match["name"], value):
            yield match


def _masked(text: str) -> str:
    for match in reversed(list(_named_secrets(text))):
        quote = match["value"][0] if match["value"][0] in "'\"" else ""
        text = f"{text[: match.start('value')]}{quote}{MASK}{quote}{text[match.end('value') :]}"
    return text


def _environment_secrets() -> set[str]:
    return {value for name, value in os.environ.items() if len(value) >= 8 and is_secret(name)}


def summary(error: BaseException, redact: Callable[[str], str] = redacted) -> str:
    """Return the error's type and the start of its message on one line, with secrets masked.

    Secrets are masked before the text is shortened, since a part of one could not be recognised.
    """
    words = " ".join(redact(re.sub(r"\x1b\[[0-9;]*m", "", str(error))).splitlines()[:2]).split()
    return f"{type(error).__name__}: {' '.join(words)[:400]}"
