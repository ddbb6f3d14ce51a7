"""A lost optimizer or scheduler is rebuilt from what is known, or not at all. Files of two saves are found."""

import os
import shutil
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from prodigyopt import Prodigy
from torch.optim import lr_scheduler as kinds

from tests import tiny_models
from tests.runs import FolderRun, LoraRun, PlainRun
from tests.support import Report, cli, contents, editing, load
from tests.tiny_models import ATTENTION

ADAM = partial(torch.optim.AdamW, betas=(0.8, 0.95), weight_decay=0.0, fused=True)


def start(optimizer=ADAM, schedule=lambda optimizer: kinds.LambdaLR(optimizer, lambda step: 1 - step / 40)):
    torch.manual_seed(0)
    run = PlainRun({"model": tiny_models.small()}, optimizer=optimizer, scheduled=False)
    run.schedulers = [schedule(run.optimizers[0])]
    return run


def saved_at(run, out, *steps):
    done = 0
    for step in steps:
        folder, done = run.train(step - done).save(out / f"checkpoint-{step}"), step
    return folder


def settings(run):
    return {key: value for key, value in run.optimizers[0].param_groups[0].items() if key != "params"}


def rates(run):
    return [run.train(1).optimizers[0].param_groups[0]["lr"] for _ in range(8)]


@pytest.mark.parametrize("lost", ["optimizer.bin", "scheduler.bin"])
@pytest.mark.parametrize("target", [[], ["--", "python", "mine.py", "--learning_rate", "0.1"]])
def test_nothing_is_made_up_for_a_script_that_is_not_known(tmp_path, lost, target):
    folder = saved_at(start(), tmp_path, 4)
    (folder / lost).unlink()
    before = contents(folder)
    report = Report("repair", folder, "--lossy", *target)
    assert contents(folder) == before
    assert report["verdict"] != "resumes"
    assert any("ckptfix run" in (finding["needs"] or "") for finding in report["findings"])


def test_the_stock_optimizer_is_not_guessed_where_the_run_shows_another(tmp_path):
    run = LoraRun(tiny_models.flux(), tiny_models.FLUX_LAYERS, optimizer=torch.optim.Adamax)
    run.optimizers[0].param_groups[0]["k"] = 2  # As in an optimizer that keeps its history among its settings.
    folder = saved_at(run, tmp_path, 2, 4)
    (folder / "optimizer.bin").unlink()
    assert (Report("repair", folder)["verdict"], (folder / "optimizer.bin").exists()) == ("needs-decision", False)
    shutil.rmtree(tmp_path / "checkpoint-2")
    assert "This is a guess" in Report("repair", folder).finding("optimizer-missing")["fix"]["description"]


@pytest.mark.parametrize(
    "optimizer", [ADAM, partial(torch.optim.RMSprop, alpha=0.5), partial(Prodigy, d_coef=2), torch.optim.Adafactor]
)
def test_a_lost_optimizer_takes_its_settings_from_the_checkpoint_beside_it(tmp_path, optimizer):
    run = start(optimizer)
    folder = saved_at(run, tmp_path, 2, 4)
    (folder / "optimizer.bin").unlink()
    assert "checkpoint-2" in Report("repair", folder).finding("optimizer-missing")["fix"]["description"]
    resumed = start(optimizer).resume(folder)
    assert settings(resumed) == settings(start(optimizer)) | {"lr": settings(run)["lr"]}
    assert resumed.train().optimizers[0].state


@pytest.mark.parametrize("steps", [(4,), (2, 4)])
def test_flags_do_not_rebuild_an_optimizer_that_held_the_settings_of_a_one_cycle(tmp_path, steps):
    one_cycle = partial(kinds.OneCycleLR, max_lr=0.01, total_steps=20)
    folder = saved_at(start(schedule=one_cycle), tmp_path, *steps)
    (folder / "optimizer.bin").unlink()
    flags = "--adam_beta1 0.8 --adam_beta2 0.95 --adam_epsilon 1e-8 --adam_weight_decay 0 --learning_rate 0.01"
    report = Report("repair", folder, "--", "python", "mine.py", *flags.split())
    assert (report.exit_code == 0, "settings-overridden" in report.codes) == (len(steps) == 2, False)
    assert len(steps) == 1 or start(schedule=one_cycle).resume(folder).train(2).optimizers[0].state


