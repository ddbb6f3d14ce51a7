"""The checkpoint before this one has a registered object, a model, an EMA or another file that this one lacks.

The same is said if the script's source registers more objects, or prepares more models, optimizers or schedulers, than
were saved. accelerate loads as many as the script has, and stops if one is absent. Nothing can rebuild a registered
object or a model, so put the file back or resume from another checkpoint. If the script no longer has that part,
`ckptfix run` sees so. Without a command, a lost file is only a condition if it is an adapter's config, or part of an
export beside the whole model.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Method, Resume
from ckptfix.core.wording import count, listed
from ckptfix.rules import unchecked
from ckptfix.rules.files import script_files
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import peft_files, siblings
from ckptfix.saves.model_files import BY_ACCELERATE
from ckptfix.store import disk
from ckptfix.targets import choice
from ckptfix.targets.scripts import before_load, loaded_models, plain_loop, prepared

CODE = "file-missing"
_NEEDS = "resume with the original flags; or if the file was lost, put it back or resume from another checkpoint"
_LOADED = re.compile(
    rf"{state.CUSTOM}|{state.SCHEDULERS}|optimizer_\d+\.bin|pytorch_model(_\d+)?\.bin|model(_\d+)?\.safetensors"
    r"|\w+/((adapter_)?config\.json|\w*model\.(safetensors|bin))"
)


def check(resume: Resume) -> Iterator[Finding]:
    yield from [*_of_previous(resume)] or [*_of_script(resume)] or _of_further_scheduler(resume)


def _of_further_scheduler(resume: Resume) -> Iterator[Finding]:
    """Report a scheduler that may have lost its optimizer, where no command and no earlier save can tell."""
    checkpoint = resume.checkpoint
    if (
        resume.target.command
        or siblings.previous(checkpoint)
        or not 0 < len(checkpoint.optimizers) < len(checkpoint.schedulers)
    ):
        return
    rates = [[group.settings.get("initial_lr") for group in saved.groups] for saved in checkpoint.optimizers.values()]
    for file, saved in checkpoint.schedulers.items():
        absent = file.replace("scheduler", "optimizer")
        if absent not in checkpoint.listing and re.fullmatch(state.SCHEDULERS, file):
            if "base_lrs" in saved and saved["base_lrs"] not in rates:
                message = f"{file} has the rates of no saved optimizer, so {absent} may be lost"
                needs = "put it back, unless the script has no such optimizer; to check that, add -- COMMAND"
                yield Finding(CODE, Severity.WARNING, message, absent, needs=needs)
            elif sum(len(each.names) for each in checkpoint.optimizers.values()) < len(checkpoint.model_tensors):
                yield unchecked.finding(f"there is a {file} and no {absent}; the script may need both", absent)


def prepared_files(resume: Resume) -> list[str]:
    """Return the files of the optimizers and schedulers that the script's source is certain to load."""
    if not choice.is_for_plain_load_state(resume):
        return []
    optimizers, schedulers, plateaus, _ = prepared.of(resume.target.command)
    schedulers += plateaus if resume.target.libraries.at_least("torch", 2, 2) else 0
    if not resume.target.libraries.at_least("accelerate", 0, 17):  # It doesn't recognise torch 2's schedulers.
        schedulers = 0
    counts = {"optimizer": optimizers, "scheduler": schedulers}
    return [state.numbered(stem, index) for stem, number in counts.items() for index in range(number)]


def _absent_models(resume: Resume) -> Iterator[str]:
    """Yield the file of each model that the script prepares, and that the folder has in neither format.

    The first is left to other rules, unless PEFT's export beside it has been taken for the run's weights.
    """
    listing, command = resume.checkpoint.listing, resume.target.command
    is_export = resume.loader.method is Method.PEFT and not any(re.fullmatch(BY_ACCELERATE, name) for name in listing)
    if is_export and before_load.adds_adapter(command) and not before_load.shares_accelerator(command):
        yield "model.safetensors"
    for index in range(1, prepared.of(resume.target.command).models):
        safe, pickled = f"model_{index}.safetensors", f"pytorch_model_{index}.bin"
        if listing.isdisjoint((safe, pickled)):
            yield pickled if "pytorch_model.bin" in listing else safe


