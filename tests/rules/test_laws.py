"""One harness for every rule: it finds its defect, its fix cures it once, and undo restores the bytes."""

import pytest

from ckptfix.trainers.registry import all_rules
from tests.rules import defects, trainer_defects
from tests.rules.causes import (
    both,
    cut,
    save,
)
from tests.support import WEIGHTS, Report, contents, editing, environment

DEFECTS = [*defects.DEFECTS, *trainer_defects.DEFECTS]


@pytest.mark.parametrize("defect", DEFECTS, ids=lambda defect: defect.code)
def test_a_defect_is_found_and_its_fix_obeys_the_laws(tmp_path, copy_of, defect):
    folder = defect.sample(tmp_path / "checkpoint-2") if callable(defect.sample) else copy_of(defect.sample)
    target = [*(environment(tmp_path / "env", **defect.libraries) if defect.libraries else []), *defect.target.split()]
    folder = (defect.cause and defect.cause(folder)) or folder
    original = contents(folder)
    report = Report("inspect", folder, *target)
    fix = report.finding(defect.code)["fix"]
    assert (report["verdict"], fix and fix["safety"]) == (defect.verdict, defect.safety)
    passing = ("resumes",) if "--" in target else ("resumes", "resumes-if")
    assert report.exit_code == (0 if defect.verdict in passing else 1)
    assert contents(folder) == original

    if defect.safety == "lossy":
        Report("repair", folder, *target)
        assert contents(folder) == original
    repaired = Report("repair", folder, "--lossy", "--allow", defect.code, *target)
    if not fix:
        assert (repaired.exit_code, contents(folder)) == (report.exit_code, original)
        return
    assert repaired.exit_code == 0
    assert repaired.finding(defect.code)["fixed"]
    assert defect.code not in Report("inspect", folder, *target).codes
    once = contents(folder)
    assert Report("repair", folder, "--lossy", *target).exit_code == 0
    assert contents(folder) == once != original
    assert Report("undo", folder).exit_code == 0
    assert contents(folder) == original


def test_every_rule_that_checks_has_a_defect_here():
    # These are tested with their trainers, since their fixes leave a note, or they need other saves or a script.
    elsewhere = {"entry-missing", "newest-wrong", "state-skipped", "weights-exploded"}
    assert {rule.code for rule in all_rules() if rule.check} == {defect.code for defect in DEFECTS} | elsewhere


def test_allow_permits_only_the_fix_that_it_names(healthy):
    both(cut("optimizer.bin"), save("custom_checkpoint_0.pkl", {"shadow": [1]}))(healthy)
    script = defects.SCRIPT.split()
    assert Report("repair", healthy, "--allow", "file-damaged", *script).exit_code == 1
    assert Report("repair", healthy, "--allow", "file-damaged", "--allow", "custom-leftover", *script).exit_code == 0


def other_spelling(key):
    return key.replace("text_model.", "") if "text_model." in key else key.replace(".encoder.", ".text_model.encoder.")


def test_two_spellings_with_the_same_numbers_are_healthy(healthy):
    with editing(healthy / WEIGHTS) as weights:
        weights.update({other_spelling(key): weights[key] for key in list(weights)})
    assert len(weights) == 96
    assert Report("inspect", healthy).codes == set()
