"""PEFT's other methods, and a script's own optimizer. A real resume says which checkpoints are healthy."""

import json
import shutil
from pathlib import Path

import accelerate
import peft
import pytest
import torch
from accelerate.state import AcceleratorState

from tests.support import Report, contents, rename_keys
from tests.trainers.transformers import train
from tests.trainers.transformers.runs import ADAPTER, stopped

OUT, FOLDER = Path("out"), Path("out/checkpoint-2")
CAUSAL = {"task_type": "CAUSAL_LM"}
LAYERS = {"target_modules": ["q_proj", "v_proj"], **CAUSAL}
PROMPT = {"num_virtual_tokens": 2, **CAUSAL}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def method(config, **options):
    if not hasattr(peft, config):
        pytest.skip(f"this peft has no {config}")
    return {"model": train.model(getattr(peft, config)(**options))}


def lora(**options):
    if not options.keys() <= peft.LoraConfig.__dataclass_fields__.keys():
        pytest.skip("this peft lacks the option")
    return {"model": train.model(options)}


def with_groups(model, choose):
    trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    return {"model": model, "optimizer": torch.optim.AdamW(choose(trained), 0.01)}


def by_name(trained):
    """The Trainer's two groups, but each in the order of the names."""
    trained = sorted(trained, key=lambda pair: pair[0])
    decayed, spared = ([p for name, p in trained if ("norm" in name) == is_norm] for is_norm in (False, True))
    return [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]


def two_adapters(active):
    model = train.model({})
    model.add_adapter("other", peft.LoraConfig(**train.LORA))
    model.base_model.set_adapter(active)
    model.active_adapter = active[0]
    return {"model": model}


def added_in_place():
    model = train.base()
    model.add_adapter(peft.LoraConfig(**train.LORA))
    return {"model": model}


