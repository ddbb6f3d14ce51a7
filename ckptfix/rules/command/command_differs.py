"""The training command would build another model or optimizer than the one that was saved.

The script, the rank, the adapted layers, the kind of optimizer, and flags such as `--train_text_encoder`, `--use_dora`
and `--use_ema` can't change in the middle of a run. The files are sound: restore the flag that the finding names.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from ckptfix.core.checkpoint import Form, OptimizerKind
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume
from ckptfix.models.lora.keys import MAGNITUDE
from ckptfix.models.optimizers import class_signs
from ckptfix.rules.adapters import alpha_differs
from ckptfix.rules.command import other_layers, own_source
from ckptfix.saves import lora_adapters
from ckptfix.targets import choice
from ckptfix.targets import diffusers_scripts as stock
from ckptfix.targets.scripts import passed_on, resuming, script_text

CODE = "command-differs"
_SUBJECTS = {stock.TEXT: "a trained text encoder", stock.DORA: "DoRA", stock.RSLORA: "rsLoRA", stock.EMA: "an EMA"}
_NAMING_FLAGS = {"optimizer", "optimiser", "optim", "opt", "optimizer_name", "optimizer_type"}
_OPTIMIZER_FLAGS = {
    OptimizerKind.ADAMW: "leave out the flag that picks another optimizer, such as --optimizer or --use_8bit_adam",
    OptimizerKind.ADAMW_8BIT: "add --use_8bit_adam, with no --optimizer",
    OptimizerKind.PRODIGY: "pass --optimizer prodigy",
}


@dataclass(frozen=True)
class _Difference:
    """One way in which the command differs from the saved run, with advice on how to undo it."""

    message: str
    advice: str
    option: str | None = None  # The advice works only if the script has this option.
    is_silent: bool = False


def check(resume: Resume) -> Iterator[Finding]:
    command, script = resume.target.command, resume.loader.script
    if resume.checkpoint.form is not Form.CHECKPOINT or not resume.loader.optimizers:
        return
    if command and not choice.is_own_script(resume.target) and command.script not in script.files:
        message = f"{command.script} doesn't load this {resume.checkpoint.kind}"
        yield Finding(CODE, Severity.WARNING, message, needs=f"resume with {script.file}")
        return
    layers = [_Difference(*found) for found in other_layers.differences(resume)]
    differences = [*_of_rank(resume), *_of_options(resume), *layers, *_of_optimizer(resume)]
    differences = differences or [*_of_named_optimizer(resume), *_of_dora(resume)]
    yield from () if differences else other_layers.further_blocks(resume)
    for difference in differences or [_Difference(*found) for found in own_source.differences(resume)]:
        advice, option = difference.advice, difference.option
        if option and option not in script.options:
            advice = f"resume with a script that has --{option}; {script.file} doesn't"
        # A custom script may do that without a flag, unless its source declares one.
        text = resume.target.script_text
        premise = Fact.SCRIPT if option and not (text and option in text.flags) else None
        yield Finding(
            CODE, Severity.WARNING, difference.message, needs=advice, is_silent=difference.is_silent, premise=premise
        )


def _of_rank(resume: Resume) -> Iterator[_Difference]:
    saved, wanted = resume.checkpoint.adapter, next(iter(resume.loader.adapters.values()), None)
    ranks = frozenset[int]().union(*saved.ranks.values()) if saved else frozenset()
    if wanted and len(ranks) == 1 and wanted.rank not in ranks:
        message = f"it was trained at rank {min(ranks)}, and the command has {wanted.rank}"
        if "rank" in _fixed(resume):
            yield _Difference(message, f"set r={min(ranks)} in the script's LoraConfig")
        else:
            yield _Difference(message, f"pass {_rank_flag(resume)} {min(ranks)}{_alpha_with_rank(resume)}")


def _fixed(resume: Resume) -> frozenset[str]:
    """Return the flags that have no effect, since the script has values of its own for them."""
    return resume.target.script_text.fixed if resume.target.script_text else frozenset()


def _alpha_with_rank(resume: Resume) -> str:
    """Return the flag for the recorded or logged alpha, which `alpha-differs` compares only once the rank is right."""
    saved, flag = resume.checkpoint.adapter, alpha_differs.flag_of(resume)
    alphas = set(saved.alphas.values()) if saved and not saved.is_stabilized else set()
    if saved and not saved.alphas and resume.target.lora_alpha:
        alphas = {resume.target.lora_alpha}
    fixed = {wanted.alpha for wanted in resume.loader.adapters.values() if wanted.alpha != wanted.rank}
    return f" {flag} {min(alphas):g}" if flag and len(alphas) == 1 and alphas != fixed else ""


def _rank_flag(resume: Resume) -> str:
    """Return the flag that sets the rank, as the script or the command spells it."""
    command, usual = resume.target.command, resume.loader.script.flag("rank")
    if passed := passed_on.keywords_of(passed_on.LORA, command).get("r"):
        return passed.spelling
    typed = {word.partition("=")[0] for word in command.words} if command else set()
    return next((flag for flag in (usual, "--lora_rank", "--rank") if flag in typed), usual)


def _of_options(resume: Resume) -> Iterator[_Difference]:
    command, chosen = resume.target.command, resume.loader.choice
    if command and not chosen.is_custom and not chosen.script.is_generic:
        for option in sorted((command.flags.keys() & {*_SUBJECTS, stock.OPTIMIZER}) - chosen.script.options):
            yield _Difference(f"{command.script} has no --{option}", f"remove --{option}")
        if "lora_alpha" in command.flags and (text := resume.target.script_text) and "lora_alpha" not in text.flags:
            yield _Difference(f"{command.script} has no --lora_alpha", "remove --lora_alpha")
    for option, subject in (item for item in _SUBJECTS.items() if item[0] not in _fixed(resume)):
        was_used = option in chosen.used
        if option == stock.DORA and chosen.is_custom and _dora_in_source(resume) is not None:
            continue
        if option == stock.RSLORA:
            adapter = resume.checkpoint.adapter
            if not (adapter and adapter.alphas) or chosen.is_custom:
                continue  # Only a record of alpha shows it, and `alpha-differs` compares the strength.
            was_used = adapter.is_stabilized
        would_use = option in chosen.script.options and (option in command.flags if command else was_used)
        if was_used and not would_use:
            message = f"it was trained with {subject}, and the command has none"
            yield _Difference(message, f"add --{option}", option, option in (stock.RSLORA, stock.EMA))
        elif would_use and not was_used and option != stock.EMA:  # That is `ema-missing`.
            message = f"it was trained without {subject}, and the command adds it"
            yield _Difference(message, f"remove --{option}", is_silent=option == stock.RSLORA)


def _of_dora(resume: Resume) -> Iterator[_Difference]:
    """Yield a difference if the script's own `LoraConfig` has DoRA where the run had none, or the reverse."""
    if not resume.loader.choice.is_custom:
        return
    is_dora = any(MAGNITUDE in weight.key for weight in resume.checkpoint.weights)  # Also among a whole model's keys.
    if _dora_in_source(resume) is (not is_dora):
        message = f"it was trained {'with' if is_dora else 'without'} DoRA, unlike the script's LoraConfig"
        flag = passed_on.keywords_of(passed_on.LORA, resume.target.command).get(stock.DORA)
        in_source = f"have the script build its adapter with use_dora={is_dora}"
        yield _Difference(message, flag.turned(is_dora) if flag else in_source)


