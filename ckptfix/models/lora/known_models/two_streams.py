"""The models whose blocks have one stream for the image and one for the text: SD3, Flux, Hunyuan and their kin."""

from ckptfix.models.lora.known_models.model import ADDED_QKV, QKV, KnownModel, Network, embedder
from ckptfix.models.lora.paths import Table, same, under

_IN_OUT, _MLP = "in_layer out_layer", "mlp.0 mlp.2"
_FINAL = {"final_layer.linear": "proj_out", "final_layer.adaLN_modulation.1": "norm_out.linear"}
_LAST_NORM = ("norm_out.linear",)  # The originals give its shift before its scale, and diffusers after.
_FLUX_PREFIXES = ("transformer.", "lycoris_", "lora_transformer_", "")


def _sd3() -> Table:
    rows = {**_FINAL, "x_embedder.proj": "pos_embed.proj", "context_embedder": "context_embedder"}
    rows |= embedder("t_embedder", _MLP, "time_text_embed.timestep_embedder")
    rows |= embedder("y_embedder", _MLP, "time_text_embed.text_embedder")
    block = {
        "x_block.attn.qkv": QKV,
        "x_block.attn.proj": "attn.to_out.0",
        "x_block.attn2.qkv": "attn2.to_q attn2.to_k attn2.to_v",
        "x_block.attn2.proj": "attn2.to_out.0",
        "context_block.attn.qkv": ADDED_QKV,
        "context_block.attn.proj": "attn.to_add_out",
    }
    for stream, suffix in (("x_block", ""), ("context_block", "_context")):
        block |= under(f"{stream}.mlp", f"ff{suffix}", {"fc1": "net.0.proj", "fc2": "net.2"})
        block[f"{stream}.adaLN_modulation.1"] = f"norm1{suffix}.linear"
    rows |= under("joint_blocks.#", "transformer_blocks.#", block)
    return Table(rows, swapped=(*_LAST_NORM, "transformer_blocks.#.norm1_context.linear"))


def _double_blocks(mlp: dict[str, str], modulation: str | None, is_fused: bool = True) -> dict[str, str]:
    """Return the rows of Flux's double blocks. `mlp` has those of an MLP, and `modulation` is that layer's name."""
    block = {"img_attn.proj": "attn.to_out.0", "txt_attn.proj": "attn.to_add_out"}
    for stream, suffix, qkv in (("img", "", QKV), ("txt", "_context", ADDED_QKV)):
        if is_fused:
            block[f"{stream}_attn.qkv"] = qkv
        else:
            block |= {f"{stream}_attn_{letter}": member for letter, member in zip("qkv", qkv.split(), strict=True)}
        block |= under(f"{stream}_mlp", f"ff{suffix}", mlp)
        if modulation:
            block[f"{stream}_mod.{modulation}"] = f"norm1{suffix}.linear"
    return under("double_blocks.#", "transformer_blocks.#", block)


def _single_blocks(modulation: str | None) -> dict[str, str]:
    """Return the rows of Flux's single blocks. `modulation` is that layer's name, if they have one."""
    block = {"linear1": f"{QKV} proj_mlp", "linear2": "proj_out"}
    if modulation:
        block[f"modulation.{modulation}"] = "norm.linear"
    return under("single_blocks.#", "single_transformer_blocks.#", block)


_NUMBERED_MLP = {"0": "net.0.proj", "2": "net.2"}
_INPUTS = {"img_in": "x_embedder", "txt_in": "context_embedder"}
_AS_FLUX = _FINAL | _INPUTS | _double_blocks(_NUMBERED_MLP, "lin") | _single_blocks("lin")
_MLP_OF_FOUR = {"proj_mlp": 4}

_SD3 = _sd3()
SD3 = KnownModel(
    "sd3",
    "SD3",
    "SD3Transformer2DModel",
    _SD3,
    Network("networks.lora_sd3", _SD3, in_musubi=False, skips="text_projection"),
    prefixes=("transformer.", "lycoris_", "lora_transformer_", "base_model.model."),
    header="sd3.*",
    has_encoders=True,
)

