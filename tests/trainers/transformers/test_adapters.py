"""The keys and the config of a PEFT adapter. Real PEFT says which of them load."""

import shutil
from pathlib import Path

import peft
import pytest
import torch

from tests.support import Report, cli, load, rename_keys
from tests.trainers.transformers import train
from tests.trainers.transformers.runs import ADAPTER, stating, stopped

CONFIG = "adapter_config.json"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def folder():
    return stopped("lora", Path("out"), 2)


def loads(folder):
    """As the Trainer loads it, into an adapter that the script has made."""
    model = train.model({}, seed=1)
    model.load_adapter(folder, "default")
    return all(parameter.any() for name, parameter in model.named_parameters() if "lora_B" in name) and all(
        any(parameter.equal(saved) for saved in load(folder / ADAPTER).values())
        for name, parameter in model.named_parameters()
        if "lora_A" in name
    )


def saved(model, path):
    """With what shows whose checkpoint it is."""
    for name, parameter in model.named_parameters():
        parameter.data.normal_() if "lora_B" in name else None
    model.save_pretrained(path)
    (path / "trainer_state.json").write_text('{"global_step": 2}')
    return path


@pytest.mark.parametrize(
    "words",
    [
        "--to diffusers",
        "--map lora_A=lora_down --map lora_B=lora_up",
        "--map .weight=.other.weight",
        "--map ^base_model.model.=transformer.",
        "--map .self_attn.=._checkpoint_wrapped_module.self_attn.",
        "--map .self_attn.=._fsdp_wrapped_module.self_attn.",
        "--map ^base_model.model.model.=base_model.model.",
    ],
)
def test_keys_that_peft_skips_get_its_spelling_back(folder, words):
    keys = load(folder / ADAPTER).keys()
    train.base().save_pretrained("base")
    Report("rename-keys", folder, *words.split())
    assert not loads(folder)
    assert Report("inspect", folder)["verdict"] != "resumes"
    assert Report("repair", folder, "--base", "base").finding("keys-not-loaded")["fixed"]
    assert (load(folder / ADAPTER).keys(), loads(folder)) == (keys, True)


@pytest.mark.parametrize("old", ["lora_A", "lora_B", "lora_"])
def test_matrices_under_unknown_names_are_an_error(folder, old):
    rename_keys(folder, lambda key: key.replace(old, "foo"), ADAPTER)
    assert (loads(folder), Report("repair", folder, "--lossy").exit_code) == (False, 1)


def test_layers_that_the_base_lacks_are_told(folder):
    train.base(num_hidden_layers=1).save_pretrained("base")
    assert Report("inspect", folder, "--base", "base").finding("base-differs")["wanted"] == "absent in the base"


@pytest.mark.parametrize(
    "entries", [{"r": 8}, {"target_modules": ["q_proj", "k_proj"]}, {"target_modules": ".*q_proj"}]
)
def test_a_config_that_contradicts_the_weights_is_a_condition_since_a_resume_does_not_read_it(folder, entries):
    stating(CONFIG, **entries)(folder)
    report = Report("inspect", folder)
    assert (loads(folder), report["verdict"], report.codes) == (True, "resumes-if", {"adapter-differs"})
    if "r" in entries:
        with pytest.raises(RuntimeError, match="size mismatch"):
            peft.PeftModel.from_pretrained(train.base(), folder)
    else:
        assert not any(
            "v_proj.lora" in key for key in peft.PeftModel.from_pretrained(train.base(), folder).state_dict()
        )


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("LlamaForCausalLM", {"rank_pattern": {"layers.1.self_attn.q_proj": 2}, "modules_to_save": ["lm_head"]}),
        ("LlamaForCausalLM", {"target_modules": r".*\.1\..*_proj", "use_dora": True}),
        ("LlamaForCausalLM", {"target_modules": "all-linear"}),
        ("LlamaForCausalLM", {"target_modules": ["embed_tokens"]}),
        ("LlamaForCausalLM", {"layer_replication": [(0, 2), (1, 2)]}),
        ("LlamaForCausalLM", peft.IA3Config(task_type="CAUSAL_LM")),
        ("LlamaForCausalLM", peft.AdaLoraConfig(total_step=6, target_modules=["q_proj"])),
        ("LlamaForSequenceClassification", {"task_type": "SEQ_CLS"}),
        ("LlamaModel", {"task_type": None}),
        ("GPT2LMHeadModel", {"target_modules": ["c_attn"]}),
    ],
)
def test_healthy_adapters_raise_no_alarm_and_are_the_same_as_their_file(kind, config):
    train.base(kind).save_pretrained("base")
    folder = saved(train.model(config, kind=kind), Path("checkpoint-2"))
    codes = Report("inspect", folder, "--base", "base").codes
    assert not codes & {"adapter-differs", "base-differs", "keys-not-loaded", "keys-conflict"}
    file = shutil.copytree(folder, Path("copy")) / ADAPTER
    assert Report("diff", folder, file).exit_code == 0
    assert Report("diff", folder, file.rename(file.with_name("renamed.safetensors"))).exit_code == 0


@pytest.mark.parametrize(
    ("kind", "config"),
    [("LlamaForCausalLM", {"rank_pattern": {"q_proj": 2}}), ("GPT2LMHeadModel", {"target_modules": ["c_attn"]})],
)
def test_a_language_models_lora_is_exported_for_peft_alone(kind, config):
    model, tokens = train.model(config, kind=kind).eval(), torch.tensor([[3, 4, 5]])
    folder = saved(model, Path("checkpoint-2"))
    assert Report("export", folder, "--to", "peft", "--output", "e").exit_code == 0
    assert peft.PeftModel.from_pretrained(train.base(kind), "e")(tokens).logits.equal(model(tokens).logits)
    assert Report("diff", folder, "e").exit_code == 0
    for tool in ("kohya", "diffusers"):
        assert "--to peft" in Report("export", folder, "--to", tool, "--output", "f").finding("not-plain-lora")["needs"]
    assert "ckptfix export" not in cli("explain", "not-plain-lora").output
