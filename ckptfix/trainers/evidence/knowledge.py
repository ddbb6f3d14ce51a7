"""Work out where each fact about the target comes from, once a trainer has read the folder.

The trainer states what the files prove. This module adds what the process, the user and the rest of the run tell.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ckptfix.core.checkpoint import Checkpoint
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Method, Resume, WantedOptimizer
from ckptfix.formats import values
from ckptfix.models.lora import leaks, peft_keys
from ckptfix.saves import accelerate_state, step_counts
from ckptfix.saves.tracker_logs import Start
from ckptfix.targets import choice
from ckptfix.targets.scripts import resuming
from ckptfix.trainers.evidence import lost_state

_STOCK_LORA_CALLS = {"add_adapter", "save_lora_weights", "lora_state_dict"}
_WRAPPING_CALLS = {"compile", "DistributedDataParallel", "DataParallel", "DDP"}
_LARGEST_ADAM_RATE = 0.1  # Prodigy and similar optimizers are given a learning rate near 1.


def applied(resume: Resume, start: Start | None, command_source: Source) -> Resume:
    """Return the reading with the most trusted source for each fact, and with what the run tells of lost state.

    `command_source` is RUN if the target's command was put together from the tracker's logs.
    """
    loader = resume.loader
    sources = dict(loader.sources)
    for fact, source in _stated(resume, start, command_source):
        sources[fact] = min(source, sources.get(fact, Source.GUESS))
    has_typed_command = resume.target.command is not None and command_source is Source.USER
    if _is_lost_optimizer_unusual(resume, None if has_typed_command else start):
        sources[Fact.OPTIMIZER], loader = Source.GUESS, replace(loader, may_be_stock=False)
    loader = replace(loader, sources=sources)
    if _is_logged_schedule_wrong(resume, start) or _has_clue_against_stock(replace(resume, loader=loader)):
        loader = replace(loader, may_be_stock=False)
    if loader.source_of(Fact.REGISTERED) is Source.GUESS:  # Then the script registers what it saved.
        loader = replace(loader, registered=loader.registered | resume.checkpoint.custom_objects.keys())
    resume = replace(resume, loader=loader)
    return resume if resume.target.setup or resume.checkpoint.sharding else _with_lost_state(resume, start)


def _is_lost_optimizer_unusual(resume: Resume, start: Start | None) -> bool:
    """Return whether the run shows that a lost optimizer was not what any flags would build for these weights."""
    lost = [wanted for wanted in resume.loader.optimizers if resume.checkpoint.has_lost(wanted.file)]
    if resume.target.setup or not lost:
        return False
    has_other_slots = not resume.loader.progress and any(lost_state.has_other_slots(resume, each) for each in lost)
    has_other_rate = any(lost_state.has_other_rate(resume, each, start) for each in lost)
    return has_other_slots or has_other_rate or lost_state.has_one_cycle(resume.checkpoint)


def _stated(resume: Resume, start: Start | None, command_source: Source) -> Iterator[tuple[Fact, Source]]:
    """Yield each fact that the process, the user or the run states, with its source."""
    target, loader = resume.target, resume.loader
    if target.setup:  # `live_schedule` decides whether the process knows its schedule.
        yield from ((fact, Source.PROCESS) for fact in Fact if fact is not Fact.SCHEDULE)
    if target.layout:
        yield Fact.KEYS, Source.USER
    if target.layout and loader.method in (Method.LORA, Method.PEFT):  # Those loaders are given the bare model.
        yield Fact.WRAPPERS, Source.USER
    if target.transformer and not target.has_custom_transformer:
        yield Fact.ORDER, command_source if target.command and not target.base else Source.USER
    if target.command and "lora_alpha" in target.command.flags:
        yield Fact.ALPHA, command_source
    if choice.named(target):
        is_in_doubt = command_source is Source.RUN and _is_logged_schedule_wrong(resume, start)
        facts = _facts_from_stock_script(resume) - ({Fact.SCHEDULE} if is_in_doubt else set())
        yield from ((fact, command_source) for fact in facts)
    elif target.command and not loader.behavior.runs_loop:
        yield from ((fact, Source.USER) for fact in _facts_from_custom_script(resume))
    if start and loader.counts_steps and _is_schedule_of(start.flags, resume):
        yield Fact.SCHEDULE, Source.RUN
    if loader.optimizers and all(wanted.file in resume.checkpoint.optimizers for wanted in loader.optimizers):
        yield Fact.OPTIMIZER, Source.RUN  # A fix that resets the optimizer keeps its settings.


def _is_logged_schedule_wrong(resume: Resume, start: Start | None) -> bool:
    return start is not None and lost_state.states_schedule(start.flags) and not _is_schedule_of(start.flags, resume)


def _is_schedule_of(flags: Mapping[str, str | None], resume: Resume) -> bool:
    """Return whether these flags state a schedule, and neither the script nor the saved rates show another."""
    text, optimizers = resume.target.script_text, resume.checkpoint.optimizers.values()
    groups = (group.settings for saved in optimizers for group in saved.groups if "initial_lr" in group.settings)
    has_moved = any(values.number(group.get("lr")) != values.number(group["initial_lr"]) for group in groups)
    is_other = (text and text.has_own_scheduler) or (has_moved and flags.get("lr_scheduler") == "constant")
    return lost_state.states_schedule(flags) and not is_other


def _facts_from_stock_script(resume: Resume) -> set[Fact]:
    """Return the facts that are known because the target is a stock script.

    `--layout` names the script without its flags. The script's source shows whether someone has added to it.
    """
    facts, text = set(Fact), resume.target.script_text
    if resume.target.command is None or choice.is_own_script(resume.target):
        facts -= {Fact.OPTIMIZER, Fact.ALPHA}
    if text and "register_for_checkpointing" in text.names:
        facts.remove(Fact.REGISTERED)
    if text and text.names & _WRAPPING_CALLS:
        facts.remove(Fact.WRAPPERS)
    return facts


def _facts_from_custom_script(resume: Resume) -> Iterator[Fact]:
    """Yield the facts that the flags and the source of a custom script establish."""
    command, text, loader = resume.target.command, resume.target.script_text, resume.loader
    flags = command.flags if command else {}
    if loader.optimizers and all(lost_state.states_optimizer(resume, wanted, flags) for wanted in loader.optimizers):
        yield Fact.OPTIMIZER
    if _is_schedule_of(flags, resume) and (text is None or "get_scheduler" in text.names):
        yield Fact.SCHEDULE
    # A script that wraps its model saves that wrapper's prefix, and needs it back.
    keys = [weight.key for weight in resume.checkpoint.weights]
    is_wrapped = any(peft_keys.PREFIX in key or leaks.stripped(key) != key for key in keys)
    if text and text.names >= _STOCK_LORA_CALLS and loader.method is Method.LORA and not is_wrapped:
        yield Fact.KEYS


def _has_clue_against_stock(resume: Resume) -> bool:
    """Return whether anything suggests that the script is not a stock one."""
    checkpoint, loader, command = resume.checkpoint, resume.loader, resume.target.command
    is_named_otherwise = loader.counts_steps and choice.is_own_script(resume.target) and not resume.target.layout
    is_edited = resume.target.script_text is not None and not resume.target.script_text.is_as_stock
    if command and is_named_otherwise and (is_edited or not resuming.is_diffusers(command)):
        return True
    if checkpoint.custom_objects and loader.source_of(Fact.REGISTERED) is Source.GUESS:
        return True
    if not choice.knows_script(resume.target) and any(
        name.endswith((".pt", ".pth")) for name in accelerate_state.unread_weights(checkpoint)
    ):
        return True  # No stock script saves weights so.
    return loader.choice.is_unusual or any(_is_scheduled_otherwise(checkpoint, wanted) for wanted in loader.optimizers)


def _is_scheduled_otherwise(checkpoint: Checkpoint, wanted: WantedOptimizer) -> bool:
    """Return whether the saved state shows a learning rate schedule that no stock script has.

    The stock scripts give a `LambdaLR` to accelerate, and advance it at every step.
    """
    saved, scheduler = checkpoint.optimizers.get(wanted.file), checkpoint.schedulers.get(wanted.scheduler_file or "")
    if scheduler is None:
        settings = saved.groups[0].settings if saved and saved.state else {"initial_lr": None}
        return "initial_lr" not in settings or "max_lr" in settings or "max_momentum" in settings
    rates, position = scheduler.get("base_lrs"), scheduler.get("last_epoch")
    if "lr_lambdas" not in scheduler or not isinstance(position, int):
        return True
    if not checkpoint.scalers and 2 * position <= (checkpoint.step or -1):
        return True
    if saved is None and isinstance(rates, list):
        is_for_adam = all((values.number(rate) or 0) < _LARGEST_ADAM_RATE for rate in rates)
        return len(rates) != len(wanted.groups) or not is_for_adam
    return False


def _is_schedule_stated(resume: Resume) -> bool:
    """Return whether the user or the process has stated the schedule in full.

    The flags of a custom script give the kind of schedule, but not how often it advances.
    """
    is_known = choice.knows_script(resume.target) or resume.loader.progress is not None
    return is_known and resume.loader.source_of(Fact.SCHEDULE) <= Source.USER


def _has_other_count(resume: Resume, wanted: WantedOptimizer) -> bool:
    """Return whether the name and the optimizer disagree on the step, for a script that may count otherwise."""
    checkpoint = resume.checkpoint
    if choice.knows_script(resume.target) or resume.loader.progress or wanted.file not in checkpoint.optimizers:
        return False
    taken, step = step_counts.optimizer_steps(checkpoint), checkpoint.step
    skipped = step_counts.most_skipped(step, is_fp16=bool(checkpoint.scalers))
    return taken is not None and step is not None and not 0 <= step - taken <= skipped


def _with_lost_state(resume: Resume, start: Start | None) -> Resume:
    """Look in the rest of the run for what a lost optimizer or scheduler held, unless the user has said."""
    checkpoint, loader = resume.checkpoint, resume.loader
    may_be_stock = loader.may_be_stock
    optimizers, optimizer_sources, schedule_sources = [], [], []
    for wanted in loader.optimizers:
        if checkpoint.has_lost(wanted.file) and loader.source_of(Fact.OPTIMIZER) > Source.USER:
            logs = None if loader.behavior.runs_loop else start
            # If the run contradicts the stock script that was named, only the running script can tell which is right.
            is_disputed = choice.knows_script(resume.target) and lost_state.has_other_slots(resume, wanted)
            found = None if is_disputed else lost_state.optimizer_from_run(resume, wanted, logs)
            may_be_stock &= bool(found) or not lost_state.shows_other_optimizer(resume, wanted, logs)
            wanted = found or wanted
            optimizer_sources.append(Source.RUN if found else loader.source_of(Fact.OPTIMIZER))
        is_lost = wanted.scheduler_file and checkpoint.has_lost(wanted.scheduler_file)
        if is_lost and not _is_schedule_stated(resume):
            wanted, source = lost_state.scheduler_from_run(resume, wanted, start)
            # A scheduler that can't be moved to this step outweighs what flags or a stock script suggest.
            is_suggested = source is Source.GUESS and not _has_other_count(resume, wanted)
            schedule_sources.append(loader.source_of(Fact.SCHEDULE) if is_suggested else source)
            may_be_stock &= is_suggested or source is Source.RUN
        optimizers.append(wanted)
    sources = dict(loader.sources)
    sources |= {Fact.OPTIMIZER: max(optimizer_sources)} if optimizer_sources else {}
    sources |= {Fact.SCHEDULE: max(schedule_sources)} if schedule_sources else {}
    return replace(
        resume, loader=replace(loader, optimizers=tuple(optimizers), sources=sources, may_be_stock=may_be_stock)
    )
