"""The command sets a hyperparameter, and the checkpoint holds another value, which wins.

A loaded optimizer replaces the script's own, `--learning_rate` included. `ckptfix set PATH --lr X` changes the saved
rate, and keeps the moments. For the other settings: if ckptfix made this optimizer, `undo` and repair again with the
command. One that it made with a rate of 0, for a scheduler to raise, is made again by the hook if the script has none,
or has one such as `CosineAnnealingLR`, which would keep that rate at 0. So is one with other betas, eps or weight
decay than the running script has, which `verify` fails.
"""

import ast
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from ckptfix.core.checkpoint import Optimizer, State
from ckptfix.core.findings import Finding, Safety, Severity
from ckptfix.core.target import Command, Resume, WantedOptimizer
from ckptfix.core.wording import listed
from ckptfix.formats import values
from ckptfix.rules.command import settings_changed
from ckptfix.rules.optimizer import state_fixes
from ckptfix.rules.steps import counters
from ckptfix.saves import accelerate_state, siblings
from ckptfix.store import journal
from ckptfix.targets.live_setup import LiveSetup, ScheduleClues
from ckptfix.targets.scripts import flag_values, prepared, script_text

CODE = "settings-overridden"
_SCHEDULING = re.compile(r"(?i:sch|anneal|warmup|adjust|(set|update)_lr)|LR$")
Pairs = dict[str, tuple[object, object]]  # Each flag maps to the saved value and the one that the command asks for.


def check(resume: Resume) -> Iterator[Finding]:
    command, is_live = resume.target.command, resume.target.setup is not None
    for saved, wanted in list(state_fixes.fitting_optimizers(resume))[:1] if command else ():
        if command and _is_stuck_at_zero(resume, saved, wanted):
            yield _of_zero_rate(resume, wanted, "the script has no scheduler to raise it")
            continue
        if command and _is_zero_for_other_scheduler(resume, saved, wanted):
            yield _of_other_scheduler(resume, wanted)
            continue
        if not (command and wanted.settings and saved.kind is wanted.kind):
            continue
        pairs = _saved_and_asked(resume, command, saved, wanted, is_live)
        if resume.loader.choice.is_custom and not is_live:
            pairs = _for_custom_script(pairs, saved, wanted, command, is_by_hand=resume.loader.behavior.is_by_hand)
        pairs |= _of_unet_rate(resume, command, wanted)
        overridden = _describe_overridden(pairs, command, is_live)
        if is_live and (finding := _of_rebuilt_settings(resume, saved, wanted)):
            yield finding
        elif overridden:
            rate = values.number(pairs["learning_rate"][1]) if "learning_rate" in overridden else None
            offer = settings_changed.command(resume, "--lr", rate) if rate else None
            message = f"the run would go on with the saved {', '.join(overridden.values())}"
            yield Finding(CODE, Severity.WARNING, message, wanted.file, command=offer)


def made_up_settings(resume: Resume, loaded: State, built: State) -> dict[str, object]:
    """Return the script's own value of each setting that a group of a rebuilt optimizer has another value for."""
    if not journal.read_all(resume.checkpoint.path) or "max_momentum" in built:  # A cyclic schedule moves the betas.
        return {}
    both = (key for key in ("betas", "eps", "weight_decay") if key in loaded and key in built)
    return {key: built[key] for key in both if _numbers(loaded[key]) != _numbers(built[key])}


def _numbers(setting: object) -> list[float | None]:
    return list(map(values.number, setting if isinstance(setting, tuple | list) else [setting]))


def _of_rebuilt_settings(resume: Resume, saved: Optimizer, wanted: WantedOptimizer) -> Finding | None:
    """Return the finding on a warm start that was made with other settings than the running script has."""
    if saved.state or list(map(len, wanted.groups)) != [len(group.names) for group in saved.groups]:
        return None
    pairs = list(zip(saved.groups, wanted.settings, strict=True))
    changes = [made_up_settings(resume, group.settings, built) for group, built in pairs]
    if not any(changes):
        return None
    groups = tuple(
        replace(group, settings={**group.settings, **new}) for (group, _), new in zip(pairs, changes, strict=True)
    )
    checkpoint = replace(resume.checkpoint, optimizers={wanted.file: replace(saved, groups=groups)})
    fix = state_fixes.warm_start(replace(resume, checkpoint=checkpoint), wanted, Safety.REBUILT)
    names = listed(sorted({key for new in changes for key in new}))
    message = f"the optimizer was rebuilt with other {names} than the script has"
    fix = fix and replace(fix, description=f"a new optimizer with the script's {names}")
    return Finding(CODE, Severity.ERROR, message, wanted.file, fix, is_silent=True)


