"""Run every step of the check, whatever becomes of the others, and write the report in Markdown."""

import argparse
import os
import platform
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from scripts.gpu_check.bench import Bench, FailedError, SkippedError
from scripts.gpu_check.steps import STEPS, Step

SECONDS = 450  # This leaves half a minute of the eight for starting and for clearing up.
PACKAGES = ("torch", "diffusers", "transformers", "accelerate", "peft", "bitsandbytes")


@dataclass(frozen=True)
class Result:
    outcome: str
    remark: str
    seconds: float
    peak_memory: int

    def row(self, title: str) -> str:
        memory = f"{self.peak_memory / 1e9:.2f} GB" if self.peak_memory else "not measured"
        remark = " ".join(self.remark.split()).replace("|", "/")
        return f"| {title} | {self.outcome}: {remark} | {self.seconds:.0f} s | {memory} |"


def attempt(step: Step, device: str, work: Path, deadline: float) -> Result:
    start = time.monotonic()
    with tempfile.TemporaryDirectory(dir=work, ignore_cleanup_errors=True) as folder:
        bench = Bench(device, Path(folder), deadline)
        try:
            outcome, remark = "passed", step(bench)
        except SkippedError as error:
            outcome, remark = "skipped", str(error)
        except FailedError as error:
            outcome, remark = "FAILED", str(error)
        except Exception as error:
            outcome, remark = "FAILED", f"{type(error).__name__}: {error}"
    print(f"{outcome}: {remark}", file=sys.stderr)
    remark = remark.replace(folder, "WORK").replace(str(Path.cwd()), ".")
    return Result(outcome, remark, time.monotonic() - start, bench.peak_memory)


def hardware(device: str) -> str:
    host = f"{os.cpu_count()} {platform.machine()} cores"
    if device == "cpu":
        return f"No GPU: {host}, with small models. Peak memory is the resident size of a step's largest process."
    card = torch.cuda.get_device_properties(0)
    return (
        f"{card.name} with {card.total_memory / 1e9:.0f} GB and CUDA {torch.version.cuda}, beside {host}. "
        "Peak memory is the most that one process of a step had allocated on the GPU."
    )


def versions() -> str:
    installed = {package.name.lower(): package.version for package in metadata.distributions() if package.name}
    named = [f"{name} {installed[name]}" for name in PACKAGES if name in installed]
    return ", ".join([f"Python {platform.python_version()}", *named]) + "."


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--only", default="", help="run only the steps whose titles this regular expression finds")
    args = parser.parse_args()
    steps = {title: step for title, step in STEPS.items() if re.search(args.only, title)}
    if not steps:
        parser.error(f"no step's title has {args.only}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.exit(2, f"torch {torch.__version__} finds no GPU. `make gpu-check DEVICE=cpu` runs without one.\n")

    os.environ["HF_HUB_OFFLINE"] = "1"
    start = time.monotonic()
    # The work lies in the checkout, because a real-size base may not fit in a /tmp that is kept in memory.
    with (
        tempfile.TemporaryDirectory(prefix=".gpu-check-", dir=Path.cwd()) as work,
        ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool,
    ):
        results = list(pool.map(lambda step: attempt(step, args.device, Path(work), start + SECONDS), steps.values()))
    lines = [
        *(hardware(args.device), versions(), ""),
        *("| Step | Result | Time | Peak memory |", "|---|---|---|---|"),
        *(result.row(title) for title, result in zip(steps, results, strict=True)),
        *("", f"The steps ran side by side, and took {time.monotonic() - start:.0f} s in all.", ""),
    ]
    args.report.write_text("\n".join(lines), encoding="utf-8")
    print(*lines, f"This report is in {args.report}.", sep="\n")
    return int(any(result.outcome == "FAILED" for result in results))


if __name__ == "__main__":
    sys.exit(main())
