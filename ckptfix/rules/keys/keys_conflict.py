"""Two keys name the same parameter and hold different numbers.

Two spellings with the same numbers are harmless. With different ones, only you can know which was trained last.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.core.wording import count
from ckptfix.formats import values

CODE = "keys-conflict"


def check(resume: Resume) -> Iterator[Finding]:
    last = {weight.name: weight for weight in resume.checkpoint.weights}
    pairs = [(w, last[w.name]) for w in resume.checkpoint.weights if w.name and w is not last[w.name]]
    if resume.reads_values and (clashes := [(a, b) for a, b in pairs if not values.identical(a.tensor, b.tensor)]):
        first, second = clashes[0]
        yield Finding(
            CODE,
            Severity.ERROR,
            f"there are two different values for {count(len(clashes), 'parameter')}",
            first.file,
            found=f"{first.key} and {second.key}",
            needs="remove the keys that you don't want from the file",
            is_silent=True,
        )