_FLUX = Table(
    _AS_FLUX
    | embedder("time_in", _IN_OUT, "time_text_embed.timestep_embedder")
    | embedder("vector_in", _IN_OUT, "time_text_embed.text_embedder")
    | embedder("guidance_in", _IN_OUT, "time_text_embed.guidance_embedder"),
    swapped=_LAST_NORM,
)
FLUX = KnownModel(
    "flux",
    "Flux",
    "FluxTransformer2DModel",
    _FLUX,
    Network("networks.lora_flux", _FLUX, skips=r"proj_out|norm_out\.linear|text_projection"),
    prefixes=_FLUX_PREFIXES,
    header="flux1.*|flux_kontext",
    proportions=_MLP_OF_FOUR,
    has_encoders=True,
)

_FLUX2 = Table(
    _FINAL
    | _INPUTS
    | _double_blocks({"0": "linear_in", "2": "linear_out"}, None)
    | under("single_blocks.#", "single_transformer_blocks.#.attn", {"linear1": "to_qkv_mlp_proj", "linear2": "to_out"})
    | embedder("time_in", _IN_OUT, "time_guidance_embed.timestep_embedder")
    | embedder("guidance_in", _IN_OUT, "time_guidance_embed.guidance_embedder")
    | {f"double_stream_modulation_{s}.lin": f"double_stream_modulation_{s}.linear" for s in ("img", "txt")}
    | {"single_stream_modulation.lin": "single_stream_modulation.linear"},
    swapped=_LAST_NORM,
)
FLUX2 = KnownModel(
    "flux2",
    "Flux2",
    "Flux2Transformer2DModel",
    _FLUX2,
    Network("networks.lora_flux_2", _FLUX2),
    prefixes=_FLUX_PREFIXES,
    unmapped=r"time_guidance_embed\..*|\w+_stream_modulation.*",
    header="flux_2.*",
    proportions={"linear_in": 6, "linear_out": 1 / 3, "to_qkv_mlp_proj": 9, "attn.to_out": 1 / 4},
)

_CHROMA = Table(
    {"final_layer.linear": "proj_out"}
    | _INPUTS
    | _double_blocks(_NUMBERED_MLP, None)
    | _single_blocks(None)
    | same("distilled_guidance_layer.in_proj distilled_guidance_layer.out_proj")
    | embedder("distilled_guidance_layer.layers.#", _IN_OUT, "distilled_guidance_layer.layers.#")
)
CHROMA = KnownModel(
    "chroma",
    "Chroma",
    "ChromaTransformer2DModel",
    _CHROMA,
    Network("networks.lora_flux", _CHROMA, in_musubi=False, skips=r"proj_out|distilled_guidance_layer\..*"),
    prefixes=_FLUX_PREFIXES,
    unmapped=r"distilled_guidance_layer\..*",
    header="chroma",
    proportions=_MLP_OF_FOUR,
)

LONGCAT_IMAGE = KnownModel(
    "longcat-image",
    "LongCat-Image",
    "LongCatImageTransformer2DModel",
    Table(_AS_FLUX | embedder("time_in", _IN_OUT, "time_embed.timestep_embedder"), swapped=_LAST_NORM),
    prefixes=_FLUX_PREFIXES,
    unmapped=r"time_embed\..*",
    proportions=_MLP_OF_FOUR,
)

# ComfyUI has two layers in place of the first one of a double block's MLP, so that layer has no row.
OVIS_IMAGE = KnownModel(
    "ovis-image",
    "Ovis-Image",
    "OvisImageTransformer2DModel",
    Table(
        _FINAL
        | _INPUTS
        | _double_blocks({"down_proj": "net.2"}, "lin")
        | _single_blocks("lin")
        | embedder("time_in", _IN_OUT, "timestep_embedder"),
        swapped=_LAST_NORM,
    ),
    proportions={"proj_mlp": 8, "net.0.proj": 8},
    is_rare=True,
)


