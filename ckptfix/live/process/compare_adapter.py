"""Compare the settings of a script's LoRA adapter that no weight shows: its scale, and how it was started."""

from collections.abc import Mapping
from contextlib import suppress

import torch

from ckptfix.core.checkpoint import Name, State
from ckptfix.core.proof import Proof
from ckptfix.core.target import Resume
from ckptfix.live.process import naming
from ckptfix.live.process.objects import Process
from ckptfix.models.lora import peft_keys
from ckptfix.models.lora.adapter import is_same_strength
from ckptfix.models.lora.keys import A
from ckptfix.models.lora.layers import RefusalError
from ckptfix.models.lora.peft_settings import Scales, change_of_base, of_component
from ckptfix.saves import lora_files, peft_files

_SCALING = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")


def strength(proof: Proof, process: Process, live: Mapping[Name, torch.Tensor], resume: Resume) -> None:
    """Check that each LoRA layer has the scale that it was trained with.

    This applies only to a process that a script built, since only a script chooses its own alpha.
    """
    if not process.is_from_script:
        return
    owners = {id(tensor): name for name, tensor in live.items()}
    header = {
        key: value for found in lora_files.settings_by_file(resume.checkpoint).values() for key, value in found.items()
    }
    for _, down, scale in (layer for model in process.models for layer in naming.lora_layers(model)):
        name = owners.get(id(down))
        trained_with = name and _saved_scale(name, len(down), resume, header)
        if trained_with and not is_same_strength(scale, trained_with):
            message = (
                f"the script runs the adapter at {scale / trained_with:.3g} x the strength that it was trained with"
            )
            proof.fail("strength-not-restored", message, str(name))
            return


def start(proof: Proof, process: Process, resume: Resume) -> None:
    """Check that a script has started its adapter as the run did, where that changes the base, as PiSSA does."""
    saved = peft_files.config_of(resume.checkpoint)[1]
    configs = [config for model in process.models for config in getattr(model, "peft_config", {}).values()]
    if not (process.is_from_script and "init_lora_weights" in saved and len(configs) == 1):
        return
    was, now = map(change_of_base, (saved["init_lora_weights"], getattr(configs[0], "init_lora_weights", None)))
    # Under another name, the base may be the changed one that the script has saved.
    if was != now and saved.get("base_model_name_or_path") == configs[0].base_model_name_or_path:
        message = f"the adapter was trained {f'with {was}' if was else f'without {now}'}, so the base's weights differ"
        needs = f"build it with init_lora_weights={saved['init_lora_weights']}"
        proof.fail("weights-not-restored", message, needs=needs)


def _saved_scale(down: Name, rank: int, resume: Resume, header: State) -> float | None:
    """Return what a LoRA layer's output was multiplied by, if the checkpoint tells."""
    checkpoint, config = resume.checkpoint, {}
    is_in_whole_model = f".{A}." in down.module  # Such a key has the adapter's name too.
    if checkpoint.adapter and (down.part == A or is_in_whole_model):
        alpha = checkpoint.adapter.alphas.get(down.component, resume.target.lora_alpha)
        if alpha and len(checkpoint.adapter.ranks[down.component]) == 1:
            return alpha / max(checkpoint.adapter.ranks[down.component])
    if checkpoint.adapter and down.part == A:
        config = dict(peft_files.config_of(checkpoint)[1] or of_component(header, down.component))
    with suppress(RefusalError):
        settings = checkpoint.adapter_configs.get(f"{down.component}/{peft_files.CONFIG}", config)
        # Other settings, such as how the adapter was started, don't change its scale.
        scaling = {key: value for key, value in settings.items() if key in _SCALING}
        return Scales(scaling, "").of(down.module.removeprefix(peft_keys.PREFIX).removesuffix(f".{A}"), rank)
    return None
