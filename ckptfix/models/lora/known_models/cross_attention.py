"""The models whose blocks see the text through cross-attention: the UNets, Wan, PixArt, LTX, Cosmos and others."""

from ckptfix.models.lora.known_models.model import KnownModel, Network, embedder
from ckptfix.models.lora.paths import Table, same, under

_UNET = Network("networks.lora", in_musubi=False, skips=r"conv_in|conv_out|(time|add)_embedding\..*|text_projection")
SD = KnownModel("sd", "SD", kohya=_UNET, header="sd_v.*", has_encoders=True)
SDXL = KnownModel("sdxl", "SDXL", kohya=_UNET, header="sdxl.*", has_encoders=True)


_WAN_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0"}
_WAN_IMAGE_ATTENTION = {"k_img": "add_k_proj", "v_img": "add_v_proj"}


def _wan_block() -> dict[str, str]:
    block = {"ffn.0": "ffn.net.0.proj", "ffn.2": "ffn.net.2"} | under("self_attn", "attn1", _WAN_ATTENTION)
    return block | under("cross_attn", "attn2", _WAN_ATTENTION | _WAN_IMAGE_ATTENTION)


_WAN_ROWS = (
    {"patch_embedding": "patch_embedding", "time_projection.1": "condition_embedder.time_proj", "head.head": "proj_out"}
    | embedder("time_embedding", "0 2", "condition_embedder.time_embedder")
    | embedder("text_embedding", "0 2", "condition_embedder.text_embedder")
    | under("img_emb.proj", "condition_embedder.image_embedder.ff.net", {"1": "0.proj", "3": "2"})
    | under("blocks.#", "blocks.#", _wan_block())
)
_WAN = Table(_WAN_ROWS)
_SQUARE = {"attn2.to_k": 1, "attn2.to_v": 1}  # HunyuanDiT has these layers too, with narrower inputs.
WAN = KnownModel(
    "wan", "Wan", "WanTransformer3DModel", _WAN, Network("networks.lora_wan", _WAN), header="wan", proportions=_SQUARE
)

_VACE_BLOCK = _wan_block() | {"before_proj": "proj_in", "after_proj": "proj_out"}
WAN_VACE = KnownModel(
    "wan-vace",
    "Wan VACE",
    "WanVACETransformer3DModel",
    Table(_WAN_ROWS | same("vace_patch_embedding") | under("vace_blocks.#", "vace_blocks.#", _VACE_BLOCK)),
    proportions=_SQUARE,
    is_rare=True,
)

_FACE_BLOCK = {"linear1_q": "to_q", "linear1_kv": "to_k to_v", "linear2": "to_out"}
WAN_ANIMATE = KnownModel(
    "wan-animate",
    "Wan Animate",
    "WanAnimateTransformer3DModel",
    Table(
        _WAN_ROWS
        | same("pose_patch_embedding face_encoder.out_proj")
        | {f"face_encoder.{conv}.conv": f"face_encoder.{conv}" for conv in ("conv1_local", "conv2", "conv3")}
        | under("face_adapter.fuser_blocks.#", "face_adapter.#", _FACE_BLOCK)
    ),
    proportions=_SQUARE,
    is_rare=True,
)

_ANIMATE_2 = "WanAnimate2Transformer3DModel"
WAN_ANIMATE_2 = KnownModel(
    "wan-animate-2",
    "Wan Animate 2",
    _ANIMATE_2,
    Table(
        under("blocks.#.self_attn", "blocks.#.self_attn", _WAN_ATTENTION)
        | under("blocks.#.cross_attn", "blocks.#.cross_attn", _WAN_ATTENTION | _WAN_IMAGE_ATTENTION),
        _ANIMATE_2,
    ),
    is_rare=True,
)


def _hunyuan_dit() -> Table:
    rows = {"x_embedder.proj": "pos_embed.proj", "final_layer.linear": "proj_out"}
    rows |= {"final_layer.adaLN_modulation.1": "norm_out.linear"} | embedder("mlp_t5", "0 2", "text_embedder")
    rows |= embedder("t_embedder", "mlp.0 mlp.2", "time_extra_emb.timestep_embedder")
    rows |= embedder("extra_embedder", "0 2", "time_extra_emb.extra_embedder")
    rows |= under("pooler", "time_extra_emb.pooler", same("q_proj k_proj v_proj c_proj"))
    block = {"default_modulation.1": "norm1.linear", "mlp.fc1": "ff.net.0.proj", "mlp.fc2": "ff.net.2"}
    block |= under("attn1", "attn1", {"Wqkv": "to_q to_k to_v", "out_proj": "to_out.0"}) | same("skip_linear")
    block |= under("attn2", "attn2", {"q_proj": "to_q", "kv_proj": "to_k to_v", "out_proj": "to_out.0"})
    return Table(rows | under("blocks.#", "blocks.#", block), swapped=("norm_out.linear",))


HUNYUAN_DIT = KnownModel(
    "hunyuan-dit",
    "HunyuanDiT",
    "HunyuanDiT2DModel",
    _hunyuan_dit(),
    own_prefixes=("base_model.model.",),
    proportions=dict.fromkeys(_SQUARE, 1408 / 1024),
    has_fixed_proportions=False,
    is_rare=True,
)


def _ace_step() -> Table:
    attention = {"q_proj": "to_q", "k_proj": "to_k", "v_proj": "to_v", "o_proj": "to_out.0"}
    block = under("self_attn", "self_attn", attention) | under("cross_attn", "cross_attn", attention)
    rows = under("layers.#", "layers.#", block | same("mlp.gate_proj mlp.up_proj mlp.down_proj"))
    for time in ("time_embed", "time_embed_r"):
        rows |= under(time, time, same("linear_1 linear_2 time_proj"))
    rows |= {"proj_in.1": "proj_in_conv", **same("condition_embedder")}
    return Table({f"decoder.{path}": member for path, member in rows.items()})