def test_another_run_in_the_same_folder_is_no_evidence(tmp_path):
    PlainRun({"model": tiny_models.small(9)}).train().save(tmp_path / "checkpoint-2")
    folder = saved_at(start(), tmp_path, 4)
    (folder / "optimizer.bin").unlink()
    assert Report("repair", folder)["verdict"] == "needs-decision"


@pytest.mark.parametrize(
    ("schedule", "is_rebuilt"),
    [
        (lambda optimizer: kinds.LambdaLR(optimizer, lambda step: 1 - step / 40), True),
        (lambda optimizer: kinds.CosineAnnealingLR(optimizer, 30), True),
        (lambda optimizer: kinds.StepLR(optimizer, 3), True),
        (lambda optimizer: kinds.OneCycleLR(optimizer, 0.1, 30), True),
        (lambda optimizer: kinds.CosineAnnealingWarmRestarts(optimizer, 5), False),
        (lambda o: kinds.SequentialLR(o, [kinds.LinearLR(o), kinds.StepLR(o, 3)], [5]), False),
    ],
)
def test_a_lost_scheduler_is_moved_from_the_checkpoint_beside_it_if_its_kind_allows(tmp_path, schedule, is_rebuilt):
    run = start(schedule=schedule)
    folder = saved_at(run, tmp_path, 2, 4)
    (folder / "scheduler.bin").unlink()
    report = Report("repair", folder)
    assert (report.exit_code, report["written"]) == ((0, ["scheduler.bin"]) if is_rebuilt else (1, []))
    if is_rebuilt:
        assert rates(start(schedule=schedule).resume(folder)) == rates(run)


def test_a_stock_scripts_folder_gets_its_defaults_unless_a_clue_speaks_against_them(tmp_path):
    run = LoraRun(tiny_models.qwen(), ATTENTION).train(2)
    folder = run.save(tmp_path / "adam/checkpoint-2")
    (folder / "optimizer.bin").unlink()
    assert Report("repair", folder, "--", "python", "mine.py")["verdict"] == "needs-decision"
    assert "This is a guess" in Report("repair", folder).finding("optimizer-missing")["fix"]["description"]
    assert load(folder / "optimizer.bin")["param_groups"][0]["weight_decay"] == 1e-4
    run.schedulers[0].base_lrs = [1.0]  # As under Prodigy.
    folder = run.save(tmp_path / "prodigy/checkpoint-2")
    (folder / "optimizer.bin").unlink()
    assert Report("repair", folder)["verdict"] == "needs-decision"


@pytest.mark.parametrize("other", [2, 6])
@pytest.mark.parametrize("files", [["optimizer.bin"], ["scheduler.bin"], ["optimizer.bin", "scheduler.bin"]])
@pytest.mark.parametrize("optimizer", [ADAM, partial(torch.optim.SGD, momentum=0.9)])
def test_state_of_another_checkpoint_is_found_and_that_one_stays_healthy(tmp_path, optimizer, files, other):
    saved_at(start(optimizer), tmp_path, 2, 4, 6)
    for file in files:
        shutil.copy(tmp_path / f"checkpoint-{other}" / file, tmp_path / "checkpoint-4")
    assert "state-mixed" in Report("inspect", tmp_path / "checkpoint-4").codes
    assert Report("inspect", tmp_path / f"checkpoint-{other}").exit_code == 0


def test_an_optimizer_with_another_step_and_rate_than_the_scheduler_is_found_alone(tmp_path):
    folder = saved_at(start(), tmp_path, 2, 4)
    (tmp_path / "checkpoint-2/optimizer.bin").replace(folder / "optimizer.bin")
    report = Report("inspect", folder)
    assert (report.exit_code, report.finding("state-mixed")["severity"]) == (1, "error")


