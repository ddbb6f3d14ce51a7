"""A file's pickle holds something that torch's safe loader refuses, or asks for code to be run.

ckptfix has run none of it. Today's accelerate and Trainer load with `weights_only=True`, and stop with "Weights only
load failed". Where the reason is a numpy number, a `defaultdict` or a newer pickle protocol, the fix writes the same
values in a form that loads. A class of your own loads once the script allows it with `add_safe_globals`.

Older versions run whatever a file asks for, and so do all versions for an object that the script has registered. Such
a file loads, and there is a warning only if it asks for something like `os.system`.
"""

from collections.abc import Iterator, Set

from ckptfix.core.edits import MakePlain
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume
from ckptfix.core.wording import listed
from ckptfix.formats import plain, safe_loading
from ckptfix.formats.detect import other_entries, state_dict
from ckptfix.formats.inert import Global
from ckptfix.formats.torchzip import TorchZip
from ckptfix.rules import unchecked
from ckptfix.rules.files import replacements
from ckptfix.rules.weights import weight_fixes

CODE = "pickle-unsafe"
_DTYPE = Global("numpy", "dtype")


def check(resume: Resume) -> Iterator[Finding]:
    yield from _of_shards(resume)
    for file in resume.checkpoint.files.values():
        content = file.content
        if not isinstance(content, TorchZip):
            continue
        if harmful := set(filter(safe_loading.acts_on_the_machine, content.globals)):
            message = _asks_for(file.name, harmful)
            if file.name in resume.loader.registered:  # accelerate runs those whatever they ask for.
                yield Finding(CODE, Severity.WARNING, message, file.name)
            else:
                yield Finding(CODE, Severity.ERROR, message, file.name, _without_objects(resume, file.name))
        elif not content.has_safe_opcodes or not all(map(safe_loading.is_accepted, content.globals)):
            yield from _of_unusual_file(resume, file.name, content)


def _of_unusual_file(resume: Resume, file: str, content: TorchZip) -> Iterator[Finding]:
    """Yield the findings for a pickle that asks for nothing harmful, but that the safe loader may refuse."""
    if not _is_loaded_safely(resume, file):
        if objects := _refused(plain.converted(content.value, makes_lists=True), takes_arrays=True):
            yield unchecked.finding(f"{_asks_for(file, objects)}, which ckptfix doesn't check", file)
        return
    takes_arrays = _takes_arrays(resume, file)
    registered = safe_loading.registered_by_libraries(content.value)
    refused = _refused(content.value, takes_arrays) - registered
    if subclasses := _refused(content.value, takes_arrays) & registered:
        message = f"{file} holds {_listed(subclasses)}, which loads if its library has registered it as safe"
        yield unchecked.finding(message, file)
    if not refused and content.has_safe_opcodes:
        return
    reason = f"holds {_listed(refused)}" if refused else f"is in pickle protocol {content.protocol}"
    message = f"{file} {reason}, which torch's safe loader refuses"
    fix = _plain_copy(file, content, registered, takes_arrays)
    if resume.loader.behavior.may_load_unsafely:
        needs = None if fix else "if you trust the file, load it with weights_only=False"
        yield Finding(CODE, Severity.ERROR, message, file, fix, needs=needs, premise=Fact.LOADING)
    elif _may_allow_more(resume):
        yield unchecked.finding(f"{message} unless the script allows it, as it seems to", file)
    elif fix and (fix.safety is Safety.EXACT or not resume.target.setup):
        yield Finding(CODE, Severity.ERROR, message, file, fix)
    elif resume.target.setup:  # The script may have allowed them. If not, its own load stops and says so.
        yield unchecked.finding(f"{message} unless the script allows it", file)
    elif _holds_only_weights(resume, file) or (resume.target.command and not resume.loader.choice.is_custom):
        fix = _without_objects(resume, file)
        yield Finding(CODE, Severity.ERROR, message, file, fix, needs=None if fix else _allowing(refused))
    else:
        yield Finding(CODE, Severity.WARNING, message, file, needs=_allowing(refused))