def _is_stuck_at_zero(resume: Resume, saved: Optimizer, wanted: WantedOptimizer) -> bool:
    """Return whether a rebuilt optimizer leaves its rate to a scheduler, and the script has none."""
    groups, text, setup = [group.settings for group in saved.groups], resume.target.script_text, resume.target.setup
    if saved.state or any(values.number(group.get("lr")) != 0 for group in groups):
        return False
    if text is None or resume.loader.progress or _sets_rate_by_hand(resume.target.command):
        return False
    is_live_scheduled = setup and (wanted.scheduler_file or any("initial_lr" in each for each in wanted.settings))
    if setup and not any(values.number(each.get("lr")) for each in wanted.settings):
        return False  # The script has built it so.
    return not (is_live_scheduled or any(map(_SCHEDULING.search, text.names)))


def _is_zero_for_other_scheduler(resume: Resume, saved: Optimizer, wanted: WantedOptimizer) -> bool:
    """Return whether a rebuilt optimizer leaves its rate to a `LambdaLR`, and the script's scheduler can't raise it."""
    is_for_lambda = "lr_lambdas" in resume.checkpoint.schedulers.get(wanted.scheduler_file or "", {})
    if saved.state or not is_for_lambda or any(values.number(group.settings.get("lr")) != 0 for group in saved.groups):
        return False
    setup, command = resume.target.setup, resume.target.command
    compounds = (
        setup.compounds_rate if isinstance(setup, LiveSetup) else prepared.has_only_compounding_schedulers(command)
    )
    return compounds and not _sets_rate_by_hand(command)


def _of_other_scheduler(resume: Resume, wanted: WantedOptimizer) -> Finding:
    """Return the finding on a rate that the script's scheduler would keep at 0. The live one gives this step's."""
    setup = resume.target.setup
    replay = setup.replays[0] if isinstance(setup, LiveSetup) else None
    if schedule := replay and replay(ScheduleClues(resume.checkpoint.step or 0, is_stepped_each_time=True)):
        settings = ({**group, "lr": rate} for group, rate in zip(wanted.settings, schedule.rates, strict=False))
        wanted = replace(wanted, settings=tuple(settings))
    return _of_zero_rate(resume, wanted, "the script's scheduler computes each rate from the one before")


def _of_zero_rate(resume: Resume, wanted: WantedOptimizer, cause: str) -> Finding:
    """Return the finding on a rate that would stay at 0. The optimizer has no history, so a live one can replace it."""
    message = f"the saved learning rate is 0, and {cause}"
    if resume.target.setup is None:
        needs = "resume under `ckptfix run`, which takes the rate from your script"
        return Finding(CODE, Severity.WARNING, message, wanted.file, needs=needs, is_silent=True)
    without = replace(resume, checkpoint=replace(resume.checkpoint, optimizers={}, schedulers={}))
    fix = state_fixes.warm_start(without, wanted, Safety.REBUILT)
    return Finding(CODE, Severity.ERROR, message, wanted.file, fix, is_silent=True)


def _saved_and_asked(
    resume: Resume, command: Command, saved: Optimizer, wanted: WantedOptimizer, is_live: bool
) -> Pairs:
    """Return the saved and the requested value of each hyperparameter of the script's first parameter group."""
    first = state_fixes.source_groups(saved, wanted, len(saved.groups))[0] if wanted.groups else 0
    saved_settings, script_settings = saved.groups[first].settings, wanted.settings[0]
    rates, betas = counters.scheduler(resume.checkpoint, wanted).get("base_lrs"), saved_settings.get("betas")
    pairs: Pairs = {
        "adam_weight_decay": (saved_settings.get("weight_decay"), script_settings.get("weight_decay")),
        "adam_epsilon": (saved_settings.get("eps"), script_settings.get("eps")),
    }
    # The rate that `OneCycleLR` is given is its peak, and not the one that it starts at.
    if "max_lr" in saved_settings:
        pairs["learning_rate"] = (saved_settings["max_lr"], script_settings.get("max_lr", script_settings.get("lr")))
    elif isinstance(rates, list) and rates and not ("scale_lr" in command.flags and command.launch.processes is None):
        pairs["learning_rate"] = (rates[min(first, len(rates) - 1)], script_settings.get("lr"))
    elif is_live and not rates and ("initial_lr" in saved_settings or not _may_have_decayed(resume, wanted)):
        # A scheduler that keeps no first rate, such as `ReduceLROnPlateau`, may have lowered it.
        pairs["learning_rate"] = (saved_settings.get("initial_lr", saved_settings.get("lr")), script_settings.get("lr"))
    elif resume.loader.behavior.is_by_hand and _keeps_one_rate(resume):
        pairs["learning_rate"] = (saved_settings.get("lr"), script_settings.get("lr"))
    if isinstance(betas, tuple | list) and "max_momentum" not in saved_settings:  # A cyclic schedule moves them.
        pairs |= {
            f"adam_beta{i}": pair
            for i, pair in enumerate(zip(betas, script_settings.get("betas", ()), strict=False), 1)
        }
    return pairs


