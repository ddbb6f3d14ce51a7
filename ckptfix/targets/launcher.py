"""Read the precision, process count and engine that a launcher gives a script.

Flags, the config file and the environment have the same precedence as in `accelerate launch`.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from ckptfix.core.errors import CkptfixError
from ckptfix.core.sharding import Engine
from ckptfix.core.target import Launch, Precision
from ckptfix.targets import shell
from ckptfix.targets.shell_syntax import unresolved

Flags = Mapping[str, str | None]
UNKNOWN = "unknown"  # This is the source of a precision that can't be told from here.
_ENGINES = {"DEEPSPEED": Engine.ZERO, "FSDP": Engine.FSDP}


def parse_precision(value: object, source: str) -> Precision | None:
    """Return the precision that a value names, and raise if it names none.

    The result is None for an unresolved variable, and for fp8, which accelerate accepts and ckptfix has no rules for.
    """
    if value == "fp8" or unresolved(str(value)):
        return None
    try:
        return Precision("no" if value is False else value)  # YAML reads an unquoted `no` as false.
    except ValueError:
        raise CkptfixError(f"{source} is {value!r}; ckptfix knows no, fp16 and bf16") from None


def read(words: Sequence[str], flags: Flags, environment: Mapping[str, str]) -> Launch:
    """Return the launch settings, given the words before the script, their flags and the environment."""
    programs = {PurePath(word).name.removesuffix(".exe") for word in words if not shell.ASSIGNMENT.fullmatch(word)}
    if _has_unknown_options(words):
        return Launch(precision_source=UNKNOWN)
    if {"accelerate", "launch"} <= programs or programs & {"accelerate-launch", "accelerate.commands.launch"}:
        return _accelerate(flags, environment, shell.directory(words))  # It overwrites ACCELERATE_MIXED_PRECISION.
    processes: int | None = 1
    if programs & {"torchrun", "torch.distributed.run", "torch.distributed.launch"}:
        per_node, nodes = _count(flags.get("nproc_per_node", 1)), _count(flags.get("nnodes", 1))
        processes = per_node * nodes if per_node and nodes else None
    elif "deepspeed" in programs:  # By default it takes every GPU, and every machine in its host file.
        nodes = _count(flags.get("num_nodes", None if flags.keys() & {"hostfile", "H"} else 1))
        per_node = _count(flags.get("num_gpus") or flags.get("num_accelerators"))
        processes = per_node * nodes if per_node and nodes else None
    if programs & {"srun", "mpirun", "mpiexec"} and processes == 1:
        processes = None
    engine = _engine_of(environment, is_distributed=processes != 1 or "torchrun" in programs)
    source = "ACCELERATE_MIXED_PRECISION"
    value = environment.get(source, "")
    return _launch(value.lower() or None, source, processes, engine)


def _has_unknown_options(words: Sequence[str]) -> bool:
    """Return whether an unresolved variable stands where it is no option's value.

    Such a variable may hold a launcher, or any of its options.
    """
    for previous, word in zip(("", *words), words, strict=False):
        is_value = previous.startswith("-") and "=" not in previous
        if word == unresolved(word) and not is_value:
            return True
    return False


def _launch(precision: object, source: str, processes: int | None, engine: Engine | None) -> Launch:
    if precision is None:
        return Launch(None, source, processes, engine)
    parsed = parse_precision(precision, source)
    return Launch(parsed, source if parsed else UNKNOWN, processes, engine)


def _engine_of(environment: Mapping[str, str], *, is_distributed: bool) -> Engine | None:
    """Return the engine that the environment turns on. accelerate heeds FSDP's variable only if distributed."""
    for kind, engine in _ENGINES.items():
        is_on = environment.get(f"ACCELERATE_USE_{kind}", "").lower() == "true"
        if is_on and (is_distributed or engine is Engine.ZERO):
            return engine
    return None


def _accelerate(flags: Flags, environment: Mapping[str, str], directory: Path) -> Launch:
    """Return what `accelerate launch` makes of its flags, its config file and the environment."""
    cache = environment.get("XDG_CACHE_HOME", "~/.cache")
    default_config = Path(environment.get("HF_HOME", f"{cache}/huggingface"), "accelerate/default_config.yaml")
    path = directory / Path(os.path.expanduser(flags.get("config_file") or default_config))  # noqa: PTH111
    is_unknown = bool(unresolved(str(path))) or not (path.is_file() or directory.is_dir())
    has_config = not is_unknown and ("config_file" in flags or (path.is_file() and "cpu" not in flags))
    config = _read_config(path) if has_config else {}

    is_distributed = config.get("distributed_type", "NO") not in ("NO", False) or bool(
        flags.keys() & {"multi_gpu", "use_deepspeed", "use_fsdp"}
    )
    is_single = "cpu" in flags or (has_config and not is_distributed)
    processes = 1 if is_single else _count(flags.get("num_processes") or config.get("num_processes"))
    stated_engines = [kind for kind in _ENGINES if f"use_{kind.lower()}" in flags] or [
        str(config.get("distributed_type"))
    ]
    engine = None if flags.keys() & {"cpu", "multi_gpu"} else _ENGINES.get(stated_engines[0])
    if engine is None and "cpu" not in flags:
        engine = _engine_of(environment, is_distributed=is_distributed)

    if flags.get("mixed_precision"):
        return _launch(flags["mixed_precision"], "accelerate launch's own --mixed_precision", processes, engine)
    if is_unknown:
        return Launch(None, UNKNOWN, processes, engine)
    legacy_precision = "fp16" if config.get("fp16") else None  # Early releases wrote `fp16: true`.
    return _launch(config.get("mixed_precision", legacy_precision), f"mixed_precision in {path}", processes, engine)


def _read_config(path: Path) -> Mapping[str, Any]:
    import yaml

    try:
        config = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise CkptfixError(f"accelerate's config {path} can't be read: {error.strerror}") from error
    except yaml.YAMLError as error:  # Its text quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        where = f" in line {mark.line + 1}" if mark else ""
        where += f": {problem}" if (problem := getattr(error, "problem", None)) else ""
        raise CkptfixError(f"accelerate's config {path} is not valid YAML{where}") from None
    if not isinstance(config, dict):
        raise CkptfixError(f"accelerate's config {path} holds no settings")
    kind = config.get("distributed_type", "NO")
    if kind is not False and not re.fullmatch(r"[A-Z_]+", str(kind)):
        raise CkptfixError(f"accelerate's config {path} has distributed_type {kind!r}, which accelerate refuses")
    return config


def _count(value: object) -> int | None:
    """Return the value as a positive number, or None for 0 and for values such as `auto`, `gpu` and `1:4`."""
    return int(str(value)) or None if str(value).isdecimal() else None
