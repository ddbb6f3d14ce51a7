"""Find the trainer that saved a folder, and read the folder as that trainer would load it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ckptfix.core.errors import CkptfixError, UnsupportedError
from ckptfix.core.sources import Source
from ckptfix.core.target import Resume, Target
from ckptfix.core.wording import listed
from ckptfix.saves import tracker_logs
from ckptfix.saves.folder import Folder
from ckptfix.trainers import lone_file, registry
from ckptfix.trainers.evidence import inferred_target, knowledge, live_loader, recorded
from ckptfix.trainers.interface import Trainer

# What is left of these engines' files once their own layouts have passed: no other layout may have the folder.
_FOREIGN = {
    "FSDP": r".*\.distcp|pytorch_model_fsdp.*",
    "DeepSpeed": r"zero_to_fp32\.py|.*_(model|optim)_states\.pt",
}


def read(path: Path, files: Mapping[str, Path], target: Target, *, reads_values: bool, is_lone: bool = False) -> Resume:
    """`files` says where each file of the folder lies, which for a staged repair is partly elsewhere."""
    if target.layout and target.layout not in registry.LAYOUTS:
        raise CkptfixError(f"--layout {target.layout} is none of {', '.join(registry.LAYOUTS)}")
    folder = Folder(path, files, reads_values, is_lone)
    if is_lone:
        return lone_file.read(folder, target)
    briefed = inferred_target.with_script(target, path)
    resume, command_source = _recognised(folder, briefed), Source.USER
    if start := tracker_logs.start_that_wrote(resume.checkpoint):
        resume = _with_logs(folder, briefed, start)
        command_source = Source.USER if target.command or target.layout else Source.RUN
    resume = knowledge.applied(resume, start, command_source)
    # Rules judge the command that the user gave, without the defaults and logs that were read into it.
    return replace(resume, target=replace(resume.target, command=target.command))


def _with_logs(folder: Folder, target: Target, start: tracker_logs.Start) -> Resume:
    """Read the folder again. If the user named no script, the logs may name a stock one and its flags."""
    target = inferred_target.with_start(target, start)
    resume = _recognised(folder, target)
    for logged_target in () if target.command or target.layout else inferred_target.logged_targets(target, start):
        with suppress(CkptfixError):
            logged = _recognised(folder, logged_target)
            if inferred_target.bears_out(logged, resume):
                assumption = f"It is resumed by {logged.loader.script.file}, with the arguments in {start.label}."
                resume = replace(
                    logged, loader=replace(logged.loader, assumptions=(assumption, *logged.loader.assumptions))
                )
                break
    base = inferred_target.logged_base(start)
    return replace(
        resume,
        checkpoint=replace(
            resume.checkpoint, base=resume.checkpoint.base or base, logged_base=base, logged_flags=start.flags
        ),
    )


def _recognised(folder: Folder, target: Target) -> Resume:
    path, files = folder.path, folder.files
    if sharded := _sharded(folder, target):
        return sharded
    for engine, pattern in _FOREIGN.items():
        if folder.names(pattern):
            raise UnsupportedError(f"{path} holds files of {engine} in an arrangement that ckptfix can't judge")
    for trainer in registry.PLAIN:
        is_open = target.layout in (None, *trainer.layouts)
        if is_open and (resume := trainer.read(folder.again(), target)):
            resume = replace(resume, loader=replace(resume.loader, can_set=trainer.can_set))
            resume = recorded.applied(resume, folder, partial(_for_other, trainer, folder))
            return live_loader.applied(resume, target.setup) if target.setup else resume
    holds = f"it holds {listed(files, 5) or 'nothing'}"
    if target.layout:
        raise UnsupportedError(f"{path} has no weights that --layout {target.layout} can be given ({holds})")
    raise UnsupportedError(
        f"{path} is a kind of checkpoint that ckptfix can't judge ({holds}). "
        f"It knows {listed((trainer.title for trainer in registry.ALL if trainer.title), len(registry.LAYOUTS))}"
    )


def _sharded(folder: Folder, target: Target) -> Resume | None:
    for trainer in registry.SHARDED:
        if resume := trainer.read(folder.again(), target):
            if target.setup or target.layout not in (None, resume.loader.script.layout):
                raise UnsupportedError(f"{folder.path} holds {trainer.title}; `ckptfix consolidate` makes it plain")
            return resume
    return None


def _for_other(trainer: Trainer, folder: Folder, target: Target) -> Resume | None:
    with suppress(CkptfixError):
        return trainer.read(folder.again(), target)
    return None
