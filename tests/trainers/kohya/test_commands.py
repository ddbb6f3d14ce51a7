"""kohya's and musubi's commands: their config files, and where they would end a resumed run."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator

import ckptfix
from ckptfix import ResumeError
from tests.support import Report, cli, contents, load
from tests.trainers.kohya.outputs import musubi, with_notes
from tests.trainers.transformers.runs import KOHYA, kohya

TRAIN = ["--", "accelerate", "launch", "train_network.py"]
QWEN = ["--", "python", "qwen_image_train_network.py", "--lr_scheduler", "cosine", "--lr_warmup_steps", "2"]
ALPHA = next(value for key, value in load(KOHYA / "model.safetensors").items() if key.endswith(".alpha")).item()


@pytest.fixture
def folder():
    return kohya(Path("out/any"))


def configured(text):
    Path("run.toml").write_text(text)
    return [*TRAIN, "--config_file", "run"]


def test_the_config_file_counts_in_any_section_and_typed_flags_override_it(folder):
    command = configured(f"[network]\nnetwork_alpha = {2 * ALPHA}\nnetwork_args = []\nwandb_api_key = 'hidden'")
    report = Report("inspect", folder, *command)
    assert (report.exit_code, "alpha-differs" in report.codes, "hidden" in str(report)) == (1, True, False)
    assert Report("inspect", folder, *command, "--network_alpha", ALPHA).exit_code == 0


def test_a_config_file_that_cannot_be_read_leaves_the_command_unchecked(folder):
    assert "can't read run.toml" in Report("inspect", folder, *configured("= nonsense")).finding("unchecked")["message"]


def test_a_lost_optimizer_gets_the_config_files_settings(folder):
    for name in ("optimizer.bin", "scheduler.bin"):
        (folder / name).unlink()
    arguments = 'optimizer_args = ["weight_decay=0.1", "betas=(0.8, 0.9)"]\nunet_lr = 0.2\ntext_encoder_lr = [0.1]'
    assert Report("repair", folder, *configured(arguments)).exit_code == 0
    groups = load(folder / "optimizer.bin")["param_groups"]
    assert [(group["weight_decay"], group["betas"]) for group in groups] == [(0.1, (0.8, 0.9))] * 2
    assert [group["lr"] for group in groups] == [0.1, 0.2]


@pytest.mark.parametrize("text", ['optimizer_type = "Prodigy"', 'optimizer_args = ["amsgrad=True"]'])
def test_an_optimizer_that_is_not_understood_is_not_made_up(folder, text):
    (folder / "optimizer.bin").unlink()
    assert Report("repair", folder, *configured(text))["verdict"] == "needs-decision"


@pytest.mark.parametrize(
    ("flags", "end", "needs"),
    [
        ("--max_train_epochs 3", "14 of 12", "add --skip_until_initial_step"),
        ("--max_train_steps 12 --skip_until_initial_step", None, None),
        ("--max_train_steps 10", "12 of 10", "add --skip_until_initial_step"),
        ("--max_train_steps 6 --gradient_accumulation_steps 2", None, None),  # It is at the end of an epoch.
        ("--max_train_steps 7 --gradient_accumulation_steps 2", "8 of 7", "add --max_train_steps 5 --initial_step 0"),
        ("--max_train_steps 5 --initial_step 0", None, None),
        ("--max_train_steps 12 --initial_epoch 2", "10 of 12", "add --max_train_steps 10 --initial_step 0"),
    ],
)
def test_kohya_would_start_the_saved_epoch_again(folder, flags, end, needs):
    with_notes(folder, num_batches_per_epoch=4, max_train_steps=12)
    report = Report("inspect", folder, *TRAIN, *flags.split())
    assert report.exit_code == bool(end)
    if end:
        finding = report.finding("run-too-long")
        assert (finding["message"].endswith(end), finding["needs"].endswith(needs)) == (True, True)


@pytest.mark.parametrize(
    ("flags", "needs"),
    [
        ("--max_train_steps 2", "the whole run's length, 12 steps"),
        ("--max_train_epochs 1 --gradient_accumulation_steps 2", "the whole run's length, 12 steps"),
        ("--max_train_epochs 1 --gradient_accumulation_steps 2", "pass --gradient_accumulation_steps 1"),
        ("--max_train_steps 10 --initial_step 0 --lr_scheduler cosine", "num_training_steps=12"),
    ],
)
def test_a_length_of_only_the_steps_that_remain_is_named(folder, flags, needs):
    with_notes(folder, num_batches_per_epoch=4, max_train_steps=12, gradient_accumulation_steps=1)
    report = Report("inspect", folder, *TRAIN, *flags.split())
    assert (report.exit_code, report.finding("run-too-long")["needs"].count(needs)) == (1, 1)


@pytest.mark.parametrize("evidence", ["command", "notes", "layers"])
def test_musubi_is_told_apart_and_gets_no_step_file(evidence):
    state = musubi()
    if evidence != "notes":
        Path("out/lora-000002.safetensors").unlink()
    before = contents(state)
    report = Report("repair", state, *(QWEN if evidence == "command" else []))
    assert (report["checkpoint"]["kind"], report["checkpoint"]["step"], contents(state)) == ("musubi LoRA", 8, before)


def test_the_flags_for_musubi_end_the_run_at_its_step_with_its_rates():
    state = musubi()
    finding = Report("inspect", state, *QWEN, "--max_train_epochs", 4).finding("run-too-long")
    assert finding["message"].endswith("would end at step 24 of 16")
    assert Report("inspect", state).finding("run-too-long")["needs"] == finding["needs"]
    flags = finding["needs"].partition("and add ")[2].split()
    assert flags[:2] == ["--max_train_steps", "8"]
    assert "run-too-long" not in Report("inspect", state, *QWEN, *flags).codes
    function = getattr(transformers.optimization, flags[flags.index("--lr_scheduler_type") + 1].rpartition(".")[2])
    arguments = {word.split("=")[0]: int(word.split("=")[1]) for word in flags if "=" in word}
    schedule = function(torch.optim.SGD([torch.zeros(1)], 1e-3), **arguments).lr_lambdas[0]
    assert 1e-3 * schedule(8) == pytest.approx(load(state / "scheduler.bin")["_last_lr"][0])


def test_a_state_of_a_resumed_run_is_judged_by_the_first_starts_length(folder):
    with_notes(folder, num_batches_per_epoch=4, max_train_steps=5, steps=2)
    with_notes(folder.with_name("any-000001-state"), num_batches_per_epoch=4, max_train_steps=12)
    state = folder.rename(folder.with_name("any-state"))
    assert Report("inspect", state).finding("run-too-long")["message"].endswith("14 of 12")


def test_an_output_name_may_end_in_a_date():
    musubi()
    Path("out/lora-000001-state").rename("out/style-241231-000001-state")
    Path("out/lora-000002-state").rename("out/style-241231-state")
    assert cli("latest", "out").stdout.strip() == "out/style-241231-state"


def test_latest_passes_over_a_state_that_was_cut_short():
    state = musubi()
    assert cli("latest", "out").stdout.strip() == str(state)
    (state / "model.safetensors").write_bytes((state / "model.safetensors").read_bytes()[:100])
    assert cli("latest", "out").stdout.strip() == "out/lora-000001-state"


def network(monkeypatch, alpha, *words):
    """Return an Accelerator that has a network of one layer, built and prepared as kohya does, and a step of it."""
    monkeypatch.setattr(sys, "argv", ["train_network.py", *words])
    net, layer = torch.nn.Module(), torch.nn.Module()
    layer.lora_down, layer.lora_up = torch.nn.Linear(8, 2, bias=False), torch.nn.Linear(2, 8, bias=False)
    layer.register_buffer("alpha", torch.tensor(alpha))
    net.lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_q = layer
    accelerator, optimizer = Accelerator(cpu=True), torch.optim.AdamW(net.parameters())
    ckptfix.guard(accelerator)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    _, optimizer, schedule, _ = accelerator.prepare(net, optimizer, schedule, torch.utils.data.DataLoader(range(4)))

    def train(steps, name):
        for _ in range(steps):
            accelerator.backward(layer.lora_up(layer.lora_down(torch.randn(8))).square().mean())
            optimizer.step()
            schedule.step()
        accelerator.save_state(f"out/{name}-state")

    return accelerator, train


def test_the_hook_gives_the_flags_and_keeps_the_state_that_a_later_step_is_saved_over(monkeypatch, capsys):
    network(monkeypatch, 1.0)[1](6, "lora-step00000006")
    accelerator, train = network(monkeypatch, 1.0, "--max_train_steps", "12")
    accelerator.load_state("out/lora-step00000006-state")
    assert "would end at step 14 of 12; add --skip_until_initial_step" in capsys.readouterr().err
    before = contents(Path("out/lora-step00000006-state"))
    train(6, "lora-step00000006")
    shutil.rmtree("out/lora-step00000006-state")
    (kept,) = Path("out/.ckptfix").rglob("lora-step00000006-state")
    assert contents(kept) == before


def test_the_hook_stops_a_network_with_another_alpha(monkeypatch):
    network(monkeypatch, 1.0)[1](2, "lora")
    with pytest.raises(ResumeError, match="alpha-differs"):
        network(monkeypatch, 2.0)[0].load_state("out/lora-state")


def test_the_hook_takes_an_untrained_weight_that_the_state_dict_copies():
    class Copying(torch.nn.Linear):
        def state_dict(self, *args, **kwargs):
            return {key: tensor.clone() for key, tensor in super().state_dict(*args, **kwargs).items()}

    def start():
        torch.manual_seed(0)
        accelerator, layer = Accelerator(cpu=True), Copying(2, 2)
        ckptfix.guard(accelerator)
        _, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9))
        return accelerator, layer, optimizer

    accelerator, layer, optimizer = start()
    accelerator.backward(layer(torch.zeros(2)).sum())
    optimizer.step()
    accelerator.save_state("out/checkpoint-1")
    accelerator, resumed, _ = start()
    accelerator.load_state("out/checkpoint-1")
    assert torch.equal(resumed.bias, layer.bias)


@pytest.mark.parametrize(
    ("given", "differs"),
    [
        (["conv_dim=2.0", "dropout=0.1"], False),
        (["conv_dim=2", "conv_alpha=1.0", "train_t5xxl=False"], False),
        ([], True),
        (["conv_dim=4"], True),
        (["conv_dim=2", "conv_alpha=8"], True),
    ],
)
def test_the_network_args_are_compared_with_the_notes_of_the_run(given, differs):
    folder = kohya(Path("out/lora-000002-state"))
    with_notes(folder, network_module="networks.lora", network_args='{"conv_dim": "2", "dropout": null}')
    report = Report("inspect", folder, *TRAIN, "--network_module", "networks.lora", "--network_args", *given)
    needs = [finding["needs"] for finding in report["findings"] if finding["code"] == "network-differs"]
    assert needs == (["pass --network_args conv_dim=2"] if differs else [])


@pytest.mark.parametrize(("given", "differs"), [("networks.lora", False), ("lycoris.kohya", True)])
def test_the_network_module_is_compared_with_the_notes_of_the_run(given, differs):
    folder = kohya(Path("out/lora-000002-state"))
    with_notes(folder, network_module="networks.lora")
    assert ("network-differs" in Report("inspect", folder, *TRAIN, "--network_module", given).codes) == differs


def test_a_length_that_nothing_tells_is_listed_as_unchecked(folder):
    report = Report("inspect", folder, *TRAIN, "--max_train_epochs", 3)
    assert any("may train too long" in finding["message"] for finding in report["findings"])


def test_a_unet_rate_that_the_saved_one_overrides_is_named(folder):
    saved = load(folder / "scheduler.bin")["base_lrs"][-1]
    assert "settings-overridden" not in Report("inspect", folder, *TRAIN, "--unet_lr", saved).codes
    report = Report("inspect", folder, *TRAIN, "--unet_lr", 0.123)
    assert "in place of --unet_lr 0.123" in report.finding("settings-overridden")["message"]


@pytest.mark.parametrize(("size", "exit_code"), [(1, 0), (2, 1)])
def test_another_batch_size_changes_a_length_in_epochs(folder, size, exit_code):
    with_notes(folder, num_batches_per_epoch=4, max_train_steps=12, batch_size_per_device=1)
    flags = ["--max_train_epochs", 3, "--skip_until_initial_step", "--train_batch_size", size]
    assert Report("inspect", folder, *TRAIN, *flags).exit_code == exit_code


@pytest.mark.parametrize("kind", ["cosine", "constant"])
def test_another_schedule_than_the_lora_beside_the_state_names_is_warned_of(folder, kind):
    with_notes(folder, lr_scheduler="cosine")
    assert ("logs-differ" in Report("inspect", folder, *TRAIN, "--lr_scheduler", kind).codes) == (kind == "constant")
