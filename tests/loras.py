"""Real pipelines with real LoRAs, and what their models compute. No code is shared with ckptfix."""

import diffusers
import safetensors.torch
import torch
import transformers
from peft import LoraConfig, get_peft_model_state_dict

from tests import tiny_models
from tests.stack import lora_metadata
from tests.support import BASES, Report

PIPELINES = {
    "sd": diffusers.StableDiffusionPipeline,
    "sdxl": diffusers.StableDiffusionXLPipeline,
    "sd3": diffusers.StableDiffusion3Pipeline,
    "flux": diffusers.FluxPipeline,
}


def components(family, **changes):
    """The same weights at every call."""
    torch.manual_seed(1)
    projected = transformers.CLIPTextModelWithProjection
    if family in ("sd", "sdxl"):
        config = diffusers.UNet2DConditionModel.load_config(BASES / f"tiny-{family}/unet")
        parts = {"unet": diffusers.UNet2DConditionModel.from_config(config | changes)}
    elif family == "sd3":
        parts = {"transformer": tiny_models.sd3(dual_attention_layers=(0,), **changes)}
    else:
        parts = {"transformer": tiny_models.flux(guidance_embeds=True, **changes)}
    parts["text_encoder"] = tiny_models.clip(projected) if family == "sd3" else tiny_models.clip()
    if family in ("sdxl", "sd3"):
        parts["text_encoder_2"] = tiny_models.clip(projected)
    return {name: model.eval() for name, model in parts.items()}


def pipeline(family, parts):
    kind = PIPELINES[family]
    required, _ = kind._get_signature_keys(kind)
    return kind(**dict.fromkeys(required) | parts, **({"requires_safety_checker": False} if family == "sd" else {}))


def loaded(family, path, **changes):
    parts = components(family, **changes)
    pipeline(family, parts).load_lora_weights(path.parent, weight_name=path.name)
    return parts


def layers_of(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)]


def randomise(model):
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)


def trained(family, folder, keep=lambda layer: True, changes=None, **settings):
    """A LoRA on every layer that is kept, saved as diffusers' scripts save it."""
    parts = components(family, **changes or {})
    for model in parts.values():
        layers = [name for name in layers_of(model) if keep(name)]
        model.add_adapter(LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "|".join(layers)} | settings))
        randomise(model)
    weights = {f"{name}_lora_layers": get_peft_model_state_dict(model) for name, model in parts.items()}
    PIPELINES[family].save_lora_weights(folder, **weights, **lora_metadata(parts))
    return parts


@torch.no_grad()
def output(name, model):
    model.eval()
    generator = torch.Generator().manual_seed(2)

    def noise(*shape):
        return torch.randn(shape, generator=generator)

    config, time = model.config, torch.tensor([0.5])
    if name.startswith("text_encoder"):
        return torch.cat([tensor.flatten() for tensor in model(torch.tensor([[0, 5, 7, 2]])).values()])
    if name == "unet":
        added = {"text_embeds": noise(1, 16), "time_ids": noise(1, 6)} if config.addition_embed_type else None
        return model(noise(1, 4, 8, 8), time, noise(1, 3, config.cross_attention_dim), added_cond_kwargs=added)[0]
    text = {"encoder_hidden_states": noise(1, 3, 8), "pooled_projections": noise(1, 8), "timestep": time}
    if "guidance_embeds" in config:
        return model(noise(1, 4, 4), **text, img_ids=noise(4, 3), txt_ids=noise(3, 3), guidance=time)[0]
    return model(noise(1, 16, 4, 4), **text)[0]


def assert_same_outputs(family, parts, wanted, **changes):
    bare = components(family, **changes)
    for name, model in wanted.items():
        expected = output(name, model)
        assert (output(name, bare[name]) - expected).abs().max() > 0.01, "the LoRA does nothing"
        torch.testing.assert_close(output(name, parts[name]), expected, atol=1e-4, rtol=1e-4)


def export(source, tool, folder, *words):
    """The first file that it wrote."""
    report = Report("export", source, "--to", tool, "--output", folder, *words)
    assert (report.exit_code, report["verdict"]) == (0, "proved"), report
    return folder / report["written"][0]


def pair(stem, outputs=8, inputs=8, rank=2, parts=("lora_down", "lora_up"), alpha=None, dtype=torch.float32):
    tensors = {
        f"{stem}.{parts[0]}.weight": torch.randn(rank, inputs).to(dtype),
        f"{stem}.{parts[1]}.weight": torch.randn(outputs, rank).to(dtype),
    }
    return tensors | ({} if alpha is None else {f"{stem}.alpha": torch.tensor(alpha)})


def save(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(tensors, path, metadata)
    return path


def deltas(tensors):
    """What each layer of a file with alphas adds to its weight, as kohya and ComfyUI compute it."""
    found = {}
    for key, down in tensors.items():
        stem, _, part = key.removesuffix(".weight").rpartition(".")
        if part in ("lora_down", "lora_A"):
            up = tensors[key.replace("lora_down", "lora_up").replace("lora_A", "lora_B")]
            scale = float(tensors.get(f"{stem}.alpha", len(down))) / len(down)
            found[stem] = scale * (up.double().flatten(1) @ down.double().flatten(1)).reshape(-1, *down.shape[1:])
    return found
