"""Fine-tune a pretrained model for a few steps, and verify the result. It downloads google/ddpm-cifar10-32 (140 MB).

python benchmarks/verify_pretrained.py WORK
"""

import subprocess
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel

MODEL, STEPS = "google/ddpm-cifar10-32", 20


def main(work):
    torch.manual_seed(0)
    unet, noising = UNet2DModel.from_pretrained(MODEL).train(), DDPMScheduler.from_pretrained(MODEL)
    average = EMAModel(unet.parameters(), model_cls=UNet2DModel, model_config=unet.config)
    optimizer, accelerator = torch.optim.AdamW(unet.parameters(), lr=1e-5), Accelerator(cpu=True)
    optimizer, scheduler = accelerator.prepare(optimizer, get_scheduler("constant", optimizer))
    for _ in range(STEPS):
        images = torch.nn.functional.interpolate(torch.rand(4, 3, 4, 4) * 2 - 1, size=32, mode="bilinear")
        noise, times = torch.randn_like(images), torch.randint(1000, (len(images),))
        accelerator.backward(
            torch.nn.functional.mse_loss(unet(noising.add_noise(images, noise, times), times).sample, noise)
        )
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        average.step(unet.parameters())
    folder = work / f"checkpoint-{STEPS}"
    accelerator.save_state(str(folder))
    unet.save_pretrained(folder / "unet")
    average.save_pretrained(folder / "unet_ema")
    return subprocess.run([sys.executable, "-m", "ckptfix", "verify", folder], check=False).returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
