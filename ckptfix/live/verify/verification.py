"""Inspect, then load the checkpoint for real and take a step. The folder is only read."""

import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ckptfix.commands.inspect import Inspection, inspect
from ckptfix.commands.verify import Verification
from ckptfix.core.checkpoint import Form
from ckptfix.core.errors import CkptfixError
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.proof import LOAD_FAILURES, ORDER, Guess, Proof, UnverifiableError
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Precision, Resume, Target
from ckptfix.core.wording import listed
from ckptfix.rules import unchecked
from ckptfix.rules.adapters import alpha_differs, base_differs
from ckptfix.rules.command import logs_differ
from ckptfix.rules.files import file_damaged, pickle_unsafe
from ckptfix.rules.optimizer import optimizer_mismatch, order_unconfirmed
from ckptfix.rules.run import resumes_elsewhere
from ckptfix.rules.state import scheduler_missing
from ckptfix.rules.weights import weights_not_finite
from ckptfix.saves import lora_files, peft_files
from ckptfix.targets import choice, libraries

# These are the oldest releases that have everything that `live` calls.
_OLDEST = {"torch": (2, 3), "diffusers": (0, 30), "peft": (0, 9), "accelerate": (0, 25), "transformers": (4, 36)}
# No load can make up for these, and a pickle that asks for code must never reach torch.
_DECISIVE = {rule.CODE for rule in (file_damaged, optimizer_mismatch, pickle_unsafe, weights_not_finite)}
_STEP_FAILURES = {"step-failed", "step-skipped"}
# These findings only predict what a script will do. Once it has been seen to resume, they were wrong.
_PREDICTIONS = re.compile(
    r"(keys-(not-loaded|outdated|leaked|unconverted)|weights-misnamed|custom-leftover|config-missing|copy-missing|buffer-outdated"
    r"|(optimizer|scheduler)-groups|moments-misplaced|scaler-(missing|unwanted)|command-differs|fp16-not-upcast|script-.*)"
)


def verify(
    path: Path, target: Target, *, device: str | None = None, precision: Precision = Precision.FP16
) -> Verification:
    """Inspect the checkpoint and then, unless that already decides, load it and take a training step.

    `precision` is the precision of the step. It is ignored if the training command is run, which has its own.
    """
    from ckptfix.live.verify import script_run

    if device and not _is_device(device):
        raise CkptfixError(f"--device {device} is none of cpu, cuda, cuda:N and mps")
    inspection = inspect(path, target)
    resume, command = inspection.resume, target.command
    errors = [finding for finding in inspection.findings if finding.is_error and not finding.is_guess]
    can_run_script = command is not None and script_run.can_run(command)
    # The user's script may cope with an error that would crash diffusers' scripts, so it is still run. A run that
    # verify builds itself is worth making only if the errors are silent ones.
    certain = [finding for finding in errors if not (resume and can_run_script and _may_be_elsewhere(finding, resume))]
    is_decided = any(finding.code in _DECISIVE or not (can_run_script or finding.is_silent) for finding in certain)
    if is_decided or (errors and (resume is None or resume.checkpoint.sharding or not resume.checkpoint.weights)):
        return Verification(inspection, Proof(not_proved=["it was not loaded, since the errors above decide"]))
    if resume and resume.checkpoint.sharding:
        from ckptfix.live.verify import shard_proof

        proof = shard_proof.prove(resume, resume.checkpoint.sharding, inspection.findings, device)
        return Verification(inspection, proof)
    if resume is None or not resume.checkpoint.weights:
        return Verification(inspection, Proof(obstacle="ckptfix found no weights that it could compare"))
    if resume.checkpoint.form is not Form.CHECKPOINT:
        return Verification(inspection, Proof(obstacle="it has no training state, so there is no step to take"))
    if can_run_script:
        return _by_script(inspection, resume, device)
    if command and choice.is_own_script(target):
        return Verification(inspection, Proof(obstacle=f"there is no {command.words[command.script_at]} to run"))
    return _by_building(inspection, resume, device, precision)


def _is_device(name: str) -> bool:
    if re.fullmatch(r"cpu|mps|cuda(:[0-9]{1,2})?", name):
        return True
    match = re.fullmatch(r"([a-z_]+)(:[0-9]{1,2})?", name)
    if match is None or "torch" not in libraries.read().versions:
        return False
    from ckptfix.live.process import devices

    return devices.is_plug_in(match[1])