def _may_allow_more(resume: Resume) -> bool:
    """Return whether the script's source allows classes of its own, or tells accelerate how to load."""
    text = resume.target.script_text
    return text is not None and not text.names.isdisjoint({"add_safe_globals", "safe_globals", "load_kwargs"})


def _refused(value: object, takes_arrays: bool) -> set[Global]:
    """Return the classes and functions in a pickled value that torch's safe loader refuses."""
    names = {name for name in safe_loading.names_in(value) if not safe_loading.is_accepted(name)}
    if takes_arrays:
        names = {name for name in names if not safe_loading.is_for_arrays(name)}
        if any(map(plain.is_refused_dtype, safe_loading.parts(value))):
            names.add(_DTYPE)
    return names


def _plain_copy(file: str, content: TorchZip, registered: Set[Global], takes_arrays: bool) -> Fix | None:
    """Return the gentlest conversion after which the file loads, if there is one."""
    for makes_lists, safety, description in (
        (False, Safety.EXACT, "write the same values in a form that loads"),
        (True, Safety.LOSSY, "write the same numbers in lists, which the script must then be able to use"),
    ):
        value = plain.converted(content.value, keeps_arrays=takes_arrays, makes_lists=makes_lists)
        if _refused(value, takes_arrays) <= registered:
            return Fix(safety, description, (MakePlain(file, takes_arrays, makes_lists),))
    return None


def _holds_only_weights(resume: Resume, file: str) -> bool:
    content = resume.checkpoint.files[file].content
    is_placed = any(weight.file == file for weight, _ in resume.placed())
    return is_placed and bool(state_dict(content)) and not other_entries(content)


def _without_objects(resume: Resume, file: str) -> Fix | None:
    """Return a fix that keeps only the tensors of a weights file, or that does without any other file."""
    if _holds_only_weights(resume, file):
        return weight_fixes.in_place_for_loader(resume, "write only its tensors", rewritten=file)
    return replacements.of(resume, file)


def _is_loaded_safely(resume: Resume, file: str) -> bool:
    """Return whether the trainer loads this file with `weights_only=True`.

    torch 2.6 made safe loading the default. The trainers had begun to ask for it before that.
    """
    libraries = resume.target.libraries
    if file in resume.loader.registered:
        return False
    if libraries.at_least("torch", 2, 6) or any(weight.file == file for weight in resume.checkpoint.weights):
        return True
    return libraries.has(resume.loader.behavior.safe_loading_since)


def _takes_arrays(resume: Resume, file: str) -> bool:
    """Return whether the loader allows numpy arrays in this file.

    accelerate allows them in every file, and the Trainer only in the RNG state.
    """
    if file in resume.checkpoint.random_states:
        return True  # `random-state-outdated` judges those.
    releases = resume.loader.behavior.arrays_since
    return releases is not None and resume.target.libraries.has(releases)


def _of_shards(resume: Resume) -> Iterator[Finding]:
    """Yield a finding for the first file of a sharded checkpoint that asks for code to be run.

    The engines run whatever their own files ask for. A script may well keep its own objects in DeepSpeed's files, so
    those get only a warning.
    """
    sharding = resume.checkpoint.sharding
    for file, names in list(sharding.imports.items())[:1] if sharding else ():
        is_usual = file.endswith("_states.pt")
        needs = None if is_usual else f"get {file} from a source that you trust"
        message = f"{file} asks for {listed(names)} to be run when it is loaded"
        yield Finding(CODE, Severity.WARNING if is_usual else Severity.ERROR, message, file, needs=needs)


def _asks_for(file: str, names: Set[Global]) -> str:
    return f"{file} asks for {_listed(names)} to be run when it is loaded"


def _allowing(names: Set[Global]) -> str:
    return f"if you trust the file, have the script call torch.serialization.add_safe_globals([{_listed(names)}])"


def _listed(names: Set[Global]) -> str:
    return listed(sorted(map(str, names)))