def _left_to_other_rules(resume: Resume) -> set[str]:
    return {file for wanted in resume.loader.optimizers for file in (wanted.file, wanted.scheduler_file or "")}


def _of_script(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    if not choice.is_for_plain_load_state(resume):
        return
    if absent := sorted(
        {*prepared_files(resume), *_absent_models(resume)} - checkpoint.listing - _left_to_other_rules(resume)
    ):
        message = f"there is no {listed(absent)}, which the script loads for what it gives to `prepare`"
        yield Finding(CODE, Severity.ERROR, message, absent[0], needs=_NEEDS)
    registered = before_load.registered(resume.target.command).least
    files = (f"custom_checkpoint_{index}.pkl" for index in range(registered))
    if absent := [file for file in files if file not in checkpoint.listing]:
        message = (
            f"there is no {listed(absent)}, and with these flags the script registers {count(registered, 'object')}"
        )
        yield Finding(CODE, Severity.ERROR, message, absent[0], needs=_NEEDS)


def _is_unread_config(resume: Resume, file: str) -> bool:
    """Return whether this is an adapter's config in a subfolder, and the script's source has no way to read one."""
    return file.endswith(f"/{peft_files.CONFIG}") and not loaded_models.may_read_adapter_config(resume.target.command)


def _is_left_out_by_flag(resume: Resume, file: str) -> bool:
    """Return whether this is a registered object's file, and with these flags the script registers too few for it."""
    number = re.fullmatch(r"custom_checkpoint_(\d+)\.pkl", file)
    registered = before_load.registered(resume.target.command)
    return bool(number and registered.left_out_by and int(number[1]) >= registered.least)


def _of_previous(resume: Resume) -> Iterator[Finding]:
    checkpoint, loader = resume.checkpoint, resume.loader
    previous = siblings.previous(checkpoint)
    if previous is None or checkpoint.sharding or loader.source_of(Fact.REGISTERED) <= Source.USER:
        return  # The script is known, and other rules compare the folder with it.
    reported = {*checkpoint.listing, *checkpoint.files, *loader.configs, *_left_to_other_rules(resume)}
    absent: list[str] = []
    with suppress(OSError):
        configs = plain_loop.configs_loaded(resume.target.command) if loader.behavior.is_by_hand else ()
        absent = sorted(
            {name for name in disk.listing(previous.path) if _LOADED.fullmatch(name) or name in configs} - reported
        )
    absent = [name for name in absent if not (_is_unread_config(resume, name) or script_files.is_export(resume, name))]
    absent = [name for name in absent if not _is_left_out_by_flag(resume, name)]
    if not (absent and siblings.is_of_same_run(previous, checkpoint)):
        return
    message = f"there is no {listed(absent)}, which {previous.path.name} has"
    may_be_unread = (
        name.endswith(f"/{peft_files.CONFIG}") or ("/" in name and loader.method is Method.ACCELERATE)
        for name in absent
    )
    if resume.target.command is None and all(may_be_unread):
        needs = "put it back, unless the script doesn't load it; to check that, add -- COMMAND"
        yield Finding(CODE, Severity.WARNING, message, absent[0], needs=needs)
    else:
        needs = (
            f"put it back, or resume from {previous.path.name}. If you have changed the script since, "
            "resume under `ckptfix run`"
        )
        is_needed = any(finding.file in absent for finding in _of_script(resume))
        # If no weights that are left have changed, the absent ones are those that were trained.
        is_needed |= any(name.endswith(".safetensors") for name in absent) and all(
            previous.has_copy(checkpoint, file) for file in {weight.file for weight in checkpoint.weights}
        )
        yield Finding(CODE, Severity.ERROR, message, absent[0], needs=needs, is_of_lost_file=is_needed)
