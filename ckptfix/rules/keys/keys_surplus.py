"""The weights file holds tensors that the script has no place for.

In April and May 2023 `train_dreambooth_lora.py` put four LoRA pairs on each text-encoder projection, and trained the
text encoder wrongly besides. Only the pair named for its projection can be kept, and the UNet is unaffected. Other
surplus tensors, such as `.alpha`, come from converters. Dropping either kind is lossy, but an alpha is kept in the
file's header.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckptfix.core.checkpoint import Weight
from ckptfix.core.edits import ArrangeOptimizer, DropWeights, Edit, PutMetadata
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Resume, WantedAdapter
from ckptfix.core.wording import count, listed
from ckptfix.formats.safetensors import Safetensors
from ckptfix.models.lora import adapter, keys
from ckptfix.rules import unchecked
from ckptfix.rules.optimizer import state_fixes

CODE = "keys-surplus"


def check(resume: Resume) -> Iterator[Finding]:
    loader = resume.loader
    surplus = [w for w in resume.checkpoint.weights if w.name not in loader.weights and w.name not in loader.redundant]
    if not surplus:
        return
    message = f"the script has no place for {count(len(surplus), 'tensor')}"
    if any(weight.name and keys.is_surplus(weight.name) for weight in surplus):
        message += "; that release also trained the text encoder wrongly, so expect little of its LoRA"
    arrangements = (
        ArrangeOptimizer(wanted.file, wanted.groups)
        for saved, wanted in state_fixes.named_optimizers(resume)
        if not set(saved.names) <= loader.weights.keys()
    )
    edits: tuple[Edit, ...] = (DropWeights(frozenset(surplus)), *arrangements)
    fix = Fix(Safety.LOSSY, "drop them, and any optimizer state of theirs", (*edits, *_kept_alphas(resume, surplus)))
    finding = Finding(CODE, Severity.ERROR, message, surplus[0].file, fix, surplus[0].key, is_silent=len(edits) == 1)
    if any("lora" in weight.key for weight in surplus) or loader.source_of(Fact.SCRIPT) is not Source.GUESS:
        yield replace(finding, premise=Fact.KEYS)
    else:  # Custom scripts keep other tensors beside a LoRA.
        yield unchecked.finding(
            f"ckptfix doesn't know how the script loads {listed(w.key for w in surplus)}", surplus[0].file
        )


def _kept_alphas(resume: Resume, surplus: Sequence[Weight]) -> Iterator[Edit]:
    """Yield the edit that moves alpha to the file's header, if the `.alpha` keys that record it are dropped."""
    checkpoint, saved = resume.checkpoint, resume.checkpoint.adapter
    file = next((weight.file for weight in surplus if weight.key.endswith(".alpha")), None)
    content = checkpoint.files[file].content if file else None
    if file and saved and saved.alphas and isinstance(content, Safetensors):
        settings = adapter.header_settings(content.metadata)
        as_trained = {
            component: WantedAdapter(max(saved.ranks[component]), alpha, saved.is_dora, ())
            for component, alpha in saved.alphas.items()
            if component in saved.ranks
        }
        if not settings:
            yield PutMetadata(file, adapter.header_with_alphas(settings, checkpoint.tensors, as_trained))
