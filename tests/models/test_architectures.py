"""The tables of parameter order, against the real models."""

import random

import diffusers
import pytest
import transformers

from ckptfix.core.checkpoint import Name
from ckptfix.models import architectures
from tests import tiny_models
from tests.support import Sample

RELEASE = tuple(map(int, diffusers.__version__.split(".")[:2]))
ADDED_ATTENTION = {
    "down_block_types": ["ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"],
    "up_block_types": ["SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"],
    "mid_block_type": "UNetMidBlock2DSimpleCrossAttn",
}
MODELS = {
    "deep UNet": lambda: tiny_models.unet(transformer_layers_per_block=11, num_class_embeds=3, time_cond_proj_dim=4),
    "DeepFloyd": lambda: tiny_models.unet(**ADDED_ATTENTION, encoder_hid_dim=64, addition_embed_type="text"),
    "unconditional": tiny_models.unconditional,
    "ControlNet": tiny_models.controlnet,
    "CLIP": lambda: tiny_models.clip(num_hidden_layers=12),
    "CLIP with projection": lambda: tiny_models.clip(transformers.CLIPTextModelWithProjection),
    "Flux": lambda: tiny_models.flux(num_layers=11, guidance_embeds=True),
    "Flux ControlNet": lambda: tiny_models.flux(diffusers.FluxControlNetModel),
    "SD3.5": lambda: tiny_models.sd3(qk_norm="rms_norm", dual_attention_layers=(0,)),
    "SD3 ControlNet": lambda: tiny_models.sd3(diffusers.SD3ControlNetModel),
    "PixArt": tiny_models.pixart,
}


def names(keys):
    return tuple(Name("model", *key.removeprefix("text_model.").rpartition(".")[::2]) for key in keys)


@pytest.mark.parametrize("kind", MODELS)
def test_the_order_is_the_real_models(kind):
    model = MODELS[kind]()
    architecture = architectures.BY_CLASS[type(model).__name__]
    if architecture.changed and architecture.changed > RELEASE:
        architecture = architecture.old
    saved = [name for name in names(model.state_dict()) if not architecture.is_buffer(name)]
    assert architecture.sort(random.Random(0).sample(saved, len(saved))) == names(dict(model.named_parameters()))


def test_the_old_orders_are_those_that_real_runs_recorded():
    for sample, architecture in (("t2i-0.12.1-ema", architectures.UNET), ("tf4-flux-lora", architectures.FLUX)):
        (recorded,) = Sample(sample).facts["saved_optimizer_order"]
        order = names(key.removeprefix("transformer.").removeprefix("unet.") for key in recorded)
        assert architecture.old.sort(sorted(order, key=str)) == order != architecture.sort(order)


@pytest.mark.parametrize(
    ("build", "since"), [(tiny_models.wan, (0, 33)), (tiny_models.qwen, (0, 35)), (tiny_models.hunyuan, (0, 32))]
)
def test_another_model_is_given_no_order(build, since):
    if since > RELEASE:
        pytest.skip(f"diffusers {diffusers.__version__} does not have this model yet")
    parameter_names = names(dict(build().named_parameters()))
    assert all(architecture.sort(parameter_names) is None for architecture in architectures.BY_CLASS.values())
