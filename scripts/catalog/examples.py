"""Read the defaults of diffusers' training scripts from a clone of its repository. No script is run."""

import re
import subprocess

from ckptfix.targets import diffusers_scripts
from ckptfix.targets.scripts import script_text, statements

_SKIPPED = re.compile(r"examples/(research_projects|community)/|.*/test_")
_SETTINGS = re.compile(
    r"rank|lora_alpha|learning_rate|text_encoder_lr|train_batch_size|adam_\w+|ema_(max_decay|inv_gamma|power)"
)
_OPTIONS = {
    *("train_text_encoder", "use_dora", "use_rslora", "use_ema", "use_adafactor"),
    *("optimizer", "lora_alpha", "lora_layers"),
}
_LORA_CALLS = {"add_adapter", "save_lora_weights", "lora_state_dict"}
# These are the ways in which the scripts name their tracker.
_TRACKER = re.compile(r'init_trackers\(\s*("[\w-]+")|tracker_name = (\([^)]*\)|.*)')
_NAME = r'"([\w-]+)"(?! (?:not )?in )'


def scripts(clone):
    """Return the commit that the data is from, and the entry of each script that saves with accelerate."""
    files = _git(clone, "ls-tree", "-r", "--name-only", "HEAD", "examples").split()
    sources = {
        file: _git(clone, "show", f"HEAD:{file}") for file in files if file.endswith(".py") and not _SKIPPED.match(file)
    }
    releases = _git(clone, "tag", "--list", "--sort=-version:refname", "v0.*.0").split()
    entries = {}
    for file, source in sorted(sources.items()):
        if "save_state(" in source:
            entries[file.rpartition("/")[2]] = _entry(source, clone, file, releases)
    return {"commit": _git(clone, "rev-parse", "--short=7", "HEAD").strip(), "scripts": entries}


def statement_digests(clone):
    """Return the digests of the statements in every version of the scripts that ckptfix knows by name."""
    names = {file for script in diffusers_scripts.ALL for file in script.files}
    changes = _git(
        clone, "log", "--raw", "--no-abbrev", "--no-renames", "--format=", "HEAD", "--tags", "--", "examples"
    )
    versions = {
        words[3]
        for words in map(str.split, changes.splitlines())
        if words and words[4] != "D" and words[5].rpartition("/")[2] in names and not _SKIPPED.match(words[5])
    }
    trees = (script_text.syntax_tree(_git(clone, "show", version)) for version in versions)
    return sorted({digest for tree in trees if tree for digest in statements.digests(tree)})


def _entry(source, clone, file, releases):
    text = script_text.of_source(source)
    trackers = [name for match in _TRACKER.finditer(source) for name in re.findall(_NAME, match[1] or match[2])]
    trackers += [text.declared["tracker_project_name"]] if "tracker_project_name" in text.declared else []
    entry = {
        "defaults": {
            flag: value for flag, value in text.declared.items() if _SETTINGS.fullmatch(flag) and value is not None
        },
        "options": sorted(text.flags & _OPTIONS),
        "trackers": trackers,
    }
    transformers = [name for name in text.names if re.fullmatch(r"\w+Transformer\w*Model", name)]
    if len(transformers) == 1 and text.names >= _LORA_CALLS and text.layers:
        since = _unchanged_since(text.layers, clone, file, releases)
        entry |= {"transformer": transformers[0], "layers": text.layers.default, "layers_since": since}
        if "lora_alpha" in entry["defaults"] and not re.search("lora_adapter_metadata|_collate_lora_metadata", source):
            entry["unrecorded_alpha"] = entry["defaults"]["lora_alpha"]
    return entry


def _unchanged_since(layers, clone, file, releases):
    """Return the first release with today's default layers, or "0" if the script never had others."""
    newer = "1.0"  # No release has them yet.
    for tag in releases:
        if not _git(clone, "ls-tree", tag, file):
            break
        then = script_text.of_source(_git(clone, "show", f"{tag}:{file}")).layers
        if then is None or set(then.default) != set(layers.default):
            return newer
        newer = tag.removeprefix("v").removesuffix(".0")
    return "0"


def _git(clone, *words):
    return subprocess.run(["git", "-C", clone, *words], capture_output=True, text=True, check=True).stdout
