"""A file that the script needs is there under another name, such as `optimizer (1).bin`, so the script won't find it.

Browsers and file managers make such names. The file is checked as if it had its own, and `repair` gives it that. One
that is still packed or half downloaded is left to you, and nothing new is built in its place. If the right name is
there too, the other file is ignored, with a warning.
"""

from collections.abc import Collection, Iterator, Sequence

from ckptfix.core.edits import RemoveFile
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.wording import listed
from ckptfix.saves.misplaced import Cause, Stray

CODE = "file-misnamed"
_CAUSES_AND_REMEDIES = {
    Cause.PACKED: ("is still packed, in", "unpack it"),
    Cause.UNPACKED: ("was taken for an archive and unpacked, to", "fetch it again, and don't unpack it"),
    Cause.UNFINISHED: ("has not finished downloading, and is still", "finish the download"),
}


def of(strays: Sequence[Stray], present: Collection[str], damaged: Collection[str]) -> Iterator[Finding]:
    """Yield a finding for each needed file that is there under another name, still packed or half downloaded."""
    for meant in dict.fromkeys(stray.meant for stray in strays):
        candidates = [stray for stray in strays if stray.meant == meant]
        renamed = [stray.name for stray in candidates if stray.cause is Cause.RENAMED]
        choose = f"keep the one that belongs to this checkpoint as {meant}, and move the rest away"
        if meant in present:
            if renamed:
                message = f"the script loads {meant}, and ignores {listed(renamed)}"
                is_needed = meant in damaged
                severity = Severity.ERROR if is_needed else Severity.WARNING
                yield Finding(CODE, severity, message, renamed[0], needs=choose if is_needed else None)
        elif len(renamed) == 1:
            fix = Fix(Safety.EXACT, "rename it", (RemoveFile(renamed[0]),))
            yield Finding(CODE, Severity.ERROR, f"{meant} is there only as {renamed[0]}", renamed[0], fix)
        elif renamed:
            yield Finding(CODE, Severity.ERROR, f"{listed(renamed)} could each be {meant}", renamed[0], needs=choose)
        else:
            cause, remedy = _CAUSES_AND_REMEDIES[candidates[0].cause]
            needs = f"{remedy}; or to go on without {meant}, move {candidates[0].name} away"
            yield Finding(
                CODE, Severity.ERROR, f"{meant} {cause} {candidates[0].name}", candidates[0].name, needs=needs
            )
