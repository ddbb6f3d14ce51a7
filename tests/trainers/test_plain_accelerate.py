"""Folders that `save_state` wrote with no hooks."""

import argparse
import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from tests import tiny_models
from tests.live.guard.test_habits import adam, start, steps
from tests.runs import PlainRun
from tests.stack import TEXT_MODEL, needs_bare_clip_keys
from tests.support import CASES, Report, cli, contents, editing, environment, load, rename_keys

MINE = [
    "--",
    "python",
    "mine.py",
    "--adam_beta1=0.9",
    "--adam_beta2=0.999",
    "--adam_epsilon=1e-8",
    "--adam_weight_decay=0",
]


def gan(**options):
    return PlainRun({"generator": tiny_models.small(), "critic": tiny_models.small(9)}, separate=True, **options)


def inversion(*kinds):
    encoders = {str(index): tiny_models.clip(kind, vocab_size=198) for index, kind in enumerate(kinds)}
    return PlainRun(encoders, trained=[encoder.get_input_embeddings().weight for encoder in encoders.values()])


@pytest.mark.parametrize("name", ["checkpoint-2", "checkpoint_0", "epoch-1"])
@pytest.mark.parametrize(
    "options", [{}, {"scheduled": False}, {"optimizer": torch.optim.SGD}, {"optimizer": torch.optim.RMSprop}]
)
def test_several_models_optimizers_and_registered_objects_are_healthy(tmp_path, name, options):
    run = gan(**options).train()
    run.registered = [tiny_models.small()]
    folder = run.save(tmp_path / name)
    before = contents(folder)
    report = Report("repair", folder, "--lossy", "--", "python", "mine.py")
    assert (report["verdict"], contents(folder)) == ("resumes", before)
    assert report.codes - {"unchecked"} <= {"order-unconfirmed"}


def test_a_second_optimizer_is_rebuilt_for_its_own_model(tmp_path):
    run = PlainRun({"unet": tiny_models.unet(), "encoder": tiny_models.clip()}, separate=True).train()
    folder = run.save(tmp_path / "checkpoint-2")
    (folder / "optimizer_1.bin").unlink()
    assert Report("repair", folder, *MINE)["written"] == ["optimizer_1.bin"]
    resumed = PlainRun({"unet": tiny_models.unet(), "encoder": tiny_models.clip()}, separate=True).resume(folder)
    assert [bool(optimizer.state) for optimizer in resumed.optimizers] == [True, False]


def test_buffers_are_not_counted_into_a_rebuilt_optimizer(tmp_path):
    folder = PlainRun({"model": tiny_models.small()}).train().save(tmp_path / "checkpoint-2")
    (folder / "optimizer.bin").unlink()
    assert Report("repair", folder, *MINE).exit_code == 0
    assert PlainRun({"model": tiny_models.small()}).resume(folder).train().optimizers[0].state


def test_with_no_scheduler_a_new_optimizer_needs_the_rate(tmp_path):
    folder = PlainRun({"unet": tiny_models.unet()}, scheduled=False).train().save(tmp_path / "checkpoint-2")
    (folder / "optimizer.bin").unlink()
    for target in ([], MINE, ["--", "python", "mine.py", "--learning_rate=0.003"]):
        assert Report("repair", folder, *target)["verdict"] == "needs-decision"
    assert Report("repair", folder, *MINE, "--learning_rate=0.003").exit_code == 0
    assert load(folder / "optimizer.bin")["param_groups"][0]["lr"] == 0.003


def test_a_missing_model_and_a_swapped_optimizer_are_found(tmp_path):
    folder = gan().train().save(tmp_path / "checkpoint-2")
    other = PlainRun({"model": tiny_models.small(20)}).train().save(tmp_path / "other")
    (other / "optimizer.bin").replace(folder / "optimizer_1.bin")
    assert Report("inspect", folder).finding("optimizer-mismatch")["file"] == "optimizer_1.bin"
    (folder / "model.safetensors").unlink()
    report = Report("inspect", folder)
    assert (report["verdict"], report.finding("file-damaged")["message"]) == ("lost", "model.safetensors is missing")


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_a_wrappers_prefix_is_taken_out_only_on_request(tmp_path, prefix):
    run = gan().train()
    folder = run.save(tmp_path / "checkpoint-2")
    rename_keys(folder, lambda key: prefix + key, "model_1.safetensors")
    with pytest.raises(RuntimeError, match="Missing key"):
        gan().resume(folder)
    report = Report("repair", folder, "--lossy")
    assert (report["verdict"], report["written"]) == ("resumes-if", [])
    assert f"ckptfix rename-keys {folder}" in report.finding("keys-leaked")["needs"]
    assert Report("rename-keys", folder)["written"] == ["model_1.safetensors"]
    assert gan().resume(folder).digests() == run.digests()


