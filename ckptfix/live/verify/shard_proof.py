"""Verify a sharded checkpoint under its engine: by the user's command, or by stand-ins under `torchrun`."""

import sys
from dataclasses import replace
from pathlib import Path

import psutil

from ckptfix.core import wording
from ckptfix.core.checkpoint import OptimizerKind
from ckptfix.core.findings import Finding
from ckptfix.core.proof import Proof, Strength
from ckptfix.core.sharding import Caller, Engine, Sharding
from ckptfix.core.target import Precision, Resume
from ckptfix.live.verify import script_run
from ckptfix.rules.files import pickle_unsafe
from ckptfix.targets import command, libraries
from ckptfix.trainers.sharded.rules import shard_faults

RANKS = 2
# All ranks together hold this many copies of the weights: gathered and in parts, with gradients and moments.
_COPIES = 10
_STAND_IN = Path(__file__).with_name("shard_stand_in.py")


def prove(resume: Resume, sharding: Sharding, findings: tuple[Finding, ...], device: str | None) -> Proof:
    """Return the proof for a sharded checkpoint. Only FSDP can be run, so any other engine gives an obstacle."""
    user_command, consolidate_advice = (
        resume.target.command,
        f"run `{shard_faults.consolidating(resume)}`, and verify that",
    )
    if guessed_error := next((finding for finding in findings if finding.is_error), None):
        return Proof(obstacle=f"{guessed_error.code} rests on a guess about your script")
    if sharding.engine is not Engine.FSDP:
        return Proof(
            obstacle=f"ckptfix can't compare a run under {sharding.engine.value} with its files; {consolidate_advice}"
        )
    if user_command and script_run.can_run(user_command):
        return script_run.prove(resume, device)
    if user_command:
        return Proof(obstacle=f"there is no {user_command.words[user_command.script_at]} to run")
    if obstacle := _obstacle(resume, sharding, findings, device):
        return Proof(obstacle=f"{obstacle}; give your training command, or {consolidate_advice}")
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local_addr",
        "127.0.0.1",
        "--nproc_per_node",
        str(RANKS),
    ]
    stand_in_command = command.parse([sys.executable, *launcher, str(_STAND_IN)])
    proof = script_run.prove(replace(resume, target=replace(resume.target, command=stand_in_command)), "cpu")
    if proof.holds:
        proof.proved.insert(0, f"torch loads it under FSDP, on {RANKS} processes of torchrun")
        proof.guess("the model", "that your model has these keys, or steps in its own precision: give your command")
    return replace(proof, strength=Strength.STAND_IN, load_precision=Precision.NO, step_precision=Precision.NO)


def _obstacle(resume: Resume, sharding: Sharding, findings: tuple[Finding, ...], device: str | None) -> str | None:
    """Return why stand-ins can't verify this checkpoint here, or None if they can."""
    installed, saved = libraries.read(), next(iter(resume.checkpoint.optimizers.values()))
    needed = _COPIES * 4 * sum(tensor.numel for tensor in resume.checkpoint.tensors.values())
    if any(finding.code == pickle_unsafe.CODE for finding in findings):
        return "loading it would run code from its pickles"
    if installed != resume.target.libraries:
        return "--python has other library versions than these"
    if "torch" not in installed.versions or not installed.at_least("torch", 2, 6):
        return f"stand-ins need torch 2.6 or later, and found {installed.versions.get('torch', 'none')}"
    if device not in (None, "cpu"):
        return "stand-ins for shards run only on the CPU"
    if sharding.trainer is Caller.SCRIPT:
        return "only the script that saved these shards knows how to load them"
    if saved.kind not in (OptimizerKind.ADAMW, OptimizerKind.SGD) or not (saved.certainty.has_names and saved.state):
        return "ckptfix can't build a stand-in for this optimizer"
    if (free := psutil.virtual_memory().available) < needed:
        return f"stand-ins need about {wording.size(needed)} of memory, and {wording.size(free)} is free"
    return None
