"""Trained weights are NaN or infinite.

The run had diverged before this save. Zeroing the values would only hide that, so go back to an earlier checkpoint.
If only the EMA has them, it can start again from the weights, which is lossy. Infinity in a mask or another buffer
is by design, and so is negative infinity that forbids some entries of a parameter, as in a CRF. Those are not reported,
and neither is NaN in a buffer that only keeps records, such as a history of the loss
or a memory bank that is not yet full. Weights that the script saves by hand or registers count too, if it always
loads them, and so does a trained tensor beside a plain loop's state dicts.
NaN in a batch norm's running statistics is only a warning in a run with several optimizers, since
training doesn't use them and a model such as a GAN's discriminator is never evaluated.
"""

import re
from collections.abc import Iterator

import numpy as np

from ckptfix.core.checkpoint import Weight
from ckptfix.core.dtypes import FLOAT16
from ckptfix.core.findings import Finding, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.core.tensor import Tensor, tensors_in
from ckptfix.core.wording import count
from ckptfix.formats import values
from ckptfix.models.optimizers import lineage
from ckptfix.rules.files import state_skipped
from ckptfix.rules.optimizer import optimizer_evidence
from ckptfix.rules.weights import not_finite, script_tensors, weight_fixes
from ckptfix.saves import siblings
from ckptfix.targets import choice

CODE = "weights-not-finite"
ONLY_IN_EVAL = "Training doesn't use them, but that model will give NaN in eval mode"
_PART_OF_LAYER = re.compile(
    r"(^|_)(weight|bias)$|^(weight|bias)_([guv]|orig|[ih][hr]_l\d+\w*)$|embed|codebook|^(running|moving)_(mean|var)"
)


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    averaged = checkpoint.average and checkpoint.average.component
    groups: dict[bool, list[Weight]] = {}
    for weight in checkpoint.weights if resume.reads_values else ():
        groups.setdefault(bool(weight.name and weight.name.component == averaged), []).append(weight)
    for is_average, weights in groups.items():
        bad = [weight for weight in weights if _has_diverged(weight, resume)]
        if bad and all(may_be_unused(weight.key, len(checkpoint.optimizers)) for weight in bad):
            message = f"there is NaN or infinity in {count(len(bad), 'running statistic')}. {ONLY_IN_EVAL}"
            found = not_finite.named([weight.key for weight in bad], bad[0].tensor)
            yield Finding(CODE, Severity.WARNING, message, bad[0].file, found=found)
        elif bad:
            noun = "EMA tensor" if is_average else "weight tensor"
            message = f"there is NaN or infinity in {len(bad):,} of {count(len(weights), noun)}"
            states = (tensor for saved in checkpoint.optimizers.values() for tensor in tensors_in(saved.state))
            if any(tensor.dtype == FLOAT16 for tensor in states):
                message += ". They were trained in pure fp16, where Adam's eps rounds to zero: keep them in fp32"
            fix = weight_fixes.new_ema(resume, Safety.LOSSY) if is_average else None
            found = not_finite.named([weight.key for weight in bad], bad[0].tensor)
            yield Finding(CODE, Severity.ERROR, message, bad[0].file, fix, found, is_silent=True)
    others = resume.loader.starts_afresh.keys() - checkpoint.optimizers.keys() if resume.reads_values else ()
    for file in sorted(file for file in others if not checkpoint.has_lost(file)):
        tensors = script_tensors.named(checkpoint.path, file)
        if spoiled := [key for key, tensor in tensors.items() if tensor.shape and not values.is_finite(tensor)]:
            message = f"there is NaN or infinity in {len(spoiled):,} of {count(len(tensors), 'tensor')} of {file}"
            fix = state_skipped.going_without(resume, file, Safety.LOSSY)
            yield Finding(CODE, Severity.ERROR, message, file, fix, is_silent=True)
    if resume.reads_values and not (checkpoint.sharding or choice.knows_script(resume.target)):
        yield from script_tensors.in_files(resume, CODE)
    if resume.reads_values and resume.loader.behavior.is_by_hand:
        yield from script_tensors.beside_models(resume, CODE)


def is_part_of_layer(key: str) -> bool:
    """Return whether the name is that of a tensor which a layer computes with, whether or not it is trained."""
    return bool(_PART_OF_LAYER.search(key.rpartition(".")[2]))


def may_be_unused(key: str, optimizers: int) -> bool:
    """Return whether this is a norm layer's running statistic in a run that may train a model it never evaluates."""
    return optimizers > 1 and key.rpartition(".")[2] in ("running_mean", "running_var")


