"""Find what is known in pasted text, however a terminal, a launcher or a web page has wrapped and dressed it."""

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
    """The last to occur comes first, since that is the error that stopped the run."""
    if (code := _as_code(text)) in codes():
        return [codes()[code]]
    plain = _RANKS.sub("", _COLOURS.sub("", text.replace("\0", "")))
    squeezed = _squeezed(_NEW_LINE.sub(_BREAK, _LISTINGS.sub("", plain)))
    by_kind: dict[object, tuple[int, Message]] = {}
    for message in messages():
        if (place := _place(message, squeezed)) is not None:
            by_kind.setdefault(message.kind or message, (place, message))
    symptom = by_kind.pop(_SYMPTOM, None)
    found = [_as_seen(own, squeezed) for _, own in sorted(by_kind.values(), key=lambda pair: -pair[0])]
    if "Traceback" not in plain:  # It may be a report of ckptfix's own.
        words = dict.fromkeys(re.findall(r"(?<![\w/-])[a-z0-9]+(?:-[a-z0-9]+)+(?![\w/-])", plain))
        found = [*(codes()[word] for word in words if word in codes()), *found]
    is_crash = "Traceback" in plain  # Of an unknown cause, which a NaN in its progress bar doesn't explain.
    return found or ([symptom[1].explanation] if symptom and not is_crash else [])


def similar_codes(text: str) -> list[str]:
    return get_close_matches(_as_code(text), codes(), cutoff=0.7) if len(text) < 50 else []


def _as_code(text: str) -> str:
    return text.strip().strip("`'\"").lower().replace("_", "-")


def _squeezed(text: str) -> str:
    return _IGNORED.sub("", text).casefold()


def _place(message: Message, squeezed: str) -> int | None:
    is_traceback = "traceback" in squeezed or ".py,line" in squeezed
    if message.near and is_traceback and not any(_squeezed(word) in squeezed for word in message.near):
        return None
    return max(
        (match.end() for phrase in message.phrases for match in _pattern(phrase).finditer(squeezed)), default=None
    )


def _pattern(phrase: str) -> re.Pattern[str]:
    return re.compile(_GAP.join(map(re.escape, _squeezed(phrase).split("…"))))


def _as_seen(message: Message, squeezed: str) -> Explanation:
    """Under the one of its texts that the user has."""
    seen = [pattern for pattern in map(_pattern, message.phrases) if pattern.search(squeezed)]
    alike = [text for text in message.texts if any(pattern.search(_squeezed(text)) for pattern in seen)]
    title = next((text for text in alike if _squeezed(text) in squeezed), (alike or message.texts)[0])
    return replace(message.explanation, title=title)