@pytest.mark.parametrize("names", [(1, 2), (6, 12)])
def test_a_lost_scheduler_is_placed_by_the_optimizer_where_names_count_epochs_or_batches(tmp_path, names):
    run = start()
    for name in names:
        folder = run.train(2).save(tmp_path / f"checkpoint-{name}")
    (folder / "scheduler.bin").unlink()
    command = ["--", "python", "mine.py", "--lr_scheduler", "linear", "--lr_warmup_steps", "0"]
    assert Report("repair", folder, *command)["written"] == ["scheduler.bin"]
    assert rates(start().resume(folder)) == rates(run)


def test_nothing_is_borrowed_from_a_run_that_began_again_with_another_rate(tmp_path):
    folder = saved_at(start(), tmp_path, 2, 4)
    for file in folder.iterdir():
        os.utime(file, (1e9, 1e9))
    again = start(schedule=lambda optimizer: kinds.LambdaLR(with_rate(optimizer, 0.5), lambda _: 1))
    saved_at(again, tmp_path, 2)
    report = Report("inspect", tmp_path)
    assert (report.exit_code, cli("latest", tmp_path).exit_code) == (1, 2)
    assert "checkpoint-2 was saved after checkpoint-4" in report.finding("latest-fails")["needs"]
    for file in ("scheduler.bin", "optimizer.bin"):
        (folder / file).unlink()
        assert Report("repair", folder)["written"] == []


def with_rate(optimizer, rate):
    optimizer.param_groups[0]["lr"] = rate
    return optimizer


@pytest.mark.parametrize("lost", ["scheduler.bin", "scheduler_1.bin"])
def test_one_of_two_schedulers_is_missed_and_rebuilt(tmp_path, lost):
    run = PlainRun({"generator": tiny_models.small(), "critic": tiny_models.small(9)}, separate=True)
    folder = saved_at(run, tmp_path, 2, 4)
    (folder / lost).unlink()
    assert Report("repair", folder)["written"] == [lost]


def test_an_ema_that_the_checkpoint_before_has_is_missed(tmp_path):
    folder = saved_at(FolderRun({"unet": tiny_models.unet()}).with_ema(), tmp_path, 1, 2)
    shutil.rmtree(folder / "unet_ema")
    assert Report("inspect", folder).finding("file-missing")["severity"] == "error"


def test_weights_of_an_earlier_checkpoint_are_found_but_not_those_that_set_has_renamed(tmp_path):
    folder = saved_at(start(), tmp_path, 2, 4, 6)
    assert Report("set", folder, "--step", 8)["verdict"] == "resumes"
    shutil.copy(tmp_path / "checkpoint-2/model.safetensors", folder)
    assert "state-mixed" in Report("inspect", folder).codes


def test_a_reset_optimizer_gets_no_warning_and_does_not_rewind_a_lost_scheduler(tmp_path):
    run = start()
    saved_at(run, tmp_path, 4)
    run.train(3).optimizers[0].state.clear()
    folder = run.train(1).save(tmp_path / "checkpoint-8")
    assert Report("inspect", folder, "--strict").exit_code == 0
    (folder / "scheduler.bin").unlink()
    assert Report("repair", folder)["written"] == ["scheduler.bin"]
    assert rates(start().resume(folder)) == rates(run)


def test_an_optimizer_and_a_scheduler_are_rebuilt_together(tmp_path):
    run = start()
    folder = saved_at(run, tmp_path, 2, 4)
    for file in ("optimizer.bin", "scheduler.bin"):
        (folder / file).unlink()
    assert Report("repair", folder)["written"] == ["optimizer.bin", "scheduler.bin"]
    assert rates(start().resume(folder)) == rates(run)


def test_a_rebuilt_optimizer_has_the_rate_that_a_plateau_has_led_to(tmp_path):
    run = start(schedule=lambda optimizer: kinds.ReduceLROnPlateau(optimizer, patience=0))
    plateau = run.schedulers.pop()
    for step in (1, 2):
        run.train(1).schedulers = [plateau]
        plateau.step(float(step))
        folder = run.save(tmp_path / f"checkpoint-{step}")
        run.schedulers = []
    (folder / "optimizer.bin").unlink()
    assert Report("repair", folder).exit_code == 0
    assert load(folder / "optimizer.bin")["param_groups"][0]["lr"] == pytest.approx(1e-4)


