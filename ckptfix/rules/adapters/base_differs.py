"""The base model's layers are not those that were trained.

This is checked when the base is a local folder of safetensors. It compares names and shapes, so it can't tell two
fine-tunes of one architecture apart. Of language models, it knows Llama, Mistral, Qwen, Gemma and Phi-3.
"""

import ast
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ckptfix.core.checkpoint import Form, Name
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Base, Resume
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count, listed
from ckptfix.models import catalog, decoders, recognition
from ckptfix.models.architectures import unnumbered
from ckptfix.models.lora import stems
from ckptfix.models.lora.keys import A, B
from ckptfix.models.lora.layers import RefusalError
from ckptfix.rules import unchecked
from ckptfix.saves import lora_adapters, peft_files
from ckptfix.targets import base_model, choice
from ckptfix.targets.scripts import flag_values

CODE = "base-differs"


def check(resume: Resume) -> Iterator[Finding]:
    base, tensors = resume.target.base, resume.checkpoint.tensors
    if base is None:
        return
    in_command = resume.target.command.flags.values() if resume.target.command else ()
    is_usable = base_model.is_hub_id(base.location) or Path(base.location).exists()
    if not (is_usable or resume.target.setup or base.location in in_command):  # A command may be for another machine.
        yield unchecked.finding(f"the base is not compared, since {base.location} is neither a folder nor a Hub id")
    if resume.checkpoint.form is Form.FILE and any(stems.is_lora(weight.key) for weight in resume.checkpoint.weights):
        yield from _of_lone_lora(resume, base)
        return
    yield from _of_decoder(resume, base)
    yield from _of_other_class(resume, base)
    known = {name.component for name in base.shapes} & {name.component for name in tensors}
    if not resume.loader.adapters:
        if peft_files.config_of(resume.checkpoint)[1]:  # Another kind of adapter has none of the base's tensors.
            return
        yield from _of_whole_models(resume, base, known)
        return
    saved = {
        name.sibling("weight"): b.shape[:1] + tensors[name].shape[1:]
        for name in resume.loader.weights
        if name.part == A and name.component in known and (b := tensors.get(name.sibling(B)))
    }
    adapted = [name for name in base.shapes if name.component in known and _is_adapted(resume, name)]
    differing = (name for name in dict.fromkeys([*saved, *adapted]) if saved.get(name) != base.shapes.get(name))
    is_other = catalog.is_for_another(
        [name.module for name in saved if name.component == "transformer"], base.transformer
    )
    if wrong := [name for name in differing if is_other or not _may_be_rebuilt(resume, name, saved, base)]:
        name = wrong[0]
        yield Finding(
            CODE,
            Severity.WARNING,
            f"the adapter and {base.location} disagree on {count(len(wrong), 'layer')}",
            found=f"{name} is {list(saved[name]) if name in saved else 'absent'} in the adapter",
            wanted=f"{list(base.shapes[name]) if name in base.shapes else 'absent'} in the base",
            needs="use the base model that the run was trained on"
            + ("" if name in saved else ", and any flag that chose its blocks"),
        )
    elif absent := [name.module for name in saved if name not in base.shapes]:
        layers = f"{count(len(absent), 'adapted layer')}, such as {absent[0]}"
        yield unchecked.finding(
            f"{base.location} lacks {layers}, which is right only if the script adds or renames them"
        )


def _of_lone_lora(resume: Resume, base: Base) -> Iterator[Finding]:
    """Yield a finding if a LoRA file, in any tool's spelling, has a layer that doesn't fit the base."""
    from ckptfix.models.lora import base_models, reading  # Few checkpoints need these, and they take time to import.

    file = reading.SavedFile("", {weight.key: weight.tensor for weight in resume.checkpoint.weights})
    with suppress(RefusalError):
        lora = reading.read([file], model=base_models.of_class(base.transformer) if base.transformer else None)
        if message := base_models.misfit(lora, base.shapes, base.location):
            yield Finding(CODE, Severity.WARNING, message, needs="use the base model that it was trained on")


def _of_decoder(resume: Resume, base: Base) -> Iterator[Finding]:
    """Yield a finding if a LoRA adapter's shapes don't fit the blocks of its base language model.

    Only the blocks are compared, since scripts resize the embeddings. For a task other than causal language modelling,
    the script may have wrapped the model.
    """
    tensors, (_, config) = resume.checkpoint.tensors, peft_files.config_of(resume.checkpoint)
    if not (base.decoder and peft_files.has_plain_layers(config)):
        return
    is_causal = config.get("task_type") == "CAUSAL_LM"
    saved = {
        (name if is_causal else decoders.stock_name(name)).module: b.shape[:1] + a.shape[1:]
        for name, a in tensors.items()
        if name.part == A and any(map(str.isdecimal, name.module.split("."))) and (b := tensors.get(name.sibling(B)))
    }
    if wrong := [module for module, shape in saved.items() if base.decoder.get(module) != shape]:
        yield Finding(
            CODE,
            Severity.WARNING,
            f"the adapter and {base.location} disagree on {count(len(wrong), 'layer')}",
            found=f"{wrong[0]} is {list(saved[wrong[0]])} in the adapter",
            wanted=f"{list(base.decoder.get(wrong[0], ())) or 'absent'} in the base",
            needs="use the base model that the run was trained on; if this is it, correct the keys with `rename-keys`",
        )


