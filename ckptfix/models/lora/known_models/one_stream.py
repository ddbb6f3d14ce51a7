"""The models whose blocks take the text and the image as one sequence: Lumina2, Z-Image and their kin."""

from dataclasses import replace

from ckptfix.models.lora.known_models.model import QKV, KnownModel, Network, embedder
from ckptfix.models.lora.paths import Table, same, under

_STACKS = ("layers.#", "noise_refiner.#", "context_refiner.#")
_EVERY_PREFIX = ("transformer.", "diffusion_model.", "lycoris_", "")


def _lumina2() -> Table:
    rows = {"x_embedder": "x_embedder", "cap_embedder.1": "time_caption_embed.caption_embedder.1"}
    rows |= embedder("t_embedder", "mlp.0 mlp.2", "time_caption_embed.timestep_embedder")
    rows |= embedder("final_layer", "adaLN_modulation.1 linear", "norm_out")
    block = {"attention.qkv": QKV, "attention.out": "attn.to_out.0", "adaLN_modulation.1": "norm1.linear"}
    block |= embedder("feed_forward", "w1 w2 w3", "feed_forward")
    for stack in _STACKS:
        rows |= under(stack, stack, block)
    del rows["context_refiner.#.adaLN_modulation.1"]  # The text's blocks aren't modulated.
    return Table(rows)


_LUMINA2 = _lumina2()
LUMINA2 = KnownModel(
    "lumina2",
    "Lumina2",
    "Lumina2Transformer2DModel",
    _LUMINA2,
    Network("networks.lora_lumina", _LUMINA2, in_musubi=False, skips=None),
    header="lumina2",
    proportions={"to_k": 1 / 3, "to_v": 1 / 3},
    has_fixed_proportions=False,
)


def _z_image() -> Table:
    rows = {
        "x_embedder": "all_x_embedder.2-1",
        "final_layer.linear": "all_final_layer.2-1.linear",
        "final_layer.adaLN_modulation.1": "all_final_layer.2-1.adaLN_modulation.1",
    }
    for stack in _STACKS:
        rows |= under(f"{stack}.attention", f"{stack}.attention", {"qkv": "to_q to_k to_v", "out": "to_out.0"})
    return Table(rows, "ZImageTransformer2DModel")


Z_IMAGE = KnownModel(
    "z-image",
    "Z-Image",
    "ZImageTransformer2DModel",
    _z_image(),
    Network("networks.lora_zimage", Table({}, "ZImageTransformer2DModel")),
    prefixes=_EVERY_PREFIX,
    header="z_image",
)

_IDEOGRAM4 = Table(
    under("layers.#.attention", "layers.#.attention", {"qkv": "to_q to_k to_v", "o": "to_out.0"}),
    "Ideogram4Transformer2DModel",
)
IDEOGRAM4 = KnownModel(
    "ideogram4",
    "Ideogram4",
    "Ideogram4Transformer2DModel",
    _IDEOGRAM4,
    Network("networks.lora_ideogram4", _IDEOGRAM4),
    header="ideogram4",
)


def _krea2() -> Table:
    rows = {
        "first": "img_in",
        "tproj.1": "time_mod_proj",
        "txtfusion.projector": "text_fusion.projector",
        "last.linear": "final_layer.linear",
    }
    rows |= embedder("tmlp", "0 2", "time_embed") | embedder("txtmlp", "1 3", "txt_in")
    block = under("attn", "attn", {"wq": "to_q", "wk": "to_k", "wv": "to_v", "wo": "to_out.0", "gate": "to_gate"})
    block |= {f"mlp.{layer}": f"ff.{layer}" for layer in ("gate", "up", "down")}
    for stack in ("layerwise_blocks.#", "refiner_blocks.#"):
        rows |= under(f"txtfusion.{stack}", f"text_fusion.{stack}", block)
    return Table(rows | under("blocks.#", "transformer_blocks.#", block))


_KREA2 = _krea2()
KREA2 = KnownModel(
    "krea2",
    "Krea2",
    "Krea2Transformer2DModel",
    _KREA2,
    Network("networks.lora_krea2", _KREA2, skips=None),
    prefixes=_EVERY_PREFIX,
    header="krea2",
)

ERNIE_IMAGE = KnownModel(
    "ernie-image", "Ernie-Image", "ErnieImageTransformer2DModel", Table({}, "ErnieImageTransformer2DModel")
)

