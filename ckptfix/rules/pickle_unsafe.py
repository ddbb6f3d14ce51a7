"""A file's pickle asks for code to be run, or is in a form that torch's safe loader refuses.

ckptfix has run none of it. Today's accelerate loads with `weights_only=True` and stops with "Weights only load
failed"; older versions would run the code. So do all versions for an object that the script has registered.
"""

import re
from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.formats.detect import state_dict
from ckptfix.formats.dtypes import BY_NAME, BY_STORAGE
from ckptfix.formats.inert import Global
from ckptfix.formats.torchzip import TorchZip
from ckptfix.rules import replacements, weight_fixes
from ckptfix.target import Resume
from ckptfix.wording import listed

CODE = "pickle-unsafe"
# What torch's safe loader accepts for data, and what accelerate adds for numpy's random state.
_ACCEPTED = re.compile(
    r"collections\.(OrderedDict|Counter)|_codecs\.encode|(builtins|__builtin__)\.(set|bytearray|complex)"
    r"|torch\.(Size|device|storage\.UntypedStorage|_utils\._rebuild_(tensor(_v[23])?|parameter))"
    r"|numpy\.(ndarray|dtype|_?core\.multiarray\._reconstruct)"
)


def check(resume: Resume) -> Iterator[Finding]:
    yield from _of_shards(resume)
    for file in resume.checkpoint.files.values():
        if not isinstance(file.content, TorchZip):
            continue
        if refused := sorted(str(name) for name in file.content.globals if not _is_accepted(name)):
            message = f"{file.name} asks for {listed(refused)} to be run when it is loaded"
        elif file.content.protocol > 3:
            message = f"{file.name} is in pickle protocol {file.content.protocol}, which torch's safe loader refuses"
        else:
            continue
        if file.name in resume.loader.registered:  # accelerate runs those whatever they ask for.
            yield Finding(CODE, Severity.WARNING, message, file.name)
        elif state_dict(file.content) and any(weight.file == file.name for weight, _ in resume.placed()):
            fix = weight_fixes.in_place_for_loader(resume, "write only its tensors", rewritten=file.name)
            yield Finding(CODE, Severity.ERROR, message, file.name, fix)
        else:
            yield Finding(CODE, Severity.ERROR, message, file.name, replacements.of(resume, file.name))


def _of_shards(resume: Resume) -> Iterator[Finding]:
    """The engines run whatever their own files ask for. A script may well keep its own objects in DeepSpeed's."""
    sharding = resume.checkpoint.sharding
    for file, names in list(sharding.imports.items())[:1] if sharding else ():
        is_usual = file.endswith("_states.pt")
        needs = None if is_usual else f"get {file} from a source that you trust"
        message = f"{file} asks for {listed(names)} to be run when it is loaded"
        yield Finding(CODE, Severity.WARNING if is_usual else Severity.ERROR, message, file, needs=needs)


def _is_accepted(name: Global) -> bool:
    is_type = name.module == "torch" and (name.name in BY_STORAGE or name.name in BY_NAME)
    return is_type or bool(_ACCEPTED.fullmatch(str(name)))
