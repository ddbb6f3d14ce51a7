"""A file of the save before is found among several models and optimizers, and one that may rest is left alone."""

import os
import shutil

import pytest
import torch
from prodigyopt import Prodigy
from torch.optim import lr_scheduler

from tests import tiny_models
from tests.runs import FolderRun, LoraRun, PlainRun
from tests.support import WEIGHTS, Report, editing


def gan(**options):
    networks = {"generator": torch.nn.Linear(8, 12), "critic": torch.nn.Linear(12, 3)}
    run = PlainRun(networks, **options)
    run.schedulers = [lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in run.optimizers]
    return run


def saves(run, out, *steps):
    return [run.train().save(out / f"checkpoint-{step}") for step in steps]


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("file", ["model.safetensors", "model_1.safetensors", "optimizer.bin", "scheduler.bin"])
def test_one_file_of_the_save_before_is_found(tmp_path, separate, file):
    earlier, folder = saves(gan(separate=separate), tmp_path, 2, 4)
    assert Report("inspect", folder)["verdict"] == "resumes"
    shutil.copy(earlier / file, folder)
    report = Report("inspect", folder)
    assert (report.exit_code, "state-mixed" in report.codes) == (1, True)


def test_an_optimizer_of_the_save_before_is_found_without_a_scheduler(tmp_path):
    run = gan(separate=True)
    run.schedulers = []
    earlier, folder = saves(run, tmp_path, 2, 4)
    shutil.copy(earlier / "optimizer_1.bin", folder)
    assert Report("inspect", folder).finding("state-mixed")["file"] == "optimizer_1.bin"


def test_exchanged_optimizers_are_found(tmp_path):
    _, folder = saves(gan(separate=True), tmp_path, 2, 4)
    for old, new in (("optimizer", "spare"), ("optimizer_1", "optimizer"), ("spare", "optimizer_1")):
        (folder / f"{old}.bin").rename(folder / f"{new}.bin")
    assert Report("inspect", folder).exit_code == 1


@pytest.mark.parametrize("separate", [False, True])
def test_a_model_may_rest_between_two_saves(tmp_path, separate):
    run = gan(separate=separate)
    saves(run, tmp_path, 2)
    run.models["critic"].requires_grad_(False)
    (folder,) = saves(run, tmp_path, 4)
    assert Report("inspect", folder)["verdict"] == "resumes"


def test_a_second_optimizer_may_take_over_the_same_weights(tmp_path):
    run = PlainRun({"model": torch.nn.Linear(8, 12)}, scheduled=False)
    first, second = run.optimizers[0], torch.optim.SGD(run.main.parameters(), lr=0.1)
    run.train().optimizers = [first, second]
    run.save(tmp_path / "checkpoint-2")
    run.optimizers = [second]
    run.train().optimizers = [first, second]
    assert Report("inspect", run.save(tmp_path / "checkpoint-4"))["verdict"] == "resumes"


def with_plateau(out, period, steps):
    run = PlainRun({"model": torch.nn.Linear(8, 12)}, scheduled=False)
    plateau = lr_scheduler.ReduceLROnPlateau(run.optimizers[0])
    run.registered = [plateau]
    for step in range(1, steps[-1] + 1):
        run.train(1)
        if step % period == 0:
            plateau.step(1.0)
        if step in steps:
            yield run.save(out / f"checkpoint-{step}")


@pytest.mark.parametrize("steps", [(4, 8), (4, 8, 12)])
def test_a_plateau_scheduler_of_the_save_before_is_found(tmp_path, steps):
    *_, earlier, folder = with_plateau(tmp_path, 2, steps)
    shutil.copy(earlier / "custom_checkpoint_0.pkl", folder)
    assert Report("inspect", folder).finding("state-mixed")["file"] == "custom_checkpoint_0.pkl"


@pytest.mark.parametrize("period", [3, 5, 7])
def test_a_plateau_scheduler_may_advance_less_often_than_it_is_saved(tmp_path, period):
    for folder in with_plateau(tmp_path, period, range(2, 20, 2)):
        assert Report("inspect", folder)["verdict"] == "resumes"


