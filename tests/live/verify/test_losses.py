"""Each family's loss, called directly on a tiny real model."""

import inspect

import diffusers
import pytest
import torch
import transformers

from ckptfix.live.verify.built.runs import Run
from ckptfix.live.verify.cpu_half import rounded_products
from tests import tiny_models
from tests.tiny_transformers import BUILDERS

ROTARY_WITH_IMAGE = {"in_channels": 8, "use_rotary_positional_embeddings": True}
WAN_WITH_IMAGE = {"in_channels": 36, "image_dim": 4, "added_kv_proj_dim": 16}
VARIANTS = {name: (name, {}) for name in BUILDERS} | {
    "Klein": ("Flux2Transformer2DModel", {"guidance_embeds": False}),
    "Qwen-Image-Edit": ("QwenImageTransformer2DModel", {"zero_cond_t": True}),
    "Qwen-Image-Layered": ("QwenImageTransformer2DModel", {"use_additional_t_cond": True, "use_layer3d_rope": True}),
    "Sana Sprint": ("SanaTransformer2DModel", {"guidance_embeds": True}),
    "CogView4 with a control image": ("CogView4Transformer2DModel", {"in_channels": 8}),
    "aMUSEd 512": ("UVit2DModel", {"downsample": True, "upsample": True}),
    "Wan from an image": ("WanTransformer3DModel", WAN_WITH_IMAGE),
    "Wan from two frames": ("WanTransformer3DModel", WAN_WITH_IMAGE | {"pos_embed_seq_len": 6}),
    "CogVideoX from an image": (
        "CogVideoXTransformer3DModel",
        ROTARY_WITH_IMAGE | {"use_learned_positional_embeddings": True},
    ),
    "CogVideoX 1.5": ("CogVideoXTransformer3DModel", ROTARY_WITH_IMAGE | {"patch_size_t": 2, "ofs_embed_dim": 8}),
    "Cosmos 2.5": (
        "CosmosTransformer3DModel",
        {"in_channels": 5, "use_crossattn_projection": True, "encoder_hidden_states_channels": 8},
    ),
}
# The loss doesn't depend on these parameters, in the scripts either.
UNUSED = {
    "QwenImageTransformer2DModel": ("transformer_blocks.1.attn.to_add_out", "transformer_blocks.1.txt_mlp"),
    "PriorTransformer": ("clip_mean", "clip_std"),
}


def without_gradient(models, frozen=None, dtype=torch.float32):
    """Take a step as verify does, and return the names of the parameters that it doesn't reach."""
    run = Run(None, models, is_real=True, frozen=frozen or {}, noise_scheduler=diffusers.DDPMScheduler())
    device, is_half = torch.device("cpu"), dtype != torch.float32
    for model in run.bare.values():
        model.train()
    run.save_memory()
    with rounded_products(device, is_half=is_half):
        with torch.autocast(device.type, dtype, enabled=is_half):
            loss = run.loss(0, device, dtype)
        loss.backward()
    named = [pair for model in models.values() for pair in model.named_parameters()]
    assert loss.isfinite()
    assert all(parameter.grad is None or parameter.grad.isfinite().all() for _, parameter in named)
    return [name for name, parameter in named if parameter.grad is None]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_step_in_fp16_reaches_every_layer(variant):
    name, overrides = VARIANTS[variant]
    if hasattr(diffusers, name) and set(overrides) - set(inspect.signature(getattr(diffusers, name)).parameters):
        pytest.skip(f"this diffusers has no {variant}")
    torch.manual_seed(0)
    missed = without_gradient({"transformer": BUILDERS[name](**overrides)}, dtype=torch.float16)
    assert [path for path in missed if not path.startswith(UNUSED.get(name, ()))] == []


def test_kandinskys_decoder_is_prompted_with_an_image():
    image = {"addition_embed_type": "image", "encoder_hid_dim_type": "image_proj", "encoder_hid_dim": 6}
    assert without_gradient({"unet": tiny_models.unet(**image, out_channels=8)}) == []


def test_amused_trains_its_text_encoder():
    sizes = {"hidden_size": 8, "projection_dim": 8, "num_attention_heads": 2}
    encoder = tiny_models.clip(transformers.CLIPTextModelWithProjection, **sizes)
    assert without_gradient({"transformer": BUILDERS["UVit2DModel"](), "text_encoder": encoder}) == []


def test_a_t2i_adapter_steers_the_unet():
    unet = tiny_models.unet()
    adapter = BUILDERS["T2IAdapter"](channels=unet.config.block_out_channels)
    assert without_gradient({"t2iadapter": adapter}, {"unet": unet}) == []
    assert unet.conv_out.weight.grad is not None
