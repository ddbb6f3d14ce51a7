"""Respell keys. An optimizer that is out of order is put right too, since the old keys are the evidence of that."""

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
    """With neither `to` nor `maps`, only what has leaked into the keys is taken out."""
    place, replacements = locate(path), dict(map(_parse_map, maps))

    def select(resume: Resume, findings: tuple[Finding, ...]) -> Selection:
        checkpoint = resume.checkpoint
        if checkpoint.sharding:
            raise CkptfixError(f"the keys of {checkpoint.path} are in shards; run `ckptfix consolidate` first")
        if damage := tuple(finding for finding in findings if finding.is_error and finding.code == file_damaged.CODE):
            return Selection(blockers=damage)
        named = {file for file in checkpoint.files if state_dict(checkpoint.files[file].content)}
        typed = {place.file} & {weight.file for weight in checkpoint.weights}
        weights = [weight for weight in checkpoint.weights if weight.file in (typed or named)]
        is_whole = checkpoint.adapter is None and not all("lora" in weight.key for weight in checkpoint.weights)
        spelled = {w: w.key if maps and not to else _respelled(resume, w, to, is_whole) for w in weights}
        new = _mapped({weight: key or leaks.stripped(weight.key) for weight, key in spelled.items()}, replacements)
        unmapped = [w for w in weights if (spelled[w] is None if to else bool(maps) and new[w] == w.key)]
        notes = (
            [keys_renamed.unmapped(unmapped, f"with no {to} spelling" if to else "matched by no --map")]
            if unmapped
            else []
        )
        renamed = {weight: key for weight, key in new.items() if key != weight.key}
        fixes = (keys_renamed.renaming(renamed), *_reorderings(resume, findings)) if renamed else ()
        return Selection(
            fixes,
            tuple(_collisions(resume, new)),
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


def _respelled(resume: Resume, weight: Weight, to: str | None, is_whole: bool) -> str | None:
    """None for a key that should have this spelling and can't."""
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
    # Inside a whole model an adapter's name belongs in the key, and a frozen weight has no other spelling.
    return (
        None if to and (not is_whole or "lora" in weight.key) else leaks.stripped(weight.key, adapter_name=not is_whole)
    )


def _mapped(spelled: Mapping[Weight, str], replacements: Mapping[str, str]) -> dict[Weight, str]:
    """All at once, so that no map acts on what another wrote. `^` at the start of OLD ties it to the key's start."""
    if not replacements:
        return dict(spelled)
    olds = sorted(replacements, key=len, reverse=True)
    patterns = [f"^{re.escape(old[1:])}" if old[0] == "^" else re.escape(old) for old in olds]
    for old, pattern in zip(olds, patterns, strict=True):
        if not any(re.search(pattern, key) for key in spelled.values()):
            raise CkptfixError(
                f"--map {old}={replacements[old]} matches no key, such as {next(iter(spelled.values()), 'any')}"
            )
    every = re.compile("|".join(f"({pattern})" for pattern in patterns))
    return {
        w: every.sub(lambda match: replacements[olds[(match.lastindex or 1) - 1]], key) for w, key in spelled.items()
    }


def _collisions(resume: Resume, new: Mapping[Weight, str]) -> Iterator[Finding]:
    """Two spellings of one parameter may become one, if their numbers are the same."""
    checkpoint = resume.checkpoint
    model_of = {shard: file for file, index in checkpoint.indexes.items() for shard in index.shards}
    claimed = {(weight.file, weight.key) for weight in new}
    holders = {
        (model_of.get(file, file), key): Weight(file, key, tensor, None)
        for file in {shard for weight in new for shard in (weight.file, *model_of)}
        for key, tensor in (state_dict(checkpoint.files[file].content) or {}).items()
        if (file, key) not in claimed
    }
    clashes = []
    for weight, key in new.items():
        other = holders.setdefault((model_of.get(weight.file, weight.file), key), weight)
        is_same = other is weight or (
            weight.name and other.name == weight.name and values.identical(other.tensor, weight.tensor)
        )
        if not is_same:
            clashes.append((other, weight, key))
    if clashes:
        yield keys_renamed.collision(*clashes[0], len(clashes))


def _reorderings(resume: Resume, findings: Sequence[Finding]) -> Iterator[Finding]:
    """Within the groups that it has: regrouping is `repair`'s job."""
    for saved, wanted in state_fixes.named_optimizers(resume):
        position = {name: index for index, name in enumerate(name for group in wanted.groups for name in group)}
        groups = tuple(tuple(sorted(group.names, key=lambda name: position.get(name, -1))) for group in saved.groups)
        for finding in findings:
            if finding.code == moments_misplaced.CODE and finding.file == wanted.file and finding.fix:
                yield replace(finding, fix=replace(finding.fix, edits=(ArrangeOptimizer(wanted.file, groups),)))
