"""Apply every fix that is allowed, or none if an error would remain."""

from collections.abc import Collection
from pathlib import Path

from ckptfix.commands.apply_fixes import Change, Selection, change
from ckptfix.commands.paths import locate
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
    # A flag of the script does as well as a rescale and alters nothing, so that one must be asked for by name.
    allowed = {*allow, *(codes - {alpha_differs.CODE} if lossy else ())}

    def select(resume: Resume, findings: tuple[Finding, ...]) -> Selection:
        # That fix writes a path, which depends on where the result will be.
        placed = (next(best_missing.check(resume, output), f) if f.code == best_missing.CODE else f for f in findings)
        return every_fix(resume, tuple(placed), allowed)

    return change(locate(path), target, select, dry_run=dry_run, output=output)


def check_codes(allow: Collection[str]) -> None:
    if unknown := set(allow) - {rule.code for rule in registry.all_rules()}:
        raise CkptfixError(f"--allow {min(unknown)} is not the code of any finding")


def every_fix(_: Resume, findings: tuple[Finding, ...], allowed: Collection[str] = ()) -> Selection:
    def is_allowed(finding: Finding) -> bool:
        return finding.fix is not None and (finding.fix.safety is not Safety.LOSSY or finding.code in allowed)

    blockers = tuple(finding for finding in findings if finding.is_error and not is_allowed(finding))
    return Selection(tuple(filter(is_allowed, findings)), blockers)
