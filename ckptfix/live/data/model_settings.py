"""What a script may change in its models as it trains, and no checkpoint holds."""

from collections.abc import Sequence

import torch

from ckptfix.live.data import digests

_DROPOUTS = (torch.nn.Dropout, torch.nn.Dropout1d, torch.nn.Dropout2d, torch.nn.Dropout3d, torch.nn.AlphaDropout)


def modes(models: Sequence[torch.nn.Module]) -> str:
    """Return "train" or "eval" for each model. This is quick enough for every step."""
    return ", ".join("train" if model.training else "eval" for model in models)


def digest(models: Sequence[torch.nn.Module]) -> str:
    """Return a digest of the frozen parameters, the dropout rates and the number of gradient hooks."""
    trained = [parameter.requires_grad for model in models for parameter in model.parameters()]
    rates = [float(layer.p) for model in models for layer in model.modules() if isinstance(layer, _DROPOUTS)]
    hooks = sum(len(parameter._backward_hooks or ()) for model in models for parameter in model.parameters())
    return digests.of_text(repr((trained, rates, hooks)))
