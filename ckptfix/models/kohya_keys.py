"""The keys of a kohya network, and the order in which it gives them to its optimizer."""

import re
from collections.abc import Collection, Iterable, Sequence

from ckptfix.core.checkpoint import Name
from ckptfix.models.architectures import Architecture, unnumbered
from ckptfix.models.lora.keys import A, B

COMPONENT = "model"  # One module holds the layers for the UNet and for the text encoders.
KEY = re.compile(r"(?:module\.|_orig_mod\.)*((?:lora|lycoris|oft)_(unet|te\d?)_([^.]+))\.(.+)")
_PARTS = {"lora_down.weight": A, "lora_up.weight": B}
# kohya has its own copies of the models. Each string lists the children of one kind of module, in order of creation.
_ATTENTION = ("proj_in transformer_blocks proj_out", "attn1 ff attn2", "to_q to_k to_v to_out", "net", "proj")
_SD = (
    *("conv_in time_embedding down_blocks up_blocks mid_block conv_out", "linear_1 linear_2", "conv"),
    *("attentions resnets downsamplers upsamplers", "conv1 time_emb_proj conv2 conv_shortcut", *_ATTENTION),
)
_SDXL = (
    *("input_blocks middle_block output_blocks", "in_layers emb_layers out_layers skip_connection"),
    *("op", "conv", *_ATTENTION),
)
_FLUX = (
    *("double_blocks single_blocks", "img_mod img_attn img_mlp txt_mod txt_attn txt_mlp"),
    *("linear1 linear2 modulation", "qkv proj", "lin"),
)
_CLIP = ("encoder text_projection", "layers", "self_attn mlp", "k_proj v_proj q_proj out_proj", "fc1 fc2")
_KNOWN = (_SD, _SDXL, _FLUX, _CLIP)
_WORDS = {word for known in _KNOWN for siblings in known for word in siblings.split()}
# kohya turns every dot into an underscore, so only the known module names tell which underscores were dots.
# The pattern is kept as a string because it is slow to compile.
_WORD = rf"({'|'.join(sorted(_WORDS, key=lambda word: (-len(word), word)))}|[^_]+)(?:_|$)"


def name(key: str) -> Name:
    """Return the `Name` for a key of a kohya network."""
    match = KEY.fullmatch(key)
    if match is None:
        return Name(COMPONENT, *key.rpartition(".")[::2])
    return Name(COMPONENT, match[1], _PARTS.get(match[4], match[4]))


def owner(parameter: Name) -> str:
    """Return the model that a parameter's layer is in: `unet`, `te`, `te1` and so on."""
    return "".join(parameter.module.split("_")[1:2])


def order(names: Iterable[Name]) -> tuple[Name, ...] | None:
    """Return the names in the optimizer's order, text encoders first, or None for an unknown network or model."""
    paths: dict[str, dict[Name, Name]] = {}
    for parameter in names:
        path = parameter.module.split("_", 2)[-1].removeprefix("text_model_")
        paths.setdefault(owner(parameter), {})[parameter._replace(module=".".join(re.findall(_WORD, path)))] = parameter
    ordered: list[Name] = []
    for _, dotted in sorted(paths.items()):
        sorted_names = next(filter(None, (_sorted(dotted, siblings) for siblings in _KNOWN)), None)
        if sorted_names is None:
            return None
        ordered += [dotted[dotted_name] for dotted_name in sorted_names]
    return tuple(ordered)


def _sorted(names: Collection[Name], siblings: Sequence[str]) -> tuple[Name, ...] | None:
    """Return the names in the order of a model in which any module may have any of these lists of children."""
    paths = [unnumbered(name.module).split(".") for name in names]
    parents = {".".join(path[:depth]) for path in paths for depth in range(len(path))}
    return Architecture(dict.fromkeys(parents, (*siblings, "#", "weight"))).sort(names)
