"""Run the training command up to its first step, and gather what each of its processes proved."""

import json
import pickle
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from ckptfix.core.proof import Proof, Strength, UnverifiableError
from ckptfix.core.target import Command, Precision, Resume
from ckptfix.live.launch import arming, watched
from ckptfix.rules.command import processes_differ
from ckptfix.targets.command import directory, redacted, script_path

RESUME, REPORTS = "resume.pickle", "report-*.pickle"
_SMALL_FILE, _MOST_FILES = 1 << 20, 256
_KILLED = "was killed, as when memory runs out,"


@dataclass(frozen=True)
class RankReport:
    """The report that one process of the training command leaves in the work folder."""

    proof: Proof
    rank: int
    ranks: int
    weights: str | None  # This is a digest of the trained weights after the step.


def can_run(command: Command) -> bool:
    """Return whether the command's script exists."""
    return script_path(command).is_file()


def prove(resume: Resume, device: str | None, precision: Precision | None = None) -> Proof:
    """Run the training command up to its first step, and return the joined proof of all its processes.

    If `precision` is given, it replaces the command's `--mixed_precision`.
    """
    command, folder = resume.target.command, resume.checkpoint.path.resolve()
    is_sharded = resume.checkpoint.sharding is not None
    assert command
    with tempfile.TemporaryDirectory(prefix="ckptfix-") as temporary:
        work = Path(temporary).resolve()
        loads_itself = resume.loader.behavior.loads_itself  # No flag is known to point such a script elsewhere.
        for place in () if loads_itself else _places(command, folder):
            _mirror(folder, resume.checkpoint.listing, work / "out" / place)
        output = command.flags.get("output_dir")
        if output and (directory(command) / output).resolve() == folder.parent and not loads_itself:
            _copy_small_files(folder.parent, work / "out")
        (work / RESUME).write_bytes(pickle.dumps(resume))
        try:
            words, variables = watched.prepared(command, work, None if loads_itself else folder.name, precision)
            for_device = watched.for_device(device, command, variables)
            orders = {
                "protected": [str(path) for path in _protected(command, folder, work, loads_itself=loads_itself)],
                "watcher": "torch_watcher" if loads_itself else "shard_watcher" if is_sharded else "interception",
                "checkpoint": str(folder),
                "device": device and device.partition(":")[0],
                "variables": for_device,
            }
            (work / arming.ORDERS).write_text(json.dumps(orders), encoding="utf-8")
            ending = watched.run(words, variables | for_device, work, lambda text: redacted(text, command))
        except UnverifiableError as error:
            return Proof(obstacle=str(error))
        reports = [pickle.loads(path.read_bytes()) for path in work.glob(REPORTS)]
    proof = _joined(sorted(reports, key=lambda report: report.rank), ending)
    if reports and not (command.launch.processes or device):  # Choosing a device may change the number.
        proof.findings += processes_differ.for_number(resume, reports[0].ranks)
    return proof


def _places(command: Command, folder: Path) -> set[Path]:
    """Return where in its output folder a script may look for the checkpoint: at the top, or where it saved it."""
    output = (directory(command) / (command.flags.get("output_dir") or "")).resolve()
    places = {Path(folder.name)}
    if command.flags.get("output_dir") and output in folder.parents:
        places.add(folder.relative_to(output))
    elif folder.parent.name == "checkpoints":  # accelerate's automatic naming puts them there.
        places.add(Path("checkpoints", folder.name))
    return places


def _mirror(source: Path, names: frozenset[str], destination: Path) -> None:
    """Link the checkpoint's files into `destination`, or copy those that can't be linked.

    The script looks for the checkpoint in its output folder, and may rotate it away from there.
    """
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (destination / name).symlink_to(source / name)
        except OSError:
            shutil.copyfile(source / name, destination / name)


def _copy_small_files(run: Path, destination: Path) -> None:
    """Copy the small files that lie beside the checkpoint. A script may keep its epoch or its best score there."""
    files = (file for file in run.glob("[!.]*") if file.is_file() and file.stat().st_size <= _SMALL_FILE)
    for file in islice(files, _MOST_FILES):
        with suppress(OSError):
            shutil.copyfile(file, destination / file.name)


