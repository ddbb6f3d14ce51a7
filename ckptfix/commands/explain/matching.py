"""Find known error messages in pasted text, however a terminal, launcher or web page has wrapped or decorated it."""

import re
from dataclasses import replace
from difflib import get_close_matches

from ckptfix.commands.explain.catalogue import Explanation, Message, codes, messages

_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_RANKS = re.compile(r"^\[(rank|default)\d+\]:", re.MULTILINE)
# rich and IPython show the lines around each frame, which may hold the text of errors that were never raised.
_LISTINGS = re.compile(r"^(│[ ❱]+\d+ .*| {2,}\d+ {1,}(raise|assert|f?[\"']).*)$", re.MULTILINE)
_IGNORED = re.compile("[\\s\0'\"`\u2018\u2019\u201c\u201d\u2500-\u257f]+")
_NEW_LINE = re.compile(r"\n(?=\s*(File \"|Traceback|[\w.]*(Error|Exception|Warning)\b))")
_BREAK, _GAP = "\x01", "[^\x01]{0,400}?"
_SYMPTOM = "symptom"


def explanations(text: str) -> list[Explanation]:
    """Return the explanations of the finding codes and known error messages in the text.

    Of the error messages, the last to occur comes first, since that is the error that stopped the run.
    """
    if (code := _as_code(text)) in codes():
        return [codes()[code]]
    plain = _RANKS.sub("", _COLOURS.sub("", text.replace("\0", "")))
    normalized = _normalize(_NEW_LINE.sub(_BREAK, _LISTINGS.sub("", plain)))
    by_kind: dict[object, tuple[int, Message]] = {}
    for message in messages():
        if (position := _last_match_end(message, normalized)) is not None:
            by_kind.setdefault(message.kind or message, (position, message))
    symptom = by_kind.pop(_SYMPTOM, None)
    found = [
        _with_matching_title(message, normalized) for _, message in sorted(by_kind.values(), key=lambda pair: -pair[0])
    ]
    if "Traceback" not in plain:  # It may be a report of ckptfix's own.
        words = dict.fromkeys(re.findall(r"(?<![\w/-])[a-z0-9]+(?:-[a-z0-9]+)+(?![\w/-])", plain))
        found = [*(codes()[word] for word in words if word in codes()), *found]
    # A symptom, such as a NaN in the progress bar, doesn't explain a crash whose cause is unknown.
    is_crash = "Traceback" in plain
    return found or ([symptom[1].explanation] if symptom and not is_crash else [])


def similar_codes(text: str) -> list[str]:
    """Return the finding codes that a short text may be a misspelling of."""
    return get_close_matches(_as_code(text), codes(), cutoff=0.7) if len(text) < 50 else []


def _as_code(text: str) -> str:
    return text.strip().strip("`'\"").lower().replace("_", "-")


def _normalize(text: str) -> str:
    """Return the text case-folded, and without white space, NULs, quotes and box-drawing characters."""
    return _IGNORED.sub("", text).casefold()


def _last_match_end(message: Message, normalized: str) -> int | None:
    """Return where the last match of this message ends in the text, or None if it doesn't match."""
    is_traceback = "traceback" in normalized or ".py,line" in normalized
    if message.near and is_traceback and not any(_normalize(word) in normalized for word in message.near):
        return None
    if any(_normalize(word) in normalized for word in message.unless):
        return None
    return max(
        (match.end() for phrase in message.phrases for match in _pattern(phrase).finditer(normalized)), default=None
    )


def _pattern(phrase: str) -> re.Pattern[str]:
    return re.compile(_GAP.join(map(re.escape, _normalize(phrase).split("…"))))


def _with_matching_title(message: Message, normalized: str) -> Explanation:
    """Return the message's explanation, titled with the variant of its text that the user saw."""
    matched_patterns = [pattern for pattern in map(_pattern, message.phrases) if pattern.search(normalized)]
    matching_texts = [
        text for text in message.texts if any(pattern.search(_normalize(text)) for pattern in matched_patterns)
    ]
    title = next(
        (text for text in matching_texts if _normalize(text) in normalized), (matching_texts or message.texts)[0]
    )
    return replace(message.explanation, title=title)
