"""The optimizer doesn't belong to these weights: its size, its shapes or its moments don't fit them.

It may come from another run, or hold parameters whose weights were not saved. If you have the right file, put it back.
Otherwise a warm start keeps the weights and drops the optimizer's history. That is not offered where it is the weights
that look incomplete, as when the advanced DreamBooth scripts have trained token embeddings beside the LoRA. If the
optimizer is lost or new, that of another save of the run is asked for such weights.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ckptfix.core.checkpoint import Certainty, Name, Optimizer
from ckptfix.core.findings import Finding, Safety, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume, WantedOptimizer
from ckptfix.core.tensor import Tensor, tensors_in
from ckptfix.core.wording import count, listed
from ckptfix.formats.detect import value_of
from ckptfix.models.optimizers import moments
from ckptfix.models.optimizers.fit import may_have_coupled_decay
from ckptfix.rules import laws, unchecked
from ckptfix.rules.files import script_files
from ckptfix.rules.optimizer import state_fixes
from ckptfix.saves import accelerate_state, siblings
from ckptfix.targets import choice
from ckptfix.targets.scripts import trained_parts
from ckptfix.targets.scripts.averaging import is_average

CODE = "optimizer-mismatch"
_SAVE_ALL = "have the script save and load all that it trains; as it is, those begin again at their first values"


def check(resume: Resume) -> Iterator[Finding]:
    for wanted in resume.loader.optimizers:
        saved = resume.checkpoint.optimizers.get(wanted.file)
        if saved is None or not saved.state:
            yield from _of_earlier_optimizer(resume, wanted.file)
        if saved is None or saved.certainty is not Certainty.UNKNOWN:
            continue
        names = _saved_names(resume, wanted)
        message = f"{wanted.file} doesn't match the weights: {saved.evidence}"
        lost = script_files.lost_weights(resume.checkpoint) if _count_surplus(resume, saved, names) else []
        if not _held_trained_weights(resume, saved, lost) and (
            others := _files_with_other_weights(resume, saved, names)
        ):
            yield unchecked.finding(f"{wanted.file} also trains weights that may be in {listed(others)}", wanted.file)
        elif lost:
            message = f"{wanted.file} also trains weights that the saves before may have in {listed(lost)}"
            needs = "put it back, or resume from one of those"
            yield Finding(CODE, Severity.ERROR, message, wanted.file, needs=needs, is_of_lost_file=True)
        elif loose := _count_bare_parameters(resume, saved, names):
            message = f"{wanted.file} also trains {count(loose, 'parameter')} that the folder doesn't hold"
            premise = Fact.OTHER_FILES if all(trained_parts.bare_parameters(resume.target.command).values()) else None
            yield Finding(CODE, Severity.ERROR, message, wanted.file, needs=_SAVE_ALL, is_silent=True, premise=premise)
        elif tables := _count_embeddings(resume, saved, names):
            message = f"the optimizer also trains {count(tables, 'token embedding')} that the folder doesn't hold"
            needs = "change the script: with --train_text_encoder_ti it saves them outside, and never loads them again"
            yield Finding(CODE, Severity.ERROR, message, wanted.file, needs=needs, is_silent=True)
        elif _lacks_weights(resume, saved, names):
            missing = count(len(saved.names) - len(names), "weight")
            message = f"{wanted.file} has {count(len(saved.names), 'slot')}, so the folder seems to lack {missing}"
            needs = (
                "put the complete weights back. If the script trains other parameters, it must save and load "
                f"them too. If {wanted.file} is from another run, delete it"
            )
            if not (resume.target.command or resume.target.setup):
                needs += f". If the script keeps them elsewhere, {laws.question(resume, Fact.OTHER_FILES)}"
            is_silent = resume.checkpoint.adapter is not None  # An adapter is loaded whatever it lacks.
            yield Finding(CODE, Severity.ERROR, message, wanted.file, needs=needs, is_silent=is_silent)
        else:
            is_silent = len(saved.names) == sum(map(len, wanted.groups))
            would_not_load = not is_silent and _is_as_script_builds_it(resume, saved)
            fix = None if would_not_load else state_fixes.warm_start(resume, wanted, Safety.LOSSY)
            needs_file = None if fix else f"put back the {wanted.file} of this run, or resume under `ckptfix run`"
            # Under Adam with L2 decay a run's own moments don't fit its weights either.
            has_their_shapes = not _count_unmatched_states(saved, resume.checkpoint.tensors.values())
            may_be_sound = has_their_shapes and may_have_coupled_decay(saved.groups[0].settings)
            premise = Fact.SCRIPT if may_be_sound else None
            yield Finding(
                CODE, Severity.ERROR, message, wanted.file, fix, needs=needs_file, is_silent=is_silent, premise=premise
            )


def is_of_absent_weights(resume: Resume, finding: Finding) -> bool:
    """Return whether the finding says only that weights are absent. A script may load those from anywhere."""
    saved = resume.checkpoint.optimizers.get(finding.file or "") if finding.code == CODE else None
    wanted = (each for each in resume.loader.optimizers if each.file == finding.file)
    return saved is not None and any(_lacks_weights(resume, saved, _saved_names(resume, each)) for each in wanted)


def _saved_names(resume: Resume, wanted: WantedOptimizer) -> list[Name]:
    """Return the saved weights that this optimizer is expected to train."""
    names = [name for group in wanted.groups for name in group if name in resume.checkpoint.tensors]
    return names or (list(resume.checkpoint.model_tensors) if resume.checkpoint.adapter else [])


def _count_surplus(resume: Resume, saved: Optimizer, names: list[Name]) -> int:
    """Return how many states have no saved weight. A buffer may have the shape of one, so the slots count too."""
    tensors = (weight.tensor for weight in resume.checkpoint.weights)
    unmatched = _count_unmatched_states(saved, (tensor for tensor in tensors if tensor.dtype.is_float))
    return unmatched or (len(saved.names) - len(names) if _lacks_weights(resume, saved, names) else 0)


def _of_earlier_optimizer(resume: Resume, file: str) -> Iterator[Finding]:
    """Yield a warning if the run's other saves show trained weights that none holds. A warm start would hide them."""
    checkpoint = resume.checkpoint
    is_only_file = not (checkpoint.sharding or checkpoint.custom_objects or accelerate_state.unread_weights(checkpoint))
    other = next(siblings.of_same_run(checkpoint), None) if is_only_file and not _is_whole_unet_lora(resume) else None
    if not (other and (earlier := other.read(file, accelerate_state.optimizer))):
        return
    shapes = Counter(shape for slot in earlier.slots if (shape := moments.shape(slot.state)) is not None)
    held = Counter(weight.tensor.shape for weight in checkpoint.weights)
    if held < shapes:
        missing = count((shapes - held).total(), "weight")
        message = f"the optimizer of {other.path.name} also trains {missing} that the folder doesn't hold"
        yield Finding(CODE, Severity.WARNING, message, file, needs=_SAVE_ALL, is_silent=True)


