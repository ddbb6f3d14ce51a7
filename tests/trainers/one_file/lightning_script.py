"""A Lightning run with four steps in an epoch, which saves after each epoch."""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Module(lightning.LightningModule):
    def __init__(self, nan_at=None):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.nan_at, self.rates = torch.nn.Linear(4, 2), nan_at, []

    def training_step(self, batch, _):
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        return self.net(batch * (torch.nan if self.global_step == self.nan_at else 1)).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 16)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(folder, steps, ckpt_path=None, nan_at=None, **saving):
    module = Module(nan_at)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saver = ModelCheckpoint(folder, **{"save_top_k": -1, "save_last": True} | saving)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=steps // 4, callbacks=[saver], **quiet)
    data = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
    trainer.fit(module, torch.utils.data.DataLoader(data, 2), ckpt_path=ckpt_path)
    return module


if __name__ == "__main__":
    fit("checkpoints", 16, sys.argv[1], nan_at=13)
