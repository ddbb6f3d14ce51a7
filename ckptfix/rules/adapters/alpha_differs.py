"""The LoRA was trained with another alpha than the script will use.

An adapter's strength is alpha / rank. The scripts never read a saved alpha, so the same weights would act more weakly
or strongly without a word. It can't be derived from the weights: where no file records it, give `--lora-alpha`. Flux's
script used alpha = rank until diffusers 0.34, and since then 4 unless it is given `--lora_alpha`.

Giving the script the old alpha continues the same run. Where it has no such flag, `repair --allow alpha-differs`
multiplies each `lora_B` by the ratio, adjusts its moments and records the new alpha. The model's output stays the same:
to the bit if the ratio is a power of two, else to rounding. It counts as lossy because B then learns at another pace.
"""

import math
from collections.abc import Iterator, Mapping

from ckptfix.core.checkpoint import OptimizerKind
from ckptfix.core.edits import PutMetadata, ReplaceTensors
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume
from ckptfix.formats import derived
from ckptfix.formats.safetensors import Safetensors
from ckptfix.models.lora import adapter
from ckptfix.models.lora.adapter import is_same_strength
from ckptfix.models.lora.keys import B
from ckptfix.models.optimizers import moments
from ckptfix.rules.weights import weight_fixes
from ckptfix.saves import lora_files
from ckptfix.targets import diffusers_scripts as stock
from ckptfix.targets.scripts import flag_values, passed_on

CODE = "alpha-differs"


def check(resume: Resume) -> Iterator[Finding]:
    saved, loader = resume.checkpoint.adapter, resume.loader
    if saved is None or _takes_logged_alpha(resume):
        return
    trained_alphas = {}
    for component, wanted in loader.adapters.items():
        unrecorded = wanted.rank if _may_predate_alpha_flag(resume) else None
        alpha = saved.alphas.get(component, resume.target.lora_alpha) or unrecorded
        is_comparable = saved.ranks.get(component) == frozenset([wanted.rank]) and wanted.alpha > 0
        if alpha and is_comparable and not is_same_strength(alpha, wanted.alpha):
            trained_alphas[component] = alpha
    if not trained_alphas:
        yield from _of_fraction(resume)
        return
    fix = _rescaled(resume, trained_alphas)
    component = next(iter(trained_alphas))
    wanted = loader.adapters[component]
    alpha, used = wanted.lora_alpha(trained_alphas[component]), wanted.lora_alpha(wanted.alpha)
    script = "the script" if resume.target.command or loader.choice.is_custom else "diffusers' own script"
    message = f"it was trained with alpha {alpha:g} and {script} uses {used:g}, "
    message += f"so it would go on at {used / alpha:.3g} x its strength"
    if not (saved.alphas.get(component) or resume.target.lora_alpha):
        message = f"no file records its alpha; if, as in Flux's script before 0.34, {message}"
    if wanted.is_stabilized and not saved.is_stabilized and is_same_strength(trained_alphas[component], used):
        message = f"it was trained without rsLoRA, so with it the run would go on at {used / alpha:.3g} x its strength"
        needs = _turning_rslora(resume, is_on=False)
    elif saved.is_stabilized and not wanted.is_stabilized and is_same_strength(alpha, used * math.sqrt(wanted.rank)):
        message = f"it was trained with rsLoRA, so without it the run would go on at {used / alpha:.3g} x its strength"
        needs = _turning_rslora(resume, is_on=True)
    elif (flag := flag_of(resume)) and (is_same_strength(alpha, round(alpha)) or not _takes_integer(resume, flag)):
        needs = f"pass {flag} {alpha:g}"
    elif flag and fix:
        needs = f"repair it with --allow {CODE}, since {flag} takes no fraction"
    else:
        needs = f"set lora_alpha={alpha:g} in the script's LoraConfig"
        needs += "" if resume.target.script_text else f", or pass --lora_alpha {alpha:g} if it has that"
    if not (saved.is_stabilized and stock.RSLORA in loader.script.options and not loader.choice.is_custom):
        yield Finding(
            CODE,
            Severity.WARNING,
            message,
            fix=fix,
            needs=needs,
            is_silent=True,
            premise=Fact.ALPHA,
        )


def _takes_logged_alpha(resume: Resume) -> bool:
    """Return whether no script is named, and the one that wrote the logs has a flag that diffusers' own lacks."""
    target = resume.target
    has_flag = "lora_alpha" in resume.checkpoint.logged_flags and "lora_alpha" not in resume.loader.script.options
    return has_flag and not (target.command or target.layout or target.setup)


