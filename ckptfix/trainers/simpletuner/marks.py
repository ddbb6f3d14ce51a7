"""Tell SimpleTuner's folders by the files that only it writes, and read its list of a checkpoint's files."""

from collections.abc import Mapping
from pathlib import Path

from ckptfix.formats import jsonfile
from ckptfix.saves import run_names
from ckptfix.saves.run_names import Listing

STATE, MANIFEST, GUARD = "training_state.json", "checkpoint_manifest.json", ".guard"
_ONLY_ITS = ("simpletuner_config.json", "ramtorch_prefetch_orders.json")
_NEAREST = 3


def is_its_save(path: Path, files: Mapping[str, Path]) -> bool:
    """Return whether SimpleTuner wrote this folder. Other scripts have a `training_state.json` too.

    A save that was cut short may have none of the marks, and is then known by the saves beside it.
    """
    if _has_marks(files):
        return True
    others = (file.parent for file in path.absolute().parent.glob(f"checkpoint-*/{STATE}"))
    nearest = sorted(other for other in others if other.name != path.absolute().name)[-_NEAREST:]
    return run_names.number(path.absolute()) is not None and any(_has_marks(_files_of(other)) for other in nearest)


def _has_marks(files: Mapping[str, Path]) -> bool:
    has_manifest = MANIFEST in files and (GUARD in files or STATE in listed_files(files))
    return (
        has_manifest
        or any(name in files for name in _ONLY_ITS)
        or "exhausted_backends" in jsonfile.read_or_empty(files.get(STATE))
    )


def _files_of(folder: Path) -> dict[str, Path]:
    return {name: folder / name for name in (STATE, MANIFEST, GUARD, *_ONLY_ITS) if (folder / name).is_file()}


def listed_files(files: Mapping[str, Path]) -> list[str]:
    """Return the files that the checkpoint had when its save ended, or none if it has no manifest."""
    names = jsonfile.read_or_empty(files.get(MANIFEST)).get("files")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def saves(run: Path) -> Listing | None:
    """List a run's saves as its `latest` does. That leaves out `-tmp`, and a rolling save ties with the regular one."""
    numbered = run_names.numbered(run)
    if not any(_has_marks(_files_of(folder)) for folder in numbered[-_NEAREST:]):
        return None
    entries = [entry for entry in run.iterdir() if not entry.name.endswith("tmp")]
    picks, unparsable = run_names.as_diffusers_lists(entries)
    if {pick.name.removesuffix("-rolling") for pick in picks} == {min((pick.name for pick in picks), default="")}:
        picks = picks[:1]
    checkpoints = tuple(folder for folder in numbered if folder in entries)
    listing = Listing(checkpoints, picks, unparsable, is_automatic=False, if_unparsable="start a new run because of")
    return listing if checkpoints else None
