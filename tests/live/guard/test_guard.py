"""`ckptfix.guard` around loads. The reference is always a run that was never stopped."""

import tempfile
from pathlib import Path

import pytest
import torch

import ckptfix
from ckptfix import ResumeError
from tests.live.guard.train import main
from tests.support import cli, contents, load, rename_keys

FIRST, RESUME = Path("out/checkpoint-2"), ["--resume_from_checkpoint", "latest"]
FP16 = ["--mixed_precision", "fp16"]
RESTORED = "ckptfix: step 2: 4 of 4 tensors and their optimizer state restored"


def unbroken(train, *flags):
    return train("--output_dir", "reference", *flags, guard=None)["weights"]


@pytest.mark.parametrize("where", ["before_prepare", "after_prepare"])
def test_a_healthy_checkpoint_is_not_touched_and_gets_one_line(train, capsys, where):
    train("--steps", 2, guard=where)
    before = contents(FIRST)
    assert train(*RESUME, guard=where) == {"start": 2, "weights": unbroken(train)}
    assert (capsys.readouterr().err, contents(FIRST)) == (f"{RESTORED}\n", before)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "fault",
    ["hook drops", "hook swaps", "hook crashes", "hook replaces", "hook halves", "replaces parameters", "halves"],
)
def test_what_a_loader_gets_wrong_is_mended(train, capsys, fault, device):
    flags = ["--hooks", *FP16, "--device", device]
    train("--steps", 2, *flags, guard=None)
    reference, before = unbroken(train, *flags), contents(FIRST)
    try:
        unguarded = train(*RESUME, *flags, "--fault", fault, "--steps", 3, guard=None)["weights"]
    except (KeyError, ValueError, AssertionError):
        unguarded = None
    assert unguarded != unbroken(train, *flags, "--steps", 3)
    assert train(*RESUME, *flags, "--fault", fault)["weights"] == reference
    assert RESTORED in capsys.readouterr().err
    assert contents(FIRST) == before


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["--fault", "hook alters"], "weights-not-restored"),
        (["--fault", "starts again"], "weights-not-restored"),
        (["--fault", "new optimizer"], "steps a new optimizer"),
        (["--width", 7], "have other shapes in the process"),
        (["--width", 7, "--fault", "catches"], "have other shapes in the process"),
    ],
)
def test_a_resume_that_differs_takes_no_step(train, flags, told):
    train("--steps", 2, "--hooks")
    before = contents(Path("out"))
    with pytest.raises(ResumeError, match=told):
        train(*RESUME, "--hooks", *flags)
    assert contents(Path("out")) == before


def test_a_crashed_hook_is_not_replaced_if_it_may_load_more(train):
    train("--steps", 2, "--hooks", "--fault", "keeps a file of its own")
    with pytest.raises(ResumeError, match=r"KeyError.*mine\.json"):
        train(*RESUME, "--hooks", "--fault", "keeps a file of its own")


def test_a_script_may_set_its_own_rate_and_is_told_when_the_saved_one_wins(train, capsys):
    train("--steps", 2)
    assert train(*RESUME, "--fault", "sets the rate", "--steps", 3)["start"] == 2
    train(*RESUME, "--learning_rate", 0.5)
    assert "the saved learning rate 0.01 in place of the script's 0.5" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["before_prepare", "after_prepare"])
def test_fp16_parameters_become_fp32_on_a_fresh_start(train, capsys, where, device):
    flags = ["--half", *FP16, "--device", device, "--steps", 2]
    with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
        train(*flags, guard=None)
    train(*flags, guard=where)
    assert "keeping 4 trained parameters in fp32" in capsys.readouterr().err
    assert {tensor.dtype for tensor in load(FIRST / "model.safetensors").values()} == {torch.float32}


def test_fp16_parameters_without_autocast_stop_with_advice(train):
    with pytest.raises(ResumeError, match=r"no autocast.*--mixed_precision fp16"):
        train("--half")


def test_keys_and_a_missing_scaler_are_repaired_for_the_process_and_can_be_undone(train):
    train("--steps", 2, guard=None)
    rename_keys(FIRST, "module.{}".format, "model.safetensors")
    before = contents(FIRST)
    assert train(*RESUME, *FP16)["start"] == 2
    assert (FIRST / "scaler.pt").exists()
    assert "0.weight" in load(FIRST / "model.safetensors")
    assert (cli("undo", FIRST).exit_code, contents(FIRST)) == (0, before)


@pytest.mark.parametrize(("saved", "live"), [("natural", "reversed"), ("reversed", "decay"), ("decay", "natural")])
def test_the_record_moves_each_state_to_its_parameter_in_another_order(train, saved, live):
    train("--steps", 2, "--order", saved)
    assert train(*RESUME, "--order", live)["weights"] == unbroken(train, "--order", live)


def test_a_new_order_is_not_held_against_the_save_before(train):
    train("--steps", 4)
    flags = "--order", "reversed", "--steps", 5
    assert train(*RESUME, *flags)["weights"] == unbroken(train, *flags)
    assert cli("inspect", "out/checkpoint-4").exit_code == 0


