"""Time ckptfix beside `cat`, `cp` and the scripts that people write, and print the table of docs/measurements.md.

python benchmarks/speed.py [--work DIR] [--rounds N] [--minutes M] [--scale X] [--full]

It needs Linux or macOS, 20 GB of disk (30 with --full) and 16 GB of memory. It exits 1 if a target is missed.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
CKPTFIX, BY_HAND = [sys.executable, "-m", "ckptfix"], [sys.executable, HERE / "speed_inputs.py"]
MOST_MEMORY = 200  # MiB.
SAME_TIME = 1.2  # What "independent of data size" allows, for a thousand times the data.
REST = 5  # Seconds before each large write.


class Bench:
    """Every command is a whole process. Those that are compared take turns, so that they share the machine's noise."""

    def __init__(self, work):
        self.work, self.times, self.peaks = work, defaultdict(list), defaultdict(float)
        # An installed package has its bytecode, whatever this environment says.
        self.env = os.environ | {"PYTHONPYCACHEPREFIX": str(work / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
        self.env["PYTHONPATH"] = str(HERE.parent)

    def input(self, name):
        (folder,) = (self.work / name).iterdir()
        cache(files(folder))
        return folder

    def scratch(self, like=None):
        """With `like`, a checkpoint of hard links to change in place. ckptfix never writes to an original."""
        shutil.rmtree(self.work / "scratch", ignore_errors=True)
        (self.work / "scratch").mkdir()
        result = self.work / "scratch" / (like.name if like else "checkpoint-2")
        if like:
            shutil.copytree(like, result, copy_function=os.link)
        os.sync()
        return result

    def run(self, name, command, code=0, then_sync=None):
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=self.env)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != code:
            sys.exit(f"{' '.join(map(str, command))} exited {process.returncode}, not {code}")
        for path in files(then_sync) if then_sync else ():
            with path.open("rb") as stream:
                os.fsync(stream.fileno())
        self.times[name].append(time.perf_counter() - began)
        self.peaks[name] = max(self.peaks[name], usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
        cpu = f"{usage.ru_utime:.2f} user, {usage.ru_stime:.2f} system"
        print(f"{name}: {self.times[name][-1]:.2f} s ({cpu}), {self.peaks[name]:.0f} MiB", file=sys.stderr)

    def rest(self, paths):
        """Before a large write, so that none gains by its place in the round. `paths` are what it will read.

        A virtual machine gives freed memory back within seconds, and until then writes are several times faster.
        """
        os.sync()
        time.sleep(REST)
        cache(paths)

    def change(self, name, verb, source, is_large=False):
        folder = self.scratch(self.input(source))
        if is_large:
            self.rest(files(folder))
        self.run(name, [*CKPTFIX, verb, folder])
        if not (changed := [folder / path.name for path in files(folder / ".ckptfix/0001/old")]):
            sys.exit(f"{verb} changed nothing in {folder}")
        return folder, changed

    def copy(self, name, paths):
        (into := self.work / "scratch/copy").mkdir()
        self.rest(paths)
        self.run(name, ["cp", *paths, into], then_sync=into)

    def many_times(self, folder, count):
        """A checkpoint of several models that are one file on the disk."""
        model = folder / "model.safetensors"
        for index in range(1, count):
            os.link(model, folder / f"model_{index}.safetensors")
        return folder


def files(folder):
    return sorted(path for path in folder.iterdir() if path.is_file())


def cache(paths):
    subprocess.run(["cat", *paths], stdout=subprocess.DEVNULL, check=True)


def measure(bench, rounds, deadline, is_full):
    inspect, small = [*CKPTFIX, "inspect"], bench.input("small")
    bench.run("warm-up", [*inspect, small])
    bench.change("warm-up", "repair", "2000")
    for _ in range(2 * rounds + 1):
        bench.run("small", [*inspect, small])
        bench.run("torch", [sys.executable, "-c", "import torch"])
    for _ in range(2 * rounds + 1):
        large, tiny = bench.input("fp16"), bench.input("tiny")
        for _ in range(5):  # They are the shortest, and so the noisiest.
            bench.run("inspect", [*inspect, large])
            bench.run("cat", ["cat", *files(large)])
            bench.run("quick", [*inspect, large, "--quick"])
            bench.run("quick, tiny", [*inspect, tiny, "--quick"])
        bench.run("inspect by hand", [*BY_HAND, "check", large])
    for _ in range(rounds):
        for tensors in ("2000", "20000"):
            bench.run(f"inspect {tensors}", [*inspect, bench.input(tensors)], code=1)
            bench.change(f"repair {tensors}", "repair", tensors)
    widened, _ = bench.change("upcast of one tensor", "upcast", "one")
    bench.run("inspect of one tensor", [*inspect, widened])
    bench.run("inspect of 20 GB", [*inspect, bench.many_times(widened, 4)])
    for _ in range(rounds):
        began = time.perf_counter()
        for _ in range(2):
            bench.copy("cp of the repair", bench.change("repair", "repair", "lora", is_large=True)[1])
        bench.copy("cp of the upcast", bench.change("upcast", "upcast", "fp16", is_large=True)[1])
        output, source = bench.scratch(), bench.input("fp16")
        bench.rest(files(source))
        bench.run("upcast by hand", [*BY_HAND, "upcast", source, output], then_sync=output)
        if 2 * time.perf_counter() - began > deadline:
            break
    if is_full:
        bench.run("upcast to 20 GB", [*CKPTFIX, "upcast", bench.many_times(bench.scratch(bench.input("one")), 4)])


def rows(bench):
    """Each is the work, what was measured, the target, and whether that is met."""

    def seconds(name):
        timings = bench.times[name]
        return f"{median(timings):.2f} s ({min(timings):.2f} to {max(timings):.2f})"

    for work, ours, rival, theirs, most in [
        ("`inspect`, small LoRA", "small", '`python -c "import torch"`', "torch", 0.25),
        ("`inspect`, 2 GB, every value and CRC", "inspect", "`cat`", "cat", 4),
        ("`inspect`, 2 GB, every value and CRC", "inspect", "the script", "inspect by hand", 0.15),
        ("`inspect --quick`, 2 GB", "quick", "the same at 2 MB", "quick, tiny", SAME_TIME),
        ("`upcast`, 2 GB, synced", "upcast", "`cp` + sync of the output", "cp of the upcast", 1.2),
        ("`upcast`, 2 GB, synced", "upcast", "the script + sync", "upcast by hand", 0.6),
        ("`repair`, rename and reorder, 2 GB", "repair", "`cp` + sync of the changed files", "cp of the repair", 1.2),
        ("`inspect`, 20,000 tensors", "inspect 20000", "2,000 tensors", "inspect 2000", 12),
        ("`repair`, 20,000 tensors", "repair 20000", "2,000 tensors", "repair 2000", 12),
    ]:
        ratio = median(bench.times[ours]) / median(bench.times[theirs])
        yield work, seconds(ours), f"{rival}: {seconds(theirs)}", f"{ratio:.3g} x", f"{most} x", ratio <= most
    usual = ["small", "inspect", "quick", "upcast", "repair", "inspect 20000", "repair 20000"]
    for work, names in [
        ("Peak memory, largest of the above", usual),
        ("Peak memory, `upcast` to one 5 GB tensor, and `inspect`", ["upcast of one tensor", "inspect of one tensor"]),
        ("Peak memory, `inspect`, 20 GB", ["inspect of 20 GB"]),
        ("Peak memory, `upcast` to 20 GB", ["upcast to 20 GB"]),
    ]:
        if peak := max(bench.peaks[name] for name in names):
            yield work, f"{peak:.0f} MiB", "", "", f"{MOST_MEMORY} MiB", peak <= MOST_MEMORY


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, help="a folder on the disk to measure; the default is the temporary one")
    parser.add_argument("--rounds", type=int, default=3, help="of upcast; the shorter a command, the more it gets")
    parser.add_argument("--minutes", type=float, default=15, help="on a slow disk, write fewer rounds to end by then")
    parser.add_argument("--scale", type=float, default=1, help="times the sizes, for a trial")
    parser.add_argument("--full", action="store_true", help="also measure the memory of an upcast that writes 20 GB")
    options, began = parser.parse_args(), time.perf_counter()
    with tempfile.TemporaryDirectory(dir=options.work) as work:
        bench = Bench(Path(work).resolve())
        bench.run("inputs", [*BY_HAND, "make", work, str(options.scale)])
        os.sync()
        measure(bench, options.rounds, began + 60 * options.minutes, options.full)
    table = list(rows(bench))
    print("| Work | ckptfix | Beside | Ratio | Target | Result |\n|---|---|---|---|---|---|")
    for *cells, is_met in table:
        print(f"| {' | '.join(cells)} | {'pass' if is_met else 'FAIL'} |")
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    scaled = f" Sizes were {options.scale} x those named." if options.scale != 1 else ""
    rounds = f"{options.rounds} rounds ({len(bench.times['upcast'])} of those that write gigabytes)"
    print(f"\n{machine}; {rounds}, {time.perf_counter() - began:.0f} s in all.{scaled}")
    sys.exit(not all(row[-1] for row in table))


if __name__ == "__main__":
    main()
