"""Load the explanations of error messages and of finding codes."""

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
# For these codes the advice is to run `inspect`, since another export would be refused in the same way.
_NOT_WORTH_RETRYING = ("not-plain-lora", "settings-malformed")


class Fault(Enum):
    """Which side is to blame for an error or a finding."""

    FILES = "files"
    SCRIPT = "script"
    EITHER = "either"
    ENVIRONMENT = "environment"
    NEITHER = "neither"
    NOTHING = "nothing"

    @property
    def told(self) -> str:
        """Return the text that tells the user what is at fault."""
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
    """A known error message. messages.yaml says what each field means."""

    section: str
    texts: tuple[str, ...]
    phrases: tuple[str, ...]
    near: tuple[str, ...]
    unless: tuple[str, ...]
    kind: str | None
    explanation: Explanation


def _read_yaml(name: str) -> Any:
    return yaml.load(Path(__file__).with_name(name).read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


@cache
def messages() -> tuple[Message, ...]:
    """Return the known error messages, in the order of messages.yaml."""

    def message(section: str, entry: Mapping[str, Any]) -> Message:
        commands, findings = tuple(entry.get("type", ())), tuple(entry.get("findings", ()))
        explanation = Explanation(entry["texts"][0], entry["happened"], Fault(entry["fault"]), commands, findings)
        phrases, near, unless = tuple(entry["match"]), tuple(entry.get("near", ())), tuple(entry.get("unless", ()))
        return Message(section, tuple(entry["texts"]), phrases, near, unless, entry.get("kind"), explanation)

    return tuple(
        message(section, entry) for section, entries in _read_yaml("messages.yaml").items() for entry in entries
    )


@cache
def codes() -> Mapping[str, Explanation]:
    """Return the explanation of each finding, by its code."""
    saved = _read_yaml("codes.yaml")
    faults = {code: Fault(fault) for fault, fault_codes in saved["faults"].items() for code in fault_codes}
    texts = {code: (verb, text) for verb in ("verify", "export", "diff") for code, text in saved[verb].items()}
    texts |= {rule.code: ("inspect", rule.explanation.strip()) for rule in all_rules()}

    def explanation(code: str, verb: str, text: str) -> Explanation:
        fault = faults.get(code, Fault.NOTHING if verb == "diff" else Fault.EITHER)
        verb = "inspect" if code in _NOT_WORTH_RETRYING else verb
        suffix = " -- COMMAND" if fault in (Fault.SCRIPT, Fault.EITHER) else ""
        first_command = f"ckptfix {verb} {_ARGUMENTS[verb]}{suffix}"
        mentioned_commands = re.findall(r"`(ckptfix [a-z-]+ [^`]+)`", " ".join(text.split()))
        return Explanation(code, text, fault, tuple(dict.fromkeys([first_command, *mentioned_commands])), (code,))

    return {code: explanation(code, verb, text) for code, (verb, text) in sorted(texts.items())}
