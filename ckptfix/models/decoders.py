"""The language models whose order of parameters is known, and how transformers' Trainer groups any model's."""

import re
from collections.abc import Collection, Iterable, Mapping

from ckptfix.core.checkpoint import Name, State
from ckptfix.core.target import Libraries
from ckptfix.core.tensor import Tensor
from ckptfix.models import catalog
from ckptfix.models.architectures import unnumbered

# These have Llama's layers. ckptfix knows which of them the Trainer takes for norms.
_LLAMAS = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3")
_GROUPED_TYPES = (*_LLAMAS, "gpt2")
# In these, as in those above, every saved float is a parameter that is trained by default, and each norm is named so.
_PLAIN_TYPES = ("bert", "roberta", "xlm-roberta", "electra", "gpt_neox", "opt", "t5")
_CAUSAL = re.compile(r"(Llama|Mistral|Qwen[23]|Gemma[23]?|Phi3)ForCausalLM")


def order(names: Iterable[Name], model_type: str | None, libraries: Libraries | None = None) -> tuple[Name, ...] | None:
    """Return the names in the model's parameter order under these libraries or the newest, or None if it is not known.

    An adapter's files name no model type, so without one, the first known class that has these layers is used. Where
    a head comes differs among models that share their other layers, and is trusted only for the best-known ones.
    """
    listed = list(names)
    is_in_blocks = all("#" in unnumbered(name.module) for name in listed)
    model_types = [model_type] if model_type else None if is_in_blocks else _GROUPED_TYPES
    return _order_in(listed, model_types, libraries or Libraries({}))


def has_layers_of_llama(names: Iterable[Name]) -> bool:
    return _order_in(list(names), _LLAMAS, Libraries({})) is not None


def is_of_other_models(layer: str, names: Iterable[Name]) -> bool:
    """Return whether known language models have a layer of this name, and none of those that have these weights."""
    paths = {unnumbered(name.module) for name in names} - {""}
    models = [known.architecture.modules for known in catalog.classes().values() if known.kind == "language model"]
    owners = [modules for modules in models if any(module.endswith(f".{layer}") for module in modules)]
    return bool(owners) and any(paths <= each for each in models) and not any(paths <= each for each in owners)


def _order_in(
    names: Collection[Name], model_types: Collection[str] | None, libraries: Libraries
) -> tuple[Name, ...] | None:
    """Return the order of the first language model that has these names, among these types or else among all."""
    paths = {unnumbered(name.module) for name in names} - {""}
    for known in catalog.classes().values():
        is_candidate = known.kind == "language model" and (model_types is None or known.model_type in model_types)
        if is_candidate and paths <= known.architecture.modules:
            return known.architecture.under(libraries).sort(names)
    return None


def is_stock(config: State) -> bool:
    """Return whether the config is that of a known, unmodified causal model, and so tells which keys it has."""
    classes = config.get("architectures")
    is_named = isinstance(classes, list) and len(classes) == 1 and bool(_CAUSAL.fullmatch(str(classes[0])))
    return is_named and "auto_map" not in config and "quantization_config" not in config


def has_known_groups(config: State, names: Collection[Name]) -> bool:
    """Return whether the names of a whole model's tensors tell which of the Trainer's groups each is in."""
    model_type = config.get("model_type")
    if "auto_map" in config or "quantization_config" in config or not isinstance(model_type, str):
        return False
    if model_type in _GROUPED_TYPES:
        return order(names, model_type) is not None
    return model_type in _PLAIN_TYPES and all(name.part in ("weight", "bias") for name in names)


def stock_name(name: Name) -> Name:
    """Return the name that a weight has in the stock model, whatever it was wrapped in or taken out of."""
    match = re.search(r"(?:^|\.)(layers\.\d+\..*|embed_tokens|norm|lm_head)$", name.module)
    if match is None:
        return name
    return name._replace(module=match[1] if match[1] == "lm_head" else f"model.{match[1]}")


def missing_keys(names: Collection[Name], config: State) -> tuple[str, ...]:
    """Return the keys that a stock model with this config has and that are not among these names."""
    keys = {f"{name.module}.{name.part}" for name in names}
    parts = {match[1] for key in keys if (match := re.fullmatch(r"model\.layers\.\d+\.(.*)", key))}
    depth = config.get("num_hidden_layers")
    layers = range(depth) if isinstance(depth, int) and depth < 1000 else ()
    expected = ["model.embed_tokens.weight", *(f"model.layers.{n}.{part}" for n in layers for part in sorted(parts))]
    expected.append("model.norm.weight")
    if config.get("tie_word_embeddings") is False:
        expected.append("lm_head.weight")
    return tuple(key for key in expected if key not in keys)


def grouped(
    names: Iterable[Name], tensors: Mapping[Name, Tensor], model_type: str | None, libraries: Libraries
) -> tuple[tuple[Name, ...], ...]:
    """Return the Trainer's two parameter groups: the names that get weight decay, and then the rest.

    The Trainer decides by the names, and by the classes that it takes for norms.
    """
    no_decay_pattern = "bias"
    if libraries.at_least("transformers", 4, 49):
        no_decay_pattern += "|layernorm|rmsnorm"
    if libraries.at_least("transformers", 4, 53):
        no_decay_pattern += r"|(^|\.|_)norm(\.|$)"
    # The Trainer didn't list these models' RMSNorm among the norm classes, so only its name can exempt it.
    has_unlisted_norm = model_type in _LLAMAS and model_type not in ("llama", "gemma")

    def has_no_decay(name: Name) -> bool:
        is_norm = name.part == "weight" and len(tensors[name].shape) == 1 and not has_unlisted_norm
        return is_norm or bool(re.search(no_decay_pattern, f"{name.module}.{name.part}".lower()))

    listed = list(names)
    return tuple(name for name in listed if not has_no_decay(name)), tuple(filter(has_no_decay, listed))
