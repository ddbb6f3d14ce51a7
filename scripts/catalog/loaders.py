"""Find out which other tools' LoRA keys each model's pipeline converts, by giving its loader such keys."""

import inspect

import diffusers.loaders
import torch

from ckptfix.models.architectures import unnumbered
from ckptfix.models.catalog import by_block
from ckptfix.models.lora import foreign_keys, known_models
from ckptfix.models.lora.foreign_keys import Alphas
from ckptfix.models.lora.paths import Table
from scripts.catalog import configs

_RANK = 2
_SAMPLES = 6  # A spelling that works for none of this many layers, nor for whole blocks, is not tried further.
# These have only modular pipelines, which don't list their classes. Anima's scheme has a loader of its own.
_MIXINS = {
    "Flux3Transformer2DModel": "Flux3",
    "MiniMaxH3Transformer3DModel": "MiniMaxH3",
    "WanAnimate2Transformer3DModel": "Wan",
    "anima.comfyui": "Anima",
}


def converted_spellings():
    """Return a function that gives the fields on a class's LoRA loader, from the descriptions of its models."""
    loaders = {
        name: getattr(diffusers.loaders, f"{mixin}LoraLoaderMixin").lora_state_dict for name, mixin in _MIXINS.items()
    }
    for pipeline, components in configs.pipelines():
        for kind in components.get("transformer", ()) if hasattr(pipeline, "lora_state_dict") else ():
            loaders.setdefault(getattr(kind, "__name__", None), pipeline.lora_state_dict)

    def converted(class_name, models):
        entry = {"converts": {}, "converts_blocks": {}}
        weights = [_weights(model) for model in models]
        own = Table({layer: layer for shapes in weights for layer in shapes})
        families = known_models.of_class(class_name) or [None]
        spellings = {str(s): s for family in families for s in foreign_keys.spellings(own, family)}
        for name, spelling in spellings.items() if class_name in loaders else ():
            loader = loaders.get(spelling.scheme, loaders[class_name])
            for alphas in Alphas:
                for field, found in _tried(_Probe(loader, spelling, alphas), weights):
                    entry[field][name + alphas.value] = found
        kind = getattr(diffusers, class_name, None)
        entry["loads_no_lora"] = kind is not None and not hasattr(kind, "load_lora_adapter")
        return {field: found for field, found in entry.items() if found}

    return converted


def _weights(model):
    """Return the shape of each layer's weight. A convolution's counts as a matrix."""
    weights = ((key, shape) for key, shape in model["parameters"].items() if key.endswith(".weight"))
    return {key.removesuffix(".weight"): shape[:2] for key, shape in weights if len(shape) > 1}


def _tried(probe, weights):
    """Yield the layers that the loader misses, or else the blocks that it converts only when they are complete."""
    examples = {}
    for shapes in weights:
        for layer in shapes:
            examples.setdefault(unnumbered(layer), (layer, shapes))
    in_blocks = [example for kind, example in examples.items() if "#" in kind]
    samples = in_blocks[:: max(len(in_blocks) // _SAMPLES, 1)]
    if anchor := next(((layer, shapes) for layer, shapes in samples if probe.works([layer], shapes)), None):
        # Some loaders tell the spelling by the keys of a block, so no layer is tried without one.
        works = {
            kind: probe.works([layer, anchor[0]], anchor[1] | shapes) for kind, (layer, shapes) in examples.items()
        }
        yield "converts", sorted(kind for kind in examples if not works[kind])
        return
    blocks = {}
    for shapes in weights:
        for block, layers in by_block(shapes).items():
            if block and block[1] == 0:
                blocks.setdefault(tuple(sorted(set(map(unnumbered, layers)))), (layers, shapes))
    if complete := [list(kinds) for kinds, block in blocks.items() if probe.works(*block)]:
        yield "converts_blocks", complete


class _Probe:
    """Gives a loader a LoRA in one spelling, and compares what it makes of that with the LoRA's effect."""

    def __init__(self, loader, spelling, alphas):
        self.loader, self.spelling, self.alphas = loader, spelling, alphas
        self.scale = 3 if alphas is Alphas.APPLIED else 1
        self.returns_alphas = "return_alphas" in inspect.signature(loader).parameters

    def works(self, layers, shapes):
        table, saved, wanted = self.spelling.table, {}, {}
        for layer in layers:
            if not (key := self.spelling.key(layer)) or not set(members := table.members(table.path(layer))) <= set(
                shapes
            ):
                return False
            down, ups = torch.rand(_RANK, shapes[layer][1]), {m: torch.rand(shapes[m][0], _RANK) for m in members}
            wanted |= {member: self.scale * up @ down.sum(1) for member, up in ups.items()}
            rows = [up.roll(len(up) // 2, 0) if unnumbered(m) in table.swapped else up for m, up in ups.items()]
            saved |= {key: down, key.replace(".lora_A", ".lora_B").replace(".lora_down", ".lora_up"): torch.cat(rows)}
            if self.alphas is not Alphas.ABSENT:
                saved[f"{key.removesuffix(self.spelling.ending)}.alpha"] = torch.tensor(float(self.scale * _RANK))
        try:
            loaded, alphas = self.loader(saved, return_alphas=True) if self.returns_alphas else (self.loader(saved), {})
            is_clean = self.alphas is Alphas.TOLERATED or all("lora" in key for key in loaded)
            effects = ((_effect(loaded, alphas or {}, layer), effect) for layer, effect in wanted.items())
            return is_clean and all(torch.allclose(found, effect, rtol=1e-4) for found, effect in effects)
        except Exception:  # A loader may refuse a spelling with any exception.
            return False


def _effect(loaded, alphas, layer):
    """Return what a loaded layer adds to its output for an input of ones."""
    down, up = (loaded[f"transformer.{layer}.{part}.weight"] for part in ("lora_A", "lora_B"))
    return float(alphas.get(f"transformer.{layer}.alpha", len(down))) / len(down) * up @ down.sum(1)
