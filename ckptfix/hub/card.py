"""The model card, which has a section for each uploaded checkpoint.

It quotes no finding's message, since those may hold local paths.
"""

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

CARD, BESIDE = "README.md", "ckptfix.md"  # The second file is used if someone else wrote the repo's README.
_MARK = "<!-- ckptfix "
_FRONT_MATTER = "---\ntags:\n- ckptfix\n---\n\n"
_STRENGTHS = {
    Strength.STAND_IN: "stand-ins for the model",
    Strength.MODEL: "the real model",
    Strength.SCRIPT: "the training script",
}


@dataclass(frozen=True)
class Facts:
    """What the model card says about one checkpoint."""

    resume: Resume | None  # This and the verdict are None for a kind of checkpoint that can't be judged.
    verdict: Verdict | None
    findings: Sequence[Finding]
    repairs: Sequence[str]  # The codes of the findings that were fixed.
    proof: Proof | None  # Only a verification that passed is given.


def is_ours(card: str) -> bool:
    """Return whether the card has a section that ckptfix wrote."""
    return bool(re.search(f"^{_MARK}", card, re.MULTILINE))


def describes(card: str, address: Address, files: Mapping[str, Content]) -> bool:
    """Return whether the card has a section that was written for exactly these files at this address."""
    return _opening_marker(address, files) in card.splitlines()


def with_section(card: str | None, file: str, address: Address, files: Mapping[str, Content], facts: Facts) -> str:
    """Return the card with this checkpoint's section added or replaced. The rest of it stays as it is."""
    if card is None:
        front_matter = _FRONT_MATTER if file == CARD else ""
        card = f"{front_matter}# Training checkpoints\n"
    section = "\n".join([_opening_marker(address, files), *_section_lines(address, facts), f"{_MARK}end -->"])
    replaced, found = _section_pattern(address).subn(lambda _: section, card, count=1)
    return replaced if found else f"{card}\n{section}\n"


def _opening_marker(address: Address, files: Mapping[str, Content]) -> str:
    """Return the HTML comment that opens a section. It holds a hash of the path and a hash of the files."""
    listing = repr(sorted((name, content.digest()) for name, content in files.items()))
    return f"{_MARK}{_key(address)} {hashlib.sha256(listing.encode()).hexdigest()[:16]} -->"


def _key(address: Address) -> str:
    return hashlib.sha256((address.path or "").encode()).hexdigest()[:16]


def _section_pattern(address: Address) -> re.Pattern[str]:
    return re.compile(rf"^{_MARK}{_key(address)} (?:(?!^{_MARK}).)*^{_MARK}end -->", re.MULTILINE | re.DOTALL)


def _section_lines(address: Address, facts: Facts) -> list[str]:
    resume, proof = facts.resume, facts.proof
    lines = [f"## {_code_span(address.path) if address.path else 'The top folder'}", ""]
    if resume is None or facts.verdict is None:
        lines += [f"ckptfix {__version__} could not judge it, and it was uploaded with `--force`."]
    else:
        step, base = resume.checkpoint.step, resume.target.base
        libraries = _code_span(resume.target.libraries.describe(*resume.libraries))
        lines += [
            _code_span(resume.checkpoint.kind)
            + (f" at step {step}" if step is not None else "")
            + (f", for {_code_span(base.location)}" if base and is_hub_id(base.location) else "")
            + f". The verdict of ckptfix {__version__} on {libraries} is **{facts.verdict.value}**."
            + ("" if facts.verdict.resumes else " It does not resume as it is, and was uploaded with `--force`.")
        ]
    lines += _bullet_list("Repaired", map(_explained, facts.repairs))
    lines += _bullet_list("Still found", (_explained(finding.code) for finding in facts.findings))
    if proof and proof.strength:
        lines += _bullet_list(f"Proved with {_STRENGTHS[proof.strength]}", map(_code_span, proof.proved))
        # What follows a colon is advice to the one who ran it, and may name their files.
        lines += _bullet_list("Not proved", (_code_span(text.partition(": ")[0]) for text in proof.not_proved))
    else:
        lines += ["", "It was not verified by a training step."]
    return [*lines, "", *_usage(address, facts), ""]


def _usage(address: Address, facts: Facts) -> list[str]:
    """Return the lines that say how to download the checkpoint and resume from it.

    Commands go in indented code blocks, because no text on one line can end such a block.
    """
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


def _bullet_list(title: str, items: Iterable[str]) -> list[str]:
    lines = [f"- {item}" for item in dict.fromkeys(items)]
    return ["", f"{title}:", "", *lines] if lines else []


def _explained(code: str) -> str:
    """Return a finding's code, followed by the first paragraph of its rule's explanation."""
    explanations = [rule.explanation for rule in registry.all_rules() if rule.code == code]
    return ": ".join([_code_span(code), *(" ".join(text.partition("\n\n")[0].split()) for text in explanations)])


def _code_span(text: str) -> str:
    """Return the text as a code span, in which Markdown, HTML and links have no effect."""
    shown = "".join(char if char.isprintable() and char != "`" else " " for char in text[:300])
    return f"`{shown.strip() or '?'}`"
