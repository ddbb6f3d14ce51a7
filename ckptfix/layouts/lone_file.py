"""One weights file, outside any checkpoint. There is nothing to resume, but it can be checked and converted."""

from dataclasses import replace

from ckptfix.checkpoint import Checkpoint, Form
from ckptfix.layouts import choice, lora, models
from ckptfix.layouts.folder import Folder
from ckptfix.target import Choice, Loader, Resume, Target, WantedWeight


def read(folder: Folder, target: Target) -> Resume:
    (file,) = folder.files
    is_lora = not (model := models.read(folder.again(), "model", [file])) or all(
        "lora" in weight.key or weight.key.endswith(".alpha") for weight in model.weights
    )
    if is_lora and (resume := lora.read(folder, replace(target, layout=None))) and resume.checkpoint.weights:
        checkpoint, places = resume.checkpoint, resume.loader.weights
    else:
        model = models.read(folder, "model", [file])
        checkpoint = Checkpoint(
            folder.path, "weights file", None, frozenset([file]), folder.used, model.weights if model else ()
        )
        places = {weight.name: WantedWeight(file, weight.key) for weight in checkpoint.weights if weight.name}
    adapted = frozenset(name for name in places if "lora" in str(name))
    loader = Loader(
        choice=Choice(replace(choice.generic("file"), options=frozenset()), is_custom=True),
        gate=file,
        weights={name: replace(place, file=file) for name, place in places.items()},
        trained=adapted or frozenset(places),
        vital=frozenset([file]),
    )
    return Resume(replace(checkpoint, form=Form.FILE, step=None), target, loader, folder.reads_values)