def test_a_script_of_ones_own_may_still_wrap_its_model(tmp_path):
    folder = (
        PlainRun({"model": torch.compile(tiny_models.small(), backend="eager")}).train().save(tmp_path / "checkpoint-2")
    )
    report = Report("repair", folder, "--", "python", "mine.py")
    assert (report["verdict"], report["written"]) == ("resumes", [])
    assert Report("rename-keys", folder).exit_code == 0
    assert PlainRun({"model": tiny_models.small()}).resume(folder).optimizers[0].state


def test_chained_and_registered_schedulers_are_healthy(tmp_path):
    run = PlainRun({"model": tiny_models.small()})
    run.schedulers = [torch.optim.lr_scheduler.ChainedScheduler(run.schedulers)]
    for name in ("chained", "registered"):
        report = Report("repair", run.train().save(tmp_path / name), "--lossy")
        assert (report["verdict"], report["written"]) == ("resumes", [])
        run.schedulers, run.registered = [], run.schedulers


def test_a_unet_with_its_own_kind_of_lora_and_no_hooks_is_healthy(tmp_path):
    unet = tiny_models.unet().requires_grad_(False)
    unet.add_adapter(LoraConfig(target_modules=["to_q", "to_v"]))
    report = Report("repair", PlainRun({"unet": unet}).train().save(tmp_path / "checkpoint-2"), "--lossy")
    assert (report["verdict"], report["written"]) == ("resumes", [])


def test_layers_that_only_look_like_old_or_leaked_names_are_left(tmp_path):
    inner = torch.nn.ModuleList([torch.nn.ModuleDict({"query": tiny_models.small()})])
    model = torch.nn.ModuleDict({"module": tiny_models.small(), "text_model": tiny_models.small(), "attentions": inner})
    model.register_buffer("mask", torch.full((2, 2), -torch.inf))
    report = Report("repair", PlainRun({"model": model}).train().save(tmp_path / "checkpoint-2"))
    assert (report["verdict"], report["written"]) == ("resumes", [])


def test_textual_inversion_of_diffusers_0_11_comes_back_to_the_bit(copy_of):
    folder = copy_of("ti-0.11.1")
    (truth,) = json.loads((CASES / "ti-0.11.1/truth.json").read_text())["parameters"].values()
    assert Report("repair", folder).exit_code == 0
    (live,) = inversion(transformers.CLIPTextModel).resume(folder).digests().values()
    assert live[:2] == truth


@needs_bare_clip_keys
def test_only_sdxls_first_encoder_changes_its_keys_for_transformers_4(tmp_path):
    start = partial(inversion, transformers.CLIPTextModel, transformers.CLIPTextModelWithProjection)
    run = start().train()
    folder = run.save(tmp_path / "checkpoint-2")
    report = Report("repair", folder, *environment(tmp_path / "env", transformers="4.54.1"))
    assert (report["checkpoint"]["kind"], report["written"]) == ("SDXL textual inversion", ["model.safetensors"])
    assert all(key.startswith("text_model.") for key in load(folder / "model.safetensors"))
    assert Report("repair", folder)["written"] == ["model.safetensors"]
    assert start().resume(folder).digests() == run.digests()


def test_nan_in_an_embedding_is_named_by_row_and_never_zeroed(tmp_path):
    table = f"{TEXT_MODEL}embeddings.token_embedding.weight"
    folder = inversion(transformers.CLIPTextModel).train().save(tmp_path / "checkpoint-2")
    with editing(folder / "model.safetensors") as weights:
        weights[table][[5, 197], 3] = torch.nan
    before = contents(folder)
    report = Report("repair", folder, "--lossy")
    assert (report.exit_code, report["verdict"], contents(folder)) == (1, "lost", before)
    assert report.finding("weights-not-finite")["found"] == f"{table} (rows 5 and 197)"


