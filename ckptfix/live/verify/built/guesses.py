"""Record what verify must guess when it builds a run, and which failures each guess could cause in a healthy run."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ckptfix.core.proof import LOAD_FAILURES, ORDER, OVERFLOW, Proof
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Resume
from ckptfix.live.process.diagnoses import stage
from ckptfix.targets import choice

_OPTIMIZER = "the optimizer"
_ORDER_FAILURES = frozenset({"moments-not-restored", "optimizer-detached"})
_OPTIMIZER_FAILURES = _ORDER_FAILURES | {"load-failed", "step-failed", "step-skipped"}


def stand_in_model(proof: Proof, text: str) -> None:
    """Record that stand-ins took the place of the real model."""
    proof.guess("the model", text, LOAD_FAILURES | {OVERFLOW, "optimizer-detached"})


def forward_pass(proof: Proof, text: str) -> None:
    """Record that the model is real, but that its forward pass was not run."""
    proof.guess("the forward pass", text, {OVERFLOW, "optimizer-detached"})


def adapter(proof: Proof) -> None:
    """Record that the adapter's tensors were copied into stand-ins, and not loaded by PEFT."""
    text = "that PEFT loads this kind of adapter: its tensors were copied into stand-ins by their names"
    proof.guess("the adapter", text, LOAD_FAILURES)


def wrappers(proof: Proof) -> None:
    """Record the guess that the script compiles or wraps its model as the saved keys show."""
    text = "that your script compiles or wraps its model as the saved keys show: the stand-ins were given those keys"
    proof.guess("the wrappers", text, LOAD_FAILURES)


def loader(proof: Proof, resume: Resume, text: str, *, is_likely: bool) -> None:
    """Record that the checkpoint was not loaded by the user's script.

    With `is_likely`, nothing suggests that the script loads otherwise, so a failure of this loader counts.
    """
    if is_likely and resume.loader.source_of(Fact.KEYS) is not Source.GUESS:
        proof.not_proved.append(text)
    else:
        proof.guess("the loader", text, frozenset() if is_likely else LOAD_FAILURES)


def order(proof: Proof, resume: Resume, *, has_true_order: bool) -> None:
    """Record how far the order of the optimizer's parameters is a guess.

    A model's order is known from the model, but only a stock script is known to keep it in its optimizer.
    """
    if not has_true_order:
        text = "that your script gives its optimizer the saved groups in the saved order: they were taken from the file"
        proof.guess(ORDER, text, _ORDER_FAILURES)
    elif choice.named(resume.target) is None:
        proof.may_explain(ORDER, _ORDER_FAILURES)


def stand_in_optimizer(proof: Proof, file: str) -> None:
    """Record that a stand-in took the place of the optimizer that wrote `file`."""
    text = f"the optimizer's own load and step: ckptfix can't build the one that wrote {file}, and used a stand-in"
    proof.guess(_OPTIMIZER, text, _OPTIMIZER_FAILURES)


def optimizer_class(proof: Proof, resume: Resume, name: str) -> None:
    """Record that the optimizer's class is a guess, unless something besides the file tells it."""
    if resume.loader.source_of(Fact.OPTIMIZER) is Source.GUESS:
        proof.guess("the optimizer's class", f"that your script's optimizer is {name}: the file doesn't settle it")


def lookalike(proof: Proof, name: str, setting: str) -> None:
    """Record that the optimizer may only resemble the class `name`, which lacks one of the saved settings."""
    text = f"that the optimizer is {name}: the file has the setting `{setting}`, which that class doesn't"
    proof.guess(_OPTIMIZER, text, _OPTIMIZER_FAILURES)


def stand_in_scheduler(proof: Proof) -> None:
    """Record that a stand-in took the scheduler's saved state."""
    proof.guess("the scheduler", "that your scheduler takes the saved state: a stand-in took it")


def registered(proof: Proof) -> None:
    """Record that the script's registered objects were not there to load their custom checkpoints."""
    proof.guess("the registered objects", "that the script's own objects take the custom checkpoints")


@contextmanager
def loading(proof: Proof, doing: str) -> Iterator[None]:
    """Record an error in the block as a failed load.

    A file that torch's safe loader refuses is refused whatever the model. Only an unknown optimizer may allow it, so no
    other guess may then explain the failure.
    """
    with stage(proof, "load-failed", doing):
        try:
            yield
        except pickle.UnpicklingError:
            proof.guesses = [
                guess if guess.subject == _OPTIMIZER else replace(guess, explains=frozenset())
                for guess in proof.guesses
            ]
            raise
