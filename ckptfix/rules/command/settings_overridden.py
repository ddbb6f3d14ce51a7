"""The command sets a hyperparameter, and the checkpoint holds another value, which wins.

A loaded optimizer replaces the script's own, `--learning_rate` included. `ckptfix set PATH --lr X` changes the saved
rate, and keeps the moments. For the other settings: if ckptfix made this optimizer, `undo` and repair again with the
command.
"""

import math
from collections.abc import Iterator

from ckptfix.core.checkpoint import Optimizer
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Command, Resume
from ckptfix.formats import values
from ckptfix.rules.command import settings_changed
from ckptfix.rules.optimizer import state_fixes
from ckptfix.rules.steps import counters

CODE = "settings-overridden"
Pairs = dict[str, tuple[object, object]]  # By flag: the saved value, and the one that the command asks for.


def check(resume: Resume) -> Iterator[Finding]:
    command, is_live = resume.target.command, resume.target.setup is not None
    for saved, wanted in list(state_fixes.fitting_optimizers(resume))[:1] if command else ():
        if not (command and wanted.settings and saved.kind is wanted.kind):
            continue
        own, fresh = saved.groups[0].settings, wanted.settings[0]
        rates, betas = counters.scheduler(resume.checkpoint, wanted).get("base_lrs"), own.get("betas")
        pairs: Pairs = {
            "adam_weight_decay": (own.get("weight_decay"), fresh.get("weight_decay")),
            "adam_epsilon": (own.get("eps"), fresh.get("eps")),
        }
        if isinstance(rates, list) and rates and not ("scale_lr" in command.flags and command.launch.processes is None):
            pairs["learning_rate"] = (rates[0], fresh.get("lr"))
        elif is_live and not rates and ("initial_lr" in own or not resume.checkpoint.schedulers):
            # A scheduler that keeps no first rate, such as `ReduceLROnPlateau`, may have lowered it.
            pairs["learning_rate"] = (own.get("initial_lr", own.get("lr")), fresh.get("lr"))
        if isinstance(betas, tuple | list) and "max_momentum" not in own:  # A cyclic schedule moves them.
            pairs |= {
                f"adam_beta{i}": pair for i, pair in enumerate(zip(betas, fresh.get("betas", ()), strict=False), 1)
            }
        if resume.loader.choice.is_custom and not is_live:
            pairs = _for_own_script(pairs, saved, command)
        lost = {
            flag: f"{held:g} in place of --{flag} {asked:g}"
            if flag in command.flags
            else f"{flag.removeprefix('adam_').replace('_', ' ')} {held:g} in place of the script's {asked:g}"
            for flag, pair in pairs.items()
            for held, asked in [map(values.number, pair)]
            if (flag in command.flags or is_live)
            and held is not None
            and asked is not None
            and not math.isclose(held, asked)
        }
        if lost:
            rate = values.number(pairs["learning_rate"][1]) if "learning_rate" in lost else None
            offer = settings_changed.command(resume, "--lr", rate) if rate else None
            message = f"the run would go on with the saved {', '.join(lost.values())}"
            yield Finding(CODE, Severity.WARNING, message, wanted.file, command=offer)


def _for_own_script(pairs: Pairs, saved: Optimizer, command: Command) -> Pairs:
    """Nothing tells which of a script's own groups a flag is for, so a rate counts only if no group has it."""
    kept = dict(pairs) if len(saved.groups) == 1 else {}
    kept.pop("learning_rate", None)
    is_given = "learning_rate" in pairs and "learning_rate" in command.flags and "scale_lr" not in command.flags
    if is_given:
        asked = command.number("learning_rate", 0)
        rates = (values.number(group.settings.get(key)) for group in saved.groups for key in ("initial_lr", "max_lr"))
        if not any(rate is not None and math.isclose(rate, asked) for rate in rates):
            kept["learning_rate"] = (pairs["learning_rate"][0], asked)
    return kept
