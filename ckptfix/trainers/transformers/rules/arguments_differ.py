"""The command gives transformers' Trainer other arguments than the saved run had.

They are compared with `training_args.bin`, or if that is lost with the save before's, and with `adapter_config.json`.
The Trainer finds its place in the data from the step alone, so with another seed, or another number of examples in a
step, it repeats some examples and skips others. To change those on purpose, pass `--ignore_data_skip`, which starts the
epoch again. Another kind of optimizer or scheduler can't take the saved state, and an adapter with another rank or
scale can't take the saved weights. Another length or shape of the schedule is only a warning, since runs are often
extended.

A flag that the command leaves out has its default, if the script takes its arguments from `HfArgumentParser` or passes
that flag of its own parser on as it is. A flag that it passes straight on counts under any name.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from ckptfix.core.checkpoint import Form, OptimizerKind, State
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Method, Precision, Resume
from ckptfix.core.wording import listed
from ckptfix.rules import unchecked
from ckptfix.saves import step_counts
from ckptfix.targets import TypedTarget
from ckptfix.targets.live_setup import CustomLoaderTarget
from ckptfix.targets.scripts import passed_on, script_text, trainer_arguments
from ckptfix.targets.scripts.trainer_arguments import UNSET
from ckptfix.trainers.transformers import trainer_optimizer, trainer_order, trainer_schedule, trainer_siblings
from ckptfix.trainers.transformers import trainer_state as files
from ckptfix.trainers.transformers.rules import adapter_flags

CODE = "arguments-differ"
_ACCUMULATION = "gradient_accumulation_steps"
_SAMPLER = "train_sampling_strategy"
_OF_DATA = ("seed", "data_seed", files.BATCH, _ACCUMULATION, _SAMPLER, "group_by_length", "dataloader_drop_last")
_SCHEDULE = (trainer_schedule.KIND, "warmup_steps", "warmup_ratio", "max_steps", "num_train_epochs")


def check(resume: Resume) -> Iterator[Finding]:
    if resume.target.command is None:
        return
    if resume.loader.method in (Method.PEFT, Method.FOLDERS):
        yield from _of_adapter(resume)  # A script that saves its adapter with PEFT has such flags too.
    if not resume.loader.behavior.runs_loop:
        return
    if isinstance(resume.target, TypedTarget):
        command = resume.target.command
        passed = {key: given.value for key, given in passed_on.keywords_of(passed_on.TRAINER, command).items()}
        own = passed_on.not_given(passed_on.TRAINER, command) & {*_SCHEDULE, *_OF_DATA}
        typed = {name: value for name, value in command.flags.items() if name not in own}
        command = replace(command, flags={**trainer_arguments.defaults(command), **typed, **passed})
        resume = replace(resume, target=replace(resume.target, command=command))
    saved = resume.checkpoint.settings.get(files.ARGUMENTS) or trainer_siblings.arguments_before(resume.checkpoint)
    if not saved and resume.checkpoint.form is Form.CHECKPOINT and resume.checkpoint.weights:
        yield unchecked.finding(f"the batch size and the seed are not compared, since no {files.ARGUMENTS} has them")
    yield from _of_optimizer(resume, saved)
    yield from _of_data(resume, saved)
    yield from _of_schedule(resume, saved)
    yield from _of_adapter(resume)


def _of_optimizer(resume: Resume, saved: State) -> Iterator[Finding]:
    """Yield a warning if the command's optimizer can't take the saved optimizer's state or settings."""
    now = files.stated_optimizer(resume.target)
    optimizer = next(iter(resume.checkpoint.optimizers.values()), None)
    if now is None or optimizer is None:
        return
    groups, then = [group.settings for group in optimizer.groups], saved.get("optim")
    if optimizer.kind is OptimizerKind.OTHER:
        may_be_trainers = not then or files.optimizer_kind(str(then)) is OptimizerKind.OTHER
    else:
        may_be_trainers = trainer_order.is_made_by_trainer(groups, saved)
    if len(groups) != 2 or not may_be_trainers:
        return  # The script makes its own optimizer, whatever this argument says.
    kind = files.optimizer_kind(now)
    is_other = _family(str(then)) != _family(now) if then else kind not in (optimizer.kind, OptimizerKind.OTHER)
    if optimizer.state and is_other:
        message = f"it was trained with the optimizer {then or optimizer.kind.value}, and would be given to {now}"
        needs = _advice(resume, {"optim": then}) if then else "use the optimizer of the original run"
        yield Finding(CODE, Severity.WARNING, message, files.OPTIMIZER, needs=needs)
        return
    is_unfused = optimizer.kind is OptimizerKind.ADAMW and not groups[0].get("fused") and then != now
    if is_unfused and now == trainer_optimizer.FUSED and resume.loader.precision is Precision.FP16:
        message = "it was trained with an AdamW that is not fused, whose settings stop a fused one in fp16"
        needs = _advice(resume, {"optim": "adamw_torch"})
        yield Finding(CODE, Severity.WARNING, message, files.OPTIMIZER, needs=needs)


def _family(name: str) -> object:
    """Return what the optimizers that can take each other's state have in common."""
    kind = files.optimizer_kind(name)
    return re.sub(r"^paged_|_bnb|_(8|32)bit$", "", name) if kind is OptimizerKind.OTHER else kind


