"""Prove from the written files that every layer of a LoRA does what it did."""

from collections.abc import Sequence

from ckptfix.models.lora import reading
from ckptfix.models.lora.base_models import BaseModel
from ckptfix.models.lora.layers import TOLERANCE, Lora, RefusalError, distance
from ckptfix.models.lora.reading import SavedFile
from ckptfix.models.lora.writing import Written


def prove(lora: Lora, written: Written, files: Sequence[SavedFile]) -> float:
    """Read the exported files back, and return the largest distance of a layer from its source.

    Raise RefusalError if that is above the tolerance, or if a key belongs to no layer.
    """
    result = reading.read(files, model=BaseModel(written.family, layers_per_block=written.layers_per_block))
    wanted = {site: layer for site, layer in lora.layers.items() if site not in written.left_out}
    gaps = {site: distance(wanted.get(site), result.layers.get(site)) for site in {**wanted, **result.layers}}
    site = max(gaps, key=gaps.__getitem__)
    if result.strays or gaps[site] > TOLERANCE:
        cause = next(
            (f"{key} {why}" for key, why in result.strays.items()), f"{'.'.join(site)} is off by {gaps[site]:.2g}"
        )
        raise RefusalError("proof-failed", f"the result doesn't act as the source does: {cause}")
    return gaps[site]
