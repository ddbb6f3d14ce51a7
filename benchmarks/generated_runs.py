"""Check ckptfix against generated training runs, healthy and damaged. docs/measurements.md has the method.

    python benchmarks/generated_runs.py --runs 1000 --jobs 2
    python benchmarks/generated_runs.py --seeds 17 --keep /tmp/generated

It exits 1 if a check fails.
"""

import argparse
import multiprocessing
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

# The runs are on one CPU thread each. A thread pool or a GPU context would not survive a fork.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
os.environ.update(HF_HUB_OFFLINE="1", HF_DEACTIVATE_ASYNC_LOAD="1")
# The checkout comes last, so that PYTHONPATH can name another ckptfix to be checked.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from tests.generated import processes, recipes, trial
from tests.generated.damages import DAMAGES

TOTALS = ("runs", "excluded", "checks", "damaged runs", "damaged resumes", "failures")


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=1000, help="how many runs to check, not counting excluded ones")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, nargs="+", help="check exactly these seeds")
    parser.add_argument("--sample", action="store_true", help="check the quick sample that the tests run")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--damages", type=int, metavar="N", help="apply N damages to each run instead of all")
    parser.add_argument("--only", nargs="+", choices=DAMAGES, default=list(DAMAGES), metavar="DAMAGE")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep each seed's files in DIR/seed-N")
    parser.add_argument("--cold", action="store_true", help="start a new Python for each training, instead of a fork")
    args = parser.parse_args()
    if args.keep and any(args.keep.glob("seed-*")):
        parser.error(f"{args.keep} already holds the files of a seed")
    return args


def sample_outcomes(args):
    """Yield the outcomes of a few seeds that have every value of every axis, and get each damage once between them."""
    pending = args.only
    # The most usual run comes last, and takes every damage that the others have left.
    *others, usual = recipes.covering_seeds()
    for seed in (*others, usual):
        outcome = trial.try_seed(seed, keep=args.keep, damages=pending, limit=None if seed == usual else 4)
        pending = [name for name in pending if not outcome.counts[f"damage {name}"]]
        yield outcome


def outcomes(args):
    """Yield the outcome of each seed in order. A further seed takes the place of each one that is excluded."""
    try_seed = partial(trial.try_seed, keep=args.keep, damages=args.only, limit=args.damages)
    seeds = args.seeds or range(args.first_seed, args.first_seed + args.runs)
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork")) as pool:
        while seeds:
            excluded = 0
            for outcome in pool.map(try_seed, seeds):
                excluded += outcome.excluded is not None
                yield outcome
            if args.seeds:
                return
            if excluded == len(seeds) >= 20:
                sys.exit("The installed libraries can run none of these recipes.")
            seeds = range(seeds.stop, seeds.stop + excluded)


def main():
    args = parse_args()
    started = time.monotonic()
    trial.warm_up()
    if args.cold:
        os.environ[processes.COLD] = "1"

    counts = Counter()
    for outcome in sample_outcomes(args) if args.sample else outcomes(args):
        counts += outcome.counts
        counts["excluded" if outcome.excluded else "runs"] += 1
        counts["failures"] += len(outcome.failures)
        if outcome.excluded or outcome.failures:
            print(f"seed {outcome.seed}: {recipes.draw(outcome.seed)}")
        if outcome.excluded:
            print(f"  EXCLUDED seed {outcome.seed}, {outcome.excluded}", flush=True)
        for failure in outcome.failures:
            print(f"  FAILED seed {outcome.seed}, {failure}", flush=True)

    print()
    for name in sorted(counts.keys() - set(TOTALS)):
        print(f"{counts[name]:7} {name}")
    times = os.times()
    print(
        f"\n{time.monotonic() - started:.0f} s, and {times.children_user + times.children_system:.0f} CPU-s in the runs"
    )
    print(", ".join(f"{name}: {counts[name]}" for name in TOTALS))
    sys.exit(1 if counts["failures"] else 0)


if __name__ == "__main__":
    main()
