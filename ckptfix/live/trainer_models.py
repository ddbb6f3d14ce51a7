"""The model of a Trainer's run, as real as what was given allows, and a loss for it. No code is taken from a folder."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch.nn.functional import mse_loss

from ckptfix.immutable import immutable
from ckptfix.layouts.peft_adapter import CONFIG
from ckptfix.layouts.trainer_weights import MODEL_CONFIG
from ckptfix.live import adapters, real_models, stand_ins
from ckptfix.proof import UnverifiableError
from ckptfix.target import Base, Resume
from ckptfix.targets import base_model

_TOKENS = 16
_BY_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


@immutable
class Built:
    model: Any
    is_real: bool

    @property
    def has_inputs(self) -> bool:
        return self.is_real and getattr(self.model, "main_input_name", None) in ("input_ids", "pixel_values")

    def loss(self, seed: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        if not self.has_inputs:
            return stand_ins.loss({"": self.model}, seed, dtype)
        chance, config = torch.Generator().manual_seed(seed), self.model.config
        if self.model.main_input_name == "pixel_values":
            size = getattr(config, "image_size", 224)
            sides = (size, size) if isinstance(size, int) else size
            inputs = {"pixel_values": torch.randn(1, getattr(config, "num_channels", 3), *sides, generator=chance)}
        else:
            inputs = {"input_ids": torch.randint(config.get_text_config().vocab_size, (1, _TOKENS), generator=chance)}
            bare = self.model.get_base_model() if isinstance(self.model, peft.PeftModel) else self.model
            if bare.can_generate() or type(bare).__name__.endswith("MaskedLM"):
                inputs["labels"] = inputs["input_ids"]
        output = self.model(**{name: tensor.to(device) for name, tensor in inputs.items()})[0].float()
        return (
            output if "labels" in inputs else mse_loss(output, torch.randn(output.shape, generator=chance).to(device))
        )


def build(resume: Resume, dtype: torch.dtype) -> Built:
    """What is to be loaded starts from other values. `dtype` is that of a frozen base."""
    checkpoint, base = resume.checkpoint, resume.target.base
    if not any(Path(weight.file).name.startswith("adapter_model") for weight in checkpoint.weights):
        config = checkpoint.settings.get(MODEL_CONFIG) or {}
        is_plain = config.get("architectures") and not any("lora_" in weight.key for weight in checkpoint.weights)
        if is_plain and real_models.class_of(config):
            return Built(real_models.untrained(config).float(), is_real=True)
        return Built(stand_ins.for_models(resume, ["model"])["model"], is_real=False)
    name = Path(checkpoint.weights[0].file).parent.name or "default"
    saved = next((own for file, own in checkpoint.settings.items() if file.endswith(CONFIG)), None)
    if base and saved:
        model = peft.get_peft_model(_base(base, saved, resume, dtype), _config(saved), name)
    elif checkpoint.adapter:
        ((component, stand_in),) = stand_ins.for_adapter(resume, dtype).items()
        model = adapters.add(stand_in, component, resume, is_stand_in=True, adapter_name=name)
        trained = {place.key for own, place in resume.loader.weights.items() if own in resume.loader.trained}
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(parameter.requires_grad or key in trained)
    else:
        raise UnverifiableError("this kind of adapter can be built only on its base model; give --base")
    for parameter in model.parameters():
        parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    return Built(model, is_real=bool(base and saved))


def _config(saved: Any) -> Any:
    kind: Callable[..., Any] = peft.PEFT_TYPE_TO_CONFIG_MAPPING[saved.get("peft_type", "LORA")]
    known = {field.name for field in fields(kind) if field.init}  # type: ignore[arg-type]
    own = {key: value for key, value in saved.items() if key in known and key != "megatron_config"}
    if "init_lora_weights" in own:  # The others need data, or change the base.
        own["init_lora_weights"] = True
    return kind(**own | {"inference_mode": False})


def _base(base: Base, saved: Any, resume: Resume, dtype: torch.dtype) -> Any:
    if not Path(base.location).is_dir() and not base_model.is_hub_id(base.location):
        raise UnverifiableError(f"the base model {base.location} is neither a folder nor a Hub id")
    options = {"revision": base.revision, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(base.location, **options)
    shapes = {name.module.rpartition(".")[2]: t.shape for name, t in resume.checkpoint.tensors.items() if t.shape}
    if head := shapes.get("score") or shapes.get("classifier"):
        config.num_labels = head[0]
    mapping = saved.get("auto_mapping") or {}
    name = _BY_TASK.get(saved.get("task_type")) or mapping.get("base_model_class")
    kind = getattr(transformers, str(name), None) or real_models.class_of(config.to_dict()) or transformers.AutoModel
    model = kind.from_pretrained(
        base.location, config=config, variant=base.variant, torch_dtype=dtype, ignore_mismatched_sizes=True, **options
    )
    table = next((t for n, t in resume.checkpoint.tensors.items() if str(n).endswith("embed_tokens.weight")), None)
    if table and table.shape[0] != model.get_input_embeddings().num_embeddings:  # The run had added tokens.
        model.resize_token_embeddings(table.shape[0])
    return model
