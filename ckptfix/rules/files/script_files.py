"""The files that a script saves by hand beside its trainer's, and that only its own code can load."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path, PurePath

from ckptfix.core.checkpoint import Checkpoint, Form
from ckptfix.core.file_errors import DamagedFileError, UnknownFormatError, UnrecognisedFileError
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Method, Resume
from ckptfix.formats import archive, detect
from ckptfix.rules import unchecked
from ckptfix.rules.state import stale_files
from ckptfix.rules.state.stale_files import LARGEST_JSON, parsed_json
from ckptfix.saves import peft_files, siblings
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.store import disk
from ckptfix.targets import choice
from ckptfix.targets.scripts import by_hand, exporting, loaded_models, script_text

_MARKER = re.compile(r"done|complete|finish|success|ready", re.IGNORECASE)
_TRAINER_FILE = re.compile(
    r"(.*/)?((diffusion_)?(pytorch_)?(model|lora_weights)|adapter_(model|config)|config|optimizer|scheduler|scaler|sampler"
    r"|dl_state_dict|rng_state|random_states|custom_checkpoint|training_args|trainer_state|train_state)([_-]\d.*)?\..*"
)
# In accelerate's folder only these are left to other rules. A `train_state.pt` or `scheduler.pt` is the script's.
_ACCELERATE_FILE = re.compile(
    r"(.*/)?(((diffusion_)?(pytorch_)?(model|lora_weights)|adapter_model|optimizer|scheduler|sampler|dl_state_dict)"
    r"([_-]\d.*)?\.(\w+\.)?(safetensors|bin)(\.index\.json)?|(random_states|custom_checkpoint)_\d+\.pkl"
    r"|scaler\.pt|(adapter_config|config|train_state)\.json)"
)
_ALSO_OWN = ("config.json", "train_state.json")  # These are the script's if it opens them in the checkpoint.
_PUT_BACK = "put back a sound copy, or resume from another checkpoint"


def faults(resume: Resume, code: str) -> Iterator[Finding]:
    """Yield a finding with this code for each of the script's own files that is cut short or missing."""
    if resume.checkpoint.sharding or choice.knows_script(resume.target):
        return  # A stock script has no such files.
    if not resume.target.setup:  # A running script stops at those itself.
        yield from _of_files_cut_short(resume, code)
        yield from _of_peft_files(resume, code)
        yield from _of_absent_folders(resume, code)
    yield from _of_absent_files(resume, code)


def _has_whole_model(resume: Resume) -> bool:
    """Return whether accelerate loads the weights from its own files, so that PEFT's are the script's own."""
    is_plain = resume.checkpoint.form is Form.CHECKPOINT and not resume.loader.progress
    return is_plain and resume.loader.method is Method.ACCELERATE


def is_export(resume: Resume, file: str) -> bool:
    """Return whether this file lies in a subfolder beside the whole model, and the script has no way to load it."""
    command, (folder, _, name) = resume.target.command, file.rpartition("/")
    if not (folder and resume.loader.method is Method.ACCELERATE and choice.is_for_plain_load_state(resume)):
        return False
    may_load_adapter = loaded_models.may_read_adapter_config(command) or loaded_models.may_load_adapter(command)
    is_unread_adapter = name in peft_files.FILES and not (may_load_adapter or by_hand.may_load(command, file))
    return is_unread_adapter or exporting.only_writes(command, folder.partition("/")[0])


def _of_peft_files(resume: Resume, code: str) -> Iterator[Finding]:
    """Yield the findings for the files of `save_pretrained` that lie beside accelerate's whole model."""
    checkpoint, command, text = resume.checkpoint, resume.target.command, resume.target.script_text
    if not _has_whole_model(resume):
        return
    needed = _needed_peft_files(resume)
    previous = siblings.previous(checkpoint)
    usual = (*peft_files.FILES, peft_files.CONFIG)
    known = {name for name in usual if name in checkpoint.listing or (previous and (previous.path / name).is_file())}
    for name in sorted((needed | known) - checkpoint.files.keys()):
        path = checkpoint.path / name
        if name not in checkpoint.listing:
            fault = "is missing"
        elif path.is_file() and (_is_invalid_json(path) if path.suffix == ".json" else _is_cut_short(path)):
            fault = "is cut short"
        else:
            continue
        if name in needed:
            yield Finding(code, Severity.ERROR, f"{name}, which the script loads, {fault}", name, needs=_PUT_BACK)
        elif command is None and name in checkpoint.listing:
            needs = f"{_PUT_BACK}, unless the script loads only with load_state; to check that, add -- COMMAND"
            yield Finding(code, Severity.WARNING, f"{name} {fault}", name, needs=needs)
        elif not text or loaded_models.may_load_adapter(command) or by_hand.may_load(command, name):
            yield unchecked.finding(f"{name} {fault}; ckptfix can't tell whether the script loads it", name)
        elif name in checkpoint.listing:
            yield unchecked.finding(f"{name} {fault}, but the script's source doesn't load it", name)


