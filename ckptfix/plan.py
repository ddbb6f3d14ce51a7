"""Fixes compose into one set of changes, in which each file is written once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ckptfix.checkpoint import Checkpoint, Name, Optimizer, Weight
from ckptfix.findings import ArrangeOptimizer, DropKeys, Edit, Finding, MoveWeights, PutFile, RemoveFile, RenameKeys
from ckptfix.formats import safetensors, torchzip
from ckptfix.formats.safetensors import Safetensors
from ckptfix.identity import moments
from ckptfix.store.changes import Changes, NewFile
from ckptfix.target import Resume

_OVERHEAD = 1 << 16  # Per file, and a little more per tensor, for the estimate of size.
_PER_TENSOR = 512


def changes_for(resume: Resume, findings: Sequence[Finding]) -> Changes:
    checkpoint = resume.checkpoint
    edits = [edit for finding in findings if finding.fix for edit in finding.fix.edits]
    writes = _weight_files(checkpoint, edits)
    for edit in edits:
        if isinstance(edit, ArrangeOptimizer):
            optimizer = checkpoint.optimizers[edit.file]
            size = sum(t.nbytes + _PER_TENSOR for state in optimizer.state.values() for t in moments.tensors(state))
            writes[edit.file] = _torch_file(checkpoint, edit.file, _arranged(optimizer, edit.groups), size)
    writes |= {
        edit.file: _torch_file(checkpoint, edit.file, edit.value, 0) for edit in edits if isinstance(edit, PutFile)
    }
    removals = frozenset(edit.file for edit in edits if isinstance(edit, RemoveFile)) - writes.keys()
    return Changes(writes, removals, resume.loader.gate, tuple(dict.fromkeys(finding.code for finding in findings)))


def _weight_files(checkpoint: Checkpoint, edits: Sequence[Edit]) -> dict[str, NewFile]:
    weights = {weight: weight for weight in checkpoint.weights}  # As saved, and as it will be.
    for edit in edits:
        match edit:
            case RenameKeys(keys):
                weights = {old: replace(w, key=keys.get(w.name, w.key)) if w.name else w for old, w in weights.items()}
            case DropKeys(keys):
                weights = {old: w for old, w in weights.items() if old.key not in keys}
            case MoveWeights(source, destination):
                weights = {old: replace(w, file=destination) if old.file == source else w for old, w in weights.items()}
    if not any(isinstance(edit, RenameKeys | DropKeys | MoveWeights) for edit in edits):
        return {}
    files: dict[str, dict[Weight, Weight]] = {}
    for old, new in weights.items():
        files.setdefault(new.file, {})[old] = new
    return {file: _weight_file(checkpoint, file, held) for file, held in files.items()}


def _weight_file(checkpoint: Checkpoint, file: str, weights: Mapping[Weight, Weight]) -> NewFile:
    # Keys collapse here only where they name one parameter, and `keys-conflict` refuses those that differ.
    tensors = {weight.key: weight.tensor for weight in weights.values()}
    size = _OVERHEAD + sum(tensor.nbytes + _PER_TENSOR for tensor in tensors.values())
    source = next(iter(weights)).file
    if not file.endswith(".safetensors"):
        return NewFile(partial(torchzip.write, value=tensors), size, source)
    content = checkpoint.files[source].content
    metadata = content.metadata if isinstance(content, Safetensors) else {"format": "pt"}
    return NewFile(partial(safetensors.write, content=Safetensors(tensors, metadata)), size, source)


def _arranged(optimizer: Optimizer, groups: tuple[tuple[Name, ...], ...]) -> dict[str, Any]:
    settings = {name: group.settings for group in optimizer.groups for name in group.names}
    slots = {name: slot for slot, name in enumerate(name for names in groups for name in names)}
    return {
        **optimizer.extra,
        "state": {slot: optimizer.state[name] for name, slot in slots.items() if name in optimizer.state},
        "param_groups": [
            {**(settings[names[0]] if names else optimizer.groups[0].settings), "params": [slots[n] for n in names]}
            for names in groups
        ],
    }


def _torch_file(checkpoint: Checkpoint, file: str, value: Any, size: int) -> NewFile:
    like = file if file in checkpoint.listing else min(checkpoint.files)
    return NewFile(partial(torchzip.write, value=value), _OVERHEAD + size, like)
