"""Build a run's models, as real as the given files allow, and load them as the scripts do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from diffusers.loaders import FluxLoraLoaderMixin, SD3LoraLoaderMixin, StableDiffusionLoraLoaderMixin
from diffusers.training_utils import EMAModel, _set_state_dict_into_text_encoder
from diffusers.utils import convert_unet_state_dict_to_peft
from peft import PeftModel, set_peft_model_state_dict
from safetensors.torch import load_file

from ckptfix.core.checkpoint import Name
from ckptfix.core.target import Method, Resume
from ckptfix.live.verify.built import adapters, families, lora_loaders, real_models, stand_ins, trainer_models
from ckptfix.live.verify.built.families.batch import Batch
from ckptfix.live.verify.built.placement import Placement
from ckptfix.models.lora.keys import is_text_encoder
from ckptfix.models.model_keys import TOKENS
from ckptfix.saves import peft_files
from ckptfix.targets import base_model
from ckptfix.targets import diffusers_scripts as stock


@dataclass
class Run:
    """The models that were built for a run, with their loss and their load hook."""

    resume: Resume
    models: dict[str, Any]  # These are the models that the checkpoint holds, by component.
    is_real: bool
    frozen: dict[str, Any] = field(default_factory=dict)  # The loss also goes through these models of the base.
    average: Any = None
    noise_scheduler: Any = None
    is_copied: bool = False  # No library can load these stand-ins, so the saved tensors are copied in.

    @property
    def bare(self) -> dict[str, Any]:
        """Return every model by component, without PEFT's wrapper."""
        return {
            component: model.get_base_model() if isinstance(model, PeftModel) else model
            for component, model in (self.models | self.frozen).items()
        }

    @property
    def denoiser(self) -> Any:
        """Return the first model that is not a text encoder if ckptfix knows its loss, and otherwise None."""
        model = next((model for component, model in self.bare.items() if not is_text_encoder(component)), None)
        return model if type(model).__name__ in families.LOSSES else None

    def loss(self, seed: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        """Return the denoiser's loss on a synthetic batch, or the stand-in loss if there is no denoiser."""
        if (model := self.denoiser) is None:
            return stand_ins.loss(self.models, seed, dtype)
        generator = torch.Generator().manual_seed(seed)
        batch = Batch(self.models | self.frozen, self.noise_scheduler, generator, device, dtype)
        return families.LOSSES[type(model).__name__](model, batch)

    def save_memory(self) -> None:
        """Turn on gradient checkpointing if the denoiser supports it."""
        is_broken = type(self.denoiser).__name__ == "UVit2DModel"  # It claims support, and then raises a TypeError.
        if getattr(self.denoiser, "_supports_gradient_checkpointing", False) and not is_broken:
            self.denoiser.enable_gradient_checkpointing()

    def load_hook(self, models: list[Any], folder: str) -> None:
        """Load the weights, as a hook of accelerate's `load_state`.

        It makes the library calls that the scripts' hooks make, and is as silent as they are about missed keys.
        """
        method = self.resume.loader.method
        if self.is_copied:
            models.clear()
            stand_ins.copy_into(self.models.values(), self.resume)
        elif method is not Method.ACCELERATE:
            models.clear()  # Else accelerate would look for its own files too.
            loaders = {Method.LORA: self._load_lora, Method.PEFT: self._load_peft, Method.FOLDERS: self._load_folders}
            loaders[method](folder)

    def _lora_mixin(self) -> Any:
        """Return the loader mixin of the model's pipeline. For an unknown model, it is Flux's or SD3's."""
        if "unet" in self.models:
            return StableDiffusionLoraLoaderMixin
        real = self.bare.get("transformer") if self.is_real else None
        model_class = self.resume.target.transformer if real is None else type(real).__name__
        default = FluxLoraLoaderMixin if self.resume.loader.script.family == stock.FLUX else SD3LoraLoaderMixin
        return lora_loaders.mixin_of(model_class or "") or default

    def _load_lora(self, folder: str) -> None:
        saved = lora_loaders.read(self._lora_mixin(), folder)
        for component in self.resume.loader.adapters:
            prefix, model = f"{component}.", self.models[component]
            if is_text_encoder(component):
                _set_state_dict_into_text_encoder(saved, prefix, model)
            else:
                state_dict = {key.replace(prefix, ""): value for key, value in saved.items() if key.startswith(prefix)}
                set_peft_model_state_dict(model, convert_unet_state_dict_to_peft(state_dict))

    def _load_peft(self, folder: str) -> None:
        for model in self.models.values():
            model.load_adapter(folder, "default", is_trainable=True)

    def _load_folders(self, folder: str) -> None:
        checkpoint = self.resume.checkpoint
        for component, model in self.models.items():
            if hasattr(model, "from_pretrained"):
                model.load_state_dict(
                    type(model).from_pretrained(folder, subfolder=component, torch_dtype=model.dtype).state_dict()
                )
            else:
                model.load_state_dict(_read(Path(folder), self.resume, component))
        if checkpoint.average and self.average:
            main, home = next(iter(self.models.values())), Path(folder, checkpoint.average.component)
            if hasattr(main, "from_pretrained"):
                self.average.load_state_dict(EMAModel.from_pretrained(home, type(main)).state_dict())
            else:
                saved = _read(Path(folder), self.resume, checkpoint.average.component)
                shadows = [saved[name] for name, _ in main.named_parameters()]
                self.average.load_state_dict({**checkpoint.average.settings, "shadow_params": shadows})


def _read(folder: Path, resume: Resume, component: str) -> dict[str, torch.Tensor]:
    """Return a component's state dict, read from its weight files."""
    files = {weight.file for weight in resume.checkpoint.weights if weight.name and weight.name.component == component}
    states = (
        load_file(folder / file)
        if file.endswith(".safetensors")
        else torch.load(folder / file, "cpu", weights_only=True)
        for file in files
    )
    return {key: tensor for state in states for key, tensor in state.items()}


def build(resume: Resume, placement: Placement) -> Run:
    """Build the run's models on the device: real ones where a base or a config allows it, and otherwise stand-ins."""
    base, method = resume.target.base, resume.loader.method
    if method in (Method.LORA, Method.PEFT):
        run = _adapted(resume, placement)
    elif method is Method.FOLDERS:
        run = _from_configs(resume, placement)
    elif base and uses_base(resume) and not stand_ins.has_wrapped_keys(resume):
        run = _inversion(resume, placement)
    elif base and (home := _denoiser_of_base(resume)):
        model = real_models.untrained(real_models.base_config(base, home), placement)
        run = Run(resume, dict.fromkeys(_components(resume), model), is_real=True)
    else:
        run = Run(resume, stand_ins.for_models(resume, _components(resume)), is_real=False)
    for model in (run.models | run.frozen).values():
        placement.move(model)
    if run.denoiser is not None:
        run.noise_scheduler = real_models.noise_scheduler(base)
    return run


def uses_base(resume: Resume) -> bool:
    """Return whether the real model can be built only from a base model."""
    is_inversion = resume.loader.script.family in (script.family for script in stock.TEXTUAL_INVERSION)
    return is_inversion or resume.loader.method in (Method.LORA, Method.PEFT)


def _denoiser_of_base(resume: Resume) -> str | None:
    """Return the base's component if accelerate's one model has just its keys and shapes, as a full fine-tune does."""
    base, weights = resume.target.base, resume.checkpoint.weights
    if base is None or resume.loader.method is not Method.ACCELERATE or len(_components(resume)) != 1:
        return None
    saved = {weight.key: weight.tensor.shape for weight in weights}
    for home in ("transformer", "unet"):
        names = (name for name in base.shapes if name.component == home)
        if saved == {".".join(filter(None, (name.module, name.part))): base.shapes[name] for name in names}:
            return home
    return None


def _components(resume: Resume) -> list[str]:
    """Return the components whose weights the script loads, except for the EMA."""
    average = resume.checkpoint.average and resume.checkpoint.average.component
    return [
        component
        for component in dict.fromkeys(name.component for name in resume.loader.weights)
        if component != average
    ]


def _adapted(resume: Resume, placement: Placement) -> Run:
    """Build a run that trains an adapter, on the base model if it can be used and otherwise on stand-ins."""
    base, wanted = resume.target.base, resume.loader.adapters
    is_plain, config = stand_ins.is_plain_lora(resume), peft_files.config_of(resume.checkpoint)[1]
    is_by_config = base is not None and resume.loader.method is Method.PEFT and adapters.can_build(config)
    if stand_ins.has_wrapped_keys(resume) or not (is_plain or is_by_config):
        return Run(resume, stand_ins.for_copying(resume), is_real=False, is_copied=True)
    if base and is_by_config and "model_type" in (base_model.read_config(base, peft_files.COMPONENT) or {}):
        language_model = trainer_models.base_of_adapter(base, config, resume, placement)
        return Run(resume, {peft_files.COMPONENT: adapters.add_as_saved(language_model, config)}, is_real=True)
    if base is None:
        models = stand_ins.for_adapter(resume, placement.frozen)
    else:
        # PEFT's own files don't say which model they are for.
        is_unet = any(
            name.module.startswith(("down_blocks", "mid_block", "up_blocks")) for name in resume.loader.weights
        )
        homes = {c: "unet" if is_unet and not is_text_encoder(c) else c for c in (*wanted, *_components(resume))}
        models = {component: real_models.pretrained(base, home, placement) for component, home in homes.items()}
    if is_by_config and (not is_plain or config.get("modules_to_save")):
        return Run(resume, {c: adapters.add_as_saved(model, config) for c, model in models.items()}, is_real=True)
    adapted = {
        component: adapters.add(model, component, resume, is_stand_in=base is None) if component in wanted else model
        for component, model in models.items()
    }
    return Run(resume, adapted, is_real=base is not None)


def _from_configs(resume: Resume, placement: Placement) -> Run:
    """Build each model from the config in its folder of the checkpoint, or a stand-in if none can be used."""
    base, trained = resume.target.base, {name.component for name in resume.loader.trained}
    configs = {c: real_models.saved_config(resume.checkpoint.path, c) for c in _components(resume)}
    unknown = stand_ins.for_models(resume, [c for c, config in configs.items() if config is None])
    models = {
        component: real_models.untrained(config, placement).requires_grad_(component in trained)
        if config
        else unknown[component]
        for component, config in configs.items()
    }
    run = Run(resume, models, is_real=not unknown)
    if base and type(run.denoiser).__name__ in families.STEERS_UNET:
        run.frozen["unet"] = real_models.pretrained(base, "unet", placement)
    return run


def _inversion(resume: Resume, placement: Placement) -> Run:
    """Build a textual inversion run: text encoders that train only their embeddings, and the frozen UNet."""
    base, tensors, models = resume.target.base, resume.checkpoint.tensors, {}
    assert base
    for component in _components(resume):
        rows = tensors[Name(component, TOKENS, "weight")].shape[0]
        has_projection = Name(component, "text_projection", "weight") in tensors
        kind = transformers.CLIPTextModelWithProjection if has_projection else transformers.CLIPTextModel
        config: Mapping[str, Any] = {**real_models.base_config(base, component), "vocab_size": rows}
        models[component] = real_models.untrained(config, placement, kind).requires_grad_(False)
        models[component].get_input_embeddings().requires_grad_(True)
    return Run(resume, models, is_real=True, frozen={"unet": real_models.pretrained(base, "unet", placement)})
