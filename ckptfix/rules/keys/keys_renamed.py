"""What `rename-keys` was asked for. It is no defect, and `repair` never does it.

Keys that the new spelling has no name for are listed and left as they are. If two parameters would get the same key,
nothing is changed.
"""

from collections.abc import Mapping, Sequence

from ckptfix.core.checkpoint import Weight
from ckptfix.core.edits import PlaceWeights
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.target import WantedWeight
from ckptfix.core.wording import count, listed

CODE = "keys-renamed"


def renaming(keys: Mapping[Weight, str]) -> Finding:
    """Return the note whose fix gives each of these weights its new key."""
    weight, key = next(iter(keys.items()))
    edit = PlaceWeights({weight: WantedWeight(weight.file, key) for weight, key in keys.items()})
    fix = Fix(Safety.EXACT, f"rename it to {key}, and so on", (edit,))
    return Finding(CODE, Severity.INFO, f"{count(len(keys), 'key')}, such as {weight.key}", weight.file, fix)


def collision(first: Weight, second: Weight, key: str, number: int) -> Finding:
    """Return the error for `number` keys that would collide, with two weights that would both get `key`."""
    message = f"{count(number, 'key')} would collide with others, whose tensors would be lost"
    needs = "give each a key of its own, or remove the one that you don't want from the file"
    return Finding(CODE, Severity.ERROR, message, first.file, None, f"{first.key} and {second.key}", key, needs)


def unmapped(weights: Sequence[Weight], why: str) -> Finding:
    """Return the warning for weights that keep their keys, for the reason `why`."""
    message = f"{count(len(weights), 'key')} left as before, {why}: {listed(weight.key for weight in weights)}"
    return Finding(CODE, Severity.WARNING, message, weights[0].file)
