"""Saves that are partial, mixed, moved or changed by `set`."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import Report, cli, editing
from tests.trainers.transformers import train
from tests.trainers.transformers.runs import MODEL, STATE, kohya, long_ago, resumed, stating, stopped

OUT = Path("out")


@pytest.mark.parametrize("name", ["a-step00000002-state", "last", "step_2"])
def test_part_of_a_save_is_never_taken_for_no_checkpoint_yet(name):
    folder = kohya(OUT / "any").rename(OUT / name)
    (folder / "optimizer.bin").unlink()
    long_ago(folder)
    result = cli("latest", OUT)
    assert (result.exit_code, f"Skipped {folder}" in result.stderr) == (1, True)


def test_a_broken_state_counts_among_kohyas_and_components_and_logs_do_not():
    for name in ("unet/diffusion_pytorch_model.safetensors", "scheduler/scheduler_config.json", "logs/events"):
        (OUT / name).parent.mkdir(parents=True)
        (OUT / name).touch()
    assert (cli("latest", OUT).exit_code, cli("latest", OUT).output) == (0, "")
    kohya(OUT / "any")
    (OUT / "s4-state").mkdir()
    assert cli("latest", OUT).exit_code == 2
    assert "s4-state" in Report("inspect", OUT)["error"]


@pytest.mark.parametrize("files", [["optimizer.pt"], ["optimizer.pt", "scheduler.pt"]])
def test_the_optimizer_of_the_checkpoint_beside_it_is_disputed(files):
    folder = stopped("full", OUT, 2, 4)
    for file in files:
        shutil.copy(OUT / "checkpoint-2" / file, folder)
    report = Report("inspect", folder)
    assert "the same file as checkpoint-2's" in report.finding("step-disputed")["message"]
    assert (report.exit_code, report.finding("counters-differ").get("command")) == (1, None)


def test_an_older_optimizer_and_scheduler_do_not_outvote_kohyas_record():
    folder = Path(shutil.copytree(kohya(OUT / "any"), OUT / "s4-state"))
    stating("train_state.json", current_step=4)(folder)
    assert Report("inspect", folder).codes == {"step-misrecorded"}
    with editing(folder / "model.safetensors") as weights:
        weights[min(key for key in weights if "lora_up" in key)].mul_(1.01)
    report = Report("repair", folder)
    assert (report.exit_code, "step-disputed" in report.codes) == (1, True)


def test_an_older_optimizer_from_elsewhere_is_told_by_its_rate():
    folder = stopped("full", OUT, 4)
    shutil.copy(stopped("full", Path("other"), 2) / "optimizer.pt", folder)
    assert "where the scheduler has" in Report("inspect", folder).finding("step-disputed")["message"]


@pytest.mark.parametrize("is_repaired", [True, False])
def test_the_later_checkpoints_of_a_warm_start_are_healthy(is_repaired):
    folder = stopped("full", OUT, 2)
    (folder / "optimizer.pt").unlink()
    assert not is_repaired or Report("repair", folder).exit_code == 0
    resumed("full", folder)
    shutil.copytree(OUT / "checkpoint-4", OUT / "backup")
    report = Report("inspect", OUT / "checkpoint-4")
    assert (report["verdict"], report.codes) == ("resumes", {"counters-differ"})
    assert "name" not in report.finding("counters-differ")["message"]


def test_a_rebuilt_scheduler_is_the_same_as_the_lost_one():
    folder, original = stopped("full", OUT, 2), stopped("full", Path("other"), 2)
    (folder / "scheduler.pt").unlink()
    Report("repair", folder)
    assert Report("diff", original, folder).exit_code == 0
    with editing(folder / "scheduler.pt") as scheduler:
        scheduler["lr_lambdas"] = [{"length": 3}] * 2
    assert Report("diff", original, folder).codes == {"scheduler-differs"}
    assert "diff exits 1" in cli("explain", "scheduler-differs").output


def test_the_number_of_processes_is_the_one_that_was_last_set():
    folder = stopped("full", OUT, 2)
    Report("set", folder, "--num-processes", 2)
    offer = Report("inspect", folder, "--", "python", "train.py").finding("processes-differ")["command"]
    assert "--num-processes 1" in offer
    report = Report("set", folder, "--num-processes", 1)
    assert [(row["before"], row["after"]) for row in report["settings"]] == [(2, 1), (2, 1)]
    assert report["findings"][-1]["message"].endswith("--gradient_accumulation_steps 1")


@pytest.mark.parametrize(("command", "warns"), [("", True), ("-- python train.py --max_steps 100", False)])
def test_a_step_past_the_end_of_the_run_is_warned_of(command, warns):
    result = cli("set", stopped("full", OUT, 2), "--step", 50, "--dry-run", *command.split())
    assert (result.exit_code, "ends at step 6" in result.output) == (0, warns)


@pytest.mark.parametrize(("best", "home"), [("checkpoint-4", "new"), ("checkpoint-2", "out")])
def test_a_copy_that_is_the_best_checkpoint_points_at_itself(best, home):
    folder = stopped("full", OUT, 2, 4)
    stating(best_model_checkpoint=f"/old/out/{best}")(folder)
    assert Report("repair", folder, "--output", "new/checkpoint-4").finding("best-missing")["fixed"]
    assert json.loads(Path("new/checkpoint-4", STATE).read_text())["best_model_checkpoint"] == str(
        Path(home, best).absolute()
    )


BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}


def past_its_best():
    """Return the last checkpoint of a run whose best is its first, since it takes a high loss for good."""
    train.finish("out", train.model(), max_steps=4, **BEST)
    assert json.loads(Path("out/checkpoint-4", STATE).read_text())["best_model_checkpoint"] == "out/checkpoint-2"
    return Path("out/checkpoint-4")


def test_a_rebuilt_state_keeps_the_best_checkpoint_from_rotation():
    (past_its_best() / STATE).unlink()
    assert (Report("repair", "out").exit_code, Path("out/checkpoint-4", STATE).exists()) == (1, False)
    assert "best checkpoint so far" in " ".join(cli("repair", "out/checkpoint-4").output.split())
    train.finish("out", train.model(), True, max_steps=8, save_total_limit=2, **BEST)
    assert sorted(path.name for path in Path("out").glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-8"]


def test_a_rebuilt_state_that_knows_no_best_checkpoint_says_so():
    (past_its_best() / STATE).unlink()
    Path("out/checkpoint-2", STATE).unlink()
    assert "names no best checkpoint" in " ".join(cli("inspect", "out/checkpoint-4").output.split())


@pytest.mark.parametrize("spoil", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:1000])])
def test_a_best_checkpoint_without_sound_weights_is_named_and_can_be_forgotten(spoil):
    folder = past_its_best()
    assert Report("inspect", folder).codes == set()
    spoil(Path("out/checkpoint-2", MODEL))
    assert "best-missing" in cli("inspect", "out").output
    assert Report("inspect", folder, "--", "python", "train.py").exit_code == 1
    assert Report("repair", folder, "--lossy").finding("best-missing")["fixed"]
    run = train.trainer("out", train.model(), max_steps=6, **BEST)
    run.train(str(folder))
    assert run.state.best_model_checkpoint == "out/checkpoint-6"