def pruned():
    options = method("AdaLoraConfig", init_r=4, target_r=2, total_step=3, **LAYERS)
    config = options["model"].peft_config["default"]
    names = [name for name, _ in options["model"].base_model.model.named_parameters() if "lora_E" in name]

    class Prune(train.transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            config.rank_pattern = {name: [True, False, True, False] for name in names}

    return {**options, "callbacks": [Prune()]}


def resumes_to_the_bit(build):
    ended = train.finish(OUT, max_steps=3, **build())
    try:
        return train.finish("again", resume=str(FOLDER), max_steps=3, **build()) == ended
    except (RuntimeError, ValueError):
        return False


HEALTHY = {
    "VeRA": lambda: method("VeraConfig", r=4, **LAYERS),
    "LoKr": lambda: method("LoKrConfig", **LAYERS),
    "prefix": lambda: method("PrefixTuningConfig", **PROMPT),
    "cartridge": lambda: method("CartridgeConfig", **PROMPT),
    "tokens": lambda: lora(trainable_token_indices=[3, 4]),
    "parameters": lambda: lora(target_modules=[], target_parameters=["q_proj.weight"], lora_dropout=0.0),
    "second adapter": lambda: two_adapters(["other"]),
    "wrapped twice": lambda: {"model": peft.get_peft_model(train.model({}), peft.LoraConfig(**train.LORA))},
    "some layers": lambda: with_groups(train.model({}), lambda trained: [p for _, p in trained[:4]]),
    "sorted groups": lambda: with_groups(train.model(), by_name),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_run_that_resumes_to_the_bit_passes_and_is_left_alone(name):
    assert resumes_to_the_bit(HEALTHY[name])
    before, report = contents(FOLDER), Report("repair", FOLDER, "--lossy", "--", "python", "train.py")
    assert (report.exit_code, report["verdict"], contents(FOLDER)) == (0, "resumes", before)
    findings = Report("inspect", FOLDER, "--", "python", "train.py", "--learning_rate", "0.01")["findings"]
    assert [finding["code"] for finding in findings if finding["severity"] != "info"] == []


BROKEN = {
    "P-tuning": (lambda: method("PromptEncoderConfig", encoder_hidden_size=4, **PROMPT), "adapter-incomplete"),
    "projected": (
        lambda: method("PrefixTuningConfig", prefix_projection=True, encoder_hidden_size=4, **PROMPT),
        "adapter-incomplete",
    ),
    "pruned": (pruned, "adapter-incomplete"),
    "added in place": (added_in_place, "adapter-unloadable"),
    "two at once": (lambda: two_adapters(["default", "other"]), "adapter-unloadable"),
}


@pytest.mark.parametrize(("build", "code"), BROKEN.values(), ids=BROKEN)
def test_an_adapter_that_the_trainer_cannot_bring_back_does_not_pass(build, code):
    assert not resumes_to_the_bit(build)
    report = Report("inspect", FOLDER, "--", "python", "train.py")
    assert (report.exit_code, bool(report.finding(code)["needs"])) == (1, True)


@pytest.mark.parametrize(
    ("build", "exit_code"), [(HEALTHY["VeRA"], 0), (HEALTHY["tokens"], 0), (BROKEN["P-tuning"][0], 1)]
)
def test_other_methods_are_judged_under_accelerates_hooks_too(build, exit_code):
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, model = accelerate.Accelerator(cpu=True), build()["model"]
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.register_save_state_pre_hook(lambda _, weights, path: (weights.pop(), model.save_pretrained(path)))
    for _ in range(2):
        model(input_ids=torch.tensor([[3, 4, 5]]), labels=torch.tensor([[3, 4, 5]])).loss.backward()
        optimizer.step()
    accelerator.save_state(FOLDER)
    before = contents(FOLDER)
    assert (Report("repair", FOLDER).exit_code, contents(FOLDER)) == (exit_code, before)


def test_keys_in_a_spelling_that_is_not_understood_get_no_prefix():
    folder = stopped("lora", OUT, 2)
    rename_keys(folder, lambda key: key.replace("base_model.model.", "diffusion_model."), ADAPTER)
    before, report = contents(folder), Report("repair", folder)
    assert (report.exit_code, "adapter-differs" in report.codes, contents(folder)) == (1, True, before)


def test_torchs_other_optimizers_are_held_to_the_shapes_of_the_weights():
    for output, rank in ((OUT, 4), ("other", 2)):
        train.finish(output, train.model({"r": rank}), max_steps=2, optim="adagrad")
    assert Report("inspect", FOLDER).exit_code == 0
    shutil.copy("other/checkpoint-2/optimizer.pt", FOLDER)
    assert "optimizer-mismatch" in Report("inspect", FOLDER).codes


def test_the_optimizer_of_another_method_does_not_pass():
    train.finish(OUT, max_steps=2, **HEALTHY["VeRA"]())
    shutil.copy(stopped("lora", Path("other"), 2) / "optimizer.pt", FOLDER)
    assert Report("inspect", FOLDER).finding("optimizer-mismatch")["fix"] is None


@pytest.mark.parametrize(
    ("flags", "exit_code"),
    [
        ("--lora_r 4 --lora_alpha 8 --use_dora false --rank 0", 0),
        ("--lora_r 2", 1),
        ("--lora_alpha 4", 1),
        ("--use_rslora", 1),
    ],
)
def test_flags_are_compared_with_the_config_where_layers_differ(flags, exit_code):
    folder = stopped("lora", OUT, 2)
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps({**config, "alpha_pattern": {"q_proj": 2}}))
    assert Report("inspect", folder, "--", "python", "train.py", *flags.split()).exit_code == exit_code


def test_a_warm_start_does_not_hide_trained_weights_that_no_save_holds():
    model = train.model({})
    model.base_model.model.model.norm.requires_grad_()
    train.finish(OUT, model, max_steps=4)
    folder = OUT / "checkpoint-4"
    (folder / "optimizer.pt").unlink()
    report = Report("repair", folder)
    assert (report["verdict"], "optimizer-mismatch" in report.codes) == ("resumes-if", True)
    assert Report("inspect", folder, "--", "python", "train.py").exit_code == 1
