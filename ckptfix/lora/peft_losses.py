"""The PEFT methods whose saved file is enough for inference, and not for training on."""

from collections.abc import Sequence

from ckptfix.checkpoint import State, Weight
from ckptfix.immutable import immutable


@immutable
class Loss:
    message: str
    is_silent: bool  # PEFT loads the file without an error.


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
