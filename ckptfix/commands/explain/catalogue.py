"""The explanations, as data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from ckptfix.trainers.registry import all_rules

_ARGUMENTS = {"inspect": "PATH", "verify": "PATH", "export": "PATH --to TOOL --output DIR", "diff": "A B --json"}
_FINAL = ("not-plain-lora", "settings-malformed")  # Another export would be refused alike.


class Fault(Enum):
    FILES = "files"
    SCRIPT = "script"
    EITHER = "either"
    ENVIRONMENT = "environment"
    NEITHER = "neither"
    NOTHING = "nothing"

    @property
    def told(self) -> str:
        return {
            Fault.FILES: "The files.",
            Fault.SCRIPT: "The script or its flags, and not the files.",
            Fault.EITHER: "The files or the script. The first command tells which.",
            Fault.ENVIRONMENT: "The machine or its libraries.",
            Fault.NEITHER: "Neither side need be. Their numbers differ, so diff exits 1.",
            Fault.NOTHING: "Nothing. It is for your information.",
        }[self]


@dataclass(frozen=True)
class Explanation:
    title: str  # The message, or the finding's code.
    happened: str
    fault: Fault
    commands: tuple[str, ...]
    findings: tuple[str, ...]


@dataclass(frozen=True)
class Message:
    """messages.yaml says what each field means."""

    section: str
    texts: tuple[str, ...]
    phrases: tuple[str, ...]
    near: tuple[str, ...]
    kind: str | None
    explanation: Explanation


def _read(name: str) -> Any:
    return yaml.load(Path(__file__).with_name(name).read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


@cache
def messages() -> tuple[Message, ...]:
    def message(section: str, own: Mapping[str, Any]) -> Message:
        findings = tuple(own.get("findings", ()))
        explanation = Explanation(own["texts"][0], own["happened"], Fault(own["fault"]), tuple(own["type"]), findings)
        phrases, near = tuple(own["match"]), tuple(own.get("near", ()))
        return Message(section, tuple(own["texts"]), phrases, near, own.get("kind"), explanation)

    return tuple(message(section, own) for section, entries in _read("messages.yaml").items() for own in entries)


@cache
def codes() -> Mapping[str, Explanation]:
    saved = _read("codes.yaml")
    faults = {code: Fault(fault) for fault, own in saved["faults"].items() for code in own}
    texts = {code: (verb, text) for verb in ("verify", "export", "diff") for code, text in saved[verb].items()}
    texts |= {rule.code: ("inspect", rule.explanation.strip()) for rule in all_rules()}

    def explanation(code: str, verb: str, text: str) -> Explanation:
        fault = faults.get(code, Fault.NOTHING if verb == "diff" else Fault.EITHER)
        verb = "inspect" if code in _FINAL else verb
        first = f"ckptfix {verb} {_ARGUMENTS[verb]}" + " -- COMMAND" * (fault in (Fault.SCRIPT, Fault.EITHER))
        named = re.findall(r"`(ckptfix [a-z-]+ [^`]+)`", " ".join(text.split()))
        return Explanation(code, text, fault, tuple(dict.fromkeys([first, *named])), (code,))

    return {code: explanation(code, *own) for code, own in sorted(texts.items())}
