"""The precision and process count that a launcher gives a script, with `accelerate launch`'s own precedence."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from ckptfix.errors import CkptfixError
from ckptfix.sharding import Engine
from ckptfix.target import Launch, Precision

Flags = Mapping[str, str | None]
_ENGINES = {"DEEPSPEED": Engine.ZERO, "FSDP": Engine.FSDP}


def parse_precision(value: object, source: str) -> Precision:
    try:
        return Precision("no" if value is False else value)  # YAML reads an unquoted `no` as false.
    except ValueError:
        raise CkptfixError(f"{source} is {value!r}; ckptfix knows no, fp16 and bf16") from None


def read(words: Sequence[str], flags: Flags, environment: Mapping[str, str]) -> Launch:
    programs = {PurePath(word).name.removesuffix(".exe") for word in words}
    if {"accelerate", "launch"} <= programs or programs & {"accelerate-launch", "accelerate.commands.launch"}:
        return _accelerate(flags, environment)  # It overwrites the variable below, even with its default.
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
    source = "ACCELERATE_MIXED_PRECISION"
    precision = parse_precision(environment[source].lower(), source) if environment.get(source) else None
    return Launch(precision, source, processes)


def _accelerate(flags: Flags, environment: Mapping[str, str]) -> Launch:
    cache = environment.get("XDG_CACHE_HOME", "~/.cache")
    default = Path(environment.get("HF_HOME", f"{cache}/huggingface"), "accelerate/default_config.yaml")
    path = Path(flags.get("config_file") or default).expanduser()
    has_config = "config_file" in flags or (path.is_file() and "cpu" not in flags)
    config = _read_config(path) if has_config else {}

    if flags.get("mixed_precision"):
        value, source = flags["mixed_precision"], "accelerate launch's own --mixed_precision"
    else:
        value, source = config.get("mixed_precision"), f"mixed_precision in {path}"
    is_distributed = config.get("distributed_type", "NO") not in ("NO", False) or bool(
        flags.keys() & {"multi_gpu", "use_deepspeed", "use_fsdp"}
    )
    is_single = "cpu" in flags or (has_config and not is_distributed)
    processes = 1 if is_single else _count(flags.get("num_processes") or config.get("num_processes"))
    stated = [kind for kind in _ENGINES if f"use_{kind.lower()}" in flags] or [str(config.get("distributed_type"))]
    engine = None if flags.keys() & {"cpu", "multi_gpu"} else _ENGINES.get(stated[0])
    return Launch(None if value is None else parse_precision(value, source), source, processes, engine)


def _read_config(path: Path) -> Mapping[str, Any]:
    import yaml

    try:
        config = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise CkptfixError(f"accelerate's config {path} can't be read: {error.strerror}") from error
    except yaml.YAMLError as error:
        raise CkptfixError(f"accelerate's config {path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise CkptfixError(f"accelerate's config {path} holds no settings")
    return config


def _count(value: object) -> int | None:
    """None for values such as `auto`, `gpu` and `1:4`."""
    return int(str(value)) or None if str(value).isdecimal() else None
