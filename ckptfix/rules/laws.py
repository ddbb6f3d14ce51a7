"""The one place that decides what a finding may claim, and what its fix may change, given what is known.

Rules describe defects as if every fact about the target were true. Each finding then passes through `applied`:

- A finding whose premise is a guess loses its fix. It becomes a question, a condition or a note.
- A fix that depends on a guess is withheld. What a fix depends on is read from its edits, so no rule can forget it.
- A new optimizer or scheduler must come from the process, the user or the run. A guess serves only in a folder that
  looks like a stock script's, and the fix then says so.
- Only the codes in `_FATAL` can make a checkpoint `lost`.
"""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ckptfix.core.checkpoint import Form
from ckptfix.core.edits import ArrangeOptimizer, Edit, PlaceWeights, PutFile, RemoveFile
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Resume
from ckptfix.models.lora import leaks
from ckptfix.rules import unchecked
from ckptfix.rules.rule import Rule
from ckptfix.targets import choice
from ckptfix.targets.command import without_secrets

# These are about bytes that no loader would take or that are gone, and numbers that can't be trained on.
_FATAL = frozenset(
    {
        *("file-damaged", "shards-damaged", "shards-missing", "index-outdated", "save-unfinished", "pickle-unsafe"),
        *("weights-missing", "weights-malformed", "weights-not-finite", "weights-zeroed", "ema-mismatch"),
    }
)
_ASSUMPTIONS = {
    Fact.SCRIPT: "the script works as the stock one does",
    Fact.KEYS: "the script loads its weights as the stock one does",
    Fact.WRAPPERS: "the script doesn't wrap or compile the model itself",
    Fact.ORDER: "the model is the one that its layers' names suggest",
    Fact.ALPHA: "the script has the stock one's alpha",
    Fact.OPTIMIZER: "the script builds the stock one's optimizer",
    Fact.SCHEDULE: "the script advances its scheduler as the stock one does",
    Fact.REGISTERED: "the script registers no such object",
    Fact.LOADING: "the script doesn't load it with weights_only=False",
    Fact.OTHER_FILES: "the script saves them nowhere else",
}


def check(resume: Resume, rules: Iterable[Rule]) -> tuple[Finding, ...]:
    """Return the findings of these rules as the laws allow them, the gravest first."""
    findings = [applied(resume, finding) for rule in rules if rule.check for finding in rule.check(resume)]
    # An error about a lost file settles any doubt of another rule's on whether the script needs it.
    lost = {found.file for found in findings if found.is_error and found.file} - resume.checkpoint.listing
    findings = [found for found in findings if not (found.code == unchecked.CODE and found.file in lost)]
    return tuple(sorted(findings, key=lambda found: (list(Severity).index(found.severity), not found.is_condition)))


def applied(resume: Resume, finding: Finding) -> Finding:
    """Return the finding, less whatever it claims or would change on a guess."""
    if finding.premise and _is_guess(resume, finding.premise):
        return _with_guessed_premise(resume, finding, finding.premise)
    if finding.fix:
        return _with_lawful_fix(resume, finding, finding.fix)
    if finding.is_error and not finding.needs and finding.code not in _FATAL:
        return replace(finding, needs="put back the files of one save, or resume from an earlier checkpoint")
    return finding


def _is_guess(resume: Resume, fact: Fact) -> bool:
    """Return whether a fact is only a guess that findings and fixes must not rely on."""
    loader = resume.loader
    if resume.checkpoint.form is not Form.CHECKPOINT:
        return False  # A saved model is loaded by its library, and not by a script.
    # No script can load a folder that has lost its optimizer, so there a guess can't spoil a right resume.
    cannot_load = any(resume.checkpoint.has_lost(wanted.file) for wanted in loader.optimizers)
    return loader.source_of(fact) is Source.GUESS and not (loader.may_be_stock and cannot_load)


def _with_guessed_premise(resume: Resume, finding: Finding, fact: Fact) -> Finding:
    """Return the finding as a question, a condition or a note, because its premise `fact` is a guess."""
    doubt = replace(
        finding, message=f"{finding.message}, if {_ASSUMPTIONS[fact]}", fix=None, command=None, is_guess=True
    )
    # A script that wrote a checkpoint is expected to load it. That says nothing of a library's order for its model.
    if choice.is_own_script(resume.target) and fact is not Fact.ORDER:
        return replace(doubt, severity=Severity.INFO, needs=None)
    if finding.is_error:
        severity = Severity.ERROR if finding.is_silent else Severity.WARNING
        return replace(doubt, severity=severity, needs=question(resume, fact))
    if not finding.needs:
        return replace(doubt, severity=Severity.INFO)
    # A lossy fix of a warning is applied only when the user asks for it.
    return replace(doubt, fix=finding.fix if finding.fix and finding.fix.safety is Safety.LOSSY else None)


