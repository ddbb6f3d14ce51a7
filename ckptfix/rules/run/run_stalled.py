"""The trained weights are the same, to the bit, in two checkpoints in a row: the run had stopped learning.

Either fp16 overflowed and every step was skipped, or the optimizer held other parameters than the model, as after some
scripts' resume, or the rate had reached 0. `verify` with your training command tells which.
"""

from ckptfix.core.findings import Finding, Severity

CODE = "run-stalled"


def between(first: str, last: str) -> Finding:
    """Return the warning that the weights did not change between two checkpoints, given by their names."""
    return Finding(CODE, Severity.WARNING, f"the weights did not change from {first} to {last}", last)
