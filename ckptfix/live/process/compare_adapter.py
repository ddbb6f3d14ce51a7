"""Compare the settings of a script's LoRA adapter that no weight shows: its scale, and how it was started."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path

import torch

from ckptfix.core.checkpoint import Name, State
from ckptfix.core.proof import Proof
from ckptfix.core.target import Resume
from ckptfix.formats import jsonfile
from ckptfix.live.process import naming
from ckptfix.live.process.objects import Process
from ckptfix.models.lora import peft_keys
from ckptfix.models.lora.adapter import is_same_strength
from ckptfix.models.lora.keys import A
from ckptfix.models.lora.layers import RefusalError
from ckptfix.models.lora.peft_settings import Scales, change_of_base, of_component
from ckptfix.saves import lora_files, peft_files

_SCALING = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")
_STRENGTH = ("lora_alpha", "use_rslora", "alpha_pattern")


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
    # An export in a subfolder, beside the whole model that is loaded, may be the only record of the scale.
    exports = [
        file
        for file in resume.checkpoint.listing - resume.checkpoint.files.keys()
        if file.endswith(f"/{peft_files.CONFIG}")
    ]
    for change in changes_from(resume.checkpoint.path / exports[0]) if len(exports) == 1 else ():
        proof.fail("strength-not-restored", change, exports[0])


def changes_from(config_file: Path) -> Iterator[str]:
    """Yield a sentence for each way in which the process's only adapter is scaled otherwise than this config says."""
    saved = jsonfile.read_or_empty(config_file)
    held = (vars(module).get("peft_config") for module in naming.instances(torch.nn.Module)) if saved else ()
    configs = {id(config): config for each in held if isinstance(each, dict) for config in each.values()}
    for config, key in product(configs.values() if len(configs) == 1 else (), _STRENGTH):
        now = getattr(config, key, None)
        if key in saved and (now or saved[key]) and now != saved[key]:
            yield f"the adapter was trained with {key}={saved[key]}, and the script builds it with {now}"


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
