"""Find the arguments that a script gives the Trainer without a flag: those in a file, and the defaults."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from ckptfix.core.target import Command
from ckptfix.targets import secrets
from ckptfix.targets.command import directory, script_path, unknown_flags
from ckptfix.targets.scripts import config_values, script_text
from ckptfix.targets.scripts.script_text import source, syntax_tree

UNSET = "None"
# These have been the same in every release of transformers that has them.
_DEFAULTS = {
    "per_device_train_batch_size": "8",
    "gradient_accumulation_steps": "1",
    "seed": "42",
    "data_seed": UNSET,
    "train_sampling_strategy": "random",
    "group_by_length": "false",
    "dataloader_drop_last": "false",
    "ignore_data_skip": "false",
    "auto_find_batch_size": "false",
    "lr_scheduler_type": "linear",
    "warmup_steps": "0",
    "optim": "adamw_torch",  # Newer releases fuse it, which keeps the same state.
    "max_steps": "-1",
    "num_train_epochs": "3",
}
_SWITCHES = ("fp16", "bf16", "torch_compile", *(name for name, value in _DEFAULTS.items() if value == "false"))
_CLASSES = ("TrainingArguments", "Seq2SeqTrainingArguments")
_READERS = {".json": "parse_json_file", ".yaml": "parse_yaml_file", ".yml": "parse_yaml_file"}
# With any of these, an argument may get its value somewhere else than on the command line.
_OTHER_ORIGINS = r"set_defaults|setattr\(|__dict__|parse_dict|args_file|sys\.argv\s*(\+?=[^=]|\.(append|extend|insert))"


def file_of(command: Command) -> str | None:
    """Return the script's only argument if that is a file which the script gives to `HfArgumentParser`."""
    words = command.words[command.script_at + 1 :]
    if len(words) != 1 or words[0].startswith("-"):
        return None
    reader = _READERS.get((directory(command) / words[0]).suffix)
    return words[0] if reader and reader in (source(command) or "") else None


def with_file(command: Command) -> Command | None:
    """Return the command with its file's entries as flags, or None if that file can't be read."""
    name = file_of(command)
    if name is None:
        return command
    entries = config_values.entries(command, name)
    if entries is None:
        return None
    flags: dict[str, str | None] = {}
    for key, value in entries.items():
        if value is True or (key in ("fsdp", "deepspeed") and value):
            flags[key] = None
        elif value is False and key in _SWITCHES:
            flags[key] = "false"
        elif type(value) in (int, float, str) and not secrets.is_secret(key):
            flags[key] = str(value)
    return replace(command, flags=flags)


def defaults(command: Command) -> dict[str, str]:
    """Return the value of each argument that the command leaves out, where the script's source makes it certain."""
    declared = script.defaults if (script := script_text.read(command)) else {}
    passed_on = set(_passed_on(syntax_tree(source(command) or ""))) & _DEFAULTS.keys()
    known = _stock_defaults(command) | {name: value for name, value in declared.items() if name in passed_on}
    typed = {*command.flags, *unknown_flags(command)}
    if typed & {"optimizer", "adafactor"}:  # A script may have the first, and older releases have the second.
        known.pop("optim", None)
    # argparse accepts the start of a flag.
    return {name: value for name, value in known.items() if not name.startswith((*typed,))}


def _stock_defaults(command: Command) -> dict[str, str]:
    """Return transformers' defaults for the arguments that the script is known to leave as they are."""
    text = source(command) or ""
    tree = syntax_tree(text) if "HfArgumentParser" in text and not re.search(_OTHER_ORIGINS, text) else None
    if tree is None or _may_have_unread_file(command, text) or not _parses_stock_class(tree):
        return {}
    touched = set(_assigned_names(tree))
    return {name: value for name, value in _DEFAULTS.items() if name not in touched}


def _passed_on(tree: ast.Module | None) -> Iterator[str]:
    """Yield each flag that is only ever given, as it is, to an argument of its own name, as in `seed=args.seed`."""
    keywords = [node for node in ast.walk(tree) if isinstance(node, ast.keyword)] if tree else []
    others = {
        node.arg for node in keywords if not (isinstance(node.value, ast.Attribute) and node.value.attr == node.arg)
    }
    yield from (node.arg for node in keywords if node.arg and node.arg not in others)


def _may_have_unread_file(command: Command, text: str) -> bool:
    """Return whether the script may take arguments from a file that ckptfix has not read."""
    if file_of(command):
        return False
    is_named = any(re.search(r"(^|_)(config|cfg|args|json|yaml)(_file|_path)?$", flag) for flag in command.flags)
    words = command.words[command.script_at + 1 :]
    is_named |= bool(words) and not words[0].startswith("-")
    if is_named and any(reader in text for reader in _READERS.values()):
        return True
    return "parse_args_into_dataclasses" not in text or script_path(command).with_suffix(".args").exists()


def _parses_stock_class(tree: ast.Module) -> bool:
    """Return whether the parser fills transformers' own class, or a subclass of it that is defined in the script."""
    nodes = list(ast.walk(tree))
    stock: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "transformers":
            stock |= {alias.asname or alias.name for alias in node.names if alias.name in _CLASSES}
        elif isinstance(node, ast.Import):
            modules = [alias.asname or alias.name for alias in node.names if alias.name == "transformers"]
            stock |= {f"{module}.{name}" for module in modules for name in _CLASSES}
    for node in nodes:
        if isinstance(node, ast.ClassDef) and len(node.bases) == 1 and ast.unparse(node.bases[0]) in stock:
            stock.add(node.name)
    calls = [(ast.unparse(node.func), node) for node in nodes if isinstance(node, ast.Call)]
    if any(name in stock for name, _ in calls):
        return False  # The script also builds arguments itself.
    if any(name.endswith("parse_args_into_dataclasses") and _is_given_words(call) for name, call in calls):
        return False
    parsers = [call for name, call in calls if name.endswith("HfArgumentParser")]
    given = (part for call in parsers for part in ast.walk(call) if isinstance(part, ast.Name | ast.Attribute))
    return any(ast.unparse(part) in stock for part in given)


def _is_given_words(call: ast.Call) -> bool:
    """Return whether the call may be given a list of arguments to parse in place of the command line."""
    return bool(call.args) or any(keyword.arg in ("args", None) for keyword in call.keywords)


def _assigned_names(tree: ast.Module) -> Iterator[str]:
    """Yield each name that the script may give a value: as an attribute, a field, or an argument of `replace`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("replace"):
            yield from (keyword.arg for keyword in node.keywords if keyword.arg)
        elif isinstance(node, ast.Attribute) and node.attr in ("set_training", "set_dataloader", "set_lr_scheduler"):
            yield from _DEFAULTS
