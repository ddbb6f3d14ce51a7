"""Check that a script has loaded the trained weights that it keeps in files of its own, as LLaVA's does."""

from ckptfix.core.proof import Proof
from ckptfix.core.target import Resume
from ckptfix.core.tensor import tensors_in
from ckptfix.core.wording import count, listed
from ckptfix.formats.detect import state_dict
from ckptfix.formats.safetensors import Safetensors
from ckptfix.live.process import naming
from ckptfix.live.process.compare import Process
from ckptfix.live.process.tensors import equals
from ckptfix.saves import accelerate_state, siblings
from ckptfix.targets.scripts.averaging import is_average


def compare(proof: Proof, process: Process, resume: Resume) -> None:
    """Fail if such a file has a trained parameter under its name, and the parameter has the values of no file.

    A script may load these before or after the rest, so only its first step is late enough to ask.
    """
    checkpoint = resume.checkpoint
    contents = {
        file: siblings.content_of(checkpoint.path, file) for file in accelerate_state.unread_weights(checkpoint)
    }
    readable = [content for content in contents.values() if content]
    if not contents or len(readable) < len(contents):
        return
    saved = [
        t for each in readable for t in tensors_in(dict(each.tensors) if isinstance(each, Safetensors) else each.value)
    ]
    files = {
        key: file for file, content in contents.items() if not is_average(file) for key in state_dict(content) or ()
    }
    loaded = set(map(id, naming.match(process.models, checkpoint.model_tensors, process.held, searches=True).values()))
    left = [
        name
        for model in process.models
        for name, parameter in model.named_parameters()
        if name in files and id(parameter) not in loaded and parameter.requires_grad and process.is_initial(parameter)
        if not any(equals(parameter, tensor) for tensor in saved)
    ]
    if left:
        file = files[left[0]]
        message = f"{count(len(left), 'trained weight')} still have their initial values, and not those of {file}"
        proof.fail("weights-left-initial", message, listed(left, 1), f"have the script load {file} when it resumes")
