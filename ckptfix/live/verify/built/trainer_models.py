"""Build the model of a Trainer's run, as real as the given files allow, and its loss. No folder's code is run."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch.nn.functional import mse_loss

from ckptfix.core.checkpoint import State
from ckptfix.core.proof import UnverifiableError
from ckptfix.core.sources import Fact, Source
from ckptfix.core.target import Base, Resume
from ckptfix.live.process import naming
from ckptfix.live.verify.built import adapters, real_models, stand_ins
from ckptfix.live.verify.built.placement import Placement
from ckptfix.models.lora.keys import B
from ckptfix.saves import peft_files
from ckptfix.targets import base_model
from ckptfix.trainers.transformers.trainer_state import OPTIMIZER
from ckptfix.trainers.transformers.trainer_weights import MODEL_CONFIG

_TOKENS = 16
_BY_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


@dataclass(frozen=True)
class Built:
    """The model that was built for a Trainer's run, and how real it is."""

    model: Any
    is_real: bool
    is_copied: bool = False  # No library can load this stand-in, so the saved tensors are copied in.
    unsaved: int = 0  # This counts the weights that the run neither trained nor saved.

    @property
    def has_inputs(self) -> bool:
        """Return whether the model is real and takes inputs that ckptfix can make up: tokens or pixels."""
        return self.is_real and getattr(self.model, "main_input_name", None) in ("input_ids", "pixel_values")

    def loss(self, seed: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        """Return the model's loss on a synthetic batch, or the stand-in loss if its inputs are not known."""
        if not self.has_inputs:
            return stand_ins.loss({"": self.model}, seed, dtype)
        generator, config = torch.Generator().manual_seed(seed), self.model.config
        if self.model.main_input_name == "pixel_values":
            size = getattr(config, "image_size", 224)
            sides = (size, size) if isinstance(size, int) else size
            inputs = {"pixel_values": torch.randn(1, getattr(config, "num_channels", 3), *sides, generator=generator)}
        else:
            inputs = {
                "input_ids": torch.randint(config.get_text_config().vocab_size, (1, _TOKENS), generator=generator)
            }
            bare = self.model.get_base_model() if isinstance(self.model, peft.PeftModel) else self.model
            if bare.can_generate() or type(bare).__name__.endswith("MaskedLM"):
                inputs["labels"] = inputs["input_ids"]
        output = self.model(**{name: tensor.to(device) for name, tensor in inputs.items()})[0].float()
        return (
            output
            if "labels" in inputs
            else mse_loss(output, torch.randn(output.shape, generator=generator).to(device))
        )


def is_adapter(resume: Resume) -> bool:
    """Return whether the checkpoint's weights are a PEFT adapter."""
    return any(Path(weight.file).name.startswith("adapter_model") for weight in resume.checkpoint.weights)


def has_own_loader(resume: Resume) -> bool:
    """Return whether the files are not those that the Trainer itself writes, as with sentence-transformers."""
    return resume.loader.source_of(Fact.KEYS) is Source.GUESS


def build(resume: Resume, placement: Placement) -> Built:
    """Build the real model if the files allow it, and otherwise a stand-in.

    The weights that are to be loaded start from values other than the saved ones.
    """
    checkpoint, base = resume.checkpoint, resume.target.base
    if not is_adapter(resume):
        if (model := _full_model(resume, placement)) is not None:
            return Built(model, is_real=True, unsaved=_freeze_unsaved(model, resume))
        if has_own_loader(resume):
            return Built(stand_ins.for_copying(resume)["model"], is_real=False, is_copied=True)
        stand_in: Any = stand_ins.for_models(resume, ["model"])["model"]
        stand_in._keys_to_ignore_on_save = None  # The Trainer reads it if a key is missing.
        return Built(stand_in, is_real=False)
    name, saved = Path(checkpoint.weights[0].file).parent.name or "default", peft_files.config_of(checkpoint)[1]
    is_bare, is_real = not stand_ins.has_wrapped_keys(resume), False
    if is_bare and base and adapters.can_build(saved):
        model, is_real = adapters.add_as_saved(base_of_adapter(base, saved, resume, placement), saved, name), True
    elif is_bare and stand_ins.is_plain_lora(resume):
        ((component, layers),) = stand_ins.for_adapter(resume, placement.frozen).items()
        model = adapters.add(layers, component, resume, is_stand_in=True, adapter_name=name)
        trained = {place.key for held, place in resume.loader.weights.items() if held in resume.loader.trained}
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(parameter.requires_grad or key in trained)
    else:
        (model,) = stand_ins.for_copying(resume).values()
        return Built(model, is_real=False, is_copied=True)
    _widen_trained(model)
    return Built(model, is_real)


def _widen_trained(model: Any) -> None:
    """Keep what is trained in fp32. A norm needs its weight and bias in one dtype, even if only one is trained."""
    for module in model.modules():
        parameters = list(module.parameters(recurse=False))
        is_trained_norm = all(p.ndim == 1 for p in parameters) and any(p.requires_grad for p in parameters)
        for parameter in parameters:
            if parameter.requires_grad or is_trained_norm:
                parameter.data = parameter.data.float()


def _freeze_unsaved(model: Any, resume: Resume) -> int:
    """Freeze the parameters that the run neither trained nor saved, and return how many there are.

    A script may save only what it trains. Then its optimizer has a slot for each saved weight, and no other.
    """
    saved, optimizer = resume.checkpoint.model_tensors, resume.checkpoint.optimizers.get(OPTIMIZER)
    live = naming.match([model], saved)
    held = {id(tensor) for tensor in live.values() if isinstance(tensor, torch.nn.Parameter)}
    if optimizer is None or len(live) != len(saved) or len(optimizer.names) != len(held):
        return 0
    unsaved = [parameter for parameter in model.parameters() if id(parameter) not in held]
    for parameter in unsaved:
        parameter.requires_grad_(False)
    return len(unsaved)


def _full_model(resume: Resume, placement: Placement) -> Any:
    """Build the model of the checkpoint's config. Return None if the run's model was not just that."""
    checkpoint = resume.checkpoint
    config = checkpoint.settings.get(MODEL_CONFIG) or {}
    is_stock = config.get("architectures") and not (config.get("auto_map") or config.get("quantization_config"))
    has_lora = any("lora_" in weight.key for weight in checkpoint.weights)
    if not is_stock or has_lora or stand_ins.has_wrapped_keys(resume) or real_models.class_of(config) is None:
        return None
    model = real_models.untrained(config, placement)
    shapes = {key: tuple(tensor.shape) for key, tensor in naming.state(model).items()}
    if any(shapes.get(place.key, weight.tensor.shape) != weight.tensor.shape for weight, place in resume.placed()):
        return None  # The script replaced a layer with one of another size.
    if all(place.key in shapes for _, place in resume.placed()) or _are_old_names(model, checkpoint.path):
        return model
    return None  # The script added layers.


def _are_old_names(model: Any, folder: Path) -> bool:
    """Return whether `from_pretrained` has a place for every saved tensor, as it has for BERT's gamma and beta."""
    _, outcome = type(model).from_pretrained(folder, config=model.config, output_loading_info=True)
    return not outcome["unexpected_keys"]


def base_of_adapter(base: Base, saved: State, resume: Resume, placement: Placement) -> Any:
    """Load a transformers model, with the head and the vocabulary that this `adapter_config.json` was made for."""
    if not Path(base.location).is_dir() and not base_model.is_hub_id(base.location):
        raise UnverifiableError(f"the base model {base.location} is neither a folder nor a Hub id")
    options = {"revision": base.revision, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(base.location, **options)
    shapes = {
        name.module.rpartition(".")[2]: tensor.shape
        for name, tensor in resume.checkpoint.tensors.items()
        if tensor.shape
    }
    if head := shapes.get("score") or shapes.get("classifier"):
        config.num_labels = head[0]
    mapping = saved.get("auto_mapping") or {}
    name = _BY_TASK.get(str(saved.get("task_type"))) or mapping.get("base_model_class")
    kind = getattr(transformers, str(name), None) or real_models.class_of(config.to_dict()) or transformers.AutoModel
    model = kind.from_pretrained(
        base.location, config=config, variant=base.variant, ignore_mismatched_sizes=True, **placement.loading, **options
    )
    if rows := _vocabulary(model, saved, resume):
        model.resize_token_embeddings(rows)
    return model


def _vocabulary(model: Any, saved: State, resume: Resume) -> int | None:
    """Return the size that the script gave the vocabulary, if the adapter shows that it is not the base's."""
    table = model.get_input_embeddings() if model.main_input_name == "input_ids" else None
    if not isinstance(table, torch.nn.Embedding):
        return None
    head = model.get_output_embeddings()
    paths = {path for path, module in model.named_modules(remove_duplicate=False) if module is table or module is head}
    for name, tensor in resume.checkpoint.tensors.items():
        layer = re.sub(r"\.(base_layer|modules_to_save|original_module|token_adapter)\b", "", name.module)
        if layer in paths and name.part in ("weight", B, "lora_embedding_A"):
            rows = tensor.shape[-1 if name.part == "lora_embedding_A" else 0]
            return rows if rows != table.num_embeddings else None
    tokens = saved.get("trainable_token_indices") or saved.get("token_indices") or []
    lists = tokens.values() if isinstance(tokens, dict) else [tokens]
    rows = max((index + 1 for indices in lists for index in indices), default=0)
    return rows if rows > table.num_embeddings else None