def test_a_rebuilt_optimizer_has_the_rate_of_a_scheduler_that_the_script_saved_by_hand(tmp_path):
    run = start(schedule=lambda optimizer: kinds.CosineAnnealingLR(optimizer, 8))
    cosine = run.schedulers[0]
    for step in (2, 4):
        run.schedulers = [cosine]
        run.train(2).schedulers = []
        folder = run.save(tmp_path / f"checkpoint-{step}")
        torch.save({"step": step, "scheduler": cosine.state_dict()}, folder / "extra.pt")
    (folder / "optimizer.bin").unlink()
    assert Report("repair", folder).exit_code == 0
    assert load(folder / "optimizer.bin")["param_groups"][0]["lr"] == cosine.get_last_lr()[0]


def test_moments_that_the_script_has_pruned_have_not_underflowed(tmp_path):
    run = start().train(4)
    for state in run.optimizers[0].state.values():
        state["exp_avg_sq"].view(-1)[::2] = 0
    assert Report("inspect", run.save(tmp_path / "checkpoint-4"), "--strict").exit_code == 0


def test_prodigy_is_not_said_to_have_started_again_for_the_step_that_its_warm_up_leaves_out(tmp_path):
    run = PlainRun({"model": torch.nn.Linear(3, 4)}, optimizer=Prodigy, lr=1.0)
    run.optimizers[0].param_groups[0]["lr"] = 0.0
    folder = run.train(4).save(tmp_path / "checkpoint-4")
    assert (run.optimizers[0].param_groups[0]["k"], "counters-differ" in Report("inspect", folder).codes) == (3, False)


