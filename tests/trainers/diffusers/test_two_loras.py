"""Two LoRAs on one model, each with its own file and its own optimizer, as in distillation."""

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file

from tests import tiny_models
from tests.support import Report


def test_an_optimizer_is_not_held_to_the_other_adapters_file(tmp_path):
    torch.manual_seed(0)
    accelerator, unet, optimizers = Accelerator(cpu=True), tiny_models.unet().requires_grad_(False), {}
    for name in ("gen", "critic"):
        unet.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_v"]), adapter_name=name)
        trained = [parameter for key, parameter in unet.named_parameters() if f".{name}." in key]
        optimizers[name] = accelerator.prepare(torch.optim.AdamW(trained, 0.01))
    for step in range(1, 11):
        for name in ("critic", "gen") if step < 9 else ("critic",):
            unet.set_adapter(name)
            noise = torch.randn(1, unet.config.in_channels, 8, 8)
            prediction = unet(noise, 10, torch.randn(1, 4, unet.config.cross_attention_dim)).sample
            accelerator.backward((prediction - noise).square().mean())
            optimizers[name].step()
            optimizers[name].zero_grad()
        folder = tmp_path / f"checkpoint-{step}"
        accelerator.save_state(folder)
        for name in optimizers:
            save_file(get_peft_model_state_dict(unet, adapter_name=name), folder / f"{name}.safetensors")
    (tmp_path / "mine.py").write_text("accelerator.register_load_state_pre_hook(load); accelerator.load_state(path)")
    report = Report("inspect", folder, "--", "python", tmp_path / "mine.py")
    assert (report.exit_code, report.codes & {"optimizer-mismatch", "state-mixed"}) == (0, set())
