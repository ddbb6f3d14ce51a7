"""diffusion-pipe needs a GPU, so these folders only have the names that its saver gives."""

import pytest
import torch
from safetensors.torch import save_file

from tests.support import cli, contents


@pytest.mark.parametrize("part", ["", "..", "global_step10", "epoch2"])
def test_its_folders_are_recognised_and_left_alone(tmp_path, part):
    run = tmp_path / "20260820_10-00-00"
    for folder in (run / "global_step10", run / "epoch2"):
        folder.mkdir(parents=True)
    (run / "latest").write_text("global_step10")
    for folder in (run, run / "epoch2"):
        (folder / "wan.toml").write_text("epochs = 2")
    for name in ("layer_01-model_states.pt", "mp_rank_00_model_states.pt"):
        torch.save({"weight": torch.ones(2)}, run / "global_step10" / name)
    (run / "epoch2/adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    lora = {f"diffusion_model.blocks.0.self_attn.q.lora_{part}.weight": torch.ones(2, 2) for part in "AB"}
    save_file(lora, run / "epoch2/adapter_model.safetensors")
    before, result = contents(run), cli("repair", run / part, "--lossy")
    assert (result.exit_code, "diffusion-pipe's" in result.stderr, contents(run)) == (2, True, before)
