"""Write ckptfix/models/old_keys.json.gz from the installed transformers. It takes about two minutes.

Each model class that transformers converts is built on the `meta` device, and its keys are compared with those that
`save_pretrained` would write. `ckptfix.models.old_keys` describes the result.
"""

import gzip
import json
import warnings
from contextlib import suppress

import torch
import transformers
from transformers import conversion_mapping, core_model_loading

from ckptfix.models.old_keys import DATA, INDEX, look_up, template_of

# Deep enough to have each kind of layer, and far quicker to build than the published sizes.
SMALL = {"num_hidden_layers": 6, "num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8}
# Some default configs leave these open.
UNSET = {"vocab_size": 64, "head_dim": 64, "n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}


def configs_in(config):
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from configs_in(value)


def converted_types(names):
    """Return the model types that have a conversion, under their own name or that of one of their classes."""
    classes = (getattr(transformers, name, None) for name in names if not name.islower())
    return names | {kind.config_class.model_type for kind in classes if getattr(kind, "config_class", None)}


def model_classes():
    """Yield each public model class that has a conversion, or holds a model that has one."""
    types = converted_types(set(conversion_mapping._build_checkpoint_conversion_mapping()))
    packages = set()
    for model_type in transformers.CONFIG_MAPPING.keys():  # noqa: SIM118  It is no plain dict.
        with suppress(Exception):  # Some need another library, or have no defaults.
            kind = transformers.CONFIG_MAPPING[model_type]
            if model_type in types or any(part.model_type in types for part in configs_in(kind())):
                packages.add(kind.__module__.split(".")[2])
    for name, module in sorted(transformers._class_to_module.items()):
        if ".modeling_" in module and module.split(".")[1] in packages and "PreTrained" not in name:
            with suppress(Exception):
                kind = getattr(transformers, name)
                if issubclass(kind, transformers.PreTrainedModel):
                    yield kind


def build(kind):
    """Return the model on the `meta` device, or None if it can't be built from its default config."""
    for sizes, unset in ((SMALL, {}), ({}, {}), (SMALL, UNSET)):
        with suppress(Exception), torch.device("meta"):
            config = kind.config_class()
            if "timm" in getattr(getattr(config, "backbone_config", None), "model_type", ""):
                config.backbone_config = transformers.ResNetConfig(out_indices=[2, 3, 4])
            for part in configs_in(config):
                for name, size in unset.items():
                    if getattr(part, name, size) is None:
                        setattr(part, name, size)
                for name, size in sizes.items():
                    if isinstance(vars(part).get(name), int):
                        setattr(part, name, min(size, vars(part)[name]))
            return kind(config)
    return None


def saved_keys(model):
    """Return the model's keys, and a pair for each key that a save may write: that key, and the model's for it.

    The model's key is None where the save also changes the tensor.
    """
    state = model.state_dict()
    owners = {id(tensor): key for key, tensor in state.items()}
    conversions = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    # A prefix is put back only if the base model's file had it.
    without_prefixes = [step for step in conversions if not isinstance(step, core_model_loading.PrefixChange)]
    pairs = set()
    for steps in [conversions] if len(conversions) == len(without_prefixes) else [conversions, without_prefixes]:
        model._weight_conversions = steps
        saved = core_model_loading.revert_weight_conversion(model, state) if steps else state
        pairs |= {(key, owners.get(id(tensor))) for key, tensor in saved.items()}
    return set(state), pairs


def templates(old, new):
    """Return the pair with `#` for each index that both keys have, in the same order."""
    old_indices, new_indices = INDEX.findall(old), INDEX.findall(new or old)
    in_old, in_new = [], []
    for position, index in enumerate(old_indices):
        start = in_new[-1] + 1 if in_new else 0
        if index in new_indices[start:]:
            in_old.append(position)
            in_new.append(new_indices.index(index, start))
    return template_of(old, in_old), new and template_of(new, in_new)


def table_of(keys, pairs):
    """Return the table of one class. A key with two meanings is left out, so a file that has it is never renamed."""
    meanings = {}
    for old, new in pairs | {(key, key) for key in keys}:
        meanings.setdefault(old, set()).add(new)
    plain = {old: next(iter(news)) for old, news in sorted(meanings.items()) if len(news) == 1}
    table = dict(templates(old, new) for old, new in plain.items())
    for old in meanings.keys() - plain.keys():
        table.pop(templates(old, old)[0], None)
    for old, new in plain.items():  # Where a template misleads, the key itself is listed.
        if look_up(old, table) not in ((True, new), (False, None)):
            table[old] = new
    return table


def with_biases(table):
    """Add the biases that only some configs have. Each follows its layer's weight."""
    biases = {}
    for old, new in table.items():
        if new and old.endswith(".weight") and new.endswith(".weight"):
            biases[old.removesuffix("weight") + "bias"] = new.removesuffix("weight") + "bias"
    return biases | table


def write(models):
    """Write the data for models given as their class, their type, and the result of `saved_keys`."""
    tables, classes, types, unbuilt = [], {}, {}, []
    for name, model_type, keys, pairs in models:
        if not keys:
            unbuilt.append(name)
            continue
        text = json.dumps(with_biases(table_of(keys, pairs)), sort_keys=True, separators=(",", ":"))
        if text not in tables:
            tables.append(text)
        classes[name] = tables.index(text)
        types.setdefault(model_type, []).append(classes[name])
    release = [int(number) for number in transformers.__version__.split(".")[:2]]
    # Each table is JSON text of its own, so that a reader parses only the one that it needs.
    data = {"transformers": release, "classes": classes, "types": types, "unbuilt": unbuilt, "tables": tables}
    DATA.write_bytes(gzip.compress(json.dumps(data).encode(), mtime=0))


def described_models():
    for kind in model_classes():
        model = build(kind)
        if model is None:
            yield kind.__name__, None, set(), set()
        else:
            yield kind.__name__, model.config.model_type, *saved_keys(model)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write(described_models())
