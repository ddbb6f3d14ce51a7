"""The wording that tells the user which tensors hold NaN or infinity."""

from collections.abc import Sequence

from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import listed
from ckptfix.formats import values


def named(names: Sequence[object], first: Tensor) -> str:
    """Return the names as a list in words, with the bad rows of the first tensor if it is an embedding.

    In an embedding each row is a token, and textual inversion trains only the last ones.
    """
    head = str(names[0])
    if len(first.shape) == 2 and any(word in head for word in ("token_embedding", "embed_tokens", "embeddings", "wte")):
        rows = values.rows_not_finite(first)
        head += f" ({'row' if len(rows) == 1 else 'rows'} {listed(rows, 5)})"
    return listed([head, *names[1:]])