def _hunyuan(embedders: dict[str, str], more: dict[str, str], in_comfyui: bool, is_fused: bool = True) -> Table:
    """Return the table of one of the Hunyuan models. ComfyUI builds them from Flux's parts, and so has other names.

    `embedders` maps the original names of those for the time and the guidance to diffusers'. `more` has further rows.
    """
    mlp = _NUMBERED_MLP if in_comfyui else {"fc1": "net.0.proj", "fc2": "net.2"}
    modulation = "lin" if in_comfyui else "linear"
    rows = {**_FINAL, **more, "img_in.proj": "x_embedder.proj", "txt_in.input_embedder": "context_embedder.proj_in"}
    rows |= _double_blocks(mlp, modulation, is_fused)
    refiner = {"self_attn.qkv": QKV, "self_attn.proj": "attn.to_out.0", "adaLN_modulation.1": "norm_out.linear"}
    refiner |= under("mlp", "ff", mlp)
    rows |= under(
        "txt_in.individual_token_refiner.blocks.#", "context_embedder.token_refiner.refiner_blocks.#", refiner
    )
    of_text = "context_embedder.time_text_embed"
    for theirs, ours in {**embedders, "txt_in.t_embedder": f"{of_text}.timestep_embedder"}.items():
        rows |= embedder(theirs, _IN_OUT if in_comfyui else _MLP, ours)
    rows |= embedder("txt_in.c_embedder", _IN_OUT if in_comfyui else "linear_1 linear_2", f"{of_text}.text_embedder")
    return Table(rows, swapped=_LAST_NORM)


_POOLED = embedder("vector_in", _IN_OUT, "time_text_embed.text_embedder")
_VIDEO_TIME = {"time_in": "time_text_embed.timestep_embedder", "guidance_in": "time_text_embed.guidance_embedder"}
HUNYUAN_VIDEO = KnownModel(
    "hunyuan-video",
    "HunyuanVideo",
    "HunyuanVideoTransformer3DModel",
    _hunyuan(_VIDEO_TIME, _POOLED | _single_blocks("lin"), in_comfyui=True),
    Network("networks.lora", _hunyuan(_VIDEO_TIME, _POOLED | _single_blocks("linear"), in_comfyui=False)),
    header="hunyuan_video",
    proportions=_MLP_OF_FOUR,
)

_BYT5 = embedder("byt5_in", "fc1 fc2 fc3", "context_embedder_2")
_VISION = embedder("vision_in", "proj.1 proj.3", "image_embedder")
_LATER_TIME = {"time_in": "time_embed.timestep_embedder", "time_r_in": "time_embed.timestep_embedder_r"}
HUNYUAN_VIDEO_15 = KnownModel(
    "hunyuan-video-1.5",
    "HunyuanVideo 1.5",
    "HunyuanVideo15Transformer3DModel",
    _hunyuan(_LATER_TIME, _BYT5 | _VISION, in_comfyui=True),
    Network("networks.lora_hv_1_5", _hunyuan(_LATER_TIME, _BYT5 | _VISION, in_comfyui=False, is_fused=False)),
    header="hunyuan_video_1_5",
)

_IMAGE_TIME = {
    "time_in": "time_guidance_embed.timestep_embedder",
    "time_r_in": "time_guidance_embed.timestep_embedder_r",
    "guidance_in": "time_guidance_embed.guidance_embedder",
}
HUNYUAN_IMAGE = KnownModel(
    "hunyuan-image",
    "HunyuanImage",
    "HunyuanImageTransformer2DModel",
    _hunyuan(_IMAGE_TIME, _BYT5 | _single_blocks("lin"), in_comfyui=True),
    Network(
        "networks.lora_hunyuan_image",
        _hunyuan(_IMAGE_TIME, _BYT5 | _single_blocks("linear"), in_comfyui=False),
        in_musubi=False,
    ),
    header="hunyuan-image.*",
    proportions=_MLP_OF_FOUR,
)

