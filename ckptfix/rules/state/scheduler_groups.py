"""The scheduler holds rates for another number of parameter groups than the script makes, or in another order.

Depending on the version of torch, the first step crashes or some groups are left unscheduled. Each new group takes the
rate of the group that its parameters were in. A script of your own may add a group after it has built its scheduler,
and that is no fault.
"""

from collections.abc import Iterator, Mapping, Sized

from ckptfix.core.checkpoint import Optimizer, State
from ckptfix.core.edits import PutFile
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume, WantedOptimizer
from ckptfix.core.wording import count
from ckptfix.rules.optimizer import optimizer_mismatch, state_fixes
from ckptfix.targets import choice
from ckptfix.targets.scripts import optimizer_groups

CODE = "scheduler-groups"
_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas")


def check(resume: Resume) -> Iterator[Finding]:
    if any(finding.fix is None for finding in optimizer_mismatch.check(resume)):
        return  # Then the script's groups are not known.
    for wanted in resume.loader.optimizers:
        if not (wanted.scheduler_file and wanted.groups):
            continue
        state = resume.checkpoint.schedulers.get(wanted.scheduler_file, {})
        saved = resume.checkpoint.optimizers.get(wanted.file)
        if saved and choice.knows_script(resume.target) and (reordering := _in_other_order(state, saved, wanted)):
            yield reordering
            continue
        lists = {
            key: entries
            for key in _BY_GROUP
            if isinstance(entries := state.get(key), list) and entries and len(entries) != len(wanted.groups)
        }
        if saved is None and any(len(each) == optimizer_groups.count(resume.target.command) for each in lists.values()):
            continue  # The script's source shows those groups.
        is_as_optimizer = saved is not None and len(saved.groups) == len(wanted.groups)
        if lists and not (is_as_optimizer and _may_predate_groups(resume, lists, len(wanted.groups))):
            regrouped = {
                key: [entries[index] for index in state_fixes.source_groups(saved, wanted, len(entries))]
                for key, entries in lists.items()
            }
            keeps_all = all(entry in regrouped[key] for key, entries in lists.items() for entry in entries)
            edit = PutFile(wanted.scheduler_file, {**state, **regrouped})
            fix = Fix(Safety.EXACT if keeps_all else Safety.LOSSY, "give it one rate for each group", (edit,))
            groups = count(len(next(iter(lists.values()))), "group")
            message = f"the scheduler is for {groups}, and the script makes {len(wanted.groups)}"
            premise = None if is_as_optimizer else Fact.SCRIPT
            yield Finding(CODE, Severity.ERROR, message, wanted.scheduler_file, fix, premise=premise)


def _in_other_order(state: State, saved: Optimizer, wanted: WantedOptimizer) -> Finding | None:
    """Return a finding if the script makes the saved groups in another order, and their rates differ."""
    order = state_fixes.source_groups(saved, wanted, len(saved.groups))
    lists = {key: entries for key in _BY_GROUP if isinstance(entries := state.get(key), list)}
    if sorted(order) != list(range(len(saved.groups))) or any(len(entries) != len(order) for entries in lists.values()):
        return None
    reordered = {key: [entries[index] for index in order] for key, entries in lists.items()}
    if reordered == lists or wanted.scheduler_file is None:
        return None
    fix = Fix(Safety.EXACT, "reorder its rates too", (PutFile(wanted.scheduler_file, {**state, **reordered}),))
    message = "the scheduler has the groups in another order than the script makes them"
    return Finding(CODE, Severity.ERROR, message, wanted.scheduler_file, fix, premise=Fact.SCRIPT)


def _may_predate_groups(resume: Resume, lists: Mapping[str, Sized], groups: int) -> bool:
    """Return whether the script may have called `add_param_group` since. A `LambdaLR` can't go on after that."""
    is_shorter = all(len(entries) < groups for entries in lists.values())
    return is_shorter and "lr_lambdas" not in lists and not choice.knows_script(resume.target)
