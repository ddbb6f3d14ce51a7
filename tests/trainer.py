"""A small real trainer that shares no code with ckptfix: the reference for what a resume puts in the process."""

import hashlib
import re

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from diffusers import StableDiffusionPipeline, UNet2DConditionModel
from diffusers.optimization import get_scheduler
from diffusers.training_utils import _set_state_dict_into_text_encoder
from diffusers.utils import convert_unet_state_dict_to_peft
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import CLIPTextModel, CLIPTextModelWithProjection

ENCODERS = {"text_encoder": CLIPTextModel, "text_encoder_2": CLIPTextModelWithProjection}
UNET_LAYERS = ["to_q", "to_k", "to_v", "to_out.0"]
CLIP_LAYERS = ["q_proj", "k_proj", "v_proj", "out_proj"]


def digest(value):
    """The hash of samples/*/truth.json: by value, so that a wider dtype gives the same."""
    if isinstance(value, dict):
        data = repr([(key, digest(item)) for key, item in sorted(value.items())]).encode()
    else:
        data = torch.as_tensor(value).detach().double().contiguous().numpy().tobytes()
    return hashlib.sha256(data).hexdigest()[:10]


class Trainer:
    def __init__(self, base, *, text=False, grouped=False, layers=UNET_LAYERS, optimizer=torch.optim.AdamW, **options):
        lr, dtype = options.pop("lr", 1e-2), options.pop("dtype", torch.float32)
        torch.manual_seed(options.pop("seed", 1))
        self.models = {"unet": UNet2DConditionModel.from_pretrained(base, subfolder="unet")}
        for name, encoder in ENCODERS.items():
            if text and (base / name).exists():
                self.models[name] = encoder.from_pretrained(base, subfolder=name)
        groups = []
        for name, model in self.models.items():
            model.requires_grad_(False).to(dtype)
            settings = {"r": 4, "lora_alpha": options.get("r", 4), "init_lora_weights": "gaussian"} | options
            model.add_adapter(LoraConfig(target_modules=layers if name == "unet" else CLIP_LAYERS, **settings))
            groups.append([parameter for parameter in model.parameters() if parameter.requires_grad])
        groups = groups if grouped else [[parameter for group in groups for parameter in group]]
        self.optimizer = optimizer([{"params": group} for group in groups], lr=lr)
        self.scheduler = get_scheduler("constant", self.optimizer)

    @classmethod
    def for_sample(cls, sample):
        return cls(
            sample.base,
            text="--train_text_encoder" in sample.flags,
            grouped=sample.facts["script"].endswith("dreambooth_lora_sdxl.py"),
            use_dora="--use_dora" in sample.flags,
        )

    def parameters(self):
        return {
            re.sub(r"\.default|\.text_model|(?<=vector)\.default\.weight", "", f"{component}.{name}").replace(
                "vector.weight", "vector"
            ): parameter
            for component, model in self.models.items()
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }

    def digests(self):
        return {name: [digest(p), digest(self.optimizer.state.get(p, {}))] for name, p in self.parameters().items()}

    def load_weights(self, source):
        saved = StableDiffusionPipeline.lora_state_dict(source)[0]
        unet = {key.replace("unet.", ""): value for key, value in saved.items() if key.startswith("unet.")}
        set_peft_model_state_dict(self.models["unet"], convert_unet_state_dict_to_peft(unet))
        for name in ENCODERS.keys() & self.models.keys():
            _set_state_dict_into_text_encoder(saved, f"{name}.", self.models[name])

    def resume(self, folder):
        self.load_weights(str(folder))
        self._through_accelerate("load_state", folder)
        return self

    def save(self, folder):
        self._through_accelerate("save_state", folder)
        layers = {f"{name}_lora_layers": get_peft_model_state_dict(model) for name, model in self.models.items()}
        StableDiffusionPipeline.save_lora_weights(folder, **layers)
        return folder

    def train(self, steps):
        """For SD bases only."""
        unet, encoder = self.models["unet"], self.models.get("text_encoder")
        for _ in range(steps):
            noise = torch.randn(1, 4, 8, 8, dtype=unet.dtype)
            states = torch.randn(1, 7, unet.config.cross_attention_dim, dtype=unet.dtype)
            states = encoder(torch.randint(100, (1, 7)))[0] if encoder else states
            torch.nn.functional.mse_loss(unet(noise, 500, states).sample.float(), noise.float()).backward()
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return self

    def _through_accelerate(self, method, folder):
        try:
            accelerator = Accelerator(cpu=True)
            accelerator.prepare(self.optimizer, self.scheduler)
            getattr(accelerator, method)(str(folder))
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