def _by_building(inspection: Inspection, resume: Resume, device: str | None, precision: Precision) -> Verification:
    """Build the run from the files, since there is no script to run."""
    try:
        attempt = partial(_prover(resume), resume, device)
    except UnverifiableError as error:
        return Verification(inspection, Proof(obstacle=str(error)))
    proof = _in_either_precision(attempt, precision, resume.loader.precision)
    unusual = (finding for finding in inspection.findings if finding.code in (unchecked.CODE, pickle_unsafe.CODE))
    if files := [finding.file for finding in unusual if finding.file]:  # The script may allow or know what is in them.
        proof.may_explain(f"how your script loads {listed(files)}", {"load-failed"})
    if proof.holds and ORDER not in proof.guessed:  # The real model has shown what its class was guessed for.
        kept = (finding for finding in inspection.findings if not _is_doubt_of_order(finding))
        inspection = replace(inspection, findings=tuple(kept))
    if not any(finding.is_error and not finding.is_guess for finding in inspection.findings):
        proof = _without_guessed_failures(proof, [finding for finding in inspection.findings if finding.is_guess])
    misfit = next((each for each in inspection.findings if each.code == base_differs.CODE and each.needs), None)
    if misfit and proof.is_asking:
        proof = replace(proof, obstacle=f"{misfit.message}, so {misfit.needs}", is_asking=False)
    if command := resume.target.command:
        missing = command.words[command.script_at]
        proof.guess("your script", f"that {command.script} resumes: there is no {missing} to run")
    _note_alpha(proof, resume)
    return Verification(inspection, proof)


def _is_doubt_of_order(finding: Finding) -> bool:
    return finding.code == order_unconfirmed.CODE or (finding.is_guess and finding.premise is Fact.ORDER)


def _in_either_precision(attempt: Callable[[Precision], Proof], asked: Precision, trained: Precision) -> Proof:
    """Step in the precision that was asked for. If that fails and the run doesn't use it, try the run's precision."""
    proof = attempt(asked)
    if overflow := proof.overflow:
        if asked is trained:
            return _with_overflow_advice(proof, overflow, attempt(Precision.BF16))
        return _with_overflow_warning(overflow, attempt(trained))
    if proof.is_out_of_memory:
        may_be_precision = trained is Precision.BF16  # Its weights may be half as wide.
    else:
        has_stopped_in_step = bool(proof.obstacle and proof.proved)
        may_be_precision = has_stopped_in_step or any(failure.code in _STEP_FAILURES for failure in proof.failures)
    return attempt(trained) if may_be_precision and asked is not trained else proof


def _without_guessed_failures(proof: Proof, doubts: list[Finding]) -> Proof:
    """Return the proof with each failure that a wrong guess would explain turned into a question.

    `doubts` are inspect's findings that rest on a guess. The errors among them become questions too.
    """
    guesses = [*proof.guesses]
    if any(finding.needs for finding in doubts):  # The run was built on that guess too, so its failure adds nothing.
        guesses.append(Guess("how your script loads it", LOAD_FAILURES | {"moments-not-restored"}))
    kept, questions = [], []
    for finding in proof.findings:
        causes = [guess.subject for guess in guesses if finding.is_error and finding.code in guess.explains]
        if causes:
            found = f" ({finding.found})" if finding.found else ""
            questions.append(f"{finding.message}{found}, but ckptfix had to guess {listed(causes)}")
        else:
            kept.append(finding)
    questions += [f"{finding.code} rests on a guess about your script" for finding in doubts if finding.is_error]
    if not questions:
        return proof
    return replace(
        proof, findings=kept, obstacle=f"{questions[0]}. Only your training command can tell", is_asking=True
    )


def _note_alpha(proof: Proof, resume: Resume) -> None:
    """Note in the proof that the LoRA adapter's alpha is a guess, if nothing tells what it was trained with."""
    # A command tells only what alpha the resumed run will have.
    is_known = resume.loader.source_of(Fact.ALPHA) in (Source.PROCESS, Source.RUN)
    if lora_files.lacks_alpha(resume.checkpoint) and resume.target.lora_alpha is None and not is_known:
        proof.guess("alpha", "that the LoRA resumes with the alpha that it was trained with: no file records that")


def _by_script(inspection: Inspection, resume: Resume, device: str | None) -> Verification:
    """Verify by running the training command, and drop inspect's findings that the run shows to be wrong."""
    from ckptfix.live.verify import script_run

    proof, command = script_run.prove(resume, device), resume.target.command
    if overflow := proof.overflow:
        can_change = command and "mixed_precision" in command.flags
        proof = _with_overflow_advice(
            proof, overflow, script_run.prove(resume, device, Precision.BF16) if can_change else None
        )
    if proof.holds:
        kept = tuple(finding for finding in inspection.findings if not _is_refuted(finding, proof, resume))
        inspection = replace(inspection, findings=kept)
        open_errors = [finding for finding in kept if finding.is_error and finding.is_guess]
        proof.obstacle = (
            f"the script ran, but doesn't show whether {open_errors[0].code} applies" if open_errors else None
        )
    _note_alpha(proof, resume)
    is_reported = any(finding.code == resumes_elsewhere.CODE for finding in inspection.findings)
    is_redirected = not resume.loader.behavior.loads_itself  # Otherwise the command has run as it was typed.
    if is_redirected and not is_reported and resumes_elsewhere.leaves_choice_to_script(resume.target):
        proof.guess("which save `latest` is", "that the script picks this checkpoint: it was given the path instead")
    if (
        command
        and is_redirected
        and not is_reported
        and (asked := script_run.other_resume_path(command, resume.checkpoint.path))
    ):
        message = "as typed, the command doesn't lead to this checkpoint"
        needs = f"pass --resume_from_checkpoint {shlex.quote(str(resume.checkpoint.path))}"
        elsewhere = Finding(resumes_elsewhere.CODE, Severity.WARNING, message, found=asked, needs=needs)
        inspection = replace(inspection, findings=(*inspection.findings, elsewhere))
    return Verification(inspection, proof)


