"""Compare two checkpoints, LoRAs or files by parameter. Nothing is changed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from ckptfix.commands.diff import files, side, state, weights
from ckptfix.commands.diff.report import Difference
from ckptfix.commands.diff.side import Side
from ckptfix.commands.export.source import locked_for_reading
from ckptfix.commands.paths import locate
from ckptfix.core.errors import CkptfixError
from ckptfix.core.target import Target
from ckptfix.trainers.pipeline import INDEX


class Likeness(Enum):
    IDENTICAL = "identical"
    SAME_NUMBERS = "same-numbers"
    DIFFERENT = "different"


@dataclass(frozen=True)
class Diff:
    """The result of comparing two checkpoints, LoRAs or files."""

    paths: tuple[Path, Path]
    differences: tuple[Difference, ...]  # Differences in the numbers come first.
    compared: dict[str, int]  # How many of each kind of thing both sides have.
    assumptions: tuple[str, ...]

    @property
    def likeness(self) -> Likeness:
        if any(difference.finding.is_error for difference in self.differences):
            return Likeness.DIFFERENT
        return Likeness.SAME_NUMBERS if self.differences else Likeness.IDENTICAL


def diff(first: Path, second: Path, target: Target, *, weights_only: bool = False) -> Diff:
    """Compare two paths, which the report calls A and B."""
    with locked_for_reading(first), locked_for_reading(second):
        side_a, side_b = _read(first, target), _read(second, target)
        is_file_and_folder = side_a.folder.is_lone != side_b.folder.is_lone
        if is_file_and_folder:
            side_a, side_b = side.without_component(side_a), side.without_component(side_b)
        without_weights = [operand for operand in (side_a, side_b) if not (operand.lora or operand.weights)]
        if without_weights and (weights_only or is_file_and_folder):
            raise CkptfixError(_no_weights_message(without_weights[0]))
        assumptions = list(_assumptions(side_a, side_b))
        if any(map(side.is_only_lora, (side_a, side_b))) and any(
            INDEX in operand.folder.files for operand in (side_a, side_b)
        ):
            side_a, side_b, weights_only = side.without_model(side_a), side.without_model(side_b), True
            assumptions.append("Only the pipeline's LoRA matters, since the other side has nothing else.")
        is_export = any(
            operand.lora and not operand.has_state and not operand.path.resolve().name.startswith("checkpoint")
            for operand in (side_a, side_b)
        )
        if not (weights_only or without_weights) and (
            is_file_and_folder or (is_export and side_a.has_state != side_b.has_state)
        ):
            weights_only = True
            assumptions.append("Only the weights matter, since one side has nothing else.")
        compared = {
            "layers": len(side_a.lora.layers.keys() & side_b.lora.layers.keys()) if side_a.lora and side_b.lora else 0,
            "weights": len(side_a.weights.keys() & side_b.weights.keys()),
            "optimizers": 0,
            "files": 0,
        }
        result = Diff((first, second), tuple(weights.compare(side_a, side_b)), compared, tuple(assumptions))
        result = result if weights_only else _with_state(result, side_a, side_b)
    return replace(
        result, differences=tuple(sorted(result.differences, key=lambda difference: not difference.finding.is_error))
    )


def _no_weights_message(operand: Side) -> str:
    message = f"only weights can be compared here, and ckptfix finds none that it can read in {operand.path}"
    causes = (f": {name} {damage}" for name in sorted(operand.rest) if (damage := operand.content(name)[1]))
    return message + next(causes, "")


def _with_state(result: Diff, side_a: Side, side_b: Side) -> Diff:
    """Return the result with the differences in training state and in the remaining files added."""
    found, assumptions, optimizers = list(result.differences), list(result.assumptions), 0
    if side_a.checkpoint and side_b.checkpoint:
        found += state.compare(side_a.checkpoint, side_b.checkpoint)
        assumptions += state.assumptions(side_a.checkpoint, side_b.checkpoint)
        optimizers = len(side_a.checkpoint.optimizers.keys() & side_b.checkpoint.optimizers.keys())
    else:
        side_a, side_b = side.with_state_as_files(side_a), side.with_state_as_files(side_b)
        if side_a.has_state and side_b.has_state:
            assumptions.append("Both optimizers have one order. ckptfix doesn't know it, so positions are compared.")
    found += files.compare(side_a, side_b)
    shared = len(side_a.rest) if side_a.folder.is_lone else len(side_a.rest & side_b.rest)
    compared = result.compared | {"optimizers": optimizers, "files": shared}
    return Diff(result.paths, tuple(found), compared, tuple(assumptions))


def _read(path: Path, target: Target) -> Side:
    """Read one side of the comparison. A file stands only for itself here, even inside a checkpoint."""
    return side.read(path, locate(path).files() if path.is_dir() else {path.name: path}, target)


def _assumptions(side_a: Side, side_b: Side) -> Iterator[str]:
    """Yield the assumptions that were made about only one side's LoRA. One made about both can't change the result."""
    by_side = [operand.lora.assumptions if operand.lora else () for operand in (side_a, side_b)]
    for label, texts, other_texts in (("A", *by_side), ("B", *reversed(by_side))):
        yield from (f"{label}: {text}" for text in texts if text not in other_texts)
