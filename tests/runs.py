"""Real runs of any models through accelerate, with the hooks of each kind of script. No code is shared with ckptfix."""

from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from diffusers import FluxPipeline
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel
from diffusers.utils import convert_unet_state_dict_to_peft
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer

from tests.stack import lora_metadata
from tests.trainer import digest


class PlainRun:
    """No hooks: accelerate saves the models itself."""

    def __init__(self, models, *, optimizer=torch.optim.AdamW, separate=False, trained=None, scheduled=True, lr=1e-3):
        self.models, self.ema, self.registered = models, None, []
        each = [[p for p in model.parameters() if p.requires_grad] for model in models.values()]
        each = [trained] if trained else each if separate else [[p for group in each for p in group]]
        self.optimizers = [optimizer(parameters, lr=lr) for parameters in each]
        self.schedulers = [get_scheduler("constant", optimizer) for optimizer in self.optimizers if scheduled]

    def train(self, steps=2):
        for _ in range(steps):
            self.loss().backward()
            for stepper in (*self.optimizers, *self.schedulers):
                stepper.step()
            for model in self.models.values():
                model.zero_grad()
            if self.ema:
                self.ema.step(self.main.parameters())
        return self

    def loss(self):
        return sum((p * torch.randn_like(p)).sum() for model in self.models.values() for p in model.parameters())

    @property
    def main(self):
        return next(iter(self.models.values()))

    def with_ema(self):
        self.ema = EMAModel(self.main.parameters(), model_cls=type(self.main), model_config=self.main.config)
        return self

    def digests(self):
        """Of each trained parameter, its optimizer state and its EMA."""
        held = {id(p): o.state.get(p, {}) for o in self.optimizers for group in o.param_groups for p in group["params"]}
        shadows = dict(zip(map(id, self.main.parameters()), self.ema.shadow_params, strict=True)) if self.ema else {}
        return {
            f"{component}.{name}": [digest(value) for value in (p, held[id(p)], shadows.get(id(p), 0))]
            for component, model in self.models.items()
            for name, p in model.named_parameters()
            if id(p) in held
        }

    def save(self, folder, **options):
        with self._accelerator() as accelerator:
            accelerator.register_save_state_pre_hook(lambda _, weights, out: self.save_hook(weights, Path(out)))
            accelerator.save_state(str(folder), **options)
        return folder

    def resume(self, folder):
        with self._accelerator() as accelerator:
            accelerator.register_load_state_pre_hook(lambda models, source: self.load_hook(models, Path(source)))
            accelerator.load_state(str(folder))
        return self

    def save_hook(self, weights, folder):
        pass

    def load_hook(self, models, folder):
        pass

    @contextmanager
    def _accelerator(self):
        try:
            accelerator = Accelerator(cpu=True)
            accelerator.prepare(*self.models.values(), *self.optimizers, *self.schedulers)
            accelerator.register_for_checkpointing(*self.registered)
            yield accelerator
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


class FolderRun(PlainRun):
    """Each model in a folder of its own."""

    shard_size = "10GB"

    def save_hook(self, weights, folder):
        weights.clear()
        for component, model in self.models.items():
            model.save_pretrained(folder / component, max_shard_size=self.shard_size)
        if self.ema:
            self.ema.save_pretrained(folder / f"{next(iter(self.models))}_ema")

    def load_hook(self, models, folder):
        models.clear()
        for component, model in self.models.items():
            model.load_state_dict(type(model).from_pretrained(folder / component).state_dict())
        if self.ema:
            saved = EMAModel.from_pretrained(folder / f"{next(iter(self.models))}_ema", type(self.main))
            self.ema.load_state_dict(saved.state_dict())


class LoraRun(PlainRun):
    """A transformer's LoRA in `pytorch_lora_weights.safetensors`."""

    def __init__(self, model, layers, *, records=False, optimizer=torch.optim.AdamW, **lora):
        config = LoraConfig(**{"r": 4, "lora_alpha": lora.get("r", 4), "init_lora_weights": "gaussian"} | lora)
        config.target_modules = layers
        self.records = records
        super().__init__({"transformer": self.adapted(model.requires_grad_(False), config)}, optimizer=optimizer)

    def adapted(self, model, config):
        model.add_adapter(config)
        return model

    def outputs(self):
        """Of each adapted layer, for random inputs."""
        for layer in self.main.modules():
            if isinstance(layer, LoraLayer):
                weight = layer.base_layer.weight
                yield layer(torch.randn(3, *weight.shape[1:], dtype=weight.dtype))

    def loss(self):
        return sum((output - torch.randn_like(output)).square().mean() for output in self.outputs())

    def save_hook(self, weights, folder):
        weights.clear()
        metadata = lora_metadata(self.models) if self.records else {}
        FluxPipeline.save_lora_weights(folder, get_peft_model_state_dict(self.main), **metadata)

    def load_hook(self, models, folder):
        models.clear()
        saved = FluxPipeline.lora_state_dict(str(folder))
        adapter = {
            key.removeprefix("transformer."): value for key, value in saved.items() if key.startswith("transformer.")
        }
        set_peft_model_state_dict(self.main, convert_unet_state_dict_to_peft(adapter))


class PeftRun(LoraRun):
    """PEFT's own files, as PixArt's script has them."""

    def adapted(self, model, config):
        return get_peft_model(model, config)

    def save_hook(self, weights, folder):
        weights.clear()
        self.main.save_pretrained(folder)

    def load_hook(self, models, folder):
        models.clear()
        self.main.load_adapter(folder, "default", is_trainable=True)
