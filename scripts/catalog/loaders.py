"""Find out which other tools' LoRA keys each model's pipeline converts, by giving its loader such keys."""

import inspect
from itertools import product

import torch

from ckptfix.models.architectures import unnumbered
from ckptfix.models.lora.foreign_keys import ORIGINAL
from scripts.catalog import configs

_RANK, _WIDTH = 2, 8
_STEMS = ("diffusion_model.{path}", "{path}", "lora_unet_{flat}")
_ENDINGS = (".lora_A.weight", ".lora_A.default.weight", ".lora_down.weight")
SPELLINGS = ["".join(parts) for parts in product(_STEMS, _ENDINGS, ("", " alpha"))]


def converted_spellings():
    """Return a function that tells, for a class and its layers, the spellings that work and the layers they miss."""
    loaders = {}
    for pipeline, components in configs.pipelines():
        for kind in components.get("transformer", ()) if hasattr(pipeline, "lora_state_dict") else ():
            loaders.setdefault(getattr(kind, "__name__", None), pipeline.lora_state_dict)

    def spellings(class_name, layers):
        if (loader := loaders.get(class_name)) is None:
            return {}
        missed = {s: [unnumbered(layer) for layer in layers if not _converts(loader, s, layer)] for s in SPELLINGS}
        converted = {spelling: exceptions for spelling, exceptions in missed.items() if len(exceptions) < len(layers)}
        return converted | ({ORIGINAL: []} if "_convert_" in inspect.getsource(loader) else {})

    return spellings


def _converts(loader, spelling, layer):
    down_key = spelling.removesuffix(" alpha").format(path=layer, flat=layer.replace(".", "_"))
    down, up = torch.rand(_RANK, _WIDTH), torch.rand(_WIDTH, _RANK)
    saved = {down_key: down.clone(), down_key.replace("lora_A", "lora_B").replace("lora_down", "lora_up"): up.clone()}
    if spelling.endswith(" alpha"):
        saved[f"{down_key.partition('.lora_')[0]}.alpha"] = torch.tensor(float(_RANK))
    try:
        loaded = loader(saved)
        found = (loaded[f"transformer.{layer}.{part}.weight"] for part in ("lora_A", "lora_B"))
        return all(map(torch.equal, found, (down, up)))
    except Exception:  # A loader may refuse a spelling with any exception.
        return False
