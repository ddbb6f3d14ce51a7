"""Write a plain checkpoint from a sharded one, which is only read."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from ckptfix.commands.apply_fixes import Change, Selection, apply
from ckptfix.commands.inspect import inspect_place
from ckptfix.commands.paths import locate
from ckptfix.core.checkpoint import Certainty, Checkpoint, Weight
from ckptfix.core.edits import AddWeights, PutFile
from ckptfix.core.errors import CkptfixError
from ckptfix.core.findings import Finding
from ckptfix.core.sharding import Engine, Sharding
from ckptfix.core.target import Resume, Target
from ckptfix.core.wording import count
from ckptfix.formats import values
from ckptfix.rules.optimizer import optimizer_mismatch
from ckptfix.rules.weights import weights_missing
from ckptfix.store import copy, disk
from ckptfix.trainers.sharded import unsharded
from ckptfix.trainers.sharded.rules import (
    consolidated,
    latest_wrong,
    shard_faults,
    shards_damaged,
    shards_missing,
    shards_mixed,
)

_DATA_LOSS_CODES = {rule.CODE for rule in (shards_missing, shards_damaged, optimizer_mismatch, weights_missing)}


def consolidate(path: Path, target: Target, *, output: Path, lossy: bool = False, dry_run: bool = False) -> Change:
    """Write a plain checkpoint to `output` from FSDP or DeepSpeed shards.

    With `lossy`, sound weights are written even if optimizer state is lost.
    """
    place = locate(path)
    if output.resolve().is_relative_to(place.path.resolve()):
        raise CkptfixError(f"--output {output} is inside {place.path}, which is left as it is; name another folder")
    copy.check_destination(place.path, output)
    files = place.files()
    stamps, before = disk.stamps(files), inspect_place(place, target)
    if before.resume is None:
        return Change(before, Selection(blockers=before.findings))
    resume, checkpoint, sharding = before.resume, before.resume.checkpoint, before.resume.checkpoint.sharding
    if sharding is None:
        raise CkptfixError(f"{place.path} has no shards of FSDP or DeepSpeed, so there is nothing to consolidate")
    losses = [finding for finding in before.findings if finding.is_error and finding.code in _DATA_LOSS_CODES]
    if blockers := _blockers(resume, before.findings, losses, lossy):
        return Change(before, Selection(blockers=blockers))

    notes = [
        replace(finding, fix=None)
        for finding in before.findings
        if finding.code == latest_wrong.CODE and _is_tag_in_doubt(sharding)
    ]
    if sharding.engine is Engine.ZERO and not (dry_run or sharding.faults):
        checkpoint, note = _with_converter_weights(checkpoint, sharding)
        notes.append(note)
    optimizers = {
        file: optimizer
        for file, optimizer in checkpoint.optimizers.items()
        if optimizer.certainty is not Certainty.UNKNOWN
    }
    plain = unsharded.of(checkpoint, optimizers, target.libraries)
    state_count = sum(len(optimizer.state) for optimizer in optimizers.values())
    fix = consolidated.joining(
        f"{count(len(checkpoint.weights), 'weight')} and {count(state_count, 'optimizer state')}",
        [AddWeights(tuple(plain.weights)), *(PutFile(file, value) for file, value in plain.saved.items())],
        is_lossy=bool(losses),
    )
    selection = Selection((fix,), notes=(*map(consolidated.caveat, plain.caveats), *notes), forbidden=frozenset())
    # The fix starts from a folder that has neither weights nor optimizers.
    empty = replace(checkpoint, weights=(), optimizers={}, sharding=None)
    start = replace(before, resume=replace(resume, checkpoint=empty, loader=replace(resume.loader, gate=plain.gate)))
    kept = {name: files[before.aliases.get(source, source)] for name, source in plain.kept.items()}
    start = replace(start, aliases={})
    change = apply(start, kept, lambda *_: selection, dry_run=dry_run, output=output, in_place=(place, stamps))
    return replace(change, before=before)


def _is_tag_in_doubt(sharding: Sharding) -> bool:
    """Return whether another DeepSpeed tag than the one that was read may be the right one."""
    return bool(sharding.tags and (sharding.tags.newer or not sharding.tags.is_certain))


def _blockers(resume: Resume, findings: tuple[Finding, ...], losses: list[Finding], lossy: bool) -> tuple[Finding, ...]:
    """Return the findings that prevent consolidation. `lossy` accepts the `losses`, but never mixed shards."""
    if mixed := tuple(finding for finding in findings if finding.code == shards_mixed.CODE):
        return mixed
    if lossy and resume.checkpoint.weights:
        return ()
    lossy_advice = shard_faults.consolidating(resume, "--lossy")
    return tuple(
        replace(finding, needs=f"{finding.needs}; or: {lossy_advice}")
        if finding.code == optimizer_mismatch.CODE
        else finding
        for finding in losses
    )


def _with_converter_weights(checkpoint: Checkpoint, sharding: Sharding) -> tuple[Checkpoint, Finding]:
    """Return the checkpoint with weights from DeepSpeed's converter if it can run, and a note on what was done.

    The converter makes only weights. If ckptfix's own reading gives the same weights, that vouches for its reading of
    the optimizer state too.
    """
    fallback_note = "the partitions were joined by ckptfix alone"
    if sharding.imports:
        return checkpoint, consolidated.remark(
            f"{fallback_note}: DeepSpeed's converter would run what their pickles ask for"
        )
    if find_spec("deepspeed") is None:
        return checkpoint, consolidated.remark(
            f"{fallback_note}; with the extra ckptfix[deepspeed], DeepSpeed's converter does it"
        )
    from ckptfix.commands.consolidate import zero_converter

    converted: list[Weight] = []
    try:
        for file in dict.fromkeys(weight.file for weight in checkpoint.weights):
            converter_weights = zero_converter.weights(checkpoint.path, file.rpartition("/")[0])
            for weight in (weight for weight in checkpoint.weights if weight.file == file):
                tensor = converter_weights.get(weight.key)
                is_comparable = tensor and tensor.dtype == weight.tensor.dtype  # The converter widens buffers.
                if tensor and is_comparable and not values.identical(tensor, weight.tensor):
                    raise CkptfixError(
                        f"DeepSpeed's converter and ckptfix disagree on {weight.key}; use zero_to_fp32.py"
                    )
                converted.append(replace(weight, tensor=tensor) if tensor and is_comparable else weight)
    except zero_converter.ConverterError as error:
        return checkpoint, consolidated.caveat(f"{fallback_note}: DeepSpeed's converter {error}")
    message = "the weights are from DeepSpeed's converter, which unpickled the shards, and held "
    is_lazy = checkpoint.sharding is not None and checkpoint.sharding.zero_stage == 3
    message += "one weight at a time" if is_lazy else "the whole model in memory"
    return replace(checkpoint, weights=tuple(converted)), consolidated.remark(message)
