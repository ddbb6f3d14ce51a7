"""Judge attempts at a training step until one decides the proof, whether a script or ckptfix makes them."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.proof import OVERFLOW, Proof
from ckptfix.core.target import Precision
from ckptfix.core.wording import count
from ckptfix.live.process import tensors
from ckptfix.live.verify.moves import Sample
from ckptfix.live.verify.overflow import OverflowFinder

_BACKOFFS = 25  # A healthy scaler may skip a few steps, each of which halves its scale.
_BAD_BATCHES = 3  # One batch that overflows is only skipped.
_IDLE_STEPS = 3  # A schedule may be at a learning rate of 0.
_ZERO_BATCHES = 3  # A batch whose labels are all masked gives no gradient.
_LARGEST_MOVE = 10  # The unit is the learning rate. Healthy Adam moves a weight by about one.


class Steps:
    """A judge of successive attempts at a training step, which writes its verdict into the proof."""

    def __init__(self, proof: Proof, watch: OverflowFinder, *, is_scaled: bool) -> None:
        self._proof, self._watch, self._is_scaled = proof, watch, is_scaled
        self._loss: float | None = None
        self._bad_batches = self._skipped = self._idle = self._zero_batches = 0

    def saw_loss(self, loss: torch.Tensor) -> bool:
        """Record a batch's loss, and return whether that decides the proof, which only a non-finite loss can do."""
        self._loss = float(loss.detach().float().mean())
        if bool(loss.isfinite().all()):
            return False
        self._bad_batches += 1
        if self._is_scaled and self._bad_batches < _BAD_BATCHES:
            return False
        self._fail_as_overflow()
        return True

    def ran_out(self) -> None:
        """Give the verdict on the attempts so far, because there will be no more."""
        if self._bad_batches:
            self._fail_as_overflow()
        elif self._zero_batches:
            self._proof.fail("step-failed", "every gradient is zero")
        elif self._idle:
            self._record_zero_rate()
        else:
            self._proof.obstacle = "the script ended before a step that counts; give it more steps"

    def _fail_as_overflow(self) -> None:
        is_fp16 = self._proof.step_precision is Precision.FP16
        message = "the loss is not finite, so every step would be skipped or ruin the weights"
        self._proof.fail(OVERFLOW if is_fp16 else "step-failed", message, self._watch.culprit())

    def _record_zero_rate(self) -> None:
        """Record that the step ran, but that a learning rate of 0 kept it from moving the weights."""
        self._proof.proved.append(self._report_step(""))
        self._proof.guess("the step", "that the weights move: the schedule's rate stays at 0")

    def take(self, optimizer: Any, step: Callable[[], object]) -> bool:
        """Call `step`, which must step this optimizer, and return whether the outcome decides the proof."""
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        parameters = [parameter for parameter in held if parameter.grad is not None]
        is_by_closure = not parameters  # Then the backward pass may yet run, inside the step.
        parameters = parameters or [parameter for parameter in held if parameter.requires_grad]
        is_finite, is_zero = _judge_gradients(parameters)
        samples, rate = [Sample.of(parameter) for parameter in parameters if parameter.numel()], _rate(optimizer)
        were_finite = list(filter(tensors.is_finite, parameters))
        step()
        if is_by_closure:
            is_finite, is_zero = _judge_gradients(parameters)
            parameters = parameters if any(parameter.grad is not None for parameter in parameters) else []
        if not parameters:
            message = "none of the optimizer's parameters got a gradient, so the run would stop learning without a word"
            self._proof.fail("optimizer-detached", message, needs="load by copying into the existing parameters")
        elif not is_finite and self._is_scaled:
            self._skipped += 1
            if self._skipped < _BACKOFFS:
                return False
            self._proof.fail(
                "step-skipped", f"the scaler skipped {self._skipped} steps in a row: no gradient is finite"
            )
        elif not is_finite:
            self._proof.fail("step-failed", "the gradients are not finite, and there is no scaler to skip the step")
        elif is_zero:
            self._zero_batches += 1
            if self._zero_batches < _ZERO_BATCHES and all(map(tensors.is_finite, parameters)):
                return False
            self._proof.fail("step-failed", "every gradient is zero")
        elif spoiled := [parameter for parameter in were_finite if not tensors.is_finite(parameter)]:
            self._fail_as_spoiled(spoiled)
        else:
            return self._judge_move(optimizer, samples, max(rate, _rate(optimizer)))
        return True

    def _fail_as_spoiled(self, spoiled: list[torch.Tensor]) -> None:
        """Record that the step turned these finite parameters to NaN or infinity."""
        message = f"finite gradients turned {count(len(spoiled), 'weight')} to NaN or infinity"
        if any(parameter.dtype == torch.float16 for parameter in spoiled):
            message += ": they are fp16, in which Adam's eps and its second moments round to zero"
            needs = "keep the trained parameters in fp32, and use fp16 only for autocast"
            self._proof.fail("fp16-adam", message, needs=needs)
        else:
            self._proof.fail("step-failed", message)

    def _judge_move(self, optimizer: Any, samples: list[Sample], rate: float) -> bool:
        """Check how far the weights moved against the learning rate, and return whether that decides the proof."""
        proof, moved = self._proof, max(sample.largest_move() for sample in samples)
        if moved == 0 and rate == 0:
            self._idle += 1
            if self._idle < _IDLE_STEPS:
                return False
            self._record_zero_rate()
            return True
        limit = _adam_limit(optimizer)
        sizes = [torch.stack(sample.before.abs().nan_to_num(posinf=0).aminmax()) for sample in samples]
        is_above_rounding = any(rate > 10 * torch.finfo(size.dtype).eps * float(size.min()) for size in sizes)
        # Rounding may add a unit in the last place, and weight decay its share of the weight.
        decay = rate * max(float(group.get("weight_decay", 0)) for group in optimizer.param_groups) if limit else 0
        slack = max((torch.finfo(size.dtype).eps + decay) * float(size.max()) for size in sizes)
        if limit and (moved > limit * rate + slack or (moved == 0 and is_above_rounding)):
            proof.fail("step-failed", f"a step at rate {rate:.3g} moved the weights by {moved:.3g}")
        elif moved == 0:
            proof.proved.append(self._report_step(""))
            proof.guess("the step", "that the weights move: this step left them as they were")
        else:
            amount = f"{moved / rate:.2g} x the rate" if limit and rate else f"{moved:.2g}"
            proof.proved.append(self._report_step(f", was not skipped, and moved the weights by up to {amount}"))
        return True

    def _report_step(self, move: str) -> str:
        """Return the sentence that reports the step. Also add a warning to the proof if any batch overflowed."""
        if self._bad_batches:
            message = f"{count(self._bad_batches, 'step')} of those tried overflowed, and would be skipped"
            self._proof.findings.append(Finding(OVERFLOW, Severity.WARNING, message, found=self._watch.culprit()))
        asides = []
        if self._skipped:
            asides.append(f"{self._skipped} skipped while the scaler backed off")
        if self._idle and move:
            asides.append(f"{self._idle} at a rate of 0")
        loss = "" if self._loss is None else f"loss {self._loss:.4g} and "
        after = f" (after {' and '.join(asides)})" if asides else ""
        return f"a step gave {loss}finite gradients{move}{after}"


def _judge_gradients(parameters: list[torch.Tensor]) -> tuple[bool, bool]:
    """Return whether all gradients are finite, and whether all are zero."""
    raw_gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    gradients = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in raw_gradients]
    return all(map(tensors.is_finite, gradients)), not any(gradient.any() for gradient in gradients)


def _adam_limit(optimizer: Any) -> float | None:
    """Return the most that healthy Adam can move a weight, in learning rates. Other optimizers have no such limit."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return None
    limits = [float(_LARGEST_MOVE)]
    for group in optimizer.param_groups:
        beta1, beta2 = map(float, group["betas"])
        if beta1**2 >= beta2:
            return math.inf
        # By the Cauchy-Schwarz inequality, the first moment is at most this many times the root of the second.
        limits.append(1.25 * (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2)))
    return max(limits)


def _rate(optimizer: Any) -> float:
    """Return the highest rate of the groups that have a gradient. Prodigy's `lr` multiplies its own estimate, `d`."""
    groups = [group for group in optimizer.param_groups if any(p.grad is not None for p in group["params"])]
    rates = (float(group.get("lr") or 0) * float(group["d"] if "d0" in group else 1) for group in groups)
    return max(rates, default=0.0)
