"""Find out which other tools' LoRA keys each model's pipeline converts, by giving its loader such keys."""

import torch

from scripts.catalog import configs

_RANK, _WIDTH = 2, 8


def converted_spellings():
    """Return a function that tells, for a class and one of its layers, which spellings come out as diffusers' keys."""
    loaders = {}
    for pipeline, components in configs.pipelines():
        for kind in components.get("transformer", ()) if hasattr(pipeline, "lora_state_dict") else ():
            loaders.setdefault(getattr(kind, "__name__", None), pipeline.lora_state_dict)

    def spellings(class_name, layer):
        return [name for name, keys in _spellings(layer).items() if _converts(loaders.get(class_name), keys, layer)]

    return spellings


def _spellings(layer):
    flat = f"lora_unet_{layer.replace('.', '_')}"
    return {
        "comfyui": [f"diffusion_model.{layer}.lora_A.weight", f"diffusion_model.{layer}.lora_B.weight"],
        "kohya": [f"{flat}.lora_down.weight", f"{flat}.lora_up.weight", f"{flat}.alpha"],
    }


def _converts(loader, keys, layer):
    tensors = torch.rand(_RANK, _WIDTH), torch.rand(_WIDTH, _RANK), torch.tensor(float(_RANK))
    try:
        loaded = loader(dict(zip(keys, (tensor.clone() for tensor in tensors), strict=False)))
        return all(
            torch.equal(loaded[f"transformer.{layer}.{part}.weight"], tensor)
            for part, tensor in zip(("lora_A", "lora_B"), tensors, strict=False)
        )
    except Exception:  # A loader may refuse a spelling with any exception.
        return False
