"""One real training step on a run that has been loaded."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ckptfix.proof import Proof, UnverifiableError
from ckptfix.target import Precision

DTYPES = {Precision.NO: torch.float32, Precision.FP16: torch.float16, Precision.BF16: torch.bfloat16}
_ATTEMPTS = 25  # A healthy scaler may back off a few times, and a schedule may be at a rate of 0.
_WILDEST_MOVE = 10  # In learning rates. Healthy Adam moves a weight by about one.


def recast(models: Sequence[Any], optimizer: Any, precision: Precision) -> None:
    """Frozen weights to the step's dtype, and trained ones to fp32. In place, so the optimizer keeps hold of them."""
    for model in models:
        for parameter in model.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else DTYPES[precision])
    for state in optimizer.state.values():
        state.update({k: v.float() for k, v in state.items() if torch.is_tensor(v) and v.is_floating_point()})


def take(
    proof: Proof, compute_loss: Callable[[int], torch.Tensor], optimizer: Any, scheduler: Any, scaler: Any
) -> None:
    precision = proof.step_precision or Precision.FP16
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    before = [parameter.detach().clone() for parameter in parameters]
    skipped = steps = 0
    for attempt in range(_ATTEMPTS):
        with torch.autocast(parameters[0].device.type, DTYPES[precision], enabled=precision is not Precision.NO):
            loss = compute_loss(attempt)
        if not loss.isfinite():
            return _overflow(proof, f"the loss is {loss.item()}")
        torch.autograd.backward(scaler.scale(loss))
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        if not norm.isfinite() and not scaler.is_enabled():
            break
        rate = _rate(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if not norm.isfinite():
            skipped += 1
            continue
        if not norm:
            return proof.fail("step-failed", "every gradient is zero")
        steps, rate = steps + 1, max(rate, _rate(optimizer))
        scheduler.step()
        moved = torch.stack(
            [(now.detach() - old).abs().max() for now, old in zip(parameters, before, strict=True)]
        ).max()
        if moved == 0 and steps == 1:
            continue
        if not 0 < moved <= _WILDEST_MOVE * rate:
            return proof.fail("step-failed", f"a step at rate {rate:.3g} moved the weights by {moved:.3g}")
        asides = [f"{skipped} skipped while the scaler backed off"] * bool(skipped) + ["one at a rate of 0"] * (
            steps > 1
        )
        proof.proved.append(
            f"a step gave loss {loss.item():.4g} and finite gradients, and moved the weights by up to "
            f"{moved / rate:.2g} x the rate" + (f" (after {' and '.join(asides)})" if asides else "")
        )
        return None
    return _overflow(proof, "the gradients are not finite")


def _rate(optimizer: Any) -> float:
    """Prodigy's `lr` multiplies its own estimate, `d`."""
    return max(float(group["lr"]) * float(group.get("d", 1)) for group in optimizer.param_groups)


def _overflow(proof: Proof, what: str) -> None:
    if (own := proof.load_precision) and own is not proof.step_precision:
        raise UnverifiableError(f"{what} in fp16, which this run doesn't use; try --mixed-precision {own.value}")
    proof.fail("step-failed", f"{what}, so every step would be skipped or ruin the weights")
