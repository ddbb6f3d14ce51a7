"""Judge attempts at a training step, until one decides. It is the same whoever makes them."""

from collections.abc import Callable
from typing import Any

import torch

from ckptfix.findings import Finding, Severity
from ckptfix.live.overflow import Watch
from ckptfix.proof import OVERFLOW, Proof
from ckptfix.target import Precision
from ckptfix.wording import count

_BACKOFFS = 25  # A healthy scaler may skip a few steps, each of which halves its scale.
_BAD_BATCHES = 3  # One batch that overflows is only skipped.
_IDLE_STEPS = 3  # A schedule may be at a rate of 0.
_WILDEST_MOVE = 10  # In learning rates. Healthy Adam moves a weight by about one.


class Steps:
    def __init__(self, proof: Proof, watch: Watch, *, is_scaled: bool) -> None:
        self._proof, self._watch, self._is_scaled = proof, watch, is_scaled
        self._loss: float | None = None
        self._bad_batches = self._skipped = self._idle = 0

    def saw_loss(self, loss: torch.Tensor) -> bool:
        """True once the proof is decided."""
        self._loss = float(loss.detach().float().mean())
        if bool(loss.isfinite().all()):
            return False
        self._bad_batches += 1
        if self._is_scaled and self._bad_batches < _BAD_BATCHES:
            return False
        self._overflow()
        return True

    def ran_out(self) -> None:
        """There will be no more attempts."""
        if self._bad_batches:
            self._overflow()
        elif self._idle:
            self._stay_idle()
        else:
            self._proof.obstacle = "the script ended before a step that counts; give it more steps"

    def _overflow(self) -> None:
        is_fp16 = self._proof.step_precision is Precision.FP16
        message = "the loss is not finite, so every step would be skipped or ruin the weights"
        self._proof.fail(OVERFLOW if is_fp16 else "step-failed", message, self._watch.culprit)

    def _stay_idle(self) -> None:
        self._proof.proved.append(self._told(""))
        self._proof.not_proved.append("that the weights move: the schedule's rate stays at 0")

    def take(self, optimizer: Any, step: Callable[[], object]) -> bool:
        """Call `step`, which is to step this optimizer. True once the proof is decided."""
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        gradients = [p.grad.coalesce().values() if p.grad.is_sparse else p.grad for p in parameters]
        is_finite, is_zero = all(g.isfinite().all() for g in gradients), not any(g.any() for g in gradients)
        before, rate = [parameter.detach().to("cpu", copy=True) for parameter in parameters], _rate(optimizer)
        step()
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
            self._proof.fail("step-failed", "every gradient is zero")
        else:
            return self._judge_move(optimizer, parameters, before, max(rate, _rate(optimizer)))
        return True

    def _judge_move(self, optimizer: Any, now: list[torch.Tensor], before: list[torch.Tensor], rate: float) -> bool:
        proof = self._proof
        if spoiled := [parameter for parameter in now if not parameter.isfinite().all()]:
            message = f"finite gradients turned {count(len(spoiled), 'weight')} to NaN or infinity"
            if any(parameter.dtype == torch.float16 for parameter in spoiled):
                message += ": they are fp16, in which Adam's eps and its second moments round to zero"
                proof.fail(
                    "fp16-adam", message, needs="keep the trained parameters in fp32, and use fp16 only for autocast"
                )
            else:
                proof.fail("step-failed", message)
            return True
        moves = [(new.detach().cpu().float() - old.float()).abs() for new, old in zip(now, before, strict=True)]
        moved = max(float(move.max()) for move in moves if move.numel())
        if moved == 0 and rate == 0:
            self._idle += 1
            if self._idle < _IDLE_STEPS:
                return False
            self._stay_idle()
            return True
        # Rounding may add a unit in the last place. SGD and Adafactor don't move by about their rate at all.
        slack = max(torch.finfo(old.dtype).eps * float(old.abs().max()) for old in before if old.numel())
        is_bounded = "betas" in optimizer.param_groups[0]
        if moved == 0 or (is_bounded and moved > _WILDEST_MOVE * rate + slack):
            proof.fail("step-failed", f"a step at rate {rate:.3g} moved the weights by {moved:.3g}")
        else:
            amount = f"{moved / rate:.2g} x the rate" if is_bounded and rate else f"{moved:.2g}"
            proof.proved.append(self._told(f", was not skipped, and moved the weights by up to {amount}"))
        return True

    def _told(self, move: str) -> str:
        if self._bad_batches:
            message = f"{count(self._bad_batches, 'step')} of those tried overflowed, and would be skipped"
            self._proof.findings.append(Finding(OVERFLOW, Severity.WARNING, message, found=self._watch.culprit))
        asides = [f"{self._skipped} skipped while the scaler backed off"] * bool(self._skipped)
        asides += [f"{self._idle} at a rate of 0"] * bool(self._idle and move)
        loss = "" if self._loss is None else f"loss {self._loss:.4g} and "
        return f"a step gave {loss}finite gradients{move}" + f" (after {' and '.join(asides)})" * bool(asides)


def _rate(optimizer: Any) -> float:
    """Prodigy's `lr` multiplies its own estimate, `d`."""
    return max(float(group["lr"] or 0) * float(group.get("d", 1)) for group in optimizer.param_groups)