def _of_other_class(resume: Resume, base: Base) -> Iterator[Finding]:
    """Yield a finding if accelerate's one model is a whole transformer, and not the base's.

    A script may take only the base's VAE and text encoders, so its source must load that class from the base.
    """
    names, command = resume.checkpoint.model_tensors, resume.target.command
    if resume.target.setup or base.transformer not in catalog.classes() or {n.component for n in names} != {"model"}:
        return
    fitting = {known.name: known.title for known in recognition.whole_model(names)}
    loads = (ast.unparse(call) for call in flag_values.of(command).calls("from_pretrained"))
    from_base = {load.partition(".")[0] for load in loads if "pretrained_model_name_or_path" in load}
    is_its_base = not from_base.isdisjoint(fitting) if command else not resume.checkpoint.logged_base
    needs = "use the base model that the run was trained on"
    if not (fitting and is_its_base):
        return
    if base.transformer not in fitting:
        message = f"the model has the layers of {listed(fitting.values(), conjunction='or')}, "
        message += f"and {base.location} is {catalog.title(base.transformer or '')}"
        yield Finding(CODE, Severity.WARNING, message, needs=needs)
    elif differing := _differences_in_first_blocks(names, base):
        message = f"the model and {base.location} disagree on {count(len(differing), 'weight')}, such as {differing[0]}"
        yield Finding(CODE, Severity.WARNING, message, needs=needs)


def _differences_in_first_blocks(tensors: Mapping[Name, Tensor], base: Base) -> list[str]:
    """Return the layers of the base's first blocks that a whole transformer lacks, or has with another shape.

    Scripts add layers, drop blocks and replace what lies outside them, so none of that is compared.
    """
    saved = {recognition.layer_of(name): tensor.shape for name, tensor in tensors.items() if name.part == "weight"}
    weights = {
        n.module: shape for n, shape in base.shapes.items() if (n.component, n.part) == ("transformer", "weight")
    }
    first = (path for block, paths in catalog.by_block(weights).items() if block and not block[1] for path in paths)
    is_quantized = any(shape[1:] == (1,) for shape in (*saved.values(), *weights.values()))
    return [] if is_quantized else [path for path in first if saved.get(path) != weights[path]]


def _of_whole_models(resume: Resume, base: Base, components: set[str]) -> Iterator[Finding]:
    """Yield a finding if the checkpoint lacks a weight or a bias of the base's UNet or transformer.

    Only names are compared, since scripts widen the first layer. Text encoders are left out, because their tied weights
    may be saved once.
    """
    denoisers = components & {"unet", "transformer"}
    expected = [name for name in base.shapes if name.component in denoisers and name.part in ("weight", "bias")]
    if absent := [name for name in expected if name not in resume.checkpoint.tensors]:
        message = f"the checkpoint lacks {count(len(absent), 'tensor')} that {base.location} has"
        needs = "use the base model that the run was trained on; if this is it, the weights are incomplete"
        if choice.is_own_script(resume.target):  # It may prune the base, as distillation does.
            yield Finding(CODE, Severity.WARNING, message, wanted=str(absent[0]))
        else:
            yield Finding(CODE, Severity.ERROR, message, wanted=str(absent[0]), needs=needs)


def _may_be_rebuilt(resume: Resume, name: Name, saved: Mapping[Name, tuple[int, ...]], base: Base) -> bool:
    """Return whether a transformer's layer may rightly have another shape in the process than in the base's files.

    A quantized weight is saved packed into one column. Control scripts widen the first layer, and a script of the
    user's own may add layers or replace those outside the blocks, or load the base from another tool's keys.
    """
    if name.component != "transformer":
        return False
    in_base = base.shapes.get(name)
    if in_base and in_base[1:] == (1,):
        return True
    if choice.knows_script(resume.target):
        return False
    if in_base:
        return not any(map(str.isdecimal, name.module.split(".")))
    kind, known = unnumbered(name.module), catalog.classes().get(base.transformer or "")
    if known and known.has_layers([name.module]) and any(other in base.shapes for other in saved):
        return False  # The class has this layer with another config, as Wan does for image-to-video.
    return not any(unnumbered(other.module) == kind for other in saved if other in base.shapes)


def _is_adapted(resume: Resume, name: Name) -> bool:
    """Return whether this is the weight of a layer that the script is known to put a LoRA adapter on."""
    adapter = resume.loader.adapters.get(name.component)
    if adapter is None or resume.loader.choice.is_unusual or resume.loader.script.is_generic:
        return False
    if name.component == "transformer":  # A flag chooses its layers, and `command-differs` judges that.
        return False
    if name.component == "unet" and not lora_adapters.adapts_every_block(resume.target):
        return False
    return name.part == "weight" and name.module.endswith(tuple(f".{module}" for module in adapter.modules))
