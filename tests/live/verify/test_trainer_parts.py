"""verify on the Trainer's runs of each kind of adapter and model, with and without the base."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

from ckptfix.commands.inspect import inspect
from ckptfix.live.process import naming
from ckptfix.targets import TargetOptions, resolve
from tests.stack import has
from tests.support import Report, editing
from tests.trainers.transformers import train

LAYERS = {"target_modules": ["q_proj"], "task_type": "CAUSAL_LM"}
ADDED = 35
ADAPTERS = {
    "VeRA": lambda: peft.VeraConfig(r=4, **LAYERS),
    "IA3": lambda: peft.IA3Config(feedforward_modules=[], **LAYERS),
    "LoHa": lambda: peft.LoHaConfig(r=4, **LAYERS),
    "prompt tuning": lambda: peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
    "cartridge": lambda: peft.CartridgeConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
    "target_parameters": lambda: peft.LoraConfig(target_modules=[], target_parameters=["q_proj.weight"]),
    "added tokens, whole": lambda: peft.LoraConfig(modules_to_save=["lm_head", "embed_tokens"], **LAYERS),
    "added tokens, rows": lambda: peft.LoraConfig(trainable_token_indices=[ADDED - 1], **LAYERS),
    "added tokens, adapted": lambda: peft.LoraConfig(target_modules=["embed_tokens", "q_proj"]),
}


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train.base().save_pretrained("base")


def saved(model, **options):
    train.finish("out", model, max_steps=2, **options)
    return "out/checkpoint-2"


def proved(*words):
    report = Report("verify", *words)
    assert (report["verdict"], report.exit_code) == ("proved", 0), (report["findings"], report["obstacle"])
    return report


@pytest.mark.parametrize("kind", ADAPTERS)
def test_any_adapter_is_loaded_by_peft_on_its_base_and_not_proved_without(kind):
    if kind == "VeRA" and not has("peft", "0.16"):
        pytest.skip("verify has to guess where this PEFT puts VeRA's keys, and says so")
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    if kind.startswith("added tokens"):
        model.resize_token_embeddings(ADDED, mean_resizing=False)
    try:
        config = ADAPTERS[kind]()
    except (AttributeError, TypeError):
        pytest.skip("this PEFT doesn't have that method or option")
    folder = saved(peft.get_peft_model(model, config))
    assert proved(folder, "--base", "base")["strength"] == "model"
    assert any("stand-ins were used" in text for text in proved(folder)["not_proved"])


def test_lora_fa_takes_the_step_with_its_own_optimizer():
    create = pytest.importorskip("peft.optimizers.lorafa").create_lorafa_optimizer
    model = train.model({})
    folder = saved(model, optimizer=create(model, r=4, lora_alpha=8, lr=1e-3))
    for words in ([], ["--base", "base"]):
        assert "moved the weights" in proved(folder, *words)["proved"][-1]


def test_a_scripts_model_is_found_inside_the_one_that_its_own_trainer_saves_in_parts():
    inner = train.base("BertModel")
    inner.save_pretrained("out/checkpoint-2")
    train.finish("first", train.base(), max_steps=2)
    shutil.copy("first/checkpoint-2/trainer_state.json", "out/checkpoint-2")
    saved = inspect(Path("out/checkpoint-2"), resolve(TargetOptions())).resume.checkpoint.model_tensors
    outer = torch.nn.Sequential(torch.nn.ModuleDict({"auto_model": inner}), torch.nn.Linear(2, 2))
    assert naming.match([outer], saved, searches=True).keys() == saved.keys()


def test_a_model_to_which_the_script_added_a_layer_is_not_taken_for_that_of_its_config():
    model = train.base()
    model.extra = torch.nn.Linear(2, 2)
    assert proved(saved(model))["strength"] == "stand-in"


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 saves the model's own keys")
def test_old_key_names_that_the_trainer_drops_fail_unless_it_has_its_own_loader(tmp_path):
    folder = tmp_path / saved(train.base("BertForMaskedLM"))
    with editing(folder / "model.safetensors", {"format": "pt"}) as weights:
        for key in list(weights):
            weights[key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")] = weights.pop(key)
    report = Report("verify", folder)
    assert (report["verdict"], "weights-left-initial" in report.codes) == ("failed", True)
    (folder / "modules.json").write_text(json.dumps([{"idx": 0, "name": "0", "path": ""}]))
    assert Report("verify", folder)["verdict"] != "failed"
