"""The PEFT methods whose saved file is enough for inference, and not for training on."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckptfix.core.checkpoint import State, Weight

# These save each tensor that they train in its own shape. Others may join or fold them, as cartridges do.
_SAVED_AS_TRAINED = (
    "ADALORA ADAPTION_PROMPT BEFT BOFT C3A DELORA FOURIERFT GRALORA HIRA HRA IA3 LN_TUNING LOHA LOKR LORA MISS OFT"
    " PREFIX_TUNING PROMPT_TUNING PVERA RANDLORA ROAD SHIRA TRAINABLE_TOKENS VBLORA VERA WAVEFT"
)


@dataclass(frozen=True)
class Loss:
    """What PEFT left out of a saved adapter that training needs."""

    message: str
    is_silent: bool  # PEFT loads the file without an error.


def keeps_shapes(config: State, weights: Sequence[Weight]) -> bool:
    """Return whether each tensor that this adapter trains is in its file, with the shape that the optimizer has."""
    return config.get("peft_type", "LORA") in _SAVED_AS_TRAINED.split() and find(config, weights) is None


def find(config: State, weights: Sequence[Weight]) -> Loss | None:
    """Return what PEFT left out when it saved this adapter, if it left out anything that was trained."""
    method, keys = config.get("peft_type"), [weight.key for weight in weights]
    if not keys or any("prompt_encoder" in key for key in keys):
        return None
    if method == "P_TUNING":
        return Loss("PEFT saved the output of the prompt encoder, and not the encoder, which would start again", True)
    if method == "PREFIX_TUNING" and config.get("prefix_projection"):
        return Loss("PEFT saved the output of the prefix's projection, which doesn't fit the layers that train", False)
    if method == "CPT":
        return Loss("PEFT added the trained offsets to the frozen prompt, so they would start again from zero", True)
    if any(key.endswith("_topk_weights") for key in keys):
        return Loss("with save_only_topk_weights, PEFT saved too little of the logits to train on", False)
    if method == "ADALORA" and config.get("rank_pattern"):
        ranks = {weight.tensor.shape[:1] for weight in weights if weight.key.endswith("lora_E")}
        if ranks - {(config.get("init_r"),)}:
            return Loss(
                "PEFT saved only the ranks that AdaLoRA kept, which fit neither the model nor the optimizer", False
            )
    return None
