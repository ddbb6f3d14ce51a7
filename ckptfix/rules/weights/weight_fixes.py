"""Fixes of the weights that more than one defect calls for."""

from collections import Counter

from ckptfix.core.checkpoint import Checkpoint
from ckptfix.core.edits import AddWeights, DropWeights, Edit, PlaceWeights, PutJson, RemoveFile
from ckptfix.core.findings import Fix, Safety
from ckptfix.core.target import Resume
from ckptfix.formats.detect import state_dict
from ckptfix.formats.safetensors import Safetensors


def is_disguised(checkpoint: Checkpoint, file: str) -> bool:
    """Return whether a file is in safetensors format without that suffix, or has the suffix and another format."""
    return file.endswith(".safetensors") != isinstance(checkpoint.files[file].content, Safetensors)


def in_place_for_loader(resume: Resume, description: str, rewritten: str | None = None) -> Fix:
    """Return a fix that puts every weight in the file, and under the key, that the loader expects.

    The file name and the keys change together, since the old ones are the evidence of the optimizer's order. The file
    `rewritten` is written anew even if its weights stay where they are.
    """
    checkpoint, places = resume.checkpoint, dict(resume.placed())
    sizes = Counter(weight.file for weight in checkpoint.weights)
    stale = {weight.file for weight, place in places.items() if weight.file != place.file}
    stale |= {file for file in sizes if file == rewritten or is_disguised(checkpoint, file)}
    # A whole model's file that a LoRA was taken from still has the rest.
    obsolete = resume.loader.obsolete_keys
    removed = {
        file for file in stale if len(set(state_dict(checkpoint.files[file].content) or ()) - obsolete) <= sizes[file]
    }
    kept = {place.file for place in places.values()}
    removed |= {
        f
        for f, index in checkpoint.indexes.items()
        if f in checkpoint.listing and kept.isdisjoint(index.shards) and removed.issuperset(index.shards)
    }
    return Fix(Safety.EXACT, description, (PlaceWeights(places, obsolete), *map(RemoveFile, sorted(removed))))


def new_ema(resume: Resume, safety: Safety) -> Fix | None:
    """Return a fix that starts the EMA again from the weights.

    Return None if the script loads no EMA from a folder, or nothing supplies its config.
    """
    checkpoint, wanted = resume.checkpoint, resume.loader.average
    if wanted is None or wanted.fresh_settings is None:
        return None
    old = frozenset(w for w in checkpoint.weights if w.name and w.name.component == wanted.component)
    stale = [
        name for name in checkpoint.files if name.startswith(f"{wanted.component}/") and name in checkpoint.listing
    ]
    edits: tuple[Edit, ...] = (
        DropWeights(old),
        AddWeights(wanted.fresh_weights),
        PutJson(wanted.file, wanted.fresh_settings),
        *map(RemoveFile, stale),
    )
    return Fix(safety, "start the EMA again from the weights, at its step 0", edits)
