"""Verify's report gives the command for whatever `repair` can fix."""

import torch

from tests.support import WEIGHTS, cli, load


def test_a_proved_checkpoint_with_a_fixable_warning_gets_the_repair_command(healthy):
    assert "ckptfix repair" not in cli("verify", healthy).stdout
    torch.save(load(healthy / WEIGHTS), healthy / "pytorch_lora_weights.bin")
    (healthy / WEIGHTS).unlink()
    result = cli("verify", healthy, "--layout", "dreambooth-lora")
    assert (result.exit_code, f"ckptfix repair {healthy} --layout dreambooth-lora\n" in result.stdout) == (0, True)


def test_a_failed_checkpoint_gets_the_repair_command_once(healthy):
    (healthy / "optimizer.bin").unlink()
    printed = cli("verify", healthy).stdout
    assert (printed.count("ckptfix repair"), printed.splitlines()[-1]) == (1, f"Next: ckptfix repair {healthy}")
