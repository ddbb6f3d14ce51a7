"""The model card: a section for each checkpoint. It quotes no finding's message, since those may hold local paths."""

import hashlib
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ckptfix import __version__
from ckptfix.core.checkpoint import Form
from ckptfix.core.findings import Finding, Verdict
from ckptfix.core.proof import Proof, Strength
from ckptfix.core.target import Resume
from ckptfix.hub.address import Address
from ckptfix.hub.entries import Content
from ckptfix.targets.base_model import is_hub_id
from ckptfix.trainers import registry

CARD, BESIDE = "README.md", "ckptfix.md"  # The second is for a repo whose card is someone else's.
_MARK = "<!-- ckptfix "
_TOP = "---\ntags:\n- ckptfix\n---\n\n"
_STRENGTHS = {
    Strength.STAND_IN: "stand-ins for the model",
    Strength.MODEL: "the real model",
    Strength.SCRIPT: "the training script",
}


@dataclass(frozen=True)
class Facts:
    resume: Resume | None  # None, as is the verdict, for a kind of checkpoint that can't be judged.
    verdict: Verdict | None
    findings: Sequence[Finding]
    repairs: Sequence[str]  # The codes of the findings that were fixed.
    proof: Proof | None  # One that holds.


def is_ours(card: str) -> bool:
    return bool(re.search(f"^{_MARK}", card, re.MULTILINE))


def describes(card: str, address: Address, files: Mapping[str, Content]) -> bool:
    """Whether it has a section that was written for these very bytes."""
    return _opening(address, files) in card.splitlines()


def with_section(card: str | None, file: str, address: Address, files: Mapping[str, Content], facts: Facts) -> str:
    """All that is outside this checkpoint's section stays as it is."""
    if card is None:
        card = f"{_TOP * (file == CARD)}# Training checkpoints\n"
    section = "\n".join([_opening(address, files), *_lines(address, facts), f"{_MARK}end -->"])
    replaced, found = _place(address).subn(lambda _: section, card, count=1)
    return replaced if found else f"{card}\n{section}\n"


def _opening(address: Address, files: Mapping[str, Content]) -> str:
    listing = repr(sorted((name, content.digest()) for name, content in files.items()))
    return f"{_MARK}{_key(address)} {hashlib.sha256(listing.encode()).hexdigest()[:16]} -->"


def _key(address: Address) -> str:
    return hashlib.sha256((address.path or "").encode()).hexdigest()[:16]


def _place(address: Address) -> re.Pattern[str]:
    return re.compile(rf"^{_MARK}{_key(address)} (?:(?!^{_MARK}).)*^{_MARK}end -->", re.MULTILINE | re.DOTALL)


def _lines(address: Address, facts: Facts) -> list[str]:
    resume, proof = facts.resume, facts.proof
    lines = [f"## {_literal(address.path) if address.path else 'The top folder'}", ""]
    if resume is None or facts.verdict is None:
        lines += [f"ckptfix {__version__} could not judge it, and it was uploaded with `--force`."]
    else:
        step, base = resume.checkpoint.step, resume.target.base
        libraries = _literal(resume.target.libraries.describe(*resume.libraries))
        lines += [
            _literal(resume.checkpoint.kind)
            + f" at step {step}" * (step is not None)
            + (f", for {_literal(base.location)}" if base and is_hub_id(base.location) else "")
            + f". The verdict of ckptfix {__version__} on {libraries} is **{facts.verdict.value}**."
            + " It does not resume as it is, and was uploaded with `--force`." * (not facts.verdict.resumes)
        ]
    lines += _list("Repaired", map(_explained, facts.repairs))
    lines += _list("Still found", (_explained(finding.code) for finding in facts.findings))
    if proof and proof.strength:
        lines += _list(f"Proved with {_STRENGTHS[proof.strength]}", map(_literal, proof.proved))
        # What follows a colon is advice to the one who ran it, and may name their files.
        lines += _list("Not proved", (_literal(text.partition(": ")[0]) for text in proof.not_proved))
    else:
        lines += ["", "It was not verified by a training step."]
    return [*lines, "", *_usage(address, facts), ""]


def _usage(address: Address, facts: Facts) -> list[str]:
    """Indented, because no text on one line can end such a block."""
    words = ["ckptfix", "download", str(address.label), *address.into("out")]
    resume = facts.resume
    if not (resume and facts.verdict and facts.verdict.resumes and resume.checkpoint.form is Form.CHECKPOINT):
        return ["To fetch it:", "", f"    {shlex.join(words)}"]
    name = (address.path or "").rpartition("/")[2]
    how = resume.loader.behavior.how_to_resume
    if how.call:
        call = how.call.format(path=f"out/{name}")
        lines = [f"    {shlex.join(words)}", "", "Then, in the original run's script:", "", f"    {call}"]
        return ["To resume, fetch it:", "", *lines]
    if how.flag:
        launch = shlex.join(["accelerate", "launch", how.script or "your_script.py", how.flag, f"out/{name}"])
        return [
            "To resume, with the original run's script and flags:",
            "",
            f"    {shlex.join(words)}",
            f"    {launch} ...",
        ]
    if not resume.loader.counts_steps:
        return ["To resume, fetch it and have your script load the folder:", "", f"    {shlex.join(words)}"]
    script = "your_script.py" if resume.loader.choice.is_custom else resume.loader.script.file
    training = ["accelerate", "launch", script, "--output_dir", "out", "--resume_from_checkpoint", name]
    return [
        "To resume, with the original run's flags:",
        "",
        f"    {shlex.join(words)}",
        f"    {shlex.join(training)} ...",
    ]


def _list(title: str, items: Iterable[str]) -> list[str]:
    lines = [f"- {item}" for item in dict.fromkeys(items)]
    return ["", f"{title}:", "", *lines] if lines else []


def _explained(code: str) -> str:
    explanations = [rule.explanation for rule in registry.all_rules() if rule.code == code]
    return ": ".join([_literal(code), *(" ".join(text.partition("\n\n")[0].split()) for text in explanations)])


def _literal(text: str) -> str:
    """A code span, in which Markdown, HTML and links are only text."""
    shown = "".join(char if char.isprintable() and char != "`" else " " for char in text[:300])
    return f"`{shown.strip() or '?'}`"
