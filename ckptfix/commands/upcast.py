"""Widen trained weights and optimizer state to fp32."""

from pathlib import Path

from ckptfix.commands.apply_fixes import Change, Selection, change
from ckptfix.commands.paths import locate
from ckptfix.core.checkpoint import Form
from ckptfix.core.dtypes import BFLOAT16, FLOAT16
from ckptfix.core.errors import CkptfixError
from ckptfix.core.findings import Finding
from ckptfix.core.target import Resume, Target
from ckptfix.core.tensor import tensors_in
from ckptfix.rules.files import file_damaged
from ckptfix.rules.optimizer import moments_underflowed
from ckptfix.rules.weights import dtype_widened, weights_not_finite

_HALF_PRECISION = (FLOAT16, BFLOAT16)


def upcast(
    path: Path, target: Target, *, lossy: bool = False, dry_run: bool = False, output: Path | None = None
) -> Change:
    place = locate(path)

    def select(resume: Resume, findings: tuple[Finding, ...]) -> Selection:
        checkpoint, trained = resume.checkpoint, resume.loader.trained
        if checkpoint.form is Form.MODEL and not trained:
            if place.file is None:
                raise CkptfixError(f"{path} doesn't say which of its models were trained; name that one's weights file")
            trained = frozenset(
                weight.name for weight in checkpoint.weights if weight.name and weight.file == place.file
            )
        blockers = [
            finding
            for finding in findings
            if finding.is_error and finding.code in (file_damaged.CODE, weights_not_finite.CODE)
        ]
        underflows = [finding for finding in findings if finding.code == moments_underflowed.CODE]
        blockers += [finding for finding in underflows if not (lossy and finding.fix)]
        weights = [
            weight.tensor
            for weight in checkpoint.weights
            if weight.name in trained and weight.tensor.dtype in _HALF_PRECISION
        ]
        moments = [
            tensor
            for file, saved in checkpoint.optimizers.items()
            if all(finding.file != file for finding in underflows)
            for tensor in tensors_in(saved.state)
            if tensor.dtype in _HALF_PRECISION
        ]
        fixes = (*underflows, *([dtype_widened.widening(weights, moments)] if weights or moments else []))
        return Selection(
            fixes, tuple(blockers), (dtype_widened.limit(),), forbidden=frozenset({moments_underflowed.CODE})
        )

    return change(place, target, select, dry_run=dry_run, output=output)