def _has_diverged(weight: Weight, resume: Resume) -> bool:
    """Return whether a tensor has NaN or infinity that training put there.

    A buffer may be infinite by design, such as an attention mask or the lowest value seen so far.
    """
    tensor, checkpoint = weight.tensor, resume.checkpoint
    if values.is_finite(tensor):
        return False
    last_word = weight.key.rpartition(".")[2]
    is_layers_weight = re.search(r"^weight|_proj_weight$", last_word) and "mask" not in last_word
    if re.search(r"lora_|shadow_params", weight.key):
        return True
    if values.has_nan(tensor):
        return not _is_nan_harmless(weight, resume)
    if is_layers_weight:
        return True
    if re.search(r"(^|_)(min|max)(_|$)", last_word):  # An observer of quantization has these until it sees data.
        return False
    is_only_negative = not any(np.isposinf(piece).any() for piece in values.pieces(tensor))
    if is_only_negative and (_is_constant_mask(tensor) or _forbids_some_entries(weight, resume)):
        return False
    trained_shapes = optimizer_evidence.held_shapes(checkpoint)
    alike = sum(other.shape == tensor.shape and other.dtype.is_float for other in checkpoint.model_tensors.values())
    if trained_shapes[tensor.shape] >= max(alike, 1):  # Every tensor of its shape is trained.
        return True
    is_frozen = bool(trained_shapes) and not trained_shapes[tensor.shape]
    if is_only_negative and (is_frozen or (len(tensor.shape) > 1 and "embed" not in weight.key)):
        return False  # A mask over position biases, as ALiBi's is.
    return bool(re.search(r"weight|bias$|embed", weight.key))


def _forbids_some_entries(weight: Weight, resume: Resume) -> bool:
    """Return whether a tensor's negative infinities were set on purpose, as for the transitions that a CRF forbids.

    They were if the save before had them too, or if an optimizer shows that those entries never had a gradient.
    """
    previous = siblings.previous(resume.checkpoint)
    earlier = previous.tensors_in(weight.file).get(weight.key) if previous else None
    if earlier is not None:
        return not values.is_finite(earlier) and not values.has_nan(earlier)
    states = (tensor for saved in resume.checkpoint.optimizers.values() for tensor in tensors_in(saved.state))
    alike = (state for state in states if state.shape == weight.tensor.shape and not values.is_zero(state))
    return any(_is_zero_where_infinite(state, weight.tensor) for state in alike)


def _is_zero_where_infinite(state: Tensor, weight: Tensor) -> bool:
    pairs = zip(values.pieces(state), values.pieces(weight), strict=False)
    return all(len(moment) == len(piece) and not moment[np.isinf(piece)].any() for moment, piece in pairs)


def _is_nan_harmless(weight: Weight, resume: Resume) -> bool:
    """Return whether this is a buffer in which NaN is harmless.

    That is judged by its name, by nothing training it, or by training having gone on past the NaN.
    """
    checkpoint, shape = resume.checkpoint, weight.tensor.shape
    place = resume.loader.places.get(weight.name) if weight.name and resume.loader.optimizers else None
    is_named = any(saved.certainty.has_names and weight.name in saved.names for saved in checkpoint.optimizers.values())
    if is_part_of_layer(weight.key) or (place.is_trained if place else is_named):
        return False
    trained_shapes = optimizer_evidence.held_shapes(checkpoint)
    is_untrained = bool(place) or (bool(trained_shapes) and not trained_shapes[shape])
    if script_tensors.RECORD.search(weight.key.rpartition(".")[2]) or (is_untrained and len(shape) < 2):
        return True
    previous = siblings.previous(checkpoint)
    earlier = previous.tensors_in(weight.file) if previous else {}
    if weight.key not in earlier:
        # NaN that a layer computed with would have reached the trained weights, unless fp16 skipped those steps.
        return is_untrained and not checkpoint.scalers
    others = (other for other in checkpoint.weights if other.file == weight.file and other.key in earlier)
    return values.has_nan(earlier[weight.key]) and any(
        lineage.has_changed(other.tensor, earlier[other.key]) and values.is_finite(other.tensor) for other in others
    )


def _is_constant_mask(tensor: Tensor) -> bool:
    """Return whether it has finite values, and all of them are 0 or 1. Training would not have left them so."""
    has_finite = False
    for piece in values.pieces(tensor):
        finite = piece[np.isfinite(piece)]
        if ((finite != 0) & (finite != 1)).any():
            return False
        has_finite = has_finite or bool(finite.size)
    return has_finite