class ExportingRun(LoraRun):
    """accelerate saves and loads the model, and the LoRA's file beside it is only an export."""

    def save_hook(self, weights, folder):
        super().save_hook([], folder)


@pytest.fixture
def exporting_script(tmp_path):
    (tmp_path / "mine.py").write_text("accelerator.load_state(path)\npipeline.save_lora_weights(path)")
    return ["--", "python", tmp_path / "mine.py"]


@pytest.mark.parametrize("has_command", [False, True])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_sound_export_hides_no_fault_of_accelerates_file(tmp_path, exporting_script, has_command, is_replaced):
    earlier, folder = saves(ExportingRun(tiny_models.flux(), tiny_models.FLUX_LAYERS), tmp_path, 2, 4)
    command = exporting_script if has_command else []
    assert Report("inspect", folder, *command)["verdict"] == "resumes"
    (folder / "model.safetensors").unlink()
    if is_replaced:
        shutil.copy(earlier / "model.safetensors", folder)
    assert Report("inspect", folder, *command).exit_code == 1


def test_an_export_that_the_script_never_loads_may_be_cut_short(tmp_path, exporting_script):
    (folder,) = saves(ExportingRun(tiny_models.flux(), tiny_models.FLUX_LAYERS), tmp_path, 2)
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-100])
    assert Report("inspect", folder, *exporting_script).exit_code == 0


@pytest.mark.parametrize(("position", "exit_code"), [(4, 0), (3, 1)])
def test_another_base_rate_counts_only_at_another_position(tmp_path, position, exit_code):
    _, folder = saves(gan(), tmp_path, 2, 4)
    with editing(folder / "scheduler.bin") as scheduler:
        scheduler.update(base_lrs=[0.5], last_epoch=position)
    assert Report("inspect", folder).exit_code == exit_code


def spaced_out(*folders):
    """Give the saves the times of a real run, an hour apart."""
    for hour, folder in enumerate(folders):
        for file in folder.iterdir():
            os.utime(file, (1e9 + 3600 * hour,) * 2)
    return folders


