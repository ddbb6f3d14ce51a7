"""The base model's layers are not those that the adapter was trained on.

This is checked when the base is a local folder of safetensors. It compares names and shapes, so it can't tell two
fine-tunes of one architecture apart.
"""

from collections.abc import Iterator

from ckptfix.checkpoint import Name
from ckptfix.findings import Finding, Severity
from ckptfix.lora.keys import A, B
from ckptfix.target import Resume
from ckptfix.wording import count

CODE = "base-differs"


def check(resume: Resume) -> Iterator[Finding]:
    base, tensors = resume.target.base, resume.checkpoint.tensors
    if base is None or not resume.loader.adapters:
        return
    known = {name.component for name in base.shapes} & {name.component for name in tensors}
    saved = {
        name.sibling("weight"): b.shape[:1] + tensors[name].shape[1:]
        for name in resume.loader.weights
        if name.part == A and name.component in known and (b := tensors.get(name.sibling(B)))
    }
    adapted = [name for name in base.shapes if name.component in known and _is_adapted(resume, name)]
    if wrong := [name for name in dict.fromkeys([*saved, *adapted]) if saved.get(name) != base.shapes.get(name)]:
        name = wrong[0]
        yield Finding(
            CODE,
            Severity.WARNING,
            f"the adapter and {base.location} disagree on {count(len(wrong), 'layer')}",
            found=f"{name} is {list(saved[name]) if name in saved else 'absent'} in the adapter",
            wanted=f"{list(base.shapes[name]) if name in base.shapes else 'absent'} in the base",
            needs="use the base model that the run was trained on",
        )


def _is_adapted(resume: Resume, name: Name) -> bool:
    adapter = resume.loader.adapters.get(name.component)
    if adapter is None or resume.loader.choice.is_unusual or resume.loader.script.is_generic:
        return False
    return name.part == "weight" and name.module.endswith(tuple(f".{module}" for module in adapter.modules))
