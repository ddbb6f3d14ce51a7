"""The generated data on models, against the installed libraries."""

import json
import random

import diffusers
import pytest
import transformers

from ckptfix.core.checkpoint import Name
from ckptfix.core.target import Libraries
from ckptfix.models import catalog
from ckptfix.targets import libraries
from ckptfix.targets.build_empty import describe
from scripts.catalog import configs
from scripts.catalog.models import bare_keys
from tests import tiny_models, tiny_transformers
from tests.stack import has
from tests.support import BASES, Sample

ADDED_ATTENTION = {
    "down_block_types": ["ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"],
    "up_block_types": ["SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"],
    "mid_block_type": "UNetMidBlock2DSimpleCrossAttn",
}
MODELS = {
    "deep UNet": lambda: tiny_models.unet(transformer_layers_per_block=11, num_class_embeds=3, time_cond_proj_dim=4),
    "SDXL": lambda: diffusers.UNet2DConditionModel.from_pretrained(BASES / "tiny-sdxl/unet"),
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
    **tiny_transformers.BUILDERS,
}


def names(keys):
    return tuple(Name("model", *key.rpartition(".")[::2]) for key in keys)


def has_order(class_name, parameters, buffers):
    architecture = catalog.architecture_of(class_name).under(libraries.read())
    real = names(bare_keys(class_name, parameters))
    saved = [name for name in (*real, *names(bare_keys(class_name, buffers))) if not architecture.is_buffer(name)]
    return architecture.sort(random.Random(0).sample(saved, len(saved))) == real


@pytest.mark.parametrize("kind", MODELS)
def test_the_order_is_the_real_models_under_configs_that_the_data_was_not_made_from(kind):
    model = MODELS[kind]()
    parameters = dict(model.named_parameters())
    assert has_order(type(model).__name__, parameters, model.state_dict().keys() - parameters.keys())


def test_the_data_agrees_with_every_installed_class():
    """If this fails, run `make models`. Another release may have further classes, which are built when needed."""
    is_same_release = json.loads(catalog.DATA.read_text())["versions"]["diffusers"] == diffusers.__version__
    found = (name for name, _ in configs.diffusers_classes())
    installed = [("diffusers", name) for name in found if is_same_release or name in catalog.classes()]
    installed += [("transformers", name) for name, known in catalog.classes().items() if known.kind == "language model"]
    wrong = []
    for library, name in installed:
        if hasattr({"diffusers": diffusers, "transformers": transformers}[library], name):
            model = describe(library, name, configs.shallow(library, name))
            if model and not (name in catalog.classes() and has_order(name, model["parameters"], model["buffers"])):
                wrong.append(name)
    assert len(installed) > 50
    if not has("transformers", "5"):
        wrong.remove("GPTNeoXForCausalLM")  # Its head had another name, so its order is left unchecked.
    assert wrong == ["T5FilmDecoder"]  # Two of its blocks have the same children in other orders, so it has none.


@pytest.mark.parametrize(
    ("sample", "class_name"), [("t2i-0.12.1-ema", "UNet2DConditionModel"), ("tf4-flux-lora", "FluxTransformer2DModel")]
)
def test_the_old_orders_are_those_that_real_runs_recorded(sample, class_name):
    (recorded,) = Sample(sample).facts["saved_optimizer_order"]
    order = names(key.removeprefix("transformer.").removeprefix("unet.") for key in recorded)
    architecture = catalog.architecture_of(class_name)
    old = architecture.under(Libraries({"diffusers": "0.12"}))
    assert old.sort(sorted(order, key=str)) == order != architecture.sort(order)


def test_a_layer_that_the_class_lacks_has_no_order():
    assert catalog.unet().sort(names(["conv_in.weight", "my_layer.weight"])) is None


@pytest.mark.parametrize("path", ["transformer_blocks.10.attn.to_out.0", "time_text_embed.timestep_embedder.linear_1"])
def test_a_layer_is_found_by_its_path_with_underscores(path):
    architecture = catalog.architecture_of("QwenImageTransformer2DModel")
    assert architecture.unflattened(path.replace(".", "_")) == path
    assert architecture.unflattened("transformer_blocks_1_attn") is None