class Momentum(torch.optim.SGD):
    """Its state has no count of steps, like Lion's."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, lr=lr, momentum=0.9)


class CountsByGroup(Momentum):
    def step(self):
        for group in self.param_groups:
            group.update(k=group.get("k", 0) + 1, weight_sum=1.0)
        super().step()


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2])
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, Momentum, CountsByGroup])
@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.bin"])
def test_only_the_save_that_got_the_copy_is_blamed(tmp_path, file, optimizer, direction, copy):
    run = PlainRun({"model": torch.nn.Linear(8, 12)}, optimizer=optimizer)
    origin, damaged = spaced_out(*saves(run, tmp_path, 2, 4))[::direction]
    copy(origin / file, damaged)
    assert "state-mixed" in Report("inspect", damaged).codes
    assert Report("inspect", origin).exit_code == 0


@pytest.mark.parametrize("file", ["model_1.safetensors", "optimizer_1.bin"])
def test_one_of_several_files_from_a_later_save_is_found(tmp_path, file):
    run = gan(separate=True)
    run.schedulers = []
    damaged, origin = spaced_out(*saves(run, tmp_path, 2, 4))
    shutil.copy(origin / file, damaged)
    assert Report("inspect", damaged).finding("state-mixed")["file"] == file
    assert Report("inspect", origin).exit_code == 0


@pytest.mark.parametrize("owner", [0, 1])
def test_the_one_scheduler_of_two_optimizers_is_found(tmp_path, owner):
    run = gan(separate=True)
    run.schedulers = [run.schedulers[owner]]
    earlier, folder = saves(run, tmp_path, 2, 4)
    assert Report("inspect", folder).exit_code == 0
    shutil.copy(earlier / "scheduler.bin", folder)
    assert Report("inspect", folder).finding("state-mixed")["file"] == "scheduler.bin"


def twins(**options):
    return PlainRun({"first": torch.nn.Linear(8, 12), "second": torch.nn.Linear(8, 12)}, **options)


@pytest.mark.parametrize("file", ["model.safetensors", "model_1.safetensors"])
def test_one_of_two_models_with_the_same_shapes_is_found(tmp_path, file):
    _, earlier, folder = saves(twins(separate=True), tmp_path, 2, 4, 6)
    shutil.copy(earlier / file, folder)
    assert Report("inspect", folder).finding("state-mixed")["file"] == file


@pytest.mark.parametrize("resting", ["first", "second"])
def test_one_of_two_models_with_the_same_shapes_may_rest(tmp_path, resting):
    run = twins(separate=True)
    saves(run, tmp_path, 2, 4)
    run.models[resting].requires_grad_(False)
    (folder,) = saves(run, tmp_path, 6)
    assert Report("inspect", folder).exit_code == 0


def test_a_frozen_teacher_may_come_before_its_student(tmp_path):
    teacher, student = tiny_models.unconditional().requires_grad_(False), tiny_models.unconditional()
    *_, folder = saves(PlainRun({"teacher": teacher, "student": student}), tmp_path, 2, 4, 6)
    assert (Report("inspect", folder).exit_code, Report("inspect", tmp_path).codes) == (0, set())


def test_a_students_stale_optimizer_is_found_beside_a_frozen_teacher(tmp_path):
    student, critic = tiny_models.small(), torch.nn.Linear(7, 13)
    run = PlainRun({"student": student, "critic": critic}, separate=True)
    run.models["teacher"] = tiny_models.small().requires_grad_(False)
    earlier, folder = saves(run, tmp_path, 2, 4)
    assert Report("inspect", folder).exit_code == 0
    for name in ("optimizer.bin", "scheduler.bin"):
        shutil.copy(earlier / name, folder)
    assert Report("inspect", folder).finding("state-mixed")["file"] == "optimizer.bin"


def test_a_model_of_the_save_before_is_found_beside_its_ema(tmp_path):
    run = PlainRun({"unet": tiny_models.unconditional(), "head": torch.nn.Linear(7, 13)}).with_ema()
    run.registered = [run.ema]
    earlier, folder = saves(run, tmp_path, 2, 4)
    shutil.copy(earlier / "model.safetensors", folder)
    assert Report("inspect", folder).finding("state-mixed")["file"] == "model.safetensors"


def test_stale_weights_are_found_in_a_model_whose_training_has_only_begun(tmp_path):
    run = gan(separate=True)
    run.models["critic"].requires_grad_(False)
    (earlier,) = saves(run, tmp_path, 2)
    run.models["critic"].requires_grad_(True)
    (folder,) = saves(run, tmp_path, 4)
    assert Report("inspect", folder).exit_code == 0
    shutil.copy(earlier / "model_1.safetensors", folder)
    assert Report("inspect", folder).finding("state-mixed")["file"] == "model_1.safetensors"


def test_where_names_count_epochs_the_save_with_the_original_optimizer_is_not_blamed(tmp_path):
    run = PlainRun({"model": torch.nn.Linear(8, 12)}, scheduled=False)
    earlier, later = (run.train().train().save(tmp_path / f"epoch_{epoch}") for epoch in (0, 1))
    shutil.copy(earlier / "optimizer.bin", later)
    assert [Report("inspect", folder).exit_code for folder in (earlier, later)] == [0, 1]


def test_an_optimizer_with_fewer_slots_than_the_one_before_is_of_another_run(tmp_path):
    _, folder = saves(PlainRun({"model": torch.nn.Linear(8, 12)}), tmp_path / "run", 2, 4)
    _, other = saves(PlainRun({"model": torch.nn.Linear(8, 12, bias=False)}), tmp_path / "other", 2, 4)
    shutil.copy(other / "optimizer.bin", folder)
    assert "1 slot" in Report("inspect", folder).finding("state-mixed")["message"]


@pytest.mark.parametrize("steps", [[2], [2, 4]])
def test_two_schedulers_on_one_optimizer_are_no_sign_of_a_lost_one(tmp_path, steps):
    run = PlainRun({"model": torch.nn.Linear(8, 12)})
    run.schedulers = [lr_scheduler.LinearLR(run.optimizers[0]), lr_scheduler.ExponentialLR(run.optimizers[0], 0.9)]
    report = Report("inspect", saves(run, tmp_path, *steps)[-1])
    assert (report["verdict"], report.codes) == ("resumes", {"order-unconfirmed"})


def test_a_rate_that_was_lowered_by_hand_before_the_save_is_only_noted(tmp_path):
    run = PlainRun({"model": torch.nn.Linear(8, 12)})
    saves(run, tmp_path, 2)
    run.train().optimizers[0].param_groups[0]["lr"] *= 0.1
    report = Report("inspect", run.save(tmp_path / "checkpoint-4"))
    assert (report.exit_code, "set it by hand" in report.finding("unchecked")["message"]) == (0, True)


def test_a_scheduler_that_went_back_at_the_same_rate_is_noted(tmp_path):
    run = PlainRun({"model": torch.nn.Linear(8, 12)})
    first, _, folder = [run.train().save(tmp_path / f"epoch_{epoch}") for epoch in (0, 1, 7)]
    assert "unchecked" not in Report("inspect", folder).codes
    shutil.copy(first / "scheduler.bin", folder)
    assert "has not advanced since epoch_1" in str(Report("inspect", folder)["findings"])


def test_weights_from_another_start_are_noted(tmp_path):
    folder, other = (saves(PlainRun({"model": torch.nn.Linear(32, 32)}), tmp_path / n, 2, 4, 6)[-1] for n in "ab")
    assert "unchecked" not in Report("inspect", folder).codes
    shutil.copy(other / "model.safetensors", folder)
    assert "is unlike that of checkpoint-4" in Report("inspect", folder).finding("unchecked")["message"]


@pytest.mark.parametrize("file", ["model.safetensors", "model_1.safetensors"])
def test_one_of_several_models_from_two_saves_before_is_found(tmp_path, file):
    first, _, folder = saves(gan(separate=True), tmp_path, 2, 4, 6)
    shutil.copy(first / file, folder)
    assert Report("inspect", folder).finding("state-mixed")["file"] == file
    assert Report("inspect", first).exit_code == 0


def test_the_weights_of_an_earlier_ema_beside_this_ones_count_are_found(tmp_path):
    earlier, folder = saves(FolderRun({"unet": tiny_models.unet()}).with_ema(), tmp_path, 2, 4)
    file = "unet_ema/diffusion_pytorch_model.safetensors"
    shutil.copy(earlier / file, folder / file)
    assert Report("inspect", folder).finding("state-mixed")["file"] == file
    assert Report("inspect", earlier).exit_code == 0


def test_a_registered_object_that_has_stopped_changing_is_noted(tmp_path):
    run = PlainRun({"model": torch.nn.Linear(8, 12)})
    run.registered = [run.main]
    _, earlier, folder = saves(run, tmp_path, 2, 4, 6)
    shutil.copy(earlier / "custom_checkpoint_0.pkl", folder)
    assert "custom_checkpoint_0.pkl is the same as in checkpoint-4" in str(Report("inspect", folder)["findings"])


@pytest.mark.parametrize("has_several_models", [False, True])
def test_weights_from_many_saves_before_are_found(tmp_path, has_several_models):
    run = gan(separate=True) if has_several_models else PlainRun({"model": torch.nn.Linear(8, 12)})
    first, *_, folder = saves(run, tmp_path, *range(2, 16, 2))
    shutil.copy(first / "model.safetensors", folder)
    assert "checkpoint-2" in Report("inspect", folder).finding("state-mixed")["message"]


def test_states_that_have_traded_slots_in_every_block_are_found(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(6)))
    _, folder = saves(PlainRun({"model": model}), tmp_path, 4, 6)
    assert Report("inspect", folder).exit_code == 0
    with editing(folder / "optimizer.bin") as saved:
        saved["state"] = {slot: saved["state"][slot ^ 1] for slot in saved["state"]}
    assert "other slots" in Report("inspect", folder).finding("state-mixed")["message"]


def test_prodigys_states_that_have_changed_slots_are_found_by_their_initial_weights(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(3)))
    _, folder = saves(PlainRun({"model": model}, optimizer=Prodigy, lr=1.0), tmp_path, 2, 4)
    assert Report("inspect", folder).exit_code == 0
    with editing(folder / "optimizer.bin") as saved:
        saved["state"][0], saved["state"][1] = saved["state"][1], saved["state"][0]
    assert "other slots" in Report("inspect", folder).finding("state-mixed")["message"]