def _keeps_one_rate(resume: Resume) -> bool:
    """Return whether the script's source is here, and shows nothing that would change the learning rate."""
    text = script_text.read(resume.target.command) if resume.target.command else None
    if text is None or resume.checkpoint.schedulers or _sets_rate_by_hand(resume.target.command):
        return False
    return not any(map(_SCHEDULING.search, text.names))


def _of_unet_rate(resume: Resume, command: Command, wanted: WantedOptimizer) -> Pairs:
    """Return the pair for a `--unet_lr`, as kohya has, that no saved group started with. Its group is the last."""
    rates, asked = counters.scheduler(resume.checkpoint, wanted).get("base_lrs"), command.number("unet_lr", 0)
    if not (asked and isinstance(rates, list) and rates) or "lr_weight" in (command.flags.get("network_args") or ""):
        return {}
    is_saved = any(math.isclose(values.number(rate) or 0, asked) for rate in rates)
    return {} if is_saved else {"unet_lr": (rates[-1], asked)}


def _may_have_decayed(resume: Resume, wanted: WantedOptimizer) -> bool:
    """Return whether the run has a scheduler, or had the script's learning rate at an earlier save and lowered it."""
    checkpoint, text = resume.checkpoint, resume.target.script_text
    is_in_source = text is not None and ("ReduceLROnPlateau" in text.names or _sets_rate_by_hand(resume.target.command))
    if checkpoint.schedulers or counters.scheduler(checkpoint, wanted) or is_in_source:
        return True
    number = siblings.number_in_name(checkpoint.path) or 0
    earlier = [sibling for sibling in siblings.named_alike(checkpoint) if sibling.number < number]
    first = earlier[-1].read(wanted.file, accelerate_state.optimizer) if earlier else None
    return first is not None and values.number(first.groups[0].get("lr")) == wanted.settings[0].get("lr")


def _sets_rate_by_hand(command: Command | None) -> bool:
    stores = (node for node in flag_values.of(command).nodes if isinstance(node, ast.Subscript))
    return any(isinstance(node.ctx, ast.Store) and ast.unparse(node.slice) == "'lr'" for node in stores)


def _computes_rate(command: Command) -> bool:
    """Return whether the script calculates with its flag for the rate, as when it scales that by the batch size."""
    nodes = flag_values.of(command).nodes
    branches = (node for node in nodes if isinstance(node, ast.If) and "scale_lr" in ast.unparse(node.test))
    optional = {part for branch in branches for part in ast.walk(branch)}
    sums = (node for node in nodes if isinstance(node, ast.BinOp | ast.AugAssign) and node not in optional)
    operands = (operand for node in sums for operand in ast.iter_child_nodes(node))
    return any(isinstance(node, ast.Attribute) and node.attr in ("lr", "learning_rate") for node in operands)


def _describe_overridden(pairs: Pairs, command: Command, is_live: bool) -> dict[str, str]:
    """Return, by flag, a description of each saved value that would replace a different requested one."""
    return {
        flag: f"{saved_value:g} in place of --{_as_typed(flag, command)} {asked_value:g}"
        if flag in command.flags
        else f"{flag.removeprefix('adam_').replace('_', ' ')} {saved_value:g} in place of the script's {asked_value:g}"
        for flag, pair in pairs.items()
        for saved_value, asked_value in [map(values.number, pair)]
        if (flag in command.flags or is_live)
        and saved_value is not None
        and asked_value is not None
        and not math.isclose(saved_value, asked_value)
    }


def _as_typed(flag: str, command: Command) -> str:
    is_short = flag == "learning_rate" and any(word.partition("=")[0] == "--lr" for word in command.words)
    return "lr" if is_short else flag


def _for_custom_script(
    pairs: Pairs, saved: Optimizer, wanted: WantedOptimizer, command: Command, *, is_by_hand: bool
) -> Pairs:
    """Return the pairs that can still be compared when the script is a custom one.

    Nothing tells which of its groups a flag is for, so a learning rate counts only if no group has it, and the other
    settings only if there is a single group. For a state saved by hand, `wanted` only repeats the saved settings.
    """
    kept = dict(pairs) if len(saved.groups) == 1 else {}
    kept.pop("learning_rate", None)
    is_given = "learning_rate" in pairs and "learning_rate" in command.flags and "scale_lr" not in command.flags
    if is_given and not _computes_rate(command):
        of_script = None if is_by_hand else values.number(wanted.settings[0].get("lr"))
        asked = of_script or command.number("learning_rate", 0)
        groups = [{"initial_lr": group.settings.get("lr"), **group.settings} for group in saved.groups]
        rates = (values.number(group.get(key)) for group in groups for key in ("initial_lr", "max_lr"))
        if not any(rate is not None and math.isclose(rate, asked) for rate in rates):
            kept["learning_rate"] = (pairs["learning_rate"][0], asked)
    return kept