def _of_absent_folders(resume: Resume, code: str) -> Iterator[Finding]:
    """Yield a finding for each subfolder that the script always loads weights from, and that has none."""
    checkpoint, command = resume.checkpoint, resume.target.command
    if checkpoint.form is not Form.CHECKPOINT or not checkpoint.weights:
        return
    adapters = () if _has_whole_model(resume) else loaded_models.adapters_in_checkpoint(command)
    folders = loaded_models.models_in_checkpoint(command) | {load.prefix for load in adapters if load.reads_weights}
    for folder in sorted(folders - {""}):
        names = [name.removeprefix(folder) for name in checkpoint.listing if name.startswith(folder)]
        if not any(name.endswith(TENSOR_SUFFIXES) and "/" not in name for name in names):
            message = f"there are no weights in {folder}, which the script loads"
            yield Finding(code, Severity.ERROR, message, folder[:-1], needs=_PUT_BACK)


def _needed_peft_files(resume: Resume) -> set[str]:
    """Return PEFT's files that the script is certain to load, with PEFT's loaders or by name."""
    command, listing = resume.target.command, resume.checkpoint.listing
    needed = by_hand.named_in_checkpoint(command) & {*peft_files.FILES, peft_files.CONFIG}
    for load in loaded_models.adapters_in_checkpoint(command):
        weights = [load.prefix + file for file in peft_files.FILES]  # PEFT takes the first that is there.
        if load.reads_weights:
            needed.add(next((file for file in weights if file in listing), weights[0]))
        if load.reads_config:
            needed.add(load.prefix + peft_files.CONFIG)
    return needed


def _is_invalid_json(path: Path) -> bool:
    return path.stat().st_size <= LARGEST_JSON and parsed_json(path) is None


def _of_files_cut_short(resume: Resume, code: str) -> Iterator[Finding]:
    checkpoint, command = resume.checkpoint, resume.target.command
    of_peft = {*peft_files.FILES, *_needed_peft_files(resume)} if _has_whole_model(resume) else set()
    for name in sorted(set(stale_files.side_files(checkpoint)) - resume.loader.unread - of_peft):
        path = checkpoint.path / name
        if path.suffix == ".json" and path.is_file() and _is_unfinished_json(checkpoint, name):
            is_needed = by_hand.loads(command, name)
            if _is_marker(resume, name) or (resume.target.script_text and not is_needed):
                continue
        elif path.suffix in TENSOR_SUFFIXES and path.is_file() and _is_cut_short(path) and not _is_marker(resume, name):
            is_needed = script_text.names_file(command, path.name)
        elif _was_left_empty(checkpoint, name) and by_hand.loads(command, name):
            is_needed = True
        else:
            continue
        if is_export(resume, name):
            yield unchecked.finding(f"{name} is cut short, but the script's source doesn't load it", name)
        elif is_needed:
            yield Finding(code, Severity.ERROR, f"{name}, which the script names, is cut short", name, needs=_PUT_BACK)
        else:
            needs = f"{_PUT_BACK}. If the script doesn't load it, move it out of the folder"
            yield Finding(code, Severity.WARNING, f"{name} is cut short", name, needs=needs)


def _of_absent_files(resume: Resume, code: str) -> Iterator[Finding]:
    checkpoint, command = resume.checkpoint, resume.target.command
    loader = resume.loader
    reported = {loader.progress and loader.progress.file, *(wanted.file for wanted in loader.optimizers)}
    reported |= loader.starts_afresh.keys()
    of_trainer = _ACCELERATE_FILE if checkpoint.form is Form.CHECKPOINT and not loader.progress else _TRAINER_FILE
    lost = [name for name in _only_in_saves_before(checkpoint, of_trainer) if name not in reported]
    named = by_hand.named_in_checkpoint(command)
    if loader.behavior.is_by_hand and not checkpoint.is_one_file:
        named |= by_hand.saved_with_optimizer(command) - {PurePath(name).name for name in checkpoint.listing}
    elif siblings.previous(checkpoint, even_if_repaired=True) is None:  # Otherwise that shows what a save has.
        named |= by_hand.saved_with_state(command)
    for name in sorted(named - checkpoint.files.keys() - {*checkpoint.listing, *lost, *reported}):
        is_own = not of_trainer.fullmatch(name) or (name in _ALSO_OWN and name not in loader.configs)
        if checkpoint.form is Form.CHECKPOINT and (is_own or loader.behavior.is_by_hand):
            needs = f"{_PUT_BACK}. If the run never saved it, resume with the original flags"
            message, is_silent = f"there is no {name}, which the script loads", not by_hand.always_loads(command, name)
            yield Finding(code, Severity.ERROR, message, name, needs=needs, is_silent=is_silent)
    for name in lost:
        path, message = PurePath(name), f"there is no {name}, which the saves before have"
        is_progress = path.suffix in (".json", ".yaml", ".yml") or stale_files.names_a_count(name)
        is_state = path.suffix in TENSOR_SUFFIXES or stale_files.holds_progress(siblings.previous(checkpoint), name)
        if by_hand.requires(command, name):
            message, is_silent = f"{message} and the script loads", not by_hand.always_loads(command, name)
            yield Finding(code, Severity.ERROR, message, name, needs=_PUT_BACK, is_silent=is_silent)
        elif command is None and is_state and is_in_every_save(name):
            needs = f"{_PUT_BACK}, unless the script doesn't load it; to check that, add -- COMMAND"
            yield Finding(code, Severity.WARNING, message, name, needs=needs)
        elif path.suffix in TENSOR_SUFFIXES or by_hand.may_load(command, name) or (is_progress and not command):
            yield unchecked.finding(f"{message}; ckptfix can't tell whether the script loads it", name)