def test_without_a_record_an_order_is_left_alone_and_not_called_confirmed(train, capsys):
    train("--steps", 2, "--order", "reversed", guard=None)
    before = contents(FIRST)
    assert train(*RESUME, "--order", "reversed")["weights"] == unbroken(train)
    assert "in the saved order, which nothing confirms" in capsys.readouterr().err
    assert contents(FIRST) == before


def test_without_a_record_other_groups_are_not_guessed_at(train):
    train("--steps", 2, "--order", "decay", guard=None)
    with pytest.raises(ResumeError, match="optimizer-mismatch"):
        train(*RESUME, "--order", "natural")


def test_a_lossy_fix_needs_leave(train, capsys):
    train("--steps", 2, guard=None)
    (FIRST / "optimizer.bin").write_bytes(b"")
    with pytest.raises(ResumeError, match="with --lossy"):
        train(*RESUME)
    assert train(*RESUME, lossy=True)["start"] == 2
    assert "this is a warm start" in capsys.readouterr().err


@pytest.mark.parametrize("gone", [["random_states_0.pkl"], ["optimizer.bin", "scheduler.bin", "random_states_0.pkl"]])
def test_guard_names_the_checkpoint_to_use_and_prepare_resume_returns_it(train, gone):
    assert ckptfix.prepare_resume("out") is None
    train(guard=None)
    for name in gone:
        Path("out/checkpoint-4", name).unlink()
    before = contents(Path("out"))
    with pytest.raises(ResumeError, match=r"Resume from .*checkpoint-2 instead: 2 steps would be lost"):
        train(*RESUME, "--steps", 6)
    assert (ckptfix.prepare_resume("out"), contents(Path("out"))) == (FIRST, before)


def test_prepare_resume_repairs_what_it_returns_and_never_starts_again(train):
    train("--steps", 2, guard=None)
    (FIRST / "optimizer.bin").rename(FIRST / "optimizer (1).bin")
    assert ckptfix.prepare_resume("out") == FIRST
    assert (FIRST / "optimizer.bin").exists()
    (FIRST / "scheduler.bin").write_bytes(b"")
    with pytest.raises(ResumeError, match="won't start again from step 0"):
        ckptfix.prepare_resume("out")


def test_prepare_resume_leaves_to_the_guard_what_only_the_process_can_rebuild(train):
    def prepared(accelerator):
        ckptfix.guard(accelerator, lossy=True)
        assert ckptfix.prepare_resume("out", lossy=True) == FIRST

    train("--steps", 2, guard=None)
    (FIRST / "scheduler.bin").write_bytes(b"")
    assert main(RESUME, prepared)[1]["weights"] == unbroken(train)


def test_a_read_only_folder_is_resumed_from_a_copy_that_then_goes(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    (tmp_path / "tmp").mkdir()
    train("--steps", 2, guard=None)
    rename_keys(FIRST, "module.{}".format, "model.safetensors")
    FIRST.chmod(0o555)
    before = contents(FIRST)
    assert train(*RESUME)["weights"] == unbroken(train)
    assert (contents(FIRST), list((tmp_path / "tmp").glob("ckptfix*"))) == (before, [])
    assert "a temporary copy" in capsys.readouterr().err
    FIRST.chmod(0o755)


def test_a_folder_that_is_being_written_is_not_touched(train):
    train("--steps", 2, guard=None)
    (FIRST / "random_states_0.pkl").unlink()
    with (FIRST / "optimizer.bin").open("wb"), pytest.raises(ResumeError, match="still being written"):
        train(*RESUME, lossy=True)
    assert not (FIRST / ".ckptfix").exists()


def test_weights_that_ckptfix_cannot_read_are_not_called_restored(train, capsys):
    def hooked(accelerator, loads):
        ckptfix.guard(accelerator)
        accelerator.register_save_state_pre_hook(lambda _, weights, out: torch.save([weights.pop()], Path(out, "w.pt")))
        accelerator.register_load_state_pre_hook(
            lambda models, out: models.pop().load_state_dict(torch.load(Path(out, "w.pt"))[0] if loads else {}, False)
        )

    main(["--steps", "2"], lambda accelerator: hooked(accelerator, True))
    with pytest.raises(ResumeError, match="left all 4 trained weights as they began"):
        main(RESUME, lambda accelerator: hooked(accelerator, False))
    assert main(RESUME, lambda accelerator: hooked(accelerator, True))[1]["start"] == 2
    assert "was NOT compared" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_noise_goes_on_where_accelerate_fails_to_load_the_random_state(train, device, monkeypatch):
    flags = ["--device", device, "--noise"]
    train("--steps", 2, *flags, guard=None)
    reference = unbroken(train, *flags)
    monkeypatch.setattr("accelerate.checkpointing.RNG_STATE_NAME", "absent")
    assert train(*RESUME, *flags, "--steps", 3, guard=None)["weights"] != unbroken(train, *flags, "--steps", 3)
    assert train(*RESUME, *flags)["weights"] == reference
