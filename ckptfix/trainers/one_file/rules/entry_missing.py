"""The file lacks an entry that the script reads, so the script would stop with a `KeyError`.

People strip the optimizer from a file to make it smaller, and scripts gain entries such as an EMA after a save was
made. This is said only if the script's source reads the entry on every resume.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.core.wording import listed
from ckptfix.formats.torchzip import TorchZip
from ckptfix.targets.scripts import read_entries

CODE = "entry-missing"


def check(resume: Resume) -> Iterator[Finding]:
    file = resume.checkpoint.files.get(resume.loader.gate)
    if not (resume.checkpoint.addresses and file and isinstance(file.content, TorchZip)):
        return
    held = set(file.content.value)
    # A script may resume from several files, and any of its loads may be the one for this file.
    loads = read_entries.of_resumes(resume.target.command)
    parts = {key for key, value in file.content.value.items() if isinstance(value, dict)}  # Any file may have a step.
    if loads and all(keys & parts and keys - held for keys in loads):
        nearest = max(loads, key=lambda keys: len(keys & held))
        missing = listed(map(repr, sorted(nearest - held)))
        needs = "resume from a save that has it, or have the script do without it"
        yield Finding(
            CODE, Severity.ERROR, f"the script reads {missing}, which {file.name} lacks", file.name, needs=needs
        )