def _of_fraction(resume: Resume) -> Iterator[Finding]:
    """Yield a finding if the command has a fraction for alpha, which the script's parser would refuse."""
    flag = flag_of(resume)
    for given in flag_values.of(resume.target.command).values.values():
        if given.spelling == flag and given.is_integer and given.is_typed and "." in given.value:
            message = f"the script would refuse {flag} {given.value}, since that flag takes only whole numbers"
            yield Finding(CODE, Severity.WARNING, message, needs=f"pass a whole number as {flag}")


def _takes_integer(resume: Resume, flag: str) -> bool:
    """Return whether the flag is sure or likely to take only whole numbers, as it does in most stock scripts."""
    declared = (each for each in flag_values.of(resume.target.command).values.values() if each.spelling == flag)
    return next((each.is_integer for each in declared), not resume.loader.choice.is_custom)


def _turning_rslora(resume: Resume, *, is_on: bool) -> str:
    flag = passed_on.keywords_of(passed_on.LORA, resume.target.command).get(stock.RSLORA)
    return flag.turned(is_on) if flag else f"turn {stock.RSLORA} {'on' if is_on else 'off'}"


def flag_of(resume: Resume) -> str | None:
    """Return the script's flag for alpha, if it is known to have one."""
    text, script = resume.target.script_text, resume.loader.script
    if text and "lora_alpha" in text.fixed and "lora_alpha" not in script.spellings:
        return None
    declared = (*text.flags, *flag_values.of(resume.target.command).values) if text else ()
    is_declared = "lora_alpha" in (*declared, *script.spellings)
    is_stock = "lora_alpha" in script.options and not resume.loader.choice.is_custom
    return script.flag("lora_alpha") if is_declared or is_stock else None


def _may_predate_alpha_flag(resume: Resume) -> bool:
    """Return whether Flux's script may have trained this adapter before it had `--lora_alpha`.

    Until then it trained at alpha = rank, and recorded no alpha. A user who passes the flag is taken to know the alpha.
    """
    command, loader = resume.target.command, resume.loader
    has_flag = command is not None and "lora_alpha" in command.flags
    return loader.script.family == stock.FLUX and not (loader.choice.is_custom or has_flag)


def _rescaled(resume: Resume, trained_alphas: Mapping[str, float]) -> Fix | None:
    """Return the fix that scales each `lora_B` to make up for the script's alpha.

    Return None unless the new alpha can be recorded, and the optimizer's state follows B in a known way.
    """
    checkpoint, loader = resume.checkpoint, resume.loader
    optimizers = [saved for saved in checkpoint.optimizers.values() if saved.state]
    adams = (OptimizerKind.ADAMW, OptimizerKind.ADAMW_8BIT)
    if {place.file for place in loader.weights.values()} != {lora_files.WEIGHTS} or not all(
        saved.kind in adams and saved.certainty.has_names for saved in optimizers
    ):
        return None
    ratios = {component: alpha / loader.adapters[component].alpha for component, alpha in trained_alphas.items()}
    tensors = {}
    for weight in checkpoint.weights:
        name = weight.name
        if name and name.component in ratios and B in (name.part, name.module.rpartition(".")[2]):
            if not weight.tensor.dtype.is_float:
                return None
            tensors[weight.tensor] = derived.scaled(weight.tensor, ratios[name.component])
            for saved in optimizers:
                for tensor, factor in moments.rescaling(saved.state.get(name, {}), 1 / ratios[name.component]):
                    tensors[tensor] = derived.scaled(tensor, factor)
    content = checkpoint.files[checkpoint.weights[0].file].content
    settings = adapter.header_settings(content.metadata if isinstance(content, Safetensors) else None)
    if "lora_alpha" in settings:
        return None  # The script's own loader may read that entry, which has no component's prefix.
    placed = {name: checkpoint.tensors[name] for name in loader.weights}
    header = adapter.header_with_alphas(settings, placed, {c: loader.adapters[c] for c in trained_alphas})
    ratio = next(iter(ratios.values()))
    description = f"with `repair --allow {CODE}`, multiply lora_B by {ratio:.4g} instead; the output stays the same"
    edits = (
        *weight_fixes.in_place_for_loader(resume, "").edits,
        ReplaceTensors(tensors),
        PutMetadata(lora_files.WEIGHTS, header),
    )
    return Fix(Safety.LOSSY, description, edits)
