"""Say what a lone LoRA file is: its model, spelling, rank, alpha and health, and which tools load it."""

from dataclasses import dataclass

from ckptfix.commands.export import run_facts
from ckptfix.core.errors import CkptfixError
from ckptfix.core.target import Resume
from ckptfix.core.wording import count, listed
from ckptfix.formats import values
from ckptfix.models.lora import base_models, loaders, reading, stems
from ckptfix.models.lora.base_models import BaseModel
from ckptfix.models.lora.layers import Lora, RefusalError
from ckptfix.trainers import lora_sources


@dataclass(frozen=True)
class Description:
    """The facts of a lone LoRA file. The JSON report has them under these names."""

    models: tuple[str, ...]  # It is for one of these. There are none if its layers fit too many, or no known model.
    model_is_guess: bool
    components: tuple[str, ...]
    layers: int
    spellings: tuple[str, ...]
    ranks: tuple[int, ...]
    alphas: tuple[float, ...]
    alpha_is_recorded: bool
    alpha_is_logged: bool  # The file doesn't record it, and the logs of the run around it do.
    dtypes: tuple[str, ...]
    problems: tuple[str, ...]
    loads_in: tuple[str, ...]  # These are values of `export --to`.


def describe(resume: Resume | None) -> Description | None:
    """Return the description of a lone LoRA file, or None for anything else, or if its values may not be read."""
    try:
        file = lora_sources.of_lone_file(resume.checkpoint) if resume and resume.reads_values else None
    except CkptfixError as error:  # PEFT's config beside it is damaged.
        return _unreadable((), str(error))
    if resume is None or file is None:
        return None
    base = resume.target.base
    class_name = base.transformer if base else None
    stated = base_models.of_class(class_name) if class_name else None
    run = run_facts.read(resume.checkpoint.path, [file.name])
    try:
        lora = reading.read([file], resume.target.lora_alpha, stated, run.alphas)
    except RefusalError as refusal:
        dtypes = sorted({str(tensor.dtype) for key, tensor in file.tensors.items() if not key.endswith(".alpha")})
        problem = f"its layers can't be read: {refusal}" + (f"; {refusal.needs}" if refusal.needs else "")
        return _unreadable(tuple(dtypes), problem)
    if not lora.layers:
        return None
    if base and base_models.misfit(lora, base.shapes, base.location):
        stated = None
    model = stated or (BaseModel() if stems.OTHER in lora.components else base_models.recognise(lora, file.metadata))
    layers = lora.layers.values()
    return Description(
        models=model.titles,
        model_is_guess=model.is_guess,
        components=tuple(lora.components),
        layers=len(layers),
        spellings=tuple(loaders.spellings(lora)),
        ranks=tuple(sorted({layer.rank for layer in layers})),
        alphas=tuple(sorted({float(f"{layer.scale * layer.rank:.7g}") for layer in layers})),
        alpha_is_recorded=not lora.lacks_alpha,
        alpha_is_logged=lora.lacks_alpha and not lora.uses_given_alpha and bool(run.alphas.logged),
        dtypes=tuple(sorted({str(tensor.dtype) for layer in layers for tensor in layer.tensors})),
        problems=_problems(lora),
        loads_in=tuple(loaders.tools(lora, model)),
    )


def _unreadable(dtypes: tuple[str, ...], problem: str) -> Description:
    return Description((), True, (), 0, (), (), (), False, False, dtypes, (problem,), ())


def _problems(lora: Lora) -> tuple[str, ...]:
    """Return a phrase for each thing that is wrong with the LoRA's values or keys."""
    layers, problems = lora.layers.values(), []
    if broken := sum(not all(map(values.is_finite, layer.tensors)) for layer in layers):
        problems.append(f"NaN or infinity in {count(broken, 'layer')}")
    if idle := sum(layer.is_idle for layer in layers):
        problems.append(f"no effect in {count(idle, 'layer')}, whose lora_B is zero")
    if lora.strays:
        problems.append(f"{count(len(lora.strays), 'key')} outside plain LoRA layers: {listed(lora.strays, 1)}")
    return tuple(problems)