def _is_refuted(finding: Finding, proof: Proof, resume: Resume) -> bool:
    """Return whether a script that was seen to resume has shown this finding to be wrong."""
    if finding.code == order_unconfirmed.CODE or (finding.premise is Fact.ORDER and finding.is_silent):
        return ORDER not in proof.guessed
    if finding.code == alpha_differs.CODE:  # A recorded alpha has been compared with the live adapter's.
        is_seen = not resume.loader.behavior.loads_itself or peft_files.CONFIG in resume.checkpoint.listing
        return is_seen and bool(resume.checkpoint.adapter and resume.checkpoint.adapter.alphas)
    if finding.premise is Fact.OTHER_FILES or _may_be_elsewhere(finding, resume):
        return set(proof.guessed) <= {ORDER}
    is_observed = finding.premise in (Fact.KEYS, Fact.WRAPPERS, Fact.ORDER, Fact.REGISTERED, Fact.LOADING)
    is_observed |= finding.is_guess and not finding.is_silent  # It predicted an exception, and none came.
    is_observed |= finding.code == scheduler_missing.CODE and not finding.is_silent
    is_observed |= finding.code == pickle_unsafe.CODE and finding.is_condition
    is_observed |= finding.code == logs_differ.CODE and finding in logs_differ.of_layers(resume)
    return is_observed or bool(_PREDICTIONS.fullmatch(finding.code))


def _may_be_elsewhere(finding: Finding, resume: Resume) -> bool:
    return choice.is_own_script(resume.target) and optimizer_mismatch.is_of_absent_weights(resume, finding)


def _with_overflow_advice(proof: Proof, overflow: Finding, in_bf16: Proof | None) -> Proof:
    """Return the proof with advice added to its overflow finding, according to how the same step went in bf16."""
    if in_bf16 and in_bf16.holds:
        needs = "train with --mixed_precision bf16, in which the same step succeeds"
    elif in_bf16 and in_bf16.failures:
        needs = "look at the base model and the weights: the step fails in bf16 too"
    else:
        needs = "try bf16, which could not be tried here, or keep that module in fp32"
    return replace(
        proof,
        findings=[replace(finding, needs=needs) if finding is overflow else finding for finding in proof.findings],
    )


def _with_overflow_warning(overflow: Finding, in_run_precision: Proof) -> Proof:
    """Return the proof made in the run's precision, with the fp16 overflow as a warning, since the run isn't fp16."""
    message = "a step in fp16 would overflow, so don't resume this run in fp16"
    return replace(
        in_run_precision,
        findings=[*in_run_precision.findings, replace(overflow, severity=Severity.WARNING, message=message)],
    )


def _prover(resume: Resume) -> Callable[[Resume, str | None, Precision], Proof]:
    """Return the function that builds and verifies this kind of run. Raise if the installed libraries can't do it."""
    if (behavior := resume.loader.behavior).library not in ("accelerate", "transformers", "torch"):
        raise UnverifiableError(f"ckptfix can't build a run that loads as {behavior.name} does")
    installed = libraries.read()
    if installed != resume.target.libraries:
        raise UnverifiableError(
            "--python has other library versions than these; give a training command that uses it, or verify there"
        )
    for library, oldest in _OLDEST.items():
        if library not in installed.versions or not installed.at_least(library, *oldest):
            found = installed.versions.get(library, "none")
            raise UnverifiableError(f"it needs {library} {'.'.join(map(str, oldest))} or later, and found {found}")
    try:
        _import_bitsandbytes_offline()
        if behavior.loads_itself:
            from ckptfix.live.verify.built.prove_state import prove_state as prove
        elif behavior.runs_loop:
            from ckptfix.live.verify.built.prove_trainer import prove_trainer as prove
        else:
            from ckptfix.live.verify.built.prove import prove
    except (ImportError, RuntimeError) as error:  # diffusers imports lazily, and wraps what goes wrong then.
        cause = str(error).strip().rpartition("\n")[2]
        raise UnverifiableError(f"the training libraries can't be imported: {cause}") from error
    return prove


def _import_bitsandbytes_offline() -> None:
    """Import bitsandbytes, if it is installed, with the Hub offline and logged warnings hidden.

    PEFT imports bitsandbytes, which on some CPUs then asks the Hub for a kernel and complains if it gets none.
    """
    import logging
    from unittest import mock

    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True), suppress(ImportError, RuntimeError):
        logging.disable(logging.WARNING)
        try:
            import bitsandbytes  # noqa: F401
        finally:
            logging.disable(logging.NOTSET)
