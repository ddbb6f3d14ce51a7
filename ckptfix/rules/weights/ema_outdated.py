"""The EMA is in a form from before diffusers 0.13.

0.12 saved it in `custom_checkpoint_0.pkl`, as a list in that release's order of parameters. It also wrote the decay in
place of `min_decay`, which the run had at 0. Loaded as it is, the EMA would skip its warm-up and hardly move.
"""

from collections.abc import Iterator

from ckptfix.core.edits import Edit, PutFile, PutJson
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.rules.weights import weight_fixes
from ckptfix.saves import ema_files

CODE = "ema-outdated"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    saved, wanted = checkpoint.average, resume.loader.average
    if saved is None or wanted is None:
        return
    is_moved, is_reordered = saved.file != wanted.file, bool(wanted.listed) and wanted.listed != saved.listed
    faults = []
    if is_moved:
        faults.append(f"is a bare list in {saved.file}")
    if is_reordered:
        faults.append("is in another release's order")
    if saved.misrecords_min_decay:
        faults.append(f"records min_decay {saved.settings.get('min_decay')}, where the run had 0")
    if not faults:
        return
    message = f"the EMA {' and '.join(faults)}"
    if wanted.settings is None:
        yield Finding(CODE, Severity.ERROR, message, saved.file, needs="the model's config, from --base")
        return
    edits: tuple[Edit, ...] = (PutJson(wanted.file, wanted.settings),)
    if is_moved:
        edits += weight_fixes.in_place_for_loader(resume, "").edits
    elif value := checkpoint.custom_objects.get(saved.file):
        tensors = [checkpoint.tensors[name] for name in wanted.listed] or value[ema_files.LIST]
        edits = (PutFile(saved.file, {**value, **wanted.settings, ema_files.LIST: tensors}),)
    fix = Fix(Safety.EXACT, f"write it to {wanted.component}/" if is_moved else "correct it", edits)
    yield Finding(CODE, Severity.ERROR, message, saved.file, fix, is_silent=not (is_moved or is_reordered))