@pytest.mark.parametrize("has_twin", [False, True])
def test_a_save_over_latest_that_stopped_after_the_weights_is_found(tmp_path, has_twin):
    run = PlainRun({"model": tiny_models.small()})
    latest = run.train().save(tmp_path / "out/latest")
    for file in latest.iterdir():
        earlier = file.stat().st_mtime - (1 if has_twin else 600)
        os.utime(file, (earlier, earlier))
    assert Report("inspect", latest).exit_code == 0
    further = run.train().save(tmp_path / ("out/checkpoint-4" if has_twin else "elsewhere/checkpoint-4"))
    shutil.copyfile(further / "model.safetensors", latest / "model.safetensors")
    assert "stopped half-way" in Report("inspect", latest).finding("state-mixed")["message"]
    (latest / "optimizer.bin").touch()
    assert Report("inspect", latest).exit_code == 0


@pytest.mark.parametrize("extra", [None, "training_args.bin", "trainer_state.json"])
def test_a_loop_that_borrows_the_trainers_file_names_is_left_alone(tmp_path, monkeypatch, extra):
    monkeypatch.chdir(tmp_path)
    model = get_peft_model(tiny_models.unet(), LoraConfig(target_modules=["to_q"]))
    run, folder = PlainRun({"model": model}).train(), tmp_path / "out/checkpoint-2"
    model.save_pretrained(folder)
    torch.save(run.optimizers[0].state_dict(), folder / "optimizer.pt")
    torch.save(run.schedulers[0].state_dict(), folder / "scheduler.pt")
    if extra == "training_args.bin":
        torch.save(argparse.Namespace(per_device_train_batch_size=2), folder / extra)
    elif extra:
        (folder / extra).write_text('{"step": 2}')
    (tmp_path / "mine.py").write_text("optimizer.load_state_dict(torch.load(path))")
    before = contents(folder)
    for report in (Report("repair", folder), Report("repair", folder, *MINE)):
        assert (report.exit_code, report["verdict"], contents(folder)) == (0, "resumes", before)


@pytest.mark.parametrize("saved", ['{"global_step": 2}', '{"global_step": 2, "log_history": []}'])
def test_a_file_called_trainer_state_does_not_outweigh_accelerates_own(tmp_path, monkeypatch, saved):
    monkeypatch.chdir(tmp_path)
    accelerator, model = start(True)
    model, optimizer = accelerator.prepare(model, adam(model))
    steps(accelerator, model, optimizer)
    accelerator.save_state("out/checkpoint-2")
    Path("out/checkpoint-2/trainer_state.json").write_text(saved)
    before = contents(tmp_path)
    assert (Report("repair", "out").exit_code, cli("latest", "out").stdout) == (0, "out/checkpoint-2\n")
    accelerator.load_state("out/checkpoint-2")
    assert contents(tmp_path) == before
    steps(accelerator, model, optimizer)


@pytest.mark.parametrize(
    ("source", "exit_code"),
    [
        ("s = {'a': lambda: S.StepLR(o, 3)}[kind]()\nm, o, s = acc.prepare(m, o, s)", 1),
        ("s = build(o)\nm, o, s = acc.prepare(m, o, s)\no.step()\ns.step()", 1),
        ("s = S.StepLR(o, 3)\nm, o = acc.prepare(m, o)\no.step()\ns.step()", 0),
    ],
)
def test_a_lost_scheduler_is_missed_whatever_the_script_calls_it(tmp_path, monkeypatch, source, exit_code):
    monkeypatch.chdir(tmp_path)
    folder = PlainRun({"model": tiny_models.small()}).train().save(tmp_path / "checkpoint-2")
    (folder / "scheduler.bin").unlink()
    (tmp_path / "mine.py").write_text(f"{source}\nacc.load_state(path)")
    assert Report("inspect", folder, "--", "python", "mine.py").exit_code == exit_code
