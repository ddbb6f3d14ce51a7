"""The checkpoint before this one has keys that this one lacks, although both trained the same parameters.

A key was dropped or renamed, or all of them gained a wrapper's prefix. The script that wrote the earlier checkpoint
would stop, or leave those weights untrained. If you have changed the script since, resume under `ckptfix run`, which
compares the files with the live model.
"""

from collections.abc import Collection, Iterator

from ckptfix.core.checkpoint import Checkpoint
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Resume
from ckptfix.core.wording import count
from ckptfix.formats.detect import state_dict
from ckptfix.models import model_keys
from ckptfix.models.lora import keys, leaks
from ckptfix.models.optimizers import lineage
from ckptfix.rules.optimizer import state_fixes
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import siblings
from ckptfix.saves.siblings import Sibling

CODE = "keys-changed"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    if resume.target.setup or checkpoint.sharding or not checkpoint.weights:
        return
    previous = siblings.previous(checkpoint)
    if previous is None or checkpoint.indexes:  # A key may move from one shard to another.
        return
    for file in sorted({weight.file for weight in checkpoint.weights}):
        earlier, saved = previous.tensors_in(file).keys(), (state_dict(checkpoint.files[file].content) or {}).keys()
        if not (earlier and saved) or earlier == saved:
            continue
        change = _lost_keys(saved, earlier)
        if not change and resume.loader.source_of(Fact.WRAPPERS) is Source.GUESS:
            change = _new_prefix(saved, earlier)
        if change and _is_same_run(resume, previous) and not _has_sibling_with_keys(checkpoint, file, saved):
            message, key = change
            needs = (
                f"put back the original {file}. If you have changed the script since {previous.path.name}, "
                "resume under `ckptfix run`"
            )
            message = f"{file} {message} that {previous.path.name} has"
            yield Finding(CODE, Severity.ERROR, message, file, wanted=key, needs=needs, is_silent=True)
            return


def _lost_keys(saved: Collection[str], earlier: Collection[str]) -> tuple[str, str] | None:
    """Return a message and the first lost key, if up to half of the earlier checkpoint's keys are gone.

    Releases respell keys and drop buffers, which other rules judge. Another model would lack most of the keys.
    """
    present = set(_names(saved).values())
    lost = [key for key, name in _names(earlier).items() if name not in present and not _is_buffer(key)]
    return (f"lacks {count(len(lost), 'key')}", lost[0]) if 0 < 2 * len(lost) <= len(earlier) else None


def _names(texts: Collection[str]) -> dict[str, object]:
    """Return, for each key, a name that stays the same when the key is respelled."""
    lora, whole = keys.parse_all(texts), model_keys.names("", texts)
    return {text: (lora[text].name, lora[text].suffix) if text in lora else whole[text] for text in texts}


def _is_buffer(key: str) -> bool:
    return key.endswith(("position_ids", "inv_freq", "masked_bias", ".attn.bias"))


def _new_prefix(saved: Collection[str], earlier: Collection[str]) -> tuple[str, str] | None:
    """Return a message and the prefix-less form of the first key, if every key has gained a wrapper's prefix."""
    is_prefixed = len(saved) == len(earlier) and all(key.partition(".")[2] in earlier for key in saved)
    first = min(saved)
    return (
        ("has a new prefix on the keys", first.partition(".")[2])
        if is_prefixed and leaks.stripped(first) != first
        else None
    )


def _is_same_run(resume: Resume, previous: Sibling) -> bool:
    """Return whether the first optimizer's states have the same shapes as in the previous checkpoint.

    A run that began again in the same folder with other layers would have another optimizer too.
    """
    for wanted in resume.loader.optimizers[:1]:
        saved, earlier = resume.checkpoint.optimizers.get(wanted.file), previous.read(wanted.file, state.optimizer)
        if saved and earlier:
            return list(map(lineage.shapes, state_fixes.slots(saved))) == list(map(lineage.shapes, earlier.slots))
    return False


def _has_sibling_with_keys(checkpoint: Checkpoint, file: str, saved: Collection[str]) -> bool:
    """Return whether another checkpoint has the same keys in this file, which shows that the script writes them."""
    return any(sibling.tensors_in(file).keys() == saved for sibling in siblings.named_alike(checkpoint))
