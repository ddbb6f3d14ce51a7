"""`--resume_from_checkpoint latest` would crash, or take a checkpoint that doesn't resume.

The scripts list everything in the output folder that starts with `checkpoint`, and sort it by the number after the
first hyphen. So `checkpoint-500.bak` or `checkpoint-500.zip` crashes them, and `checkpoint-500-fixed` ties with the
original.

accelerate's automatic names count from 0 again after a resume, so the highest name can be an old save. So can that of
a folder in which a run with other settings has begun again.

With `--lossy`, `repair` sets aside the newer checkpoints that are lost, or that have lost their optimizer while an
older one is whole. `latest` then finds the last good one.
"""

from collections.abc import Iterator
from pathlib import Path

from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.wording import listed
from ckptfix.saves.run_names import Listing

CODE = "latest-fails"


def of_names(listing: Listing) -> Iterator[Finding]:
    """Yield an error if the names in the output folder would crash `latest`, or leave it a tie."""
    strays = [*listing.unparsable, *(path for path in listing.picks if not path.is_dir())]
    if not listing.has_latest:
        for stray in listing.unparsable[-1:]:
            message = f"the trainer would take {stray.name} for its newest save"
            yield Finding(CODE, Severity.ERROR, message, stray.name, needs=f"move {stray.name} out of the folder")
    elif strays:
        names = listed(path.name for path in strays)
        needs = f"move {names} out of the folder, or to a name that doesn't start with `checkpoint`"
        message = f"`latest` would {listing.if_unparsable if listing.unparsable else 'crash on'} {names}"
        yield Finding(CODE, Severity.ERROR, message, strays[0].name, needs=needs)
    elif len(listing.picks) > 1:
        message = f"`latest` may take {listed((path.name for path in listing.picks), conjunction='or')}"
        needs = "move all but one of them out of the folder"
        yield Finding(CODE, Severity.ERROR, message, listing.picks[0].name, needs=needs, is_silent=True)


def of_pick(chooser: str, pick: Path, why: str, fix: Fix | None, needs: str | None) -> Finding:
    """Return the error that `chooser`, such as `latest`, would take a checkpoint that is unfit for the reason `why`."""
    return Finding(CODE, Severity.ERROR, f"{chooser} would take {pick.name}, {why}", pick.name, fix, needs=needs)


def of_order(pick: Path, furthest: Path) -> Finding:
    """Return the error that `latest` would take `pick`, although `furthest` has trained further."""
    message = f"`latest` would take {pick.name}, but {furthest.name} has trained further"
    needs = f"resume from {furthest} by name, or move {pick.name} out of the folder"
    return Finding(CODE, Severity.ERROR, message, pick.name, needs=needs, is_silent=True)


def of_restart(pick: Path, advice: str) -> Finding:
    """Return the error that `latest` would take a checkpoint that an earlier run has left."""
    message = f"`latest` would take {pick.name}, which an earlier run has left"
    return Finding(CODE, Severity.ERROR, message, pick.name, needs=advice, is_silent=True)


def setting_aside(lost: list[Path], kept: Path) -> Fix:
    """Return the lossy fix that describes setting the `lost` checkpoints aside. It carries no edits."""
    return Fix(Safety.LOSSY, f"set {listed(path.name for path in lost)} aside, and go on from {kept.name}", ())