def _of_data(resume: Resume, saved: State) -> Iterator[Finding]:
    """Yield a warning if the changed arguments make the run go on from another place in the data."""
    checkpoint, target = resume.checkpoint, resume.target
    if files.is_on(checkpoint, target, "ignore_data_skip"):
        return
    changed = _changed_order(resume, saved)
    # Before 5.3, and whenever it searches for one, the Trainer takes the batch size from trainer_state.json.
    is_restored = files.is_on(checkpoint, target, "auto_find_batch_size")
    is_restored |= not target.libraries.at_least("transformers", 5, 3)
    factors = (_ACCUMULATION,) if is_restored else (files.BATCH, _ACCUMULATION)
    then = float(step_counts.count_in(saved, "world_size") or 1)
    now = float((target.command and target.command.launch.processes) or checkpoint.processes or then)
    for key in factors:
        then *= step_counts.count_in(saved, key) or 1
        now *= files.number(checkpoint, target, key) or step_counts.count_in(saved, key) or 1
    if then != now:
        changed |= _changed(resume, saved, factors)
    if changed:
        # Without a `data_seed`, the data was shuffled by `seed`.
        original = {key: saved.get("seed") if saved.get(key) is None else saved[key] for key in changed}
        has_switch = _takes_flag(resume, "ignore_data_skip")
        keep = "add --ignore_data_skip" if has_switch else _advice(resume, {"ignore_data_skip": True})
        message = f"{listed(changed.values())}, so it goes on from another place in the data"
        needs = f"{_advice(resume, original)}; or to keep the change, {keep}, which starts the epoch again"
        if target.command and (file := trainer_arguments.file_of(target.command)):
            needs += f". This command takes its arguments from {file}, so make the change there"
        yield Finding(CODE, Severity.WARNING, message, needs=needs, is_silent=True)


def _changed_order(resume: Resume, saved: State) -> dict[str, str]:
    """Return a phrase for each change that gives the batches in another order."""
    target, changed = resume.target, _changed(resume, saved, (_SAMPLER,))
    for key in ("group_by_length", "dataloader_drop_last"):
        now = files.stated_switch(target, key)
        if isinstance(saved.get(key), bool) and now not in (None, saved[key]):
            changed[key] = f"{key} was {saved[key]} and is {now}"
    if saved.get(_SAMPLER) == "sequential":
        return changed
    old, new = saved.get("data_seed"), files.stated(target, "data_seed")
    if old is None and new in (None, UNSET):
        return changed | _changed(resume, saved, ("seed",))
    then_seed = saved.get("seed") if old is None else old
    now_seed = (files.stated(target, "seed") or str(saved.get("seed"))) if new == UNSET else new
    if files.differs(then_seed, now_seed):
        changed["data_seed"] = f"the seed of the data was {then_seed} and is {now_seed}"
    return changed


def _of_schedule(resume: Resume, saved: State) -> Iterator[Finding]:
    """Yield a warning if the command changes the learning rate schedule."""
    changed = _changed(resume, saved, _SCHEDULE)
    kinds = saved.get(trainer_schedule.KIND), files.stated(resume.target, trainer_schedule.KIND)
    if trainer_schedule.KIND in changed and not all(map(trainer_schedule.is_by_position, kinds)):
        message = f"{changed[trainer_schedule.KIND]}, which can't take the saved scheduler's state"
        needs = _advice(resume, {trainer_schedule.KIND: kinds[0]})
        yield Finding(CODE, Severity.WARNING, message, files.SCHEDULER, needs=needs, is_silent=True)
    elif changed:
        yield Finding(CODE, Severity.WARNING, f"{listed(changed.values())}, so the rate may jump")


def _of_adapter(resume: Resume) -> Iterator[Finding]:
    """Yield a warning if the command's flags differ from the saved adapter's config."""
    file, changes = adapter_flags.changes(resume)
    if changes:
        message = (
            f"the command has another {listed(change.flag for change in changes)} than the adapter was trained with"
        )
        needs = "resume with " + listed(change.advice for change in changes)
        is_silent = all(change.is_silent for change in changes)
        yield Finding(CODE, Severity.WARNING, message, file, needs=needs, is_silent=is_silent)


def _advice(resume: Resume, arguments: State) -> str:
    """Return advice on how to pass these arguments: as flags if the script takes them, and otherwise in its code."""
    flags = {key: f"--{key}" for key in arguments if _takes_flag(resume, key)}
    flags |= {
        key: given.spelling for key, given in passed_on.keywords_of(passed_on.TRAINER, resume.target.command).items()
    }
    if flags.keys() >= arguments.keys():
        return "pass " + " ".join(f"{flags[key]} {value}" for key, value in arguments.items())
    return f"give TrainingArguments {listed(f'{key}={value!r}' for key, value in arguments.items())}"


def _takes_flag(resume: Resume, key: str) -> bool:
    """Return whether the script accepts this argument of the Trainer as a flag.

    Under the hook the command's `flags` are the Trainer's arguments, so only its `words` show what was typed.
    """
    command = resume.target.command
    if command is None:
        return False
    if any(word.partition("=")[0].replace("-", "_") == f"__{key}" for word in command.words[command.script_at :]):
        return True
    text = script_text.read(command)
    if text is None:
        return not isinstance(resume.target, CustomLoaderTarget)
    return key in text.flags or not text.names.isdisjoint({"HfArgumentParser", "TrlParser"})


def _changed(resume: Resume, saved: State, keys: tuple[str, ...]) -> dict[str, str]:
    """Return a phrase for each of these arguments that the command changes."""
    pairs = ((key, saved.get(key), files.stated(resume.target, key)) for key in keys)
    return {key: f"{key} was {old} and is {new}" for key, old, new in pairs if files.differs(old, new)}
