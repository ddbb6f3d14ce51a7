"""The folder holds none of the trained weights, or lacks some of them.

`train_text_to_image_lora.py` of diffusers 0.24 saved an optimizer and no weights at all. Weights can't be recovered
from an optimizer, so go back to an earlier checkpoint.
"""

from collections.abc import Iterator, Mapping

from ckptfix.core.checkpoint import Name
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count, listed
from ckptfix.models.lora.keys import MAGNITUDE, PARTS, A, B
from ckptfix.saves import accelerate_state, siblings

CODE = "weights-missing"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    if checkpoint.sharding and checkpoint.sharding.faults:
        return  # Those say what is gone.
    if not checkpoint.weights:
        if not any(
            checkpoint.files[name].damage
            for name in (resume.loader.opens | resume.loader.required) & checkpoint.files.keys()
        ):
            yield _without_weights(resume)
    elif lacking := resume.loader.lacking:
        message = f"the model lacks {count(len(lacking), 'tensor')}, which would keep the values that it starts with"
        yield Finding(CODE, Severity.ERROR, message, checkpoint.weights[0].file, wanted=lacking[0], is_silent=True)
    elif checkpoint.adapter:
        yield from _of_adapter(resume)


def _without_weights(resume: Resume) -> Finding:
    if lost := siblings.lost_model(resume.checkpoint.path, resume.checkpoint.listing):
        return Finding(CODE, Severity.ERROR, f"there is no {lost}, where the run's other saves have the weights", lost)
    unread = (file for file in accelerate_state.unread(resume.checkpoint) if not file.endswith(".json"))
    if others := [file for file in unread if file not in resume.loader.unread]:
        needs = f"if the script loads its weights from {listed(others)}, resume as usual; ckptfix can't read that"
        return Finding(CODE, Severity.ERROR, "there are no weights in any file that ckptfix knows", needs=needs)
    return none_at_all()


def _of_adapter(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    placed = {name: checkpoint.tensors[name] for name in resume.loader.weights if name.part in PARTS}
    missing_halves = [name.sibling(part) for name in placed for part in (A, B) if name.sibling(part) not in placed]
    # A script may adapt any layers. An optimizer with history shows which, and `optimizer-mismatch` compares that.
    has_optimizer_history = any(saved.state for saved in checkpoint.optimizers.values())
    parts = (A, B, MAGNITUDE) if checkpoint.adapter and checkpoint.adapter.is_dora else (A, B)
    gaps = [] if has_optimizer_history else [name for name in _expected(placed, parts) if name not in placed]
    if absent := list(dict.fromkeys(missing_halves)) or gaps:
        message = f"the adapter lacks {count(len(absent), 'tensor')}, which would start again from scratch"
        file, premise = checkpoint.weights[0].file, None if missing_halves else Fact.SCRIPT
        yield Finding(CODE, Severity.ERROR, message, file, wanted=listed(absent, 1), is_silent=True, premise=premise)


def none_at_all() -> Finding:
    """Return the error for a folder that holds no trained weights."""
    return Finding(CODE, Severity.ERROR, "there are no trained weights in the folder")


def _expected(saved: Mapping[Name, Tensor], parts: tuple[str, ...]) -> Iterator[Name]:
    """Yield the tensors that a whole adapter would have.

    These are all parts of each layer, and in each attention block the projections that at least half of the blocks of
    its kind have.
    """
    blocks: dict[tuple[str, str], dict[str, set[str]]] = {}
    for component, module in dict.fromkeys(name.layer for name in saved):
        stem = module.removesuffix(".0")
        block, _, projection = stem.rpartition(".")
        kind = block.rpartition(".")[2]
        is_regular = "attn" in kind and component != "transformer"  # Flux's and SD3's blocks differ among themselves.
        alike = blocks.setdefault((component, kind if is_regular else block), {})
        alike.setdefault(block, set()).add(projection + module[len(stem) :])
    for (component, _), alike in blocks.items():
        all_projections = set[str]().union(*alike.values())
        usual = {
            projection
            for projection in all_projections
            if 2 * sum(projection in projections for projections in alike.values()) >= len(alike)
        }
        for block, projections in alike.items():
            for projection in sorted(projections | usual):
                yield from (Name(component, f"{block}.{projection}".lstrip("."), part) for part in parts)