def _with_lawful_fix(resume: Resume, finding: Finding, fix: Fix) -> Finding:
    """Return the finding with its fix kept, marked as a guess or withheld, by what the fix depends on."""
    loader = resume.loader
    premises = (fact for edit in fix.edits for fact in _premises(resume, edit) if fix.safety is not Safety.LOSSY)
    guessed = [fact for fact in premises if _is_guess(resume, fact)]
    made_up = [fact for fact in _rebuilt_from(resume, fix) if loader.source_of(fact) > Source.RUN]
    if made_up and loader.may_be_stock and not guessed:
        description = f"{fix.description}. This is a guess, which is right if {_ASSUMPTIONS[made_up[0]]}"
        return replace(finding, fix=replace(fix, description=description))
    if unknown := [*guessed, *made_up]:
        return replace(finding, fix=None, needs=question(resume, unknown[0]) if finding.is_error else finding.needs)
    return finding


def _premises(resume: Resume, edit: Edit) -> Iterator[Fact]:
    """Yield the facts that must hold for this edit to do no harm."""
    if isinstance(edit, ArrangeOptimizer):
        yield Fact.ORDER
    elif isinstance(edit, RemoveFile) and edit.file in resume.checkpoint.custom_objects:
        yield Fact.REGISTERED
    elif isinstance(edit, PlaceWeights):
        for weight, place in edit.places.items():
            bare = leaks.stripped(weight.key)
            if bare != weight.key and leaks.stripped(place.key) == place.key:
                yield Fact.WRAPPERS
            if weight.file != place.file or place.key not in (weight.key, bare):
                yield Fact.KEYS


def _rebuilt_from(resume: Resume, fix: Fix) -> Iterator[Fact]:
    """Yield the facts that the fix takes the contents of a new optimizer or scheduler from."""
    written = {edit.file for edit in fix.edits if isinstance(edit, PutFile) and fix.safety is not Safety.EXACT}
    for wanted in resume.loader.optimizers:
        if wanted.file in written:
            yield Fact.OPTIMIZER
        if wanted.scheduler_file in written and wanted.scheduler_file not in resume.checkpoint.schedulers:
            yield Fact.SCHEDULE


def question(resume: Resume, fact: Fact) -> str:
    """Return what the user can type to make this fact known."""
    command, script = resume.target.command, resume.loader.script
    path = shlex.quote(str(resume.checkpoint.path))
    with_command = f"`ckptfix repair {path} -- COMMAND`"
    under_hook = f"`ckptfix run -- {shlex.join(without_secrets(command.words)) if command else 'COMMAND'}`"
    if resume.target.setup:
        return "put the file back, or resume from an earlier checkpoint"
    if resume.checkpoint.sharding:  # The hook doesn't guard those.
        return f"put the file back, or give the command with its rate and its schedule's flags, as in {with_command}"
    if fact is Fact.ORDER and not script.is_generic:
        return (
            f"if it is a {script.family}, run `ckptfix repair {path} --layout {script.layout}`; "
            f"if you don't know, give --base with the model's folder, or resume under {under_hook}"
        )
    if fact is Fact.ORDER and resume.loader.transformer and not resume.target.base:
        return f"give --base with the model's folder, or resume under {under_hook}"
    if fact is Fact.WRAPPERS:
        return (
            f"if the script no longer wraps the model, run `ckptfix rename-keys {path}`; "
            f"otherwise give your training command, as in {with_command}"
        )
    if fact is Fact.LOADING:
        return f"if you trust the file, load it with weights_only=False; or give your command, as in {with_command}"
    if fact is Fact.OTHER_FILES:
        return f"run `ckptfix verify {path} -- COMMAND`, which sees what the script loads"
    if command and fact is Fact.SCHEDULE:
        return (
            f"put the file back, or resume from an earlier checkpoint. {under_hook} can rebuild it only if "
            "replaying the script's schedule gives the saved learning rate"
        )
    if command:
        return f"resume under {under_hook}, which sees what the script builds"
    if fact in (Fact.OPTIMIZER, Fact.SCHEDULE):
        return f"resume under {under_hook}, or give your training command, as in {with_command}"
    return f"give your training command, as in {with_command}"
