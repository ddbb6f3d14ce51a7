"""The steps of the check. Each returns a remark for the report, or raises."""

import math
import re
import shutil
import sys
import threading
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from scripts.gpu_check import models
from scripts.gpu_check.bench import CKPTFIX, ROOT, TRAIN, Bench, FailedError, SkippedError, last_line

Step = Callable[[Bench], str]
CHECKPOINT = "out/checkpoint-4"
RESUME = ("--resume_from_checkpoint", CHECKPOINT)
UNDER_HOOK = (*CKPTFIX, "run", "--")
DEVICE_TESTS = (
    "tests/live/verify/test_devices.py",
    "tests/live/verify/test_families.py",
    "tests/live/guard/test_guard.py",
    "tests/live/data/test_continuing.py",
)
_TOLERANCE = 1e-2  # A GPU's kernels need not give the same bits twice.
_ROOM_FOR_WORK = 4e9  # Bytes, for a step's activations and for the small steps that run beside it.
_ONE_LARGE_MODEL = threading.Lock()


def device_tests(bench: Bench) -> str:
    files = [str(ROOT / file) for file in DEVICE_TESTS]
    options = ("-q", "-m", "gpu", "-p", "no:cacheprovider", "--disable-warnings", "--device", bench.device)
    summary = last_line(bench.run(sys.executable, "-m", "pytest", *options, *files).stdout)
    return ", ".join(re.findall(r"\d+ (?:passed|skipped)", summary))


def round_trip(bench: Bench, optimizer: str) -> str:
    if optimizer != "fused" and not find_spec("bitsandbytes"):
        raise SkippedError("bitsandbytes is not installed")
    flags = ("--optimizer_class", optimizer)
    unstopped = bench.train(*flags, "--new_base", "small")
    _damage(bench)
    command = ("--", *TRAIN, *flags, *RESUME)
    bench.run(*CKPTFIX, "inspect", CHECKPOINT, *command, exit_code=1)
    bench.run(*CKPTFIX, "repair", CHECKPOINT, *command)
    bench.verify(CHECKPOINT, *command)
    return _compare(bench.train(*flags, *RESUME, under=UNDER_HOOK), unstopped)


def cure(bench: Bench, fault: str, message: str) -> str:
    unstopped = bench.train("--new_base", "small")
    crash = bench.run(*TRAIN, *RESUME, "--fault", fault, exit_code=1)
    if message not in crash.stderr:
        raise FailedError(f"the script stopped with another error: {last_line(crash.stderr)}")
    return _compare(bench.train(*RESUME, "--fault", fault, under=UNDER_HOOK), unstopped)


def lora_on_base(bench: Bench, family: str, precision: str) -> str:
    size = "small" if bench.device == "cpu" else "real"
    with _ONE_LARGE_MODEL:
        parameters = models.count_parameters(family, size)
        _require_room(bench, 2 * parameters)
        flags = ("--family", family, "--mixed_precision", precision, "--rank", "4", "--max_train_steps", "4")
        bench.train(*flags, "--new_base", size)
        bench.peak_memory = 0  # The report has verify's.
        report = bench.verify(CHECKPOINT, "--base", "base")
        shutil.rmtree(bench.folder / "base")
    if report["strength"] != "model":
        raise FailedError("verify did not use the base")
    return f"proved in {report['step_precision']}, on {parameters / 1e6:,.1f} million parameters"


def _require_room(bench: Bench, needed: int) -> None:
    if (free := shutil.disk_usage(bench.folder).free) < 1.1 * needed:
        raise SkippedError(f"the base takes {needed / 1e9:.0f} GB, and the disk has {free / 1e9:.0f} GB free")
    if bench.device == "cuda" and (free := torch.cuda.mem_get_info()[0]) < needed + _ROOM_FOR_WORK:
        wanted = (needed + _ROOM_FOR_WORK) / 1e9
        raise SkippedError(f"it needs {wanted:.0f} GB, and the card has {free / 1e9:.0f} GB free")


def _damage(bench: Bench) -> None:
    """Give the weights keys that the loader drops without a word, and lose the gradient scaler."""
    folder = bench.folder / CHECKPOINT
    file = folder / "pytorch_lora_weights.safetensors"
    save_file({key.removeprefix("unet."): tensor.clone() for key, tensor in load_file(file).items()}, file)
    (folder / "scaler.pt").unlink()
    shutil.rmtree(bench.folder / "out/checkpoint-6")


def _compare(resumed: dict[str, Any], unstopped: dict[str, Any]) -> str:
    ours, theirs = [*resumed["losses"], resumed["norm"]], [*unstopped["losses"][4:], unstopped["norm"]]
    if not all(math.isclose(one, other, rel_tol=_TOLERANCE) for one, other in zip(ours, theirs, strict=True)):
        raise FailedError(f"the losses and the adapter's norm are {ours}, and without a stop {theirs}")
    return f"it ends as the run that never stopped, {'to the bit' if ours == theirs else 'within 1%'}"


STEPS: dict[str, Step] = {
    "The device tests": device_tests,
    "Verify a LoRA on a Flux transformer": partial(lora_on_base, family="flux", precision="bf16"),
    "Break, repair, verify and resume in fp16: fused AdamW": partial(round_trip, optimizer="fused"),
    "The same: 8-bit AdamW": partial(round_trip, optimizer="8bit"),
    "The same: paged AdamW": partial(round_trip, optimizer="paged"),
    'Cause and cure "Attempting to unscale FP16 gradients"': partial(
        cure, fault="half", message="Attempting to unscale FP16 gradients"
    ),
    'Cause and cure "No inf checks were recorded"': partial(
        cure, fault="replace", message="No inf checks were recorded"
    ),
    "Verify a LoRA on an SDXL UNet": partial(lora_on_base, family="sdxl", precision="fp16"),
}