def _protected(command: Command, folder: Path, work: Path, *, loads_itself: bool) -> list[Path]:
    """Return the folders that the script must not change: the checkpoint and the output folders.

    An output folder is left out if it contains ckptfix's work folder, or the home folder, which holds the caches.
    """
    output_dir = command.flags.get("output_dir")
    outputs = [folder.parent, (directory(command) / output_dir).resolve()] if output_dir else [folder.parent]
    outputs += [directory(command).resolve()] if loads_itself else []  # Its logs may go anywhere below that.
    needed = (work, Path.home())
    return [folder, *(output for output in outputs if not any(path.is_relative_to(output) for path in needed))]


def other_resume_path(command: Command, folder: Path) -> str | None:
    """Return the command's resume path if it names a checkpoint, and no way of reading it leads to this one.

    Running the script can't show that, since verify points the script at the checkpoint.
    """
    asked, output = command.flags.get("resume_from_checkpoint"), command.flags.get("output_dir")
    folder, start = folder.resolve(), directory(command)
    if not asked or re.sub(r"[0-9]+", "0", Path(asked).name) != re.sub(r"[0-9]+", "0", folder.name):
        return None
    if not output and Path(asked).name == folder.name:  # The script may have its own output folder.
        return None
    readings = (start / asked, start / (output or "") / asked, start / (output or "") / Path(asked).name)
    return None if any(reading.resolve() == folder for reading in readings) else asked


def _obstacle(reports: Sequence[RankReport], ending: watched.Ending) -> str | None:
    """Return the first reason why the processes could not finish the proof, or None if there is none.

    When one process stops, the others only lose their connection or are killed.
    """
    stopped = [report for report in reports if report.proof.obstacle]
    cause = next((report for report in stopped if not report.proof.has_lost_ranks), None)
    has_all_reports = bool(reports) and len(reports) >= reports[0].ranks
    if cause is None and any(report.proof.failures for report in reports):
        return None if has_all_reports and not stopped else "the other processes were ended when one had failed"
    if cause is None and ending.first_signal:
        rank, number = ending.first_signal
        return f"rank {rank} {_KILLED if number == 9 else f'was ended by signal {number}'} before its first step"
    if cause := cause or next(iter(stopped), None):
        return f"on rank {cause.rank}, {cause.proof.obstacle}" if cause.ranks > 1 else cause.proof.obstacle
    if has_all_reports:
        return None
    how = _KILLED if ending.status in (-9, 137) else f"ended with status {ending.status}"
    return f"the command {how} before its first step: {' | '.join(ending.last_lines)[-400:] or 'it printed nothing'}"


def _joined(reports: Sequence[RankReport], ending: watched.Ending) -> Proof:
    """Merge the reports, which are sorted by rank, into one proof, and check that the ranks' weights agree."""
    obstacle = _obstacle(reports, ending)
    if not reports:
        return Proof(Strength.SCRIPT, obstacle=obstacle)
    proof = replace(reports[0].proof, obstacle=obstacle)
    for other in reports[1:]:
        known = {finding.code for finding in proof.findings}
        proof.findings += [
            replace(finding, message=f"on rank {other.rank}, {finding.message}")
            for finding in other.proof.findings
            if finding.code not in known
        ]
        proof.not_proved += [text for text in other.proof.not_proved if text not in proof.not_proved]
        proof.guesses += other.proof.guesses
        proof.peak_memory = max(proof.peak_memory or 0, other.proof.peak_memory or 0)
    if len(reports) > 1 and not obstacle and all(report.weights for report in reports):
        if len({report.weights for report in reports}) == 1:
            proof.proved.append(f"the {len(reports)} processes hold the same weights after the step")
        else:
            message = (
                "the processes hold different weights after the step: they loaded others, or don't share gradients"
            )
            proof.fail("ranks-differ", message, needs="load on every rank, and change no dtype after `prepare`")
    return proof
