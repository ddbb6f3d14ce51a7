"""Rename the keys of a checkpoint's weights.

An optimizer whose state is out of order is reordered too, since the old keys are the evidence of its order.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ckptfix.commands.apply_fixes import Change, Selection, change
from ckptfix.commands.paths import locate
from ckptfix.core.checkpoint import Weight
from ckptfix.core.edits import ArrangeOptimizer
from ckptfix.core.errors import CkptfixError
from ckptfix.core.findings import Finding
from ckptfix.core.target import Resume, Target
from ckptfix.formats import values
from ckptfix.formats.detect import state_dict
from ckptfix.models.lora import keys, leaks
from ckptfix.rules.files import file_damaged
from ckptfix.rules.keys import keys_renamed
from ckptfix.rules.optimizer import moments_misplaced, state_fixes


def rename_keys(
    path: Path,
    target: Target,
    *,
    to: str | None = None,
    maps: Sequence[str] = (),
    dry_run: bool = False,
    output: Path | None = None,
) -> Change:
    """Rename keys to the spelling `to`, then apply the OLD=NEW replacements in `maps`.

    With neither, only what has leaked into the keys, such as a wrapper's prefix, is taken out.
    """
    place, replacements = locate(path), dict(map(_parse_map, maps))

    def select(resume: Resume, findings: tuple[Finding, ...]) -> Selection:
        checkpoint = resume.checkpoint
        if checkpoint.sharding:
            raise CkptfixError(f"the keys of {checkpoint.path} are in shards; run `ckptfix consolidate` first")
        if damage := tuple(finding for finding in findings if finding.is_error and finding.code == file_damaged.CODE):
            return Selection(blockers=damage)
        state_dict_files = {file for file in checkpoint.files if state_dict(checkpoint.files[file].content)}
        given_files = {place.file} & {weight.file for weight in checkpoint.weights}
        weights = [weight for weight in checkpoint.weights if weight.file in (given_files or state_dict_files)]
        is_full_model = checkpoint.adapter is None and not all("lora" in weight.key for weight in checkpoint.weights)
        averages = {weight.file for weight in weights if weight.key == "n_averaged" and not (maps or to)}
        spelled = {
            weight: weight.key if maps and not to else _respelled(resume, weight, to, is_full_model)
            for weight in weights
        }
        spelled |= {weight: leaks.in_average(weight.key) for weight in weights if weight.file in averages}
        new_keys = _apply_maps(
            {weight: key or leaks.stripped(weight.key) for weight, key in spelled.items()}, replacements
        )
        unmapped = [
            weight
            for weight in weights
            if (spelled[weight] is None if to else bool(maps) and new_keys[weight] == weight.key)
        ]
        notes = (
            [keys_renamed.unmapped(unmapped, f"with no {to} spelling" if to else "matched by no --map")]
            if unmapped
            else []
        )
        renamed = {weight: key for weight, key in new_keys.items() if key != weight.key}
        fixes = (keys_renamed.renaming(renamed), *_reorderings(resume, findings)) if renamed else ()
        return Selection(
            fixes,
            tuple(_collisions(resume, new_keys)),
            tuple(notes),
            tuple(weight.key for weight in unmapped),
            frozenset({moments_misplaced.CODE} if not maps else ()),
        )

    return change(place, target, select, dry_run=dry_run, output=output)


def _parse_map(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not (equals and old):
        raise CkptfixError(f"--map {text} is not OLD=NEW. To add a prefix, give ^=PREFIX")
    return old, new


def _respelled(resume: Resume, weight: Weight, to: str | None, is_full_model: bool) -> str | None:
    """Return the weight's key in the spelling `to`, or None if it should have that spelling and can't."""
    name, wanted = weight.name, resume.loader.weights.get(weight.name) if weight.name else None
    if (
        to
        and name
        and wanted
        and name.part in keys.PARTS
        and wanted.key.startswith(("base_model.", f"{name.component}."))
    ):
        if to == "peft" and wanted.key.startswith("base_model."):  # PEFT's own file has no components.
            return wanted.key
        return keys.SPELLINGS[to](name, text_model=keys.TEXT_MODEL in wanted.key)
    if wanted and not to and is_full_model and weight.file in resume.checkpoint.addresses:
        return wanted.key
    # Inside a whole model an adapter's name belongs in the key, and a frozen weight has no other spelling.
    return (
        None
        if to and (not is_full_model or "lora" in weight.key)
        else leaks.stripped(weight.key, adapter_name=not is_full_model)
    )


def _apply_maps(spelled: Mapping[Weight, str], replacements: Mapping[str, str]) -> dict[Weight, str]:
    """Return the keys with the `--map` replacements applied. `^` at the start of OLD ties it to the key's start.

    All replacements are made in one pass, so that none acts on what another wrote.
    """
    if not replacements:
        return dict(spelled)
    old_texts = sorted(replacements, key=len, reverse=True)
    patterns = [f"^{re.escape(old[1:])}" if old[0] == "^" else re.escape(old) for old in old_texts]
    for old, pattern in zip(old_texts, patterns, strict=True):
        if not any(re.search(pattern, key) for key in spelled.values()):
            raise CkptfixError(
                f"--map {old}={replacements[old]} matches no key, such as {next(iter(spelled.values()), 'any')}"
            )
    any_pattern = re.compile("|".join(f"({pattern})" for pattern in patterns))
    return {
        weight: any_pattern.sub(lambda match: replacements[old_texts[(match.lastindex or 1) - 1]], key)
        for weight, key in spelled.items()
    }


def _collisions(resume: Resume, new_keys: Mapping[Weight, str]) -> Iterator[Finding]:
    """Yield a finding if different tensors would get the same key.

    Two spellings of one parameter may become one key, if their values are identical.
    """
    checkpoint = resume.checkpoint
    index_of_shard = {shard: file for file, index in checkpoint.indexes.items() for shard in index.shards}
    old_keys = {(weight.file, weight.key) for weight in new_keys}
    weight_by_key = {
        (index_of_shard.get(file, file), key): Weight(file, key, tensor, None)
        for file in {shard for weight in new_keys for shard in (weight.file, *index_of_shard)}
        for key, tensor in (state_dict(checkpoint.files[file].content) or {}).items()
        if (file, key) not in old_keys
    }
    clashes = []
    for weight, key in new_keys.items():
        other = weight_by_key.setdefault((index_of_shard.get(weight.file, weight.file), key), weight)
        is_same = other is weight or (
            weight.name and other.name == weight.name and values.identical(other.tensor, weight.tensor)
        )
        if not is_same:
            clashes.append((other, weight, key))
    if clashes:
        yield keys_renamed.collision(*clashes[0], len(clashes))


def _reorderings(resume: Resume, findings: Sequence[Finding]) -> Iterator[Finding]:
    """Yield the findings of misplaced moments, each with a fix that only reorders within the saved groups.

    Changing the groups is left to `repair`.
    """
    for saved, wanted in state_fixes.named_optimizers(resume):
        position = {name: index for index, name in enumerate(name for group in wanted.groups for name in group)}
        groups = tuple(tuple(sorted(group.names, key=lambda name: position.get(name, -1))) for group in saved.groups)
        for finding in findings:
            if finding.code == moments_misplaced.CODE and finding.file == wanted.file and finding.fix:
                yield replace(finding, fix=replace(finding.fix, edits=(ArrangeOptimizer(wanted.file, groups),)))
