"""Read a LoRA checkpoint for diffusers' scripts of January to May 2023.

Those scripts had no hooks, so accelerate loads the attention processors itself.
"""

from dataclasses import replace

from ckptfix.core.checkpoint import Checkpoint, Weight
from ckptfix.core.errors import CkptfixError
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Choice, Loader, Reception, Resume, Target, WantedWeight
from ckptfix.formats import values
from ckptfix.formats.detect import state_dict
from ckptfix.models.lora import keys
from ckptfix.saves import accelerate_state as state
from ckptfix.saves import lora_adapters, lora_files, script_flags
from ckptfix.saves.folder import Folder
from ckptfix.saves.lora_order import AdaptedModel
from ckptfix.targets import diffusers_scripts as stock
from ckptfix.trainers.diffusers import lora
from ckptfix.trainers.interface import Trainer

WEIGHTS, COPY = "pytorch_model.bin", "custom_checkpoint_0.pkl"
_DREAMBOOTH = replace(stock.LORA[0], layout="attn-procs", options=frozenset())
_TEXT_TO_IMAGE = replace(stock.LORA[1], layout="attn-procs-text-to-image")


def read(folder: Folder, target: Target) -> Resume | None:
    """Read a LoRA for one of those scripts, or return None if the target or the folder is of another kind."""
    libraries, command = target.libraries, target.command
    is_old_diffusers = (
        not libraries.at_least("diffusers", 0, 17) or libraries.versions.get("diffusers") == "0.17.0.dev0"
    )
    saved = lora_files.find(folder) if target.layout or is_old_diffusers else None
    if saved is None or not saved.keys:
        return None
    order = AdaptedModel(stock.SD).order(saved.tensors, libraries) or ()
    spellings = {name: keys.spell_for_processor(name) for name in order if name.component == "unet"}
    if len(spellings) != len(saved.tensors) or not all(spellings.values()):
        if not target.layout:
            return None
        raise CkptfixError(
            f"--layout {target.layout} can load only a plain LoRA of a UNet's attention, with no text encoder"
        )

    is_text_to_image = target.layout == _TEXT_TO_IMAGE.layout or (command and command.script == _TEXT_TO_IMAGE.file)
    choice = Choice(_TEXT_TO_IMAGE if is_text_to_image else _DREAMBOOTH)
    checkpoint = lora.saved(folder, saved, AdaptedModel(stock.SD), target)
    wanted = {name: WantedWeight(WEIGHTS, (key or "").removeprefix("unet.")) for name, key in spellings.items()}
    # DreamBooth's script also registers the layers for checkpointing, and so loads them twice.
    copy = (
        () if is_text_to_image else tuple(Weight(COPY, wanted[name].key, saved.tensors[name], name) for name in order)
    )
    has_copy = _holds_copy(checkpoint, copy, folder.reads_values)
    assumption = f"It is resumed by the {choice.script.file} of diffusers 0.12 to 0.16, or of April 2023."
    loader = Loader(
        choice=choice,
        gate=state.OPTIMIZER,
        weights=wanted,
        trained=frozenset(order),
        reception={w: Reception.IGNORED for w in saved.weights if w.name and w.key != wanted[w.name].key},
        is_strict=True,
        derived=() if has_copy else copy,
        registered=frozenset([COPY] if has_copy else []),
        adapters=lora_adapters.wanted(checkpoint.adapter, choice, target) if checkpoint.adapter else {},
        optimizers=(script_flags.wanted_optimizer(checkpoint, order, choice, target),),
        precision=script_flags.precision(checkpoint, target),
        counts_steps=True,
        scaler_file=state.SCALER,
        random_state_file=state.RANDOM_STATE,
        assumptions=(assumption, *script_flags.precision_assumption(checkpoint, target)),
        # Before hooks, a UNet's attention processors could be saved and loaded in only this way.
        sources=dict.fromkeys((Fact.SCRIPT, Fact.KEYS, Fact.WRAPPERS, Fact.ORDER, Fact.REGISTERED), Source.FILES),
        may_be_stock=True,
    )
    return Resume(checkpoint, target, loader, folder.reads_values)


def _holds_copy(checkpoint: Checkpoint, copy: tuple[Weight, ...], reads_values: bool) -> bool:
    """Return whether the custom checkpoint file already holds this second copy of the weights."""
    saved = state_dict(checkpoint.files[COPY].content) if COPY in checkpoint.files else None
    return (
        saved is not None
        and saved.keys() == {weight.key for weight in copy}
        and all(not reads_values or values.identical(saved[weight.key], weight.tensor) for weight in copy)
    )


TRAINER = Trainer("", (_DREAMBOOTH, _TEXT_TO_IMAGE), read, can_set=True)
