"""Apply every fix that is allowed, or none if an error would remain."""

from collections.abc import Collection
from pathlib import Path

from ckptfix.commands.apply_fixes import Change, Selection, change
from ckptfix.commands.paths import locate_resumed
from ckptfix.core.errors import CkptfixError
from ckptfix.core.findings import Finding, Safety
from ckptfix.core.target import Resume, Target
from ckptfix.rules.adapters import alpha_differs
from ckptfix.trainers import registry
from ckptfix.trainers.transformers.rules import best_missing


def repair(
    path: Path,
    target: Target,
    *,
    lossy: bool = False,
    allow: Collection[str] = (),
    dry_run: bool = False,
    output: Path | None = None,
) -> Change:
    check_codes(allow)
    codes = {rule.code for rule in registry.all_rules()}
    # --lossy leaves out the fix that rescales for another alpha, which must be allowed by its code. A flag of the
    # script works as well, and alters nothing.
    allowed = {*allow, *(codes - {alpha_differs.CODE} if lossy else ())}

    def select(resume: Resume, findings: tuple[Finding, ...]) -> Selection:
        # The fix of `best_missing` writes a path that depends on where the result will be, so that rule is run again.
        updated = (
            next(best_missing.check(resume, output), finding) if finding.code == best_missing.CODE else finding
            for finding in findings
        )
        return every_fix(resume, tuple(updated), allowed)

    return change(locate_resumed(path), target, select, dry_run=dry_run, output=output)


def check_codes(allow: Collection[str]) -> None:
    """Raise CkptfixError if a code given to `--allow` belongs to no rule."""
    if unknown := set(allow) - {rule.code for rule in registry.all_rules()}:
        raise CkptfixError(f"--allow {min(unknown)} is not the code of any finding")


def every_fix(_: Resume, findings: tuple[Finding, ...], allowed: Collection[str] = ()) -> Selection:
    """Select every fix that is not lossy or whose code is in `allowed`. Any other error is a blocker."""

    def is_allowed(finding: Finding) -> bool:
        return finding.fix is not None and (finding.fix.safety is not Safety.LOSSY or finding.code in allowed)

    blockers = tuple(finding for finding in findings if finding.is_error and not is_allowed(finding))
    return Selection(tuple(filter(is_allowed, findings)), blockers)
