"""Read textual inversion runs. They save whole text encoders in accelerate's files, but train only the embeddings."""

from dataclasses import replace

from ckptfix.core.checkpoint import Name
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Resume, Target
from ckptfix.models import catalog
from ckptfix.models.model_keys import TOKENS
from ckptfix.models.optimizers.decide import Candidate, identify
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import model_files, script_flags
from ckptfix.saves.folder import Folder
from ckptfix.targets import choice
from ckptfix.targets import diffusers_scripts as stock
from ckptfix.targets.choice import Clues
from ckptfix.trainers import plain_accelerate
from ckptfix.trainers.interface import Trainer


def read(folder: Folder, target: Target) -> Resume | None:
    """Read a textual inversion checkpoint, or return None if the folder is of another kind."""
    models = plain_accelerate.saved_models(folder, target)
    if len(models) not in (1, 2) or any(model.architecture is not catalog.clip() for model in models):
        return None
    found = [model.called(name) for model, name in zip(models, ("text_encoder", "text_encoder_2"), strict=False)]
    order = tuple(Name(model.component, TOKENS, "weight") for model in found)
    embeddings = {name: model.tensors[name] for name, model in zip(order, found, strict=True) if name in model.tensors}
    family = stock.TEXTUAL_INVERSION[len(found) - 1].family
    candidates = [Candidate(order, "the script, which trains only the embeddings")]
    checkpoint = state.read(
        folder,
        family,
        tuple(weight for model in found for weight in model.weights),
        lambda saved: saved.named(identify(saved.slots, embeddings, candidates, use_numbers=False)),
    )
    optimizer = checkpoint.optimizers.get(state.OPTIMIZER)
    is_stated = choice.named(target) in stock.TEXTUAL_INVERSION
    is_other_run = optimizer and (len(optimizer.names) != len(order) or not optimizer.certainty.has_names)
    if len(embeddings) < len(found) or (is_other_run and not is_stated):
        return None
    checkpoint = replace(checkpoint, indexes=model_files.indexes(found))
    chosen = choice.choose(stock.TEXTUAL_INVERSION, Clues(family, script_flags.optimizer_options(optimizer)), target)
    loader = plain_accelerate.strict_loader(checkpoint, found, chosen, target)
    # A checkpoint with buffers that the model no longer loads is old, and no script can load it as it is.
    # The stock script of that time registered its scheduler.
    is_dated = not loader.redundant.isdisjoint(checkpoint.tensors) and not choice.is_own_script(target)
    loader = replace(
        loader,
        sources={**loader.sources, **({Fact.REGISTERED: Source.FILES} if is_dated else {})},
        may_be_stock=True,
        trained=frozenset(order),
        registered=frozenset(checkpoint.custom_objects if chosen.is_custom else ()),
        optimizers=(script_flags.wanted_optimizer(checkpoint, order, chosen, target),),
        counts_steps=True,
    )
    return Resume(checkpoint, target, loader, folder.reads_values)


TRAINER = Trainer("textual inversion", stock.TEXTUAL_INVERSION, read, can_set=True)
