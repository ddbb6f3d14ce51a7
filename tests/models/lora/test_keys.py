import pytest

from ckptfix.core.checkpoint import Name
from ckptfix.models.lora import keys

BLOCK = "up_blocks.1.attentions.0.transformer_blocks.10.attn2"
LAYER = "encoder.layers.3.self_attn"


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        (
            Name("unet", f"{BLOCK}.to_out.0", "lora_A"),
            [
                f"{BLOCK}.processor.to_out_lora.down.weight",
                f"unet.{BLOCK}.processor.to_out_lora.down.weight",
                f"unet.unet.{BLOCK}.to_out.0.lora.down.weight",
                f"{BLOCK}.to_out.0.lora_layer.down.weight",
                f"module._orig_mod.{BLOCK}.to_out.0.lora_A.default.weight",
                f"unet.base_model.model.{BLOCK}.to_out.0.lora_A.weight",
            ],
        ),
        (
            Name("text_encoder", f"{LAYER}.out_proj", "lora_B"),
            [
                f"text_encoder.text_model.{LAYER}.to_out_lora.up.weight",
                f"text_encoder.text_model.{LAYER}.out_proj.to_out_lora.up.weight",
                f"text_encoder.{LAYER}.out_proj.lora_linear_layer.up.weight",
                f"text_model.{LAYER}.out_proj.lora_B.weight",
            ],
        ),
        (
            Name("text_encoder_2", f"{LAYER}.k_proj", "lora_magnitude_vector"),
            [
                f"text_encoder_2.text_model.{LAYER}.k_proj.lora_magnitude_vector{end}"
                for end in ("", ".weight", ".default.weight")
            ],
        ),
    ],
)
def test_every_spelling_gives_one_name(name, spellings):
    spellings = [*spellings, keys.spell(name), keys.spell(name, text_model=True)]
    assert {keys.parse(spelling).name for spelling in spellings} == {name}
    assert not any(keys.parse(spelling).is_surplus for spelling in spellings)


def test_a_pair_named_for_another_projection_is_surplus():
    key = keys.parse(f"text_encoder.text_model.{LAYER}.q_proj.to_k_lora.up.weight")
    assert key.is_surplus
    assert key.name != Name("text_encoder", f"{LAYER}.q_proj", "lora_B")


@pytest.mark.parametrize(
    "key", ["", "unet.", f"unet.{BLOCK}.to_q.weight", f"unet.{BLOCK}.to_q.alpha", "x.lora_A.weight"]
)
def test_other_keys_are_not_given_a_name(key):
    assert keys.parse(key) is None
