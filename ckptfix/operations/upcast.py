"""Widen trained weights and optimizer state to fp32."""

from pathlib import Path

from ckptfix.checkpoint import Form
from ckptfix.errors import CkptfixError
from ckptfix.findings import Finding
from ckptfix.formats.dtypes import BFLOAT16, FLOAT16
from ckptfix.formats.tensor import tensors_in
from ckptfix.operations.changing import Change, Selection, change
from ckptfix.operations.paths import locate
from ckptfix.rules import dtype_widened, file_damaged, moments_underflowed, weights_not_finite
from ckptfix.target import Resume, Target

_NARROW = (FLOAT16, BFLOAT16)


def upcast(
    path: Path, target: Target, *, lossy: bool = False, dry_run: bool = False, output: Path | None = None
) -> Change:
    place = locate(path)

    def select(resume: Resume, findings: tuple[Finding, ...]) -> Selection:
        checkpoint, trained = resume.checkpoint, resume.loader.trained
        if checkpoint.form is Form.MODEL and not trained:
            if place.file is None:
                raise CkptfixError(f"{path} doesn't say which of its models were trained; name that one's weights file")
            trained = frozenset(w.name for w in checkpoint.weights if w.name and w.file == place.file)
        blockers = [f for f in findings if f.is_error and f.code in (file_damaged.CODE, weights_not_finite.CODE)]
        underflows = [finding for finding in findings if finding.code == moments_underflowed.CODE]
        blockers += [finding for finding in underflows if not (lossy and finding.fix)]
        weights = [w.tensor for w in checkpoint.weights if w.name in trained and w.tensor.dtype in _NARROW]
        moments = [
            tensor
            for file, saved in checkpoint.optimizers.items()
            if all(finding.file != file for finding in underflows)
            for tensor in tensors_in(saved.state)
            if tensor.dtype in _NARROW
        ]
        fixes = (*underflows, *([dtype_widened.widening(weights, moments)] if weights or moments else []))
        return Selection(
            fixes, tuple(blockers), (dtype_widened.limit(),), forbidden=frozenset({moments_underflowed.CODE})
        )

    return change(place, target, select, dry_run=dry_run, output=output)
