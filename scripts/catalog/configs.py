"""Find the model classes, and for each the configs that bring out all of its optional layers."""

import inspect
import re
import sys
import typing

import diffusers
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES as SEQ_TO_SEQ
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSIFYING

from ckptfix.models.architectures import unnumbered
from ckptfix.targets.build_empty import describe

KINDS = {"transformers": "transformer", "unets": "unet", "controlnets": "controlnet", "adapter": "controlnet"}
# Where an adapter fits several of these, the first counts.
DECODERS = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "gpt2", "gpt_neox", "opt"),
    *("olmo2", "granite", "smollm3", "cohere", "starcoder2", "phi", "falcon", "bloom"),
)
ENCODERS = ("bert", "roberta", "xlm-roberta", "distilbert", "electra", "modernbert")
TRANSLATORS = ("t5", "bart")
_BLOCKS = {"block_out_channels": [32, 64, 64], "layers_per_block": 1}
_CROSS_ATTENTION = {
    **_BLOCKS,
    "down_block_types": ["CrossAttnDownBlock2D"] * 2 + ["DownBlock2D"],
    "addition_time_embed_dim": 8,  # SDXL's `addition_embed_type` needs these two.
    "projection_class_embeddings_input_dim": 8,
}
_HUNYUAN_DIT = {"in_channels": 4, "patch_size": 2, "activation_fn": "gelu-approximate"}
# These classes can't be built from their defaults alone, or have kinds of blocks that no single setting brings out.
STARTS = {
    "UNet2DConditionModel": [
        {**_CROSS_ATTENTION, "up_block_types": ["UpBlock2D"] + ["CrossAttnUpBlock2D"] * 2},
        {
            **_BLOCKS,
            "down_block_types": ["ResnetDownsampleBlock2D"] + ["SimpleCrossAttnDownBlock2D"] * 2,
            "up_block_types": ["SimpleCrossAttnUpBlock2D"] * 2 + ["ResnetUpsampleBlock2D"],
            "mid_block_type": "UNetMidBlock2DSimpleCrossAttn",
            "cross_attention_norm": "group_norm",
            "encoder_hid_dim": 64,
        },
    ],
    "UNet2DModel": [
        {
            **_BLOCKS,
            "down_block_types": ["DownBlock2D", "AttnDownBlock2D", "DownBlock2D"],
            "up_block_types": ["UpBlock2D", "AttnUpBlock2D", "UpBlock2D"],
        }
    ],
    "ControlNetModel": [_CROSS_ATTENTION],
    "ControlNetUnionModel": [{**_CROSS_ATTENTION, "addition_embed_type": "text_time"}],
    "DreamLiteTransformer2DModel": [{"in_channels": 32}],
    "EasyAnimateTransformer3DModel": [{"in_channels": 16, "out_channels": 16, "patch_size": 2}],
    "HiDreamImageTransformer2DModel": [{"patch_size": 2, "caption_channels": [4096, 4096]}],
    "HunyuanDiT2DControlNetModel": [_HUNYUAN_DIT],
    "HunyuanDiT2DModel": [{**_HUNYUAN_DIT, "num_layers": 40, "hidden_size": 1408, "mlp_ratio": 4.3637}],
    "LatteTransformer3DModel": [
        {"in_channels": 4, "patch_size": 2, "caption_channels": 8, "norm_type": "ada_norm_single"}
    ],
    "LuminaNextDiT2DModel": [{"multiple_of": 256, "num_kv_heads": 8}],
    "OmniGenTransformer2DModel": [{"rope_scaling": {"short_factor": [1.0], "long_factor": [1.0]}}],
    "Transformer2DModel": [{"in_channels": 32, "norm_type": "layer_norm"}],
    "TransformerTemporalModel": [{"in_channels": 32}],
    "WanAnimateTransformer3DModel": [{}, {"num_layers": 1, "inject_face_latents_blocks": 1}],
    "ZImageControlNetModel": [
        {"control_layers_places": [0], "control_refiner_layers_places": [0], "control_in_dim": 16}
    ],
}
_DEPTH = re.compile(r"(num|n)_\w*(layers|blocks)|\w*depth")
_WIDTH = 64


