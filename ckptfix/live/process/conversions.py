"""Handle models that transformers 5 saves under older keys. `from_pretrained` converts those; the Trainer doesn't."""

import sys
from pathlib import Path
from typing import Any

import torch

from ckptfix.core.checkpoint import Checkpoint
from ckptfix.core.proof import Proof
from ckptfix.core.wording import count, listed
from ckptfix.live.process.tensors import equals


def _as_saved(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the state dict as transformers would save it."""
    revert = getattr(sys.modules.get("transformers.core_model_loading"), "revert_weight_conversion", None)
    is_whole = isinstance(model, sys.modules["transformers"].PreTrainedModel) and not hasattr(model, "peft_config")
    return dict(revert(model, state)) if revert and is_whole else state


def _other_keys(model: Any) -> set[str]:
    """Return the keys that transformers would save and that the model's state dict doesn't have."""
    state = {key: value.to("meta") for key, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    return _as_saved(model, state).keys() - state.keys()


def may_be_needed(model: Any) -> bool:
    """Return whether transformers saves this model under keys other than those of its state dict."""
    return bool(_other_keys(model))


def are_needed(model: Any, checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint has keys that must be converted before this model can load them."""
    return not _other_keys(model).isdisjoint(weight.key for weight in checkpoint.weights)


def load(model: Any, folder: Path) -> None:
    """Load a folder through `from_pretrained`, which converts its keys.

    The weights go through a second copy on the CPU, so that the live parameters stay the same objects.
    """
    with torch.random.fork_rng(devices=[]):
        copy = type(model).from_pretrained(folder, config=model.config, dtype=model.dtype)
    model.load_state_dict(copy.state_dict())


def compare(proof: Proof, model: Any, checkpoint: Checkpoint) -> None:
    """Compare what a save would write now with what the files hold, and record the result in the proof."""
    state = model.state_dict()
    live, saved = _as_saved(model, state), {weight.key: weight.tensor for weight in checkpoint.weights}
    tied = {live[key].data_ptr() for key in saved if key in live}
    wrong = [key for key, tensor in saved.items() if not equals(live.get(key), tensor)]
    wrong += [key for key, tensor in live.items() if key not in saved and tensor.data_ptr() not in tied]
    if wrong:
        proof.fail("weights-not-restored", f"after loading, {count(len(wrong), 'tensor')} differ", listed(wrong, 1))
    else:
        proof.proved.append(f"all {count(len(saved), 'saved tensor')} are in place, under the model's newer keys")
