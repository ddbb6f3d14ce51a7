import shlex
import struct

import pytest
import torch

from tests.support import Report, Sample, cli, contents, editing, load

LAUNCH = ["--", "accelerate", "launch", "--multi_gpu", "--num_processes"]


def test_two_processes_go_on_with_the_rates_of_one_and_noise_of_their_own_and_back(tmp_path, run, on_ranks):
    first = run()
    folder = first.saved(tmp_path / "checkpoint-6", 6)
    noise, rates = first.noise(), first.train(6)

    def resume(then=None):
        resumed = run().resume(folder)
        outcome = resumed.noise(), resumed.train(3), resumed.weights()
        if then:
            resumed.accelerator.save_state(str(then))
        return outcome

    assert on_ranks(2, resume)[0][1] != pytest.approx(rates[:6])
    assert Report("set", folder, "--num-processes", 2)["written"] == ["random_states_1.pkl", "scheduler.bin"]
    ranks = on_ranks(2, lambda: resume(then=tmp_path / "checkpoint-9"))
    assert ranks[0][0] == noise
    assert len({*ranks[0][0], *ranks[1][0]}) == 6
    assert ranks[0][1] == ranks[1][1] == pytest.approx(rates[:6])
    assert torch.equal(ranks[0][2], ranks[1][2])

    assert Report("set", tmp_path / "checkpoint-9", "--num-processes", 1)["removed"] == ["random_states_1.pkl"]
    assert run().resume(tmp_path / "checkpoint-9").train(3) == pytest.approx(rates[6:])


def test_a_new_rank_has_what_seeding_torch_gives_on_every_device(healthy):
    with editing(healthy / "random_states_0.pkl") as state:
        state["torch_cuda_manual_seed"] = [torch.tensor(list(struct.pack("<QQ", 7, 400)), dtype=torch.uint8)]
    Report("set", healthy, "--num-processes", 4)
    seeds = set()
    for rank in (1, 2, 3):
        state = torch.load(healthy / f"random_states_{rank}.pkl", weights_only=False)
        seed = torch.Generator().set_state(state["torch_manual_seed"]).initial_seed()
        assert torch.equal(state["torch_manual_seed"], torch.Generator().manual_seed(seed).get_state())
        assert bytes(state["torch_cuda_manual_seed"][rank].tolist()) == struct.pack("<QQ", seed, 0)
        seeds.add(seed)
    assert len(seeds) == 3


@pytest.mark.parametrize(
    ("number", "flags", "advice"),
    [
        (1, None, "multiply --gradient_accumulation_steps, or else the batch size, by 2"),
        (1, "--gradient_accumulation_steps 3", "resume with --gradient_accumulation_steps 6"),
        (4, "--train_batch_size 6", "resume with --train_batch_size 3 --gradient_accumulation_steps 1"),
        (3, "--gradient_accumulation_steps 4", "the nearest, --gradient_accumulation_steps 3, makes it 1.12 x"),
    ],
)
def test_it_says_what_keeps_the_batch_size(copy_of, number, flags, advice):
    command = [*Sample("sd-lora-ddp").command, *flags.split()] if flags else []
    report = Report("set", copy_of("sd-lora-ddp"), "--num-processes", number, *command)
    assert any(advice in finding["message"] for finding in report["findings"])


def test_a_launcher_without_a_count_leaves_it_unchecked(copy_of):
    report = Report("inspect", copy_of("sd-lora-ddp"), *LAUNCH[:-1], *Sample("sd-lora-ddp").command[2:])
    assert any("doesn't say how many" in finding["message"] for finding in report["findings"])


def test_the_finding_of_another_count_names_a_command_that_cures_it(copy_of):
    folder = copy_of("sd-lora-ddp")
    before = contents(folder)
    command = [*LAUNCH, 3, *Sample("sd-lora-ddp").command[2:], "--lr_scheduler", "cosine"]
    report = Report("inspect", folder, *command)
    assert report["verdict"] == "resumes-if"
    assert cli(*shlex.split(report.finding("processes-differ")["command"])[1:]).exit_code == 0
    assert (Report("inspect", folder, *command).codes, load(folder / "scheduler.bin")["last_epoch"]) == (
        {"unchecked"},
        6,
    )
    Report("undo", folder)
    assert contents(folder) == before


def test_a_schedule_that_does_not_grow_with_the_processes_is_not_moved(copy_of):
    folder = copy_of("t2ixllora-0.21.4-te")
    with editing(folder / "scheduler.bin") as scheduler:
        scheduler["_last_lr"] = [scheduler["base_lrs"][0] / 2]
    assert (
        "count their schedules differently"
        in Report("set", folder, "--num-processes", 2).finding("settings-changed")["message"]
    )
    report = Report("set", folder, "--num-processes", 2, *Sample("t2ixllora-0.21.4-te").command)
    assert report["written"] == ["random_states_1.pkl"]