def _dora_in_source(resume: Resume) -> bool | None:
    """Return whether the script's `LoraConfig` has DoRA, or None if that is unknown or the process shows it."""
    return lora_adapters.builds_dora(resume.target) if resume.checkpoint.adapter and not resume.target.setup else None


def _is_optimizer_kind_known(resume: Resume, saved: OptimizerKind) -> bool:
    """Return whether the command can be trusted to say which kind of optimizer the script builds.

    A custom script may have other flags for its optimizer, or its own version of a well-known one.
    """
    command = resume.target.command
    if command is None or not resume.loader.choice.is_custom:
        return True
    is_typed = not command.flags.keys().isdisjoint({"optimizer", "use_8bit_adam", "use_adafactor"})
    text = resume.target.script_text
    has_8bit_flag = text is not None and "use_8bit_adam" in text.flags
    if saved is OptimizerKind.ADAMW_8BIT:
        return has_8bit_flag
    return saved is not OptimizerKind.OTHER and (is_typed or resuming.is_diffusers(command))


def _of_named_optimizer(resume: Resume) -> Iterator[_Difference]:
    """Yield a difference if a flag of the user's own script names another of torch's optimizers than the saved one."""
    command, optimizers = resume.target.command, list(resume.checkpoint.optimizers.values())
    if command is None or len(optimizers) != 1 or resume.target.setup or not resume.loader.choice.is_custom:
        return
    saved = class_signs.family_of(optimizers[0].title) if optimizers[0].state else None
    for flag in sorted(command.flags.keys() & _NAMING_FLAGS if saved and script_text.read(command) else ()):
        if class_signs.family_of(command.flags[flag] or "") not in (None, saved):
            message = f"it was trained with {optimizers[0].title}, and the command has {command.flags[flag]}"
            yield _Difference(message, f"give --{flag} as in the original run")


def _of_optimizer(resume: Resume) -> Iterator[_Difference]:
    for wanted in resume.loader.optimizers:
        saved = resume.checkpoint.optimizers.get(wanted.file)
        if saved and saved.state and saved.kind is not wanted.kind and _is_optimizer_kind_known(resume, saved.kind):
            yield _Difference(
                f"it was trained with {saved.kind.value}, and the command has {wanted.kind.value}",
                _OPTIMIZER_FLAGS.get(saved.kind, "resume with the optimizer of the original run"),
                stock.OPTIMIZER if saved.kind is OptimizerKind.PRODIGY else None,
            )