_FRAMEPACK = "HunyuanVideoFramepackTransformer3DModel"
FRAMEPACK = KnownModel(
    "framepack",
    "FramePack",
    _FRAMEPACK,
    kohya=Network("networks.lora_framepack", Table({}, _FRAMEPACK)),
    header="framepack",
    is_rare=True,
)


def _auraflow() -> Table:
    rows = {
        "init_x_linear": "pos_embed.proj",
        "cond_seq_linear": "context_embedder",
        "modF.1": "norm_out.linear",
        "final_linear": "proj_out",
    }
    mlp = {"c_fc1": "linear_1", "c_fc2": "linear_2", "c_proj": "out_projection"}
    joint = {"modX.1": "norm1.linear", "modC.1": "norm1_context.linear"}
    joint |= under("mlpX", "ff", mlp) | under("mlpC", "ff_context", mlp)
    single = {"modCX.1": "norm1.linear"} | under("mlp", "ff", mlp)
    of_image, of_text = f"{QKV} attn.to_out.0".split(), f"{ADDED_QKV} attn.to_add_out".split()
    for letter, image_layer, text_layer in zip("qkvo", of_image, of_text, strict=True):
        joint |= {f"attn.w2{letter}": image_layer, f"attn.w1{letter}": text_layer}
        single[f"attn.w1{letter}"] = image_layer
    rows |= under("double_layers.#", "joint_transformer_blocks.#", joint)
    rows |= under("single_layers.#", "single_transformer_blocks.#", single)
    return Table(rows | embedder("t_embedder", _MLP, "time_step_proj"), swapped=_LAST_NORM)


AURAFLOW = KnownModel("auraflow", "AuraFlow", "AuraFlowTransformer2DModel", _auraflow(), prefixes=("transformer.",))


def _mochi() -> Table:
    rows = {
        "x_embedder.proj": "patch_embed.proj",
        "t5_yproj": "time_embed.caption_proj",
        "final_layer.mod": "norm_out.linear",
        "final_layer.linear": "proj_out",
        "blocks.47.mod_y": "transformer_blocks.47.norm1_context.linear_1",  # That is the last block.
    }
    rows |= embedder("t_embedder", _MLP, "time_embed.timestep_embedder")
    rows |= under("t5_y_embedder", "time_embed.pooler", same("to_q to_kv to_out"))
    attention = {
        "qkv_x": "to_q to_k to_v",
        "qkv_y": "add_q_proj add_k_proj add_v_proj",
        "proj_x": "to_out.0",
        "proj_y": "to_add_out",
    }
    mlp = {"w1": "net.0.proj", "w2": "net.2"}
    block = {"mod_x": "norm1.linear", "mod_y": "norm1_context.linear"} | under("attn", "attn1", attention)
    block |= under("mlp_x", "ff", mlp) | under("mlp_y", "ff_context", mlp)
    gated = ("transformer_blocks.#.ff.net.#.proj", "transformer_blocks.#.ff_context.net.#.proj")
    return Table(rows | under("blocks.#", "transformer_blocks.#", block), swapped=(*_LAST_NORM, *gated))


MOCHI = KnownModel(
    "mochi",
    "Mochi",
    "MochiTransformer3DModel",
    _mochi(),
    own_prefixes=("",),
    proportions={"add_q_proj": 2, "add_k_proj": 2, "add_v_proj": 2},
    has_fixed_proportions=False,
)

_QWEN_PREFIXES = ("transformer.", "lycoris_", "")
_QWEN = Table({}, "QwenImageTransformer2DModel")
QWEN_IMAGE = KnownModel(
    "qwen-image",
    "Qwen-Image",
    "QwenImageTransformer2DModel",
    _QWEN,
    Network("networks.lora_qwen_image", _QWEN),
    prefixes=_QWEN_PREFIXES,
    header="qwen_image(_edit|_layered)?",
)
QWEN_IMAGE_21 = KnownModel(
    "qwen-image-2.1",
    "Qwen-Image 2.1",
    "QwenImage21Transformer2DModel",
    Table({}, "QwenImage21Transformer2DModel"),
    prefixes=_QWEN_PREFIXES,
)
