"""Everything that is done for one seed, and the warm-up that makes it quick."""

import gc
import importlib
import importlib.util
import json
import pkgutil
import tempfile
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import ckptfix
from tests.generated import healthy, mirror, processes, recipes
from tests.generated.outcome import Outcome
from tests.generated.runs import Run


def warm_up():
    """Import once what every fork would otherwise import by itself."""
    for module in pkgutil.walk_packages(ckptfix.__path__, "ckptfix."):
        with suppress(ImportError):  # A few need optional libraries.
            importlib.import_module(module.name)
    common = recipes.Recipe("bin", "plain", "lora", 4, "adamw", "linear", "prepared", "one", "none", "fp32", "", "", 0)
    with tempfile.TemporaryDirectory() as home:
        for changes in (
            {"saving": "trainer", "model": "llama", "precision": "fp16"},
            {"saving": "lora_hooks", "model": "flux", "optimizer": "prodigy"},
            {"saving": "safetensors", "adapter": "none", "wrapping": "compile"},
            {"saving": "pretrained_hooks", "model": "unet", "adapter": "none"},
        ):
            run = Run(replace(common, **changes), Path(home, changes["saving"]))
            run.start()
            run.ask("inspect", with_command=True)
    gc.collect()
    gc.freeze()  # Otherwise each fork's first collection would copy all of the parent's memory.


def try_seed(seed, *, keep, damages, limit):
    """Check a seed in a process of its own, so that it gives the same outcome alone as among others."""

    def check_and_print():
        with nullcontext(keep / f"seed-{seed}") if keep else tempfile.TemporaryDirectory() as home:
            outcome = _check(recipes.draw(seed), Path(home).resolve(), damages, limit)
        print(f"\n{json.dumps(vars(outcome))}")

    output = processes.in_a_fork(check_and_print)
    if output.status != 0:
        return Outcome(seed, failures=[f"the generator itself stopped: {output.last_words}"])
    fields = json.loads(output.stdout.splitlines()[-1])
    return Outcome(**fields | {"counts": Counter(fields["counts"])})


def _check(recipe, home, damages, limit):
    if recipe.optimizer in recipes.BITSANDBYTES and not importlib.util.find_spec("bitsandbytes"):
        return Outcome(recipe.seed, excluded="bitsandbytes is not installed")

    # ckptfix has no part in these first steps, so no fault of its own can exclude a recipe.
    run = Run(recipe, home / "run")
    twin = run.start()
    if trouble := twin.trouble():
        return Outcome(recipe.seed, excluded=f"the libraries can't train it: {trouble}")
    later_checkpoint = run.checkpoint(recipes.LATER_STEP).rename(home / "later-checkpoint")
    if difference := run.resume().difference_from(twin):
        return Outcome(recipe.seed, excluded=f"the libraries can't resume it to the bit: {difference}")

    outcome = Outcome(recipe.seed)
    guarded = Run(recipe, home / "guarded-run")
    difference = guarded.start(is_guarded=True).difference_from(twin, first_step=1)
    outcome.check("fresh run under the hook", difference)
    if recipe.written_under == "hook":
        if difference:
            return outcome
        guarded.checkpoint(recipes.LATER_STEP).rename(home / "later-guarded-checkpoint")
        outcome.check("resume of what the hook saved", guarded.resume().difference_from(twin))
        run = guarded
    healthy.check(run, twin, outcome)
    mirror.check(run, twin, later_checkpoint, outcome, names=damages, limit=limit)
    return outcome
