"""Compare two checkpoints, LoRAs or files by parameter. Nothing is changed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from ckptfix.commands.diff import files, side, state, weights
from ckptfix.commands.diff.report import Difference
from ckptfix.commands.diff.side import Side
from ckptfix.commands.export.source import settled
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
    paths: tuple[Path, Path]
    differences: tuple[Difference, ...]  # Those in the numbers first.
    compared: dict[str, int]  # How many of each kind of thing both sides have.
    assumptions: tuple[str, ...]

    @property
    def likeness(self) -> Likeness:
        if any(difference.finding.is_error for difference in self.differences):
            return Likeness.DIFFERENT
        return Likeness.SAME_NUMBERS if self.differences else Likeness.IDENTICAL


def diff(first: Path, second: Path, target: Target, *, weights_only: bool = False) -> Diff:
    with settled(first), settled(second):
        one, other = _read(first, target), _read(second, target)
        is_mixed = one.folder.is_lone != other.folder.is_lone
        if is_mixed:
            one, other = side.without_component(one), side.without_component(other)
        empty = [own for own in (one, other) if not (own.lora or own.weights)]
        if empty and (weights_only or is_mixed):
            raise CkptfixError(_lack_of_weights(empty[0]))
        assumptions = list(_assumptions(one, other))
        if any(map(side.is_only_lora, (one, other))) and any(INDEX in own.folder.files for own in (one, other)):
            one, other, weights_only = side.without_model(one), side.without_model(other), True
            assumptions.append("Only the pipeline's LoRA matters, since the other side has nothing else.")
        is_export = any(
            own.lora and not own.has_state and not own.path.resolve().name.startswith("checkpoint")
            for own in (one, other)
        )
        if not (weights_only or empty) and (is_mixed or (is_export and one.has_state != other.has_state)):
            weights_only = True
            assumptions.append("Only the weights matter, since one side has nothing else.")
        compared = {
            "layers": len(one.lora.layers.keys() & other.lora.layers.keys()) if one.lora and other.lora else 0,
            "weights": len(one.weights.keys() & other.weights.keys()),
            "optimizers": 0,
            "files": 0,
        }
        result = Diff((first, second), tuple(weights.compare(one, other)), compared, tuple(assumptions))
        result = result if weights_only else _with_state(result, one, other)
    return replace(result, differences=tuple(sorted(result.differences, key=lambda own: not own.finding.is_error)))


def _lack_of_weights(own: Side) -> str:
    message = f"only weights can be compared here, and ckptfix finds none that it can read in {own.path}"
    causes = (f": {name} {damage}" for name in sorted(own.rest) if (damage := own.content(name)[1]))
    return message + next(causes, "")


def _with_state(result: Diff, one: Side, other: Side) -> Diff:
    found, assumptions, optimizers = list(result.differences), list(result.assumptions), 0
    if one.checkpoint and other.checkpoint:
        found += state.compare(one.checkpoint, other.checkpoint)
        assumptions += state.assumptions(one.checkpoint, other.checkpoint)
        optimizers = len(one.checkpoint.optimizers.keys() & other.checkpoint.optimizers.keys())
    else:
        one, other = side.with_state_as_files(one), side.with_state_as_files(other)
        if one.has_state and other.has_state:
            assumptions.append("Both optimizers have one order. ckptfix doesn't know it, so positions are compared.")
    found += files.compare(one, other)
    shared = len(one.rest) if one.folder.is_lone else len(one.rest & other.rest)
    compared = result.compared | {"optimizers": optimizers, "files": shared}
    return Diff(result.paths, tuple(found), compared, tuple(assumptions))


def _read(path: Path, target: Target) -> Side:
    """A file stands for itself here, even inside a checkpoint."""
    return side.read(path, locate(path).files() if path.is_dir() else {path.name: path}, target)


def _assumptions(one: Side, other: Side) -> Iterator[str]:
    """One that is made of both sides alike can't change the result."""
    made = [own.lora.assumptions if own.lora else () for own in (one, other)]
    for label, own, theirs in (("A", *made), ("B", *reversed(made))):
        yield from (f"{label}: {text}" for text in own if text not in theirs)
