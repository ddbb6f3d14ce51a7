"""The index of a sharded model is missing, or doesn't say which shard holds each key.

The shards' own headers say that, so nothing is lost.
"""

from collections.abc import Iterator
from pathlib import PurePosixPath

from ckptfix.core.checkpoint import Checkpoint, Index
from ckptfix.core.findings import Finding, Safety, Severity
from ckptfix.core.target import Resume
from ckptfix.core.wording import count, listed
from ckptfix.formats.detect import entries
from ckptfix.rules.files import replacements

CODE = "index-outdated"


def check(resume: Resume) -> Iterator[Finding]:
    for file, index in resume.checkpoint.indexes.items():
        actual = {w.key: PurePosixPath(w.file).name for w, place in resume.placed() if place.file in index.shards}
        if not actual:
            continue
        stated = index.saved.get("weight_map", actual)
        if file not in resume.checkpoint.listing:
            yield Finding(
                CODE, Severity.ERROR, f"there is no {file}", file, replacements.new_index(file, Safety.REBUILT)
            )
        elif len(stated) > len(actual) and (absent := stated.keys() - _saved_keys(resume.checkpoint, index)):
            message = f"{file} lists {count(len(absent), 'tensor')} that no shard holds"
            needs = "put back the shards that hold them; or, if they were removed on purpose, delete the index"
            yield Finding(CODE, Severity.ERROR, message, file, wanted=listed(sorted(absent), 1), needs=needs)
        elif wrong := [key for key, shard in actual.items() if stated.get(key) != shard]:
            message = f"{file} doesn't say where to find {count(len(wrong), 'tensor')}"
            yield Finding(CODE, Severity.ERROR, message, file, replacements.new_index(file, Safety.EXACT))


def _saved_keys(checkpoint: Checkpoint, index: Index) -> set[str]:
    shards = (checkpoint.files[file] for file in index.shards if file in checkpoint.files)
    return {key for shard in shards for key in entries(shard.content) or ()}
