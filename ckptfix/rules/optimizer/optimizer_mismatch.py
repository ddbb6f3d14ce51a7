"""The optimizer doesn't belong to these weights: its size, its shapes or its moments don't fit them.

It may come from another run, or hold parameters whose weights were not saved. If you have the right file, put it back.
Otherwise a warm start keeps the weights and drops the optimizer's history. That is not offered where it is the weights
that look incomplete, as when the advanced DreamBooth scripts have trained token embeddings beside the LoRA, nor where
it would have other slots than the run's other saves or your own script. If the optimizer is lost or new, that of
another save of the run is asked for such weights.
"""

from collections import Counter
from collections.abc import Iterator

from ckptfix.core.checkpoint import Certainty, Name
from ckptfix.core.findings import Finding, Safety, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume, WantedOptimizer
from ckptfix.core.wording import count, listed
from ckptfix.models.optimizers import moments
from ckptfix.models.optimizers.fit import may_have_coupled_decay
from ckptfix.rules import laws, unchecked
from ckptfix.rules.files import script_files
from ckptfix.rules.optimizer import state_fixes, surplus
from ckptfix.saves import accelerate_state, siblings
from ckptfix.targets.scripts import trained_parts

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
        lost = script_files.lost_weights(resume.checkpoint) if surplus.count_states(resume, saved, names) else []
        others = (
            [] if surplus.were_in_lost_files(resume, saved, lost) else surplus.files_with_weights(resume, saved, names)
        )
        if others:
            yield unchecked.finding(f"{wanted.file} also trains weights that may be in {listed(others)}", wanted.file)
        elif lost:
            message = f"{wanted.file} also trains weights that the saves before may have in {listed(lost)}"
            needs = "put it back, or resume from one of those"
            yield Finding(CODE, Severity.ERROR, message, wanted.file, needs=needs, is_of_lost_file=True)
        elif loose := surplus.count_bare_parameters(resume, saved, names):
            message = f"{wanted.file} also trains {count(loose, 'parameter')} that the folder doesn't hold"
            premise = Fact.OTHER_FILES if all(trained_parts.bare_parameters(resume.target.command).values()) else None
            yield Finding(CODE, Severity.ERROR, message, wanted.file, needs=_SAVE_ALL, is_silent=True, premise=premise)
        elif tables := surplus.count_embeddings(resume, saved, names):
            message = f"the optimizer also trains {count(tables, 'token embedding')} that the folder doesn't hold"
            needs = "change the script: with --train_text_encoder_ti it saves them outside, and never loads them again"
            yield Finding(CODE, Severity.ERROR, message, wanted.file, needs=needs, is_silent=True)
        elif surplus.shows_absent_weights(resume, saved, names):
            missing = count(len(saved.names) - len(names), "weight")
            message = f"{wanted.file} has {count(len(saved.names), 'slot')}, so the folder seems to lack {missing}"
            needs = (
                "put the complete weights back. If the script trains other parameters, it must save and load "
                f"them too. If {wanted.file} is from another run, delete it"
            )
            if not (resume.target.command or resume.target.setup):
                needs += f". If the script keeps them elsewhere, {laws.question(resume, Fact.OTHER_FILES)}"
            # An adapter is loaded whatever it lacks, and weights that no save has are outside the loaded model.
            previous = siblings.previous(resume.checkpoint)
            was_never_saved = previous is not None and not siblings.has_more_weights(previous, resume.checkpoint)
            is_silent = resume.checkpoint.adapter is not None or was_never_saved
            yield Finding(CODE, Severity.ERROR, message, wanted.file, needs=needs, is_silent=is_silent)
        else:
            is_silent = len(saved.names) == sum(map(len, wanted.groups))
            would_not_load = not is_silent and surplus.is_as_script_builds_it(resume, saved)
            fix = None if would_not_load else state_fixes.warm_start(resume, wanted, Safety.LOSSY)
            needs_file = None if fix else f"put back the {wanted.file} of this run, or resume under `ckptfix run`"
            # Under Adam with L2 decay a run's own moments don't fit its weights either.
            has_their_shapes = not surplus.count_unmatched(saved, resume.checkpoint.tensors.values())
            may_be_sound = has_their_shapes and may_have_coupled_decay(saved.groups[0].settings)
            premise = Fact.SCRIPT if may_be_sound else None
            yield Finding(
                CODE, Severity.ERROR, message, wanted.file, fix, needs=needs_file, is_silent=is_silent, premise=premise
            )


def is_of_absent_weights(resume: Resume, finding: Finding) -> bool:
    """Return whether the finding says only that weights are absent. A script may load those from anywhere."""
    saved = resume.checkpoint.optimizers.get(finding.file or "") if finding.code == CODE else None
    wanted = (each for each in resume.loader.optimizers if each.file == finding.file)
    return saved is not None and any(
        surplus.shows_absent_weights(resume, saved, _saved_names(resume, each)) for each in wanted
    )


def _saved_names(resume: Resume, wanted: WantedOptimizer) -> list[Name]:
    """Return the saved weights that this optimizer is expected to train."""
    names = [name for group in wanted.groups for name in group if name in resume.checkpoint.tensors]
    return names or (list(resume.checkpoint.model_tensors) if resume.checkpoint.adapter else [])


def _of_earlier_optimizer(resume: Resume, file: str) -> Iterator[Finding]:
    """Yield a warning if the run's other saves show trained weights that none holds. A warm start would hide them."""
    checkpoint = resume.checkpoint
    is_only_file = not (checkpoint.sharding or checkpoint.custom_objects or accelerate_state.unread_weights(checkpoint))
    other = (
        next(siblings.of_same_run(checkpoint), None)
        if is_only_file and not surplus.is_whole_unet_lora(resume)
        else None
    )
    if not (other and (earlier := other.read(file, accelerate_state.optimizer))):
        return
    shapes = Counter(shape for slot in earlier.slots if (shape := moments.shape(slot.state)) is not None)
    held = Counter(weight.tensor.shape for weight in checkpoint.weights)
    if held < shapes:
        missing = count((shapes - held).total(), "weight")
        message = f"the optimizer of {other.path.name} also trains {missing} that the folder doesn't hold"
        yield Finding(CODE, Severity.WARNING, message, file, needs=_SAVE_ALL, is_silent=True)