def diffusers_classes():
    """Yield the name and the kind of each denoiser and ControlNet. A list of ControlNets is none."""
    for name in dir(diffusers):
        if name[0].isupper() and not re.search("Pipeline|Scheduler|Config|Blocks|Guidance", name):
            kind = getattr(diffusers, name)
            package = re.match(r"diffusers\.models\.(\w+)", getattr(kind, "__module__", ""))
            if package and package[1] in KINDS and "Multi" not in name:
                yield name, KINDS[package[1]]


def pipelines():
    """Yield each pipeline class, with the classes that it takes for each of its components."""
    for name in (name for name in dir(diffusers) if name.endswith("Pipeline")):
        pipeline = getattr(diffusers, name)
        if ".dummy_" in pipeline.__module__:  # It needs a library that is not installed.
            continue
        parameters = inspect.signature(pipeline.__init__).parameters
        yield pipeline, {key: typing.get_args(p.annotation) or (p.annotation,) for key, p in parameters.items()}


def transformers_classes():
    """Yield the name and the kind of each common language model, and of each text encoder that a pipeline takes."""
    language_models = [
        *(CAUSAL[kind] for kind in DECODERS),
        *(SEQ_TO_SEQ[kind] for kind in TRANSLATORS),
        *(CLASSIFYING[kind] for kind in (*DECODERS, *ENCODERS) if kind in CLASSIFYING),
    ]
    yield from ((name, "language model") for name in language_models)
    encoders = {
        kind.__name__
        for _, components in pipelines()
        for component, kinds in components.items()
        for kind in kinds
        if component.startswith("text_encoder") and getattr(kind, "config_class", None)
    }
    for name in sorted(encoders.difference(language_models)):
        if hasattr(transformers, name) and not name.endswith("PreTrainedModel"):
            yield name, "text encoder"


def shallow(library, name):
    """Return a class's first config with at most two blocks in each list, which is far quicker to build."""
    defaults = _defaults(name) if library == "diffusers" else getattr(transformers, name).config_class().to_dict()
    depths = {key: min(value, 2) for key, value in defaults.items() if _DEPTH.fullmatch(key) and type(value) is int}
    return depths | STARTS.get(name, [{}])[0]


def starts(library, name):
    """Return the configs from which a class's settings are tried. Some classes can't be made shallow."""
    first, *others = STARTS.get(name, [{}])
    return [shallow(library, name) if describe(library, name, shallow(library, name)) else first, *others]


def explored(library, name):
    """Return each config that shows other layers than those before it, with the description of its model."""
    found = {}
    for config in starts(library, name):
        if (model := describe(library, name, config)) is None:
            continue
        found.setdefault(_paths(model), (config, model))
        for change in _changes(library, name):
            if changed := describe(library, name, config | change):
                found.setdefault(_paths(changed), (config | change, changed))
                if set(_paths(changed)) > set(_paths(model)):  # Settings add up, so that their layers meet in a model.
                    config, model = config | change, changed
    return list(found.values())


def _paths(model):
    return tuple(dict.fromkeys(map(unnumbered, [*model["parameters"], *model["buffers"]])))


def _defaults(name):
    parameters = inspect.signature(getattr(diffusers, name).__init__).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def _changes(library, name):
    """Yield each change of one setting that may add or remove layers. Widths come first, since others need them."""
    if library == "transformers":
        defaults = getattr(transformers, name).config_class().to_dict()
        yield from ({key: not on} for key, on in defaults.items() if type(on) is bool and "bias" in key)
        if "feed_forward_proj" in defaults:
            yield from ({"feed_forward_proj": kind} for kind in ("relu", "gated-gelu"))
        return
    kind = getattr(diffusers, name)
    annotations = {key: str(p.annotation) for key, p in inspect.signature(kind.__init__).parameters.items()}
    source, defaults = inspect.getsource(sys.modules[kind.__module__]), _defaults(name)
    for key, default in defaults.items():
        if default in (None, 0) and type(default) is not bool and "int" in annotations[key]:
            yield {key: 2 if _DEPTH.fullmatch(key) else _WIDTH}
    for key, default in defaults.items():
        if type(default) is bool:
            yield {key: not default}
        elif default == ():
            yield {key: [0]}
        elif isinstance(default, str) or (default is None and "str" in annotations[key]):
            compared = re.findall(rf'\b{key} == "(\w+)"', source) + (["rms_norm"] if key == "qk_norm" else [])
            yield from ({key: value} for value in dict.fromkeys(compared) if value != default)
        if default is not None and re.search("None|Optional", annotations[key]):
            yield {key: None}