@pytest.mark.parametrize(("lost", "rate"), [("optimizer.bin", 0.01), ("optimizer_1.bin", 0.001)])
def test_a_plateau_schedulers_rate_goes_only_to_its_own_optimizer(tmp_path, lost, rate):
    accelerator, models = Accelerator(cpu=True), [torch.nn.Linear(size, size + 1) for size in (3, 4, 5)]
    optimizers = [torch.optim.Adam(model.parameters(), 0.01) for model in models]
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[1], patience=0)
    accelerator.prepare(*models, *optimizers, plateau)
    for epoch in range(2):
        torch.nn.Sequential(*models)(torch.randn(3)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        plateau.step(1.0)
        accelerator.save_state(tmp_path / f"epoch_{epoch}")
    (tmp_path / "epoch_1" / lost).unlink()
    assert "a new Adam," in str(Report("repair", tmp_path / "epoch_1"))
    assert torch.load(tmp_path / "epoch_1" / lost)["param_groups"][0]["lr"] == pytest.approx(rate)


def test_a_torn_save_gets_no_scaler_if_the_save_before_has_none(tmp_path):
    folder = saved_at(start(), tmp_path, 2, 4)
    for name in ("scheduler.bin", "random_states_0.pkl"):
        (folder / name).unlink()
    assert Report("repair", folder)["written"] == ["scheduler.bin"]


def test_latest_skips_a_save_that_has_lost_an_object_which_the_script_registers(tmp_path):
    folder = saved_at(start(), tmp_path, 2, 4)
    torch.save({"epoch": 1}, tmp_path / "checkpoint-2/custom_checkpoint_0.pkl")
    source = "accelerator.register_for_checkpointing(progress)\naccelerator.load_state(folder)"
    (tmp_path / "mine.py").write_text(source)
    for command in ([], ["--", "python", tmp_path / "mine.py"]):
        assert cli("latest", tmp_path, *command).stdout == f"{folder.parent}/checkpoint-2\n"


def test_the_rng_states_and_the_scheduler_show_the_number_of_processes_under_any_name(tmp_path):
    folder = saved_at(start(), tmp_path, 4).rename(tmp_path / "step_4")
    shutil.copy(folder / "random_states_0.pkl", folder / "random_states_1.pkl")
    with editing(folder / "scheduler.bin") as scheduler:
        scheduler["last_epoch"] = 8
    one, two = (["--", *launch.split(), "mine.py"] for launch in ("python", "torchrun --nproc_per_node 2"))
    assert Report("inspect", folder, *one).finding("processes-differ")["needs"] == "launch with --num_processes 2"
    assert Report("inspect", folder, *two).exit_code == 0


@pytest.mark.parametrize(
    ("groups", "told"),
    [
        ("[{'params': a}, {'params': b}]", "and the script makes 2"),
        ("grouped(a)", "was rebuilt with 1 parameter group"),
    ],
)
def test_an_optimizer_that_was_rebuilt_on_a_guess_is_held_to_the_groups_of_the_script(tmp_path, groups, told):
    folder = LoraRun(tiny_models.qwen(), ATTENTION).train(2).save(tmp_path / "checkpoint-2")
    (folder / "optimizer.bin").unlink()
    assert Report("repair", folder).exit_code == 0
    script = tmp_path / "mine.py"
    script.write_text(f"optimizer = optimizer_cls({groups})\naccelerator.load_state(path)")
    result = cli("inspect", folder, "--", "python", script)
    assert (told in " ".join(result.output.split()), result.exit_code) == (True, int("makes" in told))


FLAGS = "--adam_beta1 0.9 --adam_beta2 0.999 --adam_epsilon 1e-8 --adam_weight_decay 0.01 --learning_rate 0.001"


def lora_with(more):
    """A LoRA run whose optimizer has the adapter's weights and these others of its model."""
    run = LoraRun(tiny_models.flux(), tiny_models.FLUX_LAYERS)
    trained = [parameter for parameter in run.main.parameters() if parameter.requires_grad]
    run.optimizers = [torch.optim.AdamW([*trained, *more(run.main)], 1e-3)]
    run.schedulers = [kinds.LambdaLR(run.optimizers[0], lambda _: 1)]
    return run


@pytest.mark.parametrize("script", ["mine.py", "train_dreambooth_lora_flux.py"])
def test_a_rebuilt_optimizer_has_as_many_slots_as_the_runs_others_whatever_the_flags_say(tmp_path, script):
    folder = saved_at(lora_with(lambda flux: flux.proj_out.parameters()), tmp_path, 2, 4)
    slots = load(folder / "optimizer.bin")["param_groups"][0]["params"]
    (folder / "optimizer.bin").unlink()
    report = Report("repair", folder, "--", "python", script, *FLAGS.split())
    if script != "mine.py":
        assert (report["verdict"], report["written"]) == ("needs-decision", [])
        return
    assert load(folder / "optimizer.bin")["param_groups"][0]["params"] == slots


def test_no_warm_start_changes_the_number_of_slots_that_every_save_of_the_run_has(healthy):
    folder = healthy
    with editing(folder / "optimizer.bin") as saved:
        del saved["state"][saved["param_groups"][0]["params"].pop()]
        saved["state"][0] |= {"exp_avg": torch.ones(7), "exp_avg_sq": torch.ones(7)}
    assert Report("inspect", folder).finding("optimizer-mismatch")["fix"]
    shutil.copytree(folder, folder.with_name("checkpoint-1"))
    before = contents(folder)
    assert (Report("repair", folder, "--lossy").exit_code, contents(folder)) == (1, before)


@pytest.mark.parametrize(("positions", "exit_code"), [((0, 1), 0), ((2, 1), 1), ((1, 3), 1)])
def test_a_scheduler_that_is_behind_is_right_if_the_save_before_shows_that_pace(tmp_path, positions, exit_code):
    folder = saved_at(lora_with(lambda _: ()), tmp_path, 2, 4)
    for step, position in zip((2, 4), positions, strict=True):
        with editing(tmp_path / f"checkpoint-{step}/scheduler.bin") as scheduler:
            scheduler["last_epoch"] = position
    assert Report("inspect", folder, "--layout", "dreambooth-lora-flux").exit_code == exit_code
