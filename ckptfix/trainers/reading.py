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
from ckptfix.trainers.diffusers import lora
from ckptfix.trainers.evidence import inferred_target, knowledge, live_loader, recorded
from ckptfix.trainers.interface import Trainer

# If the sharded trainers decline a folder that has these engines' files, no other trainer may read it.
_FOREIGN = {
    "FSDP": r".*\.distcp|pytorch_model_fsdp.*",
    "DeepSpeed": r"zero_to_fp32\.py|.*_(model|optim)_states\.pt",
}


def read(path: Path, files: Mapping[str, Path], target: Target, *, reads_values: bool, is_lone: bool = False) -> Resume:
    """Return the checkpoint together with the loader that the target would use for it.

    `files` says where each file of the folder lies. For a staged repair, some of them lie elsewhere.
    """
    if target.layout and target.layout not in registry.LAYOUTS:
        raise CkptfixError(f"--layout {target.layout} is none of {', '.join(registry.LAYOUTS)}")
    folder = Folder(path, files, reads_values, is_lone)
    if is_lone:
        readings = (trainer.read(folder.again(), target) for trainer in registry.PLAIN if trainer.reads_lone_files)
        return next(filter(None, readings), None) or lone_file.read(folder, target)
    inferred = inferred_target.with_script(target, path)
    resume, command_source = _read_with_any_trainer(folder, inferred), Source.USER
    if alpha := inferred_target.alpha_of_lost_config(resume):
        inferred = replace(inferred, lora_alpha=alpha)
        resume = _read_with_any_trainer(folder, inferred)
    if start := tracker_logs.start_that_wrote(resume.checkpoint):
        resume = _with_logs(folder, inferred, start)
        command_source = Source.USER if target.command or target.layout else Source.RUN
    resume = knowledge.applied(resume, start, command_source)
    # Rules judge the command that the user gave, without the defaults and logs that were read into it.
    return replace(resume, target=replace(resume.target, command=target.command))


def _with_logs(folder: Folder, target: Target, start: tracker_logs.Start) -> Resume:
    """Read the folder again with what the tracker's logs tell.

    If the user named no script, the logs may name a stock script and its flags.
    """
    target = inferred_target.with_start(target, start)
    resume = _read_with_any_trainer(folder, target)
    for logged_target in () if target.command or target.layout else inferred_target.logged_targets(target, start):
        with suppress(CkptfixError):
            logged = _read_with_any_trainer(folder, logged_target)
            if logged_target.command and inferred_target.confirms(logged, resume):
                resume = _as_logged(logged, logged_target.command.script, start.label)
                break
    base = inferred_target.logged_base(start)
    return replace(
        resume,
        checkpoint=replace(
            resume.checkpoint,
            base=resume.checkpoint.base or base,
            logged_base=base,
            logged_flags=start.flags,
            has_tracker_logs=True,
        ),
    )


def _as_logged(resume: Resume, script: str, logs: str) -> Resume:
    """Return the reading with what it assumes. An edited copy of a script logs as the stock one does."""
    loader = resume.loader
    source = f"from {logs}, if {script} builds its optimizer as diffusers' own does"
    optimizers = tuple(replace(wanted, source=wanted.source or source) for wanted in loader.optimizers)
    assumptions = (f"It is resumed by {script}, with the arguments in {logs}.", *loader.assumptions)
    return replace(resume, loader=replace(loader, optimizers=optimizers, assumptions=assumptions))


def _read_with_any_trainer(folder: Folder, target: Target) -> Resume:
    """Return the reading of the first trainer that recognises the folder, or raise `UnsupportedError`."""
    path, files = folder.path, folder.files
    if sharded := _read_sharded(folder, target):
        return sharded
    for engine, pattern in _FOREIGN.items():
        if folder.names(pattern):
            raise UnsupportedError(f"{path} holds files of {engine} in an arrangement that ckptfix can't judge")
    for trainer in registry.PLAIN:
        is_allowed = target.layout in (None, *trainer.layouts)
        if is_allowed and (resume := trainer.read(folder.again(), target)):
            resume = replace(resume, loader=replace(resume.loader, can_set=trainer.can_set))
            resume = recorded.applied(resume, folder, partial(_read_for_other_target, trainer, folder))
            return live_loader.applied(resume, target.setup) if target.setup else resume
    lora.refuse_foreign_file(folder)
    holds = f"it holds {listed(files, 5) or 'nothing'}"
    if target.layout:
        raise UnsupportedError(f"{path} has no weights that --layout {target.layout} can be given ({holds})")
    raise UnsupportedError(
        f"{path} is a kind of checkpoint that ckptfix can't judge ({holds}). "
        f"It knows {listed((trainer.title for trainer in registry.ALL if trainer.title), len(registry.LAYOUTS))}"
    )


def _read_sharded(folder: Folder, target: Target) -> Resume | None:
    """Read the folder as an FSDP or DeepSpeed checkpoint, or return None if it is neither."""
    for trainer in registry.SHARDED:
        if resume := trainer.read(folder.again(), target):
            if target.setup or target.layout not in (None, resume.loader.script.layout):
                raise UnsupportedError(f"{folder.path} holds {trainer.title}; `ckptfix consolidate` makes it plain")
            return resume
    return None


def _read_for_other_target(trainer: Trainer, folder: Folder, target: Target) -> Resume | None:
    """Read the same folder for another target, or return None if that fails."""
    with suppress(CkptfixError):
        return trainer.read(folder.again(), target)
    return None
