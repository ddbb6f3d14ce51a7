"""Which names in a pickle torch's safe loader (`weights_only=True`) accepts, and what the others are."""

import re
from collections.abc import Iterator
from typing import Any

from ckptfix.core.dtypes import BY_NAME
from ckptfix.formats.inert import Call, Global
from ckptfix.formats.rebuilding import REBUILD_WITH_TYPE

_ACCEPTED = re.compile(
    r"collections\.(OrderedDict|Counter)|_codecs\.encode|(builtins|__builtin__)\.(set|bytearray|complex)"
    r"|torch\.(Size|Tensor|device|nn\.parameter\.Parameter|serialization\._get_layout|storage\.(Unt|T)ypedStorage)"
    r"|torch\.(u?int[1-7]|per_(tensor|channel)_(affine|symmetric)|per_channel_affine_float_qparams)"
    r"|torch\.(cuda\.)?(sparse\.)?[A-Z]\w*(Tensor|Storage)|torch\._tensor\._rebuild_from_type_v2"
    r"|torch\._utils\._rebuild_(tensor(_v[23])?|parameter(_with_state)?|qtensor|sparse_tensor|nested_tensor"
    r"|meta_tensor_no_storage|wrapper_subclass|device_tensor_from_(numpy|cpu_tensor))"
)
_ARRAY = re.compile(r"numpy\.(ndarray|dtype|_?core\.multiarray\._reconstruct)")
# These packages call `torch.serialization.add_safe_globals` for their classes when they are imported.
_REGISTERING_PACKAGES = re.compile(r"(torchao|torch\.(distributed|nested|_dynamo))(\..*)?")
# No saved state needs these names. The list can't be complete, so a name that is not on it may still be harmful.
_ACTS_ON_THE_MACHINE = re.compile(
    r"(os|posix|nt|sys|subprocess|_?socket|shutil|runpy|pty|importlib|_?ctypes|_?pickle|marshal|webbrowser|urllib"
    r"|http|requests|code|pdb|bdb|timeit|pip)\..*"
    r"|(builtins|__builtin__|_?io)\.(eval|exec|execfile|compile|open|__import__|breakpoint|print|input)"
)


def is_accepted(name: Global) -> bool:
    """Return whether torch's safe loader accepts this name by default."""
    is_dtype = name.module == "torch" and name.name in BY_NAME
    return is_dtype or bool(_ACCEPTED.fullmatch(str(name)))


def is_for_arrays(name: Global) -> bool:
    """Return whether this is one of the numpy names that accelerate and the Trainer allow for the RNG state."""
    return bool(_ARRAY.fullmatch(str(name)))


def acts_on_the_machine(name: Global) -> bool:
    """Return whether this name is known to run code, or to reach files, processes, the terminal or the network."""
    return bool(_ACTS_ON_THE_MACHINE.fullmatch(str(name)))


def registered_by_libraries(value: Any) -> set[Global]:
    """Return the names that a library is expected to register as safe: tensor subclasses, and their helpers."""
    packages = set()
    for part in parts(value):
        match part:
            case Call(function=function, args=(_, Global() as subclass, *_)) if function == REBUILD_WITH_TYPE:
                packages.add(_package(subclass))
    packages.discard("torch")
    return {
        name for name in names_in(value) if _REGISTERING_PACKAGES.fullmatch(name.module) or _package(name) in packages
    }


def _package(name: Global) -> str:
    return name.module.partition(".")[0]


def names_in(value: Any) -> set[Global]:
    """Return every class and function that an unpickled value names."""
    return {part for part in parts(value) if isinstance(part, Global)}


def parts(value: Any) -> Iterator[Any]:
    """Yield an unpickled value and everything inside it, each once."""
    pending, seen = [value], set()
    while pending:
        part = pending.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        if isinstance(part, Call):
            pending += [part.function, part.args, part.state, part.elements, part.entries]
        elif isinstance(part, dict):
            pending += [*part, *part.values(), getattr(part, "state", None)]
        elif isinstance(part, list | tuple):
            pending += part
