"""A file is missing or cut short, fails its CRC, or is not what its name says.

`torch.load` doesn't check CRCs, so a flipped bit would load. A damaged optimizer, scheduler, scaler, EMA or config
can be replaced, which is lossy. Damaged weights are lost, unless the folder holds another copy. A file that only stands
for the real one, such as a Git LFS pointer, is never replaced. A sound file that ckptfix doesn't understand is not
damaged: it is listed as unchecked. A tensor file of the script's own that is cut short is reported, and never replaced.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from ckptfix.findings import Finding, Severity
from ckptfix.formats import archive, detect
from ckptfix.formats.errors import DamagedFileError, UnknownFormatError, UnrecognisedFileError
from ckptfix.layouts import accelerate_state, choice, siblings
from ckptfix.layouts.folder import TENSOR_SUFFIXES, UncheckedFile
from ckptfix.rules import replacements, unchecked
from ckptfix.target import Precision, Resume
from ckptfix.targets import script_text

CODE = "file-damaged"
_MARKER = re.compile(r"done|complete|finish|success|ready", re.IGNORECASE)


def check(resume: Resume) -> Iterator[Finding]:
    loader = resume.loader
    for file in resume.checkpoint.files.values():
        if isinstance(file, UncheckedFile):
            yield unchecked.finding(f"{file.name} {file.reason}", file.name)
        if file.damage:
            is_spare_scaler = file.name == loader.scaler_file and loader.precision is not Precision.FP16
            is_optional = file.name.startswith("random_states") or file.name in loader.unread or is_spare_scaler
            severity = Severity.WARNING if is_optional else Severity.ERROR
            fix = None if file.remedy and not is_optional else replacements.of(resume, file.name)
            needs = file.remedy
            if file.name.endswith(".json") and not (needs or is_optional):
                needs = "correct it, or put back a sound copy"
                if file.name in loader.configs:
                    needs += f"; or {replacements.config_advice(file.name)}"
            yield Finding(CODE, severity, f"{file.name} {file.damage}", file.name, fix, needs=None if fix else needs)
    yield from _of_own_files(resume)


def _of_own_files(resume: Resume) -> Iterator[Finding]:
    """Report the tensor files that are cut short, and that only a script's own code can load."""
    checkpoint, command = resume.checkpoint, resume.target.command
    if resume.target.setup or checkpoint.sharding or choice.knows_script(resume.target):
        return  # A running script loads them itself, and a stock one has none.
    for name in sorted(set(accelerate_state.unread(checkpoint)) - resume.loader.unread):
        path = checkpoint.path / name
        if not (path.suffix in TENSOR_SUFFIXES and path.is_file() and _is_cut_short(path)) or _is_marker(resume, name):
            continue
        needs = "put back a sound copy, or resume from another checkpoint"
        if script_text.names_file(command, path.name):
            yield Finding(CODE, Severity.ERROR, f"{name}, which the script names, is cut short", name, needs=needs)
        else:
            needs += ". If the script doesn't load it, move it out of the folder"
            yield Finding(CODE, Severity.WARNING, f"{name} is cut short", name, needs=needs)


def _is_marker(resume: Resume, name: str) -> bool:
    """Return whether this is an empty file that only marks the save as finished, by its name or as in other saves."""
    folders = [resume.checkpoint.path, *(sibling.path for sibling in siblings.named_alike(resume.checkpoint))]
    sizes = [(folder / name).stat().st_size for folder in folders if (folder / name).is_file()]
    return not any(sizes) and (len(sizes) > 1 or bool(_MARKER.search(name)))


def _is_cut_short(path: Path) -> bool:
    """A script may give these names to files of any format, so only an unfinished one of a known format counts."""
    import zipfile

    with path.open("rb") as stream:
        head = stream.read(len(archive.LOCAL_SIGNATURE))
    if path.suffix != ".safetensors":
        return not head or (head == archive.LOCAL_SIGNATURE and not zipfile.is_zipfile(path))
    try:
        detect.read(path)
    except (DamagedFileError, UnknownFormatError) as error:
        return not isinstance(error, UnrecognisedFileError | UnknownFormatError)
    return False
