"""The check that ckptfix does not exit 0 before a resume that really goes wrong."""

import math
import random
import shutil

from tests.generated.damages import DAMAGES
from tests.generated.outcome import call_name, summary
from tests.generated.recipes import RESUME_STEP
from tests.generated.victim import RANDOM_STATE_FILES, Victim


def check(run, twin, later_checkpoint, outcome, *, names, limit):
    """Apply the named damages, each to its own copy of the run. With a `limit`, the seed picks that many."""
    names = [name for name in DAMAGES if name in names]
    random.Random(f"damages of {outcome.seed}").shuffle(names)
    applied = 0
    for name in names:
        if applied == limit:
            break
        copy = run.copy_to(run.folder.with_name(name))
        victim = Victim(copy, later_checkpoint, random.Random(f"{name} of {outcome.seed}"))
        if evidence := DAMAGES[name](victim):
            applied += 1
            outcome.counts["damaged runs"] += 1
            outcome.counts[f"damage {name}"] += 1
            _check_damage(victim, twin, name, evidence, outcome)
        else:
            shutil.rmtree(copy.folder)


def _check_damage(victim, twin, name, evidence, outcome):
    run, resumes, faults = victim.run, {}, {}
    damaged = run.contents()

    def resume():
        """Folders with the same files resume alike, so each is resumed once."""
        files = frozenset((path, data) for path, data in run.contents().items() if ".ckptfix" not in path)
        if files not in resumes:
            resumes[files] = run.resume()
            outcome.counts["damaged resumes"] += 1
        return resumes[files]

    for with_command in (True,) if victim.is_command_changed else (False, True):
        for action in ("inspect", "repair"):
            call = call_name(action, with_command)
            output = run.ask(action, with_command=with_command)
            if output.has_crashed:
                faults[call] = summary(output)
            elif name == "missing-scaler" and not with_command and _asks_for_the_precision(output.report):
                outcome.counts["conditions that name a missing scaler"] += 1
            elif output.status == 0 and (wrong := what_goes_wrong(resume(), twin, output.report, run.recipe)):
                faults[call] = f"{summary(output)}, though {evidence}; on resuming, {wrong}"
        run.restore(damaged)
    outcome.check(f"{name} ({', '.join(faults)})", next(iter(faults.values()), None))


def _asks_for_the_precision(report):
    """A run may have left fp16 since its last checkpoint, so the files alone give only a condition, which exits 0."""
    conditions = {finding["code"] for finding in report.get("findings", ()) if finding["needs"]}
    return report.get("verdict") == "resumes-if" and "scaler-missing" in conditions


def what_goes_wrong(training, twin, report, recipe):
    """Return how a resume falls short of what the report promised, or None.

    The promise is a resume to the bit, unless the report says that the optimizer's history, the random state or the
    loss scale starts afresh. The run must then still go on from the right step, weights and settings.
    """
    codes = {finding["code"] for finding in report["findings"]}
    has_scaler = recipe.precision == "fp16"
    damaged_files = {finding["file"] for finding in report["findings"] if finding["code"] == "file-damaged"}
    has_new_random_state = "random-state-missing" in codes or not damaged_files.isdisjoint(RANDOM_STATE_FILES)
    if not (has_new_random_state or "warm-start" in codes or (has_scaler and "scaler-missing" in codes)):
        return training.difference_from(twin)

    first_step = RESUME_STEP + 1
    if training.trouble() or min(training.losses, default=None) != first_step:
        return training.difference_from(twin)
    if not has_new_random_state and training.losses[first_step] != twin.losses[first_step]:
        return training.difference_from(twin)
    if has_scaler:  # It may now skip other steps than the twin's did, and the schedule waits for those.
        return None
    for found, wanted in zip(training.settings, twin.settings, strict=True):
        for name in wanted:
            is_close = name == "lr" and math.isclose(found[name], wanted[name], rel_tol=1e-6, abs_tol=1e-12)
            if found[name] != wanted[name] and not is_close:
                return f"it ends with {name} {found[name]}, not {wanted[name]}"
    return None