def _count_unmatched_states(saved: Optimizer, tensors: Iterable[Tensor]) -> int:
    """Return how many of the optimizer's states are left over when each is paired with a tensor of its shape."""
    shapes = Counter(shape for state in saved.state.values() if (shape := moments.shape(state)) is not None)
    return (shapes - Counter(tensor.shape for tensor in tensors)).total()


def _files_with_other_weights(resume: Resume, saved: Optimizer, names: list[Name]) -> list[str]:
    """Return the files in which a custom script may keep the few weights that only the optimizer shows."""
    checkpoint, weights = resume.checkpoint, [weight.tensor for weight in resume.checkpoint.weights]
    is_known = resume.loader.progress or resume.target.setup or choice.knows_script(resume.target)
    if is_known or not 0 < _count_surplus(resume, saved, names) < len(saved.state):
        return []
    if checkpoint.custom_objects and not _count_unmatched_states(
        saved, [*weights, *tensors_in(checkpoint.custom_objects)]
    ):
        return list(checkpoint.custom_objects)
    shapes = Counter(shape for state in saved.state.values() if (shape := moments.shape(state)) is not None)
    numbers = sum(map(math.prod, (shapes - Counter(tensor.shape for tensor in weights)).elements()))
    files = [file for file in accelerate_state.unread(checkpoint) if _size(checkpoint.path / file)]
    has_room = sum(_size(checkpoint.path / file) for file in files) >= 2 * numbers  # No number takes fewer bytes.
    return files if has_room else []


