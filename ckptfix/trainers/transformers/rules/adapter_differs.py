"""A PEFT adapter's keys or shapes are not those that its `adapter_config.json` describes.

As an error, its matrices are under keys that PEFT doesn't know, so no script loads them. `ckptfix rename-keys PATH
--map OLD=NEW` can put that right. As a warning, the config has another rank or other layers than the weights. A resume
doesn't read it, so a script that builds the trained adapter itself is unaffected; `PeftModel.from_pretrained` stops at
another rank, and leaves out other layers. It also warns where the config is for a causal language model and the keys
are those of the model without its head, as `AutoModel` builds it. Given `--base`, `repair` renames those.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from ckptfix.core.checkpoint import Name, State
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Method, Resume
from ckptfix.core.tensor import Tensor
from ckptfix.core.wording import count
from ckptfix.models.lora import leaks, peft_keys
from ckptfix.models.lora.keys import A, B
from ckptfix.saves import peft_files
from ckptfix.trainers.transformers import trainer_weights

CODE = "adapter-differs"
_NEEDS = f"put back the run's own {peft_files.CONFIG}, unless your script builds the adapter without it"
_RENAME = "put back the original file, or give the keys PEFT's names with `ckptfix rename-keys --map`"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint = resume.checkpoint
    file, config = peft_files.config_of(checkpoint)
    if not (checkpoint.weights and config):
        return
    if foreign := _foreign_keys(resume):
        message = f"PEFT has no place for {count(len(foreign), 'key')}, so those weights would start again from scratch"
        file = checkpoint.weights[0].file
        yield Finding(CODE, Severity.ERROR, message, file, None, foreign[0], None, _RENAME, True, premise=Fact.KEYS)
        return
    if config.get("peft_type") != "LORA" or config.get("use_bdlora"):
        return
    tensors, weights = checkpoint.tensors, checkpoint.weights
    if not any(name.part in (A, "lora_embedding_A") for name in tensors):
        found = next((w.key for w in weights if not (w.name and w.name.part == B)), weights[0].key)
        message = "it has no `lora_A` under any key that PEFT knows, so the adapter would start again from scratch"
        yield Finding(CODE, Severity.ERROR, message, weights[0].file, found=found, needs=_RENAME, is_silent=True)
        return
    if resume.target.setup:  # The running process has its adapter, and is compared with the weights itself.
        return
    if headless := trainer_weights.headless(tensors, config):
        message = f"{file} is for a causal language model, and the keys are those of a model without its head"
        needs = "resume with the class that it was trained with, or repair with a local folder as --base"
        found, wanted = headless[0].module, f"model.{headless[0].module}"
        yield Finding(CODE, Severity.WARNING, message, weights[0].file, None, found, wanted, needs, is_silent=True)
    downs = {name: tensor for name, tensor in tensors.items() if name.part == A and tensor.shape}
    if peft_files.has_plain_layers(config):
        with suppress(re.error):
            yield from _of_config(file, config, downs)


def _foreign_keys(resume: Resume) -> list[str]:
    """Return the keys that no `PeftModel` has, and that are in no spelling which ckptfix can convert."""
    if resume.loader.method is not Method.BY_MODEL or resume.checkpoint.sharding or resume.target.setup:
        return []
    if Fact.KEYS not in resume.loader.sources:  # A subclass loads the weights.
        return []
    return [wanted.key for _, wanted in resume.placed() if not peft_keys.is_loadable(wanted.key)]


def _of_config(file: str, config: State, downs: Mapping[Name, Tensor]) -> Iterator[Finding]:
    """Yield a warning if the config's layers or ranks are not those of the weights."""
    targets = config.get("target_modules")
    if left_out := [name for name in downs if not _is_target(name.module, targets)]:
        message = f"its target_modules leave out {count(len(left_out), 'trained layer')}"
        yield Finding(CODE, Severity.WARNING, message, file, wanted=left_out[0].module, needs=_NEEDS)
    ranks = {name: _ranks(name.module, config) for name in downs}
    if wrong := [name for name, allowed in ranks.items() if allowed and downs[name].shape[0] not in allowed]:
        name, message = wrong[0], f"it gives {count(len(wrong), 'layer')} another rank than the weights have"
        found, wanted = f"{ranks[name][0]} for {name.module}", str(downs[name].shape[0])
        yield Finding(CODE, Severity.WARNING, message, file, found=found, wanted=wanted, needs=_NEEDS)


def _is_target(module: str, targets: object) -> bool:
    """Return whether `target_modules` selects this module, as leniently as any release of PEFT.

    A pattern that may have been written for a wrapped model is taken to match.
    """
    if isinstance(targets, list) and targets:
        return module.endswith(tuple(leaks.stripped(str(target)) for target in targets))
    if isinstance(targets, str) and targets.lower() != "all-linear" and not re.search("module|_orig_mod", targets):
        return bool(re.fullmatch(targets, module))
    return True


def _ranks(module: str, config: State) -> list[int]:
    """Return every rank that the config may give this module.

    Releases of PEFT differ in which pattern wins, and in whether a pattern must match a whole path.
    """
    patterns = config.get("rank_pattern")
    items = patterns.items() if isinstance(patterns, dict) else ()
    ranks = [*(rank for key, rank in items if re.match(rf"(.*\.)?({key})$", module)), config.get("r")]
    return [rank for rank in ranks if isinstance(rank, int)]