_COGVIDEOX_BLOCK = {
    "q": "attn1.to_q",
    "k": "attn1.to_k",
    "v": "attn1.to_v",
    "attn_out": "attn1.to_out.0",
    "ff_proj": "ff.net.0.proj",
    "ff_out": "ff.net.2",
    **same("norm1.linear norm2.linear"),
}
COGVIDEOX = KnownModel(
    "cogvideox",
    "CogVideoX",
    "CogVideoXTransformer3DModel",
    Table(
        under("blocks.#", "transformer_blocks.#", _COGVIDEOX_BLOCK)
        | {
            f"{owner}_embedding_linear_{n}": f"{owner}_embedding.linear_{n}"
            for owner in ("time", "ofs")
            for n in (1, 2)
        }
        | same("patch_embed.proj patch_embed.text_proj norm_out.linear proj_out")
    ),
)

HIDREAM = KnownModel(
    "hidream",
    "HiDream",
    "HiDreamImageTransformer2DModel",
    Table({}, "HiDreamImageTransformer2DModel"),
    prefixes=("transformer.", "lycoris_"),
)


def _flux3() -> Table:
    rows = {"txt_in": "context_embedder", "final_layer.image.linear": "proj_out"}
    rows |= {"final_layer.image.adaLN_modulation.1": "norm_out.linear"}
    rows |= under("emb_in", "x_embedders", same("image image_cond"))
    rows |= embedder("time_in", "in_layer out_layer", "timestep_embedder")
    rows |= embedder("ref_time_in", "in_layer out_layer", "target_timestep_embedder")
    for modulations in ("early_stream_modulations", "single_stream_modulations"):
        rows |= {f"{modulations}.{m}.lin": f"{modulations}.{m}.linear" for m in ("image", "image_cond", "txt")}
    block = {f"{letter}_proj": f"attn.to_{letter}" for letter in "qkv"}
    block |= {"attn_out": "attn.to_out.0", "mlp_in": "ff.linear_in", "mlp_out": "ff.linear_out"}
    for mode in ("image", "image_cond"):
        rows |= under(f"content_mode_blocks.{mode}.#", f"mode_blocks.{mode}.#", block)
    rows |= under("txt_mode_blocks.#", "txt_mode_blocks.#", block)
    return Table(rows | under("single_blocks.#", "single_transformer_blocks.#", block), swapped=("norm_out.linear",))


FLUX3 = KnownModel("flux3", "Flux3", "Flux3Transformer2DModel", _flux3())


def _minimax_h3(more: dict[str, str]) -> Table:
    """Return the table of a MiniMax H3 model. `more` has the rows that only it has."""
    rows = {"video_patch_proj": "proj_in", "condition_proj": "context_embedder", **more}
    rows |= {"final_layer.adaln_proj.linear": "norm_out.linear"}
    rows |= embedder("time_embedder", "proj_in proj_out", "time_embedder")
    block = {"attn.qkv_proj": QKV, "attn.out_proj": "attn.to_out.0", "mlp.fc1": "ff.net.0.proj", "mlp.fc2": "ff.net.2"}
    rows |= under("blocks.#", "transformer_blocks.#", block | same("adaln_proj.linear"))
    rows |= under("token_refiner.blocks.#", "token_refiner.refiner_blocks.#", block)
    return Table(rows, swapped=("transformer_blocks.#.ff.net.#.proj", "token_refiner.refiner_blocks.#.ff.net.#.proj"))


_H3_HEADS = {"final_layer.video_out": "proj_out", "final_layer.audio_out": "audio_proj_out"}
MINIMAX_H3 = KnownModel(
    "minimax-h3",
    "MiniMax H3",
    "MiniMaxH3Transformer3DModel",
    _minimax_h3({"audio_patch_proj": "audio_proj_in", **_H3_HEADS}),
    own_prefixes=("",),
    proportions=dict.fromkeys(QKV.split(), 4 / 3),
    has_fixed_proportions=False,
    interleaved_if=".default.",  # That is DiffSynth-Studio.
)
# ComfyUI has one weight in place of its output heads, so those have no rows.
MINIMAX_H3_IMAGE = replace(
    MINIMAX_H3,
    option="minimax-h3-image",
    title="MiniMax H3-Image",
    class_name="MiniMaxH3ImageTransformer2DModel",
    comfyui=_minimax_h3({}),
)


def _minimax_music() -> Table:
    rows = {"transformer.project_in": "proj_in", "transformer.project_out": "proj_out"}
    rows |= embedder("to_timestep_embed", "0 2", "time_embed") | same("preprocess_conv postprocess_conv")
    block = {"self_attn.to_qkv": QKV, "self_attn.to_out": "attn.to_out.0", "ff.ff.0.proj": "ff_in", "ff.ff.2": "ff_out"}
    rows |= under("transformer.layers.#", "transformer_blocks.#", block)
    return Table({f"diffusion_transformer.{path}": members for path, members in rows.items()})


MINIMAX_MUSIC = KnownModel(
    "minimax-music3", "MiniMax Music 3", "MiniMaxMusic3Transformer1DModel", _minimax_music(), is_rare=True
)