ACE_STEP = KnownModel("ace-step-1.5", "ACE-Step 1.5", "AceStepTransformer1DModel", _ace_step())


def _pixart() -> Table:
    rows = {"x_embedder.proj": "pos_embed.proj", "t_block.1": "adaln_single.linear", "final_layer.linear": "proj_out"}
    rows |= embedder("y_embedder.y_proj", "fc1 fc2", "caption_projection")
    for theirs, ours in (("t", "timestep"), ("csize", "resolution"), ("ar", "aspect_ratio")):
        rows |= embedder(f"{theirs}_embedder", "mlp.0 mlp.2", f"adaln_single.emb.{ours}_embedder")
    block = {"mlp.fc1": "ff.net.0.proj", "mlp.fc2": "ff.net.2"}
    block |= under("attn", "attn1", {"qkv": "to_q to_k to_v", "proj": "to_out.0"})
    block |= under("cross_attn", "attn2", {"q_linear": "to_q", "kv_linear": "to_k to_v", "proj": "to_out.0"})
    return Table(rows | under("blocks.#", "transformer_blocks.#", block))


PIXART = KnownModel(
    "pixart",
    "PixArt",
    "PixArtTransformer2DModel",
    _pixart(),
    prefixes=("transformer.", "base_model.model.", "unet.base_model.model."),
)


def _ltx(class_name: str, inputs: dict[str, str], modulations: dict[str, str]) -> Table:
    """Return the table of an LTX model, which differs from diffusers' only in its inputs and its modulations."""
    layers = same("emb.timestep_embedder.linear_1 emb.timestep_embedder.linear_2 linear")
    rows = {"patchify_proj": "proj_in", **inputs}
    for theirs, ours in {"adaln_single": "time_embed", **modulations}.items():
        rows |= under(theirs, ours, layers)
    return Table(rows, class_name)


LTX_VIDEO = KnownModel(
    "ltx-video", "LTX-Video", "LTXVideoTransformer3DModel", _ltx("LTXVideoTransformer3DModel", {}, {})
)
_LTX2_MODULATIONS = {
    "audio_adaln_single": "audio_time_embed",
    "prompt_adaln_single": "prompt_adaln",
    "audio_prompt_adaln_single": "audio_prompt_adaln",
    "av_ca_video_scale_shift_adaln_single": "av_cross_attn_video_scale_shift",
    "av_ca_audio_scale_shift_adaln_single": "av_cross_attn_audio_scale_shift",
    "av_ca_a2v_gate_adaln_single": "av_cross_attn_video_a2v_gate",
    "av_ca_v2a_gate_adaln_single": "av_cross_attn_audio_v2a_gate",
}
LTX2 = KnownModel(
    "ltx2",
    "LTX-2",
    "LTX2VideoTransformer3DModel",
    _ltx("LTX2VideoTransformer3DModel", {"audio_patchify_proj": "audio_proj_in"}, _LTX2_MODULATIONS),
)

# diffusers has one class for both generations of Cosmos, whose originals name their layers differently.
_AROUND_COSMOS = {"x_embedder.proj.1": "patch_embed.proj", "final_layer.linear": "proj_out"}
_AROUND_COSMOS |= embedder("t_embedder.1", "linear_1 linear_2", "time_embed.t_embedder")
_COSMOS_MLP = {"layer1": "net.0.proj", "layer2": "net.2"}


def _cosmos() -> Table:
    attention = {"to_q.0": "to_q", "to_k.0": "to_k", "to_v.0": "to_v", "to_out.0": "to_out.0"}
    block = under("0.block.attn", "attn1", attention) | under("1.block.attn", "attn2", attention)
    block |= under("2.block", "ff", _COSMOS_MLP)
    for index in range(3):
        block |= embedder(f"{index}.adaLN_modulation", "1 2", f"norm{index + 1}")
    rows = _AROUND_COSMOS | embedder("final_layer.adaLN_modulation", "1 2", "norm_out")
    return Table(rows | under("blocks.block#.blocks", "transformer_blocks.#", block))


def _cosmos_predict2() -> Table:
    attention = {"q_proj": "to_q", "k_proj": "to_k", "v_proj": "to_v", "output_proj": "to_out.0"}
    block = under("self_attn", "attn1", attention) | under("cross_attn", "attn2", attention)
    block |= under("mlp", "ff", _COSMOS_MLP)
    for number, part in enumerate(("self_attn", "cross_attn", "mlp"), 1):
        block |= embedder(f"adaln_modulation_{part}", "1 2", f"norm{number}")
    rows = _AROUND_COSMOS | embedder("final_layer.adaln_modulation", "1 2", "norm_out")
    return Table(rows | under("blocks.#", "transformer_blocks.#", block))


COSMOS = KnownModel("cosmos", "Cosmos 1", "CosmosTransformer3DModel", _cosmos())
COSMOS_PREDICT2 = KnownModel("cosmos-predict2", "Cosmos-Predict2", "CosmosTransformer3DModel", _cosmos_predict2())
ANIMA = KnownModel("anima", "Anima", "CosmosTransformer3DModel", _cosmos_predict2())  # It adds a text conditioner.

_KANDINSKY5 = Table({}, "Kandinsky5Transformer3DModel")
KANDINSKY5 = KnownModel(
    "kandinsky5",
    "Kandinsky 5",
    "Kandinsky5Transformer3DModel",
    _KANDINSKY5,
    Network("networks.lora_kandinsky", _KANDINSKY5),
    prefixes=("transformer.", ""),
    header="kandinsky5",
)
