"""The scripts of spring 2023 as the target. Their own checkpoint, `dblora-0.14.0`, shows what they load."""

import pytest
import torch

from tests.support import WEIGHTS, Report, contents, environment, load

SPRING = {
    "torch": "2.0.0",
    "diffusers": "0.17.0.dev0",
    "transformers": "4.28.1",
    "accelerate": "0.18.0",
    "numpy": "1.26.4",
}


@pytest.mark.parametrize("by_environment", [True, False])
def test_the_lone_file_of_april_becomes_what_that_script_loads(tmp_path, copy_of, by_environment):
    folder, reference = copy_of("dblora-0.17.0.dev0-apr28"), copy_of("dblora-0.14.0")
    saved = load(folder / "pytorch_lora_weights.bin")
    target = environment(tmp_path / "env", **SPRING) if by_environment else ["--layout", "attn-procs"]
    report = Report("repair", folder, *target)
    assert (report["verdict"], report["removed"]) == ("resumes", ["pytorch_lora_weights.bin"])
    assert {"optimizer.bin", "scheduler.bin"} < set(report["written"])
    for file in ("pytorch_model.bin", "custom_checkpoint_0.pkl"):
        assert list(load(folder / file)) == list(load(reference / file))
        torch.testing.assert_close(
            {f"unet.{k}": v for k, v in load(folder / file).items()}, dict(saved), rtol=0, atol=0
        )


def test_a_checkpoint_of_that_time_keeps_its_files(tmp_path, copy_of):
    report = Report("repair", copy_of("dblora-0.14.0"), *environment(tmp_path / "env", **SPRING))
    assert (report["written"], report["removed"]) == (["scheduler.bin"], [])


def test_the_text_to_image_script_gets_no_second_copy(copy_of):
    folder = copy_of("sd-lora-disk-full")
    report = Report("repair", folder, "--lossy", "--layout", "attn-procs-text-to-image")
    assert (report["removed"], (folder / "custom_checkpoint_0.pkl").exists()) == ([WEIGHTS], False)


def test_a_text_encoder_is_refused(healthy):
    before = contents(healthy)
    assert "no text encoder" in Report("repair", healthy, "--layout", "attn-procs")["error"]
    assert contents(healthy) == before


def test_a_release_whose_loader_is_not_known_gets_no_verdict(tmp_path, broken):
    report = Report("repair", broken, *environment(tmp_path / "env", diffusers="0.18.2"))
    assert (report.exit_code, "LoRA scripts of diffusers 0.18" in report["error"]) == (2, True)
