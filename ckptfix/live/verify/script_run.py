"""Run the training command up to its first step, and gather what each of its processes proved."""

import json
import pickle
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ckptfix.core.proof import Proof, Strength, UnverifiableError
from ckptfix.core.target import Command, Precision, Resume
from ckptfix.live.launch import arming, watched
from ckptfix.targets.command import directory, redacted, script_path

RESUME, REPORTS = "resume.pickle", "testimony-*.pickle"
_KILLED = "was killed, as when memory runs out,"


@dataclass(frozen=True)
class RankReport:
    """What one process leaves in the work folder."""

    proof: Proof
    rank: int
    ranks: int
    weights: str | None  # A digest of the trained ones, after the step.


def can_run(command: Command) -> bool:
    return script_path(command).is_file()


def prove(resume: Resume, device: str | None, precision: Precision | None = None) -> Proof:
    """`precision` replaces the command's own."""
    command, folder = resume.target.command, resume.checkpoint.path.resolve()
    assert command
    with tempfile.TemporaryDirectory(prefix="ckptfix-") as temporary:
        work = Path(temporary).resolve()
        _mirror(folder, resume.checkpoint.listing, work / "out" / folder.name)
        (work / RESUME).write_bytes(pickle.dumps(resume))
        try:
            words, variables = watched.prepared(command, work, folder.name, precision)
            for_device = watched.for_device(device, command, variables)
            orders = {
                "protected": [str(path) for path in _protected(command, folder, work)],
                "sharded": resume.checkpoint.sharding is not None,
                "device": device and device.partition(":")[0],
                "variables": for_device,
            }
            (work / arming.ORDERS).write_text(json.dumps(orders), encoding="utf-8")
            ending = watched.run(words, variables | for_device, work, lambda text: redacted(text, command))
        except UnverifiableError as error:
            return Proof(obstacle=str(error))
        testimonies = [pickle.loads(path.read_bytes()) for path in work.glob(REPORTS)]
    return _joined(sorted(testimonies, key=lambda testimony: testimony.rank), ending)


def _mirror(source: Path, names: frozenset[str], destination: Path) -> None:
    """The script looks for the checkpoint in its output folder, and may rotate it away from there."""
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (destination / name).symlink_to(source / name)
        except OSError:
            shutil.copyfile(source / name, destination / name)


def _protected(command: Command, folder: Path, work: Path) -> list[Path]:
    """Not a folder that holds the caches or ckptfix's own work, as a home folder does."""
    typed = command.flags.get("output_dir")
    outputs = [folder.parent, (directory(command) / typed).resolve()] if typed else [folder.parent]
    needed = (work, Path.home())
    return [folder, *(output for output in outputs if not any(path.is_relative_to(output) for path in needed))]


def misdirection(command: Command, folder: Path) -> str | None:
    """Return the command's resume path if it names a checkpoint, and no way of reading it leads to this one.

    A rehearsal can't show that, since it points the script at the checkpoint.
    """
    asked, output = command.flags.get("resume_from_checkpoint"), command.flags.get("output_dir")
    folder, start = folder.resolve(), directory(command)
    if not asked or re.sub(r"[0-9]+", "0", Path(asked).name) != re.sub(r"[0-9]+", "0", folder.name):
        return None
    if not output and Path(asked).name == folder.name:  # The script may have its own output folder.
        return None
    readings = (start / asked, start / (output or "") / asked, start / (output or "") / Path(asked).name)
    return None if any(reading.resolve() == folder for reading in readings) else asked


def _obstacle(testimonies: Sequence[RankReport], ending: watched.Ending) -> str | None:
    """Return the first cause. When one process stops, the others only lose their connection or are killed."""
    stopped = [testimony for testimony in testimonies if testimony.proof.obstacle]
    cause = next((testimony for testimony in stopped if not testimony.proof.has_lost_ranks), None)
    is_whole = bool(testimonies) and len(testimonies) >= testimonies[0].ranks
    if cause is None and any(testimony.proof.failures for testimony in testimonies):
        return None if is_whole and not stopped else "the other processes were ended when one had failed"
    if cause is None and ending.first_signal:
        rank, number = ending.first_signal
        return f"rank {rank} {_KILLED if number == 9 else f'was ended by signal {number}'} before its first step"
    if cause := cause or next(iter(stopped), None):
        return f"on rank {cause.rank}, {cause.proof.obstacle}" if cause.ranks > 1 else cause.proof.obstacle
    if is_whole:
        return None
    how = _KILLED if ending.status in (-9, 137) else f"ended with status {ending.status}"
    return f"the command {how} before its first step: {' | '.join(ending.last_lines)[-400:] or 'it printed nothing'}"


def _joined(testimonies: Sequence[RankReport], ending: watched.Ending) -> Proof:
    obstacle = _obstacle(testimonies, ending)
    if not testimonies:
        return Proof(Strength.SCRIPT, obstacle=obstacle)
    proof = replace(testimonies[0].proof, obstacle=obstacle)
    for other in testimonies[1:]:
        known = {finding.code for finding in proof.findings}
        proof.findings += [
            replace(finding, message=f"on rank {other.rank}, {finding.message}")
            for finding in other.proof.findings
            if finding.code not in known
        ]
        proof.not_proved += [text for text in other.proof.not_proved if text not in proof.not_proved]
        proof.guesses += other.proof.guesses
        proof.peak_memory = max(proof.peak_memory or 0, other.proof.peak_memory or 0)
    if len(testimonies) > 1 and not obstacle and all(testimony.weights for testimony in testimonies):
        if len({testimony.weights for testimony in testimonies}) == 1:
            proof.proved.append(f"the {len(testimonies)} processes hold the same weights after the step")
        else:
            message = (
                "the processes hold different weights after the step: they loaded others, or don't share gradients"
            )
            proof.fail("ranks-differ", message, needs="load on every rank, and change no dtype after `prepare`")
    return proof