def _held_trained_weights(resume: Resume, saved: Optimizer, lost: list[str]) -> bool:
    """Return whether these files, as the save before has them, hold a weight for each state that has none here."""
    previous = siblings.previous(resume.checkpoint, even_if_repaired=True) if lost else None
    if previous is None:
        return False
    held = tensors_in([value_of(siblings.content_of(previous.path, file)) for file in lost if not is_average(file)])
    tensors = (*held, *(weight.tensor for weight in resume.checkpoint.weights))
    return not _count_unmatched_states(saved, (tensor for tensor in tensors if tensor.dtype.is_float))


def _size(file: Path) -> float:
    return file.stat().st_size if file.is_file() else math.inf  # It may be on the Hub.


def _count_bare_parameters(resume: Resume, saved: Optimizer, names: list[Name]) -> int:
    """Return how many states may be of parameters that the script's source makes outside its models."""
    unmatched = _count_surplus(resume, saved, names)
    is_own = not (resume.target.setup or choice.knows_script(resume.target))
    is_likely = is_own and 2 * unmatched < len(saved.state) and trained_parts.bare_parameters(resume.target.command)
    return unmatched if is_likely else 0


def _count_embeddings(resume: Resume, saved: Optimizer, names: list[Name]) -> int:
    """Return how many slots the optimizer has beyond a LoRA's, if all of them look like token embeddings, or else 0."""
    tensors, surplus = resume.checkpoint.tensors, len(saved.names) - len(names)
    shapes = Counter(moments.shape(state) or () for state in saved.state.values())
    others = list((shapes - Counter(tensors[name].shape for name in names)).elements())
    are_tables = all(len(shape) == 2 and shape[0] > shape[1] for shape in others)
    is_diffusion_lora = resume.checkpoint.adapter and not resume.loader.behavior.runs_loop
    return surplus if is_diffusion_lora and len(others) == surplus <= 3 and are_tables else 0


def _lacks_weights(resume: Resume, saved: Optimizer, names: list[Name]) -> bool:
    """Return whether the optimizer has a slot for each weight and more, and nothing shows the weights to be whole."""
    tensors = resume.checkpoint.tensors
    shapes = Counter(moments.shape(state) or () for state in saved.state.values())
    unplaced = Counter(tensors[name].shape for name in names) - shapes
    if not names or len(saved.names) <= len(names) or unplaced.total() > len(saved.names) - len(saved.state):
        return False
    return not _is_whole_unet_lora(resume) or _is_as_script_builds_it(resume, saved)


def _is_as_script_builds_it(resume: Resume, saved: Optimizer) -> bool:
    """Return whether the script is one's own, or another save of these weights has an optimizer of this size too."""
    if resume.target.setup:
        return False
    file = next(name for name, each in resume.checkpoint.optimizers.items() if each is saved)
    other = next(siblings.of_same_run(resume.checkpoint), None)
    earlier = other.read(file, accelerate_state.optimizer) if other else None
    is_repeated = earlier is not None and len(earlier.slots) == len(saved.names)
    return is_repeated or (resume.target.script_text is not None and choice.is_own_script(resume.target))


def _is_whole_unet_lora(resume: Resume) -> bool:
    """Return whether extra slots may be for a text encoder, which the run can do without."""
    sections = {name.module.partition(".")[0] for name in resume.checkpoint.tensors}
    is_unet_alone = list(resume.checkpoint.adapter.ranks if resume.checkpoint.adapter else ()) == ["unet"]
    return is_unet_alone and sections >= {"down_blocks", "mid_block", "up_blocks"}