def is_in_every_save(file: str) -> bool:
    """Return whether each save should have a file of this name. Only some have the best weights."""
    return "best" not in file


def lost_weights(checkpoint: Checkpoint) -> list[str]:
    """Return the script's own files of tensors that this save lacks, and the saves before it have."""
    return [name for name in _only_in_saves_before(checkpoint, _TRAINER_FILE) if name.endswith(TENSOR_SUFFIXES)]


def lost_and_maybe_needed(resume: Resume) -> list[str]:
    """Return those of the `lost_weights` that the script may load, also under a name that it puts together."""
    command = resume.target.command

    def may_load(file: str) -> bool:
        name = PurePath(file).name
        if name in peft_files.FILES and resume.target.script_text:
            return loaded_models.may_load_adapter(command)
        return by_hand.may_load(command, file) or not script_text.names_file(command, name)

    return [
        file
        for file in lost_weights(resume.checkpoint)
        if is_in_every_save(file) and may_load(file) and not is_export(resume, file)
    ]


def _only_in_saves_before(checkpoint: Checkpoint, of_trainer: re.Pattern[str]) -> list[str]:
    """Return the files that this save lacks and the two before it have, or the one before it if there is no other."""
    if (previous := siblings.previous(checkpoint, even_if_repaired=True)) is None:
        return []
    with suppress(OSError):
        adapters = {weight.file.rpartition("/")[0] for weight in checkpoint.weights}
        absent = {
            name
            for name in disk.listing(previous.path)
            if not of_trainer.fullmatch(name) or _is_further_adapter(name, adapters)
        }
        absent -= {*checkpoint.listing, *checkpoint.files}
        if absent and siblings.is_of_same_run(previous, checkpoint):
            before_that = siblings.before(checkpoint, previous) or previous
            return sorted(name for name in absent if (before_that.path / name).is_file())
    return []


def _is_further_adapter(file: str, folders: Collection[str]) -> bool:
    """Return whether this is the file of a second adapter, which PEFT saves in a folder inside that of the first."""
    folder, _, name = file.rpartition("/")
    return name in peft_files.FILES and folder not in folders and folder.rpartition("/")[0] in folders


def _was_left_empty(checkpoint: Checkpoint, name: str) -> bool:
    """Return whether a file is empty although it should hold a count, or has contents in the save before."""
    path, previous = checkpoint.path / name, siblings.previous(checkpoint)
    if not path.is_file() or path.stat().st_size:
        return False
    if previous is None:
        return stale_files.names_a_count(name)
    return (previous.path / name).is_file() and (previous.path / name).stat().st_size > 0


def _is_marker(resume: Resume, name: str) -> bool:
    """Return whether this is an empty file that only marks the save as finished, by its name or as in other saves."""
    folders = [resume.checkpoint.path, *(sibling.path for sibling in siblings.named_alike(resume.checkpoint))]
    sizes = [(folder / name).stat().st_size for folder in folders if (folder / name).is_file()]
    return not any(sizes) and (len(sizes) > 1 or bool(_MARKER.search(name)))


def _is_unfinished_json(checkpoint: Checkpoint, name: str) -> bool:
    """Return whether a JSON file was cut short.

    A file of JSON lines is no valid JSON either. So the file must be valid in the previous save, or be empty if there
    is no previous save.
    """
    path = checkpoint.path / name
    if path.stat().st_size > LARGEST_JSON or parsed_json(path) is not None:
        return False
    previous = siblings.previous(checkpoint)
    return parsed_json(previous.path / name) is not None if previous else not path.stat().st_size


def _is_cut_short(path: Path) -> bool:
    """Return whether a file of tensors was cut short.

    A script may give these names to files of any format, so only an unfinished file of a known format counts.
    """
    import zipfile

    with path.open("rb") as stream:
        head = stream.read(len(archive.LOCAL_SIGNATURE))
    if path.suffix != ".safetensors":
        return not head or (head == archive.LOCAL_SIGNATURE and not zipfile.is_zipfile(path))
    try:
        detect.read(path)
    except (DamagedFileError, UnknownFormatError) as error:
        return not isinstance(error, UnrecognisedFileError | UnknownFormatError)
    return False
