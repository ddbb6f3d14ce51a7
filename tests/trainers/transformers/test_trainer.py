"""Checkpoints of transformers' Trainer. A real Trainer says what each fault does, and whether its repair cures it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers

import ckptfix
from ckptfix.core.checkpoint import Name
from ckptfix.formats import detect, torchzip
from ckptfix.models import decoders
from ckptfix.targets import libraries
from ckptfix.trainers.transformers.rules import fields_rejected
from tests.stack import has
from tests.support import Report, cli, contents, editing, environment, load, rename_keys
from tests.trainers.transformers import train
from tests.trainers.transformers.runs import ADAPTER, MODEL, STATE, ending, long_ago, resumed, stating, stopped

OUT = Path("out")


def removing(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def renaming(rename, file):
    return lambda folder: rename_keys(folder, rename, file)


def from_other_numpy(folder):
    value = detect.read(folder / "rng_state.pth").value
    name, array, *rest = value["numpy"]
    module = array.function.module
    other = module.replace("._core", ".core") if "._core" in module else module.replace(".core", "._core")
    with (folder / "new").open("w+b") as stream:
        old = replace(array, function=replace(array.function, module=other))
        torchzip.write(stream, {**value, "numpy": (name, old, *rest)})
    (folder / "new").replace(folder / "rng_state.pth")


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_healthy_checkpoint_has_no_findings_and_resumes_to_the_bit(kind):
    folder = stopped(kind, OUT, 2)
    report = Report("inspect", folder, "--strict")
    assert (report.exit_code, report["findings"], report["checkpoint"]["step"]) == (0, [], 2)
    assert report["checkpoint"]["optimizers"][0]["order"] == "decided"
    assert resumed(kind, folder) == ending(kind)


FAULTS = {
    "no scheduler": ("lora", removing("scheduler.pt"), "scheduler-missing", "silent"),
    "no state": ("full", removing(STATE), "step-missing", "crash"),
    "wrong step": ("lora", stating(global_step=3), "step-misrecorded", "silent"),
    "unknown field": ("full", stating(added_later=None), "fields-rejected", "crash"),
    "from before callbacks": ("lora", stating(stateful_callbacks=None), "fields-rejected", "crash"),
    "unwrapped by hand": ("full", renaming("base_model.model.{}".format, MODEL), "keys-not-loaded", "silent"),
    "distributed": ("lora", renaming("module.{}".format, ADAPTER), "keys-not-loaded", "silent"),
    "bare": ("lora", renaming(lambda k: k.removeprefix("base_model.model."), ADAPTER), "keys-not-loaded", "silent"),
    "other numpy": ("full", from_other_numpy, "random-state-outdated", "crash"),
    "downloaded": ("full", lambda f: (f / "optimizer.pt").rename(f / "optimizer (1).pt"), "file-misnamed", "silent"),
}


@pytest.mark.parametrize(("kind", "cause", "code", "effect"), FAULTS.values(), ids=FAULTS)
def test_a_fault_spoils_a_real_resume_and_its_repair_gives_the_same_run(kind, cause, code, effect):
    folder = stopped(kind, OUT, 2)
    cause(folder)
    before, spoiled = contents(folder), Path(shutil.copytree(folder, "spoiled/checkpoint-2"))
    report = Report("inspect", folder)
    assert (report["verdict"], report.codes) == ("repairable", {code})
    if effect == "silent":
        assert resumed(kind, spoiled) != ending(kind)
    else:
        with pytest.raises(Exception, match=r"trainer_state|keyword|TrainerControl|Weights only"):
            resumed(kind, spoiled)
    assert Report("repair", folder).exit_code == 0
    assert resumed(kind, folder) == ending(kind)
    assert sorted(path.name for path in OUT.iterdir()) == [f"checkpoint-{step}" for step in (2, 4, 6)]
    assert Report("undo", folder).exit_code == 0
    assert contents(folder) == before


def test_states_that_have_changed_blocks_are_not_taken_for_another_models_order():
    folder = stopped("lora", OUT, 2)
    with editing(folder / "optimizer.pt") as optimizer:
        optimizer["state"] = {slot: optimizer["state"][(slot + 4) % 8] for slot in range(8)}
    report = Report("inspect", folder)
    assert (report.exit_code, report.codes <= {"moments-misplaced", "optimizer-mismatch"}) == (1, True)


def test_a_leaked_adapter_name_is_an_error_only_where_peft_ignores_it():
    folder = stopped("lora", OUT, 2)
    rename_keys(folder, lambda key: key.replace(".weight", ".default.weight"), ADAPTER)
    assert (Report("inspect", folder).exit_code == 0) == (resumed("lora", folder) == ending("lora"))
    assert Report("repair", folder)["written"] == [ADAPTER]
    assert resumed("lora", folder) == ending("lora")


@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "BertForSequenceClassification", "GPT2LMHeadModel"])
def test_a_run_that_saved_only_its_model_is_rebuilt_as_a_warm_start_on_its_schedule(kind):
    train.finish(OUT, train.base(kind), save_only_model=True, adam_beta2=0.95)
    assert "WRONGLY" in cli("inspect", OUT / "checkpoint-4").output
    assert Report("rebuild", OUT / "checkpoint-4").exit_code == 0
    trainer = train.trainer(OUT, train.base(kind, seed=1), adam_beta2=0.95)
    trainer.train(str(OUT / "checkpoint-4"))
    assert trainer.state.log_history[5]["learning_rate"] == pytest.approx(0.01 / 6)
    groups = trainer.optimizer.param_groups
    assert [(group["betas"][1], group["weight_decay"]) for group in groups] == [(0.95, 0.01), (0.95, 0)]
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {2}


PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps"}
KEPT = {**train.LORA, "modules_to_save": ["lm_head"]}
VARIANTS = {
    "tied": lambda: {"model": train.model(kind="Gemma2ForCausalLM")},
    "unknown model": lambda: {"model": train.model(kind="BertForMaskedLM")},
    "adafactor": lambda: {"model": train.model(), "optim": "adafactor"},
    "plateau": lambda: {"model": train.model({}), **PLATEAU},
    "DoRA": lambda: {"model": train.model({"use_dora": True, "target_modules": "all-linear"})},
    "embeddings": lambda: {"model": train.model({"target_modules": ["embed_tokens", "q_proj"], "bias": "all"})},
    "classifier": lambda: {"model": train.model({"task_type": "SEQ_CLS"}, kind="LlamaForSequenceClassification")},
    "named": lambda: {"model": peft.get_peft_model(train.base(), peft.LoraConfig(**KEPT), "mine")},
    "another order": lambda: {"model": train.model({}, kind="XGLMForCausalLM", ffn_dim=8)},
    "IA3": lambda: {"model": train.model(peft.IA3Config(task_type="CAUSAL_LM"))},
    "prompt": lambda: {"model": train.model(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))},
    "frozen": lambda: {"model": (model := train.model(), model.model.layers[0].requires_grad_(False))[0]},
    "own optimizer": lambda: {"model": (model := train.model({})), "optimizer": torch.optim.AdamW(model.parameters())},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_healthy_runs_are_left_alone_verified_and_resumed_under_the_hook(variant):
    options = VARIANTS[variant]()
    model = options["model"]
    (model.get_base_model() if isinstance(model, peft.PeftModel) else model).config.save_pretrained("base")
    ended, folder = train.finish(OUT, max_steps=3, **options), OUT / "checkpoint-2"
    before, report = contents(folder), Report("repair", folder, "--lossy")
    assert (report["verdict"], report.codes - {"order-unconfirmed"}) == ("resumes", set())
    if isinstance(model, peft.PeftModel):
        type(model.get_base_model())(model.config).save_pretrained("base")
    assert Report("verify", folder, "--base", "base")["verdict"] == "proved"
    callbacks = [ckptfix.TrainerCallback()]
    assert train.finish(OUT, resume=str(folder), max_steps=3, callbacks=callbacks, **VARIANTS[variant]()) == ended
    assert contents(folder) == before


@pytest.mark.parametrize(
    "model_type", ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "gpt2", "gpt_neox"]
)
def test_the_known_orders_and_groups_are_the_trainers_own(model_type):
    if model_type == "gpt_neox" and not has("transformers", "5"):
        pytest.skip("its head had another name, so its order is left unchecked")
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **train.SIZES))
    tensors = {Name("model", *key.rpartition(".")[::2]): parameter for key, parameter in model.named_parameters()}
    order = decoders.order(sorted(tensors, key=str), model_type, libraries.read())
    groups = decoders.grouped(order, tensors, model_type, libraries.read())
    real = train.trainer(OUT, model).create_optimizer().param_groups
    assert [[id(tensors[name]) for name in group] for group in groups] == [list(map(id, g["params"])) for g in real]


def test_norms_that_an_old_release_decayed_are_regrouped_only_by_choice():
    model = train.base("Qwen2ForCausalLM")
    groups = [
        [parameter for key, parameter in model.named_parameters() if ("bias" in key) == is_bias]
        for is_bias in (False, True)
    ]
    old = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}], 0.01)
    train.finish(OUT, model, optimizer=old, max_steps=2)
    if libraries.read().at_least("transformers", 4, 53):  # Saved by a new release, these groups are the script's own.
        assert Report("repair", OUT / "checkpoint-2", "--lossy")["written"] == []
    stating("config.json", transformers_version="4.48.0")(OUT / "checkpoint-2")
    moments = {key: old.state[parameter]["exp_avg"] for key, parameter in model.named_parameters()}
    assert Report("repair", OUT / "checkpoint-2").finding("optimizer-groups")["fix"]["safety"] == "lossy"
    assert Report("repair", OUT / "checkpoint-2", "--lossy").exit_code == 0
    trainer = train.trainer(OUT, train.base("Qwen2ForCausalLM", seed=1), max_steps=2)
    trainer.create_optimizer_and_scheduler(2)
    trainer._load_optimizer_and_scheduler(str(OUT / "checkpoint-2"))
    assert all(trainer.optimizer.state[p]["exp_avg"].equal(moments[key]) for key, p in trainer.model.named_parameters())
    assert [group["weight_decay"] for group in trainer.optimizer.param_groups] == [0.01, 0.0]


def test_the_known_fields_are_the_installed_libraries_own():
    folder = stopped("lora", OUT, 2)
    known = {field for fields in fields_rejected._TRAINER.values() for field in fields.split()}
    assert set(json.loads((folder / STATE).read_text())) <= known
    old = environment(Path("old"), transformers="4.40.2", peft="0.7.1", torch="2.2.0")
    assert Report("repair", folder, *old).exit_code == 0
    assert not {"stateful_callbacks", "best_global_step"} & json.loads((folder / STATE).read_text()).keys()
    assert "use_dora" not in json.loads((folder / "adapter_config.json").read_text())
    assert (peft.LoraConfig.from_pretrained(folder).r, peft.LoraConfig.from_pretrained(folder).lora_alpha) == (4, 8)


def test_a_moved_run_finds_its_best_checkpoint_again():
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    train.finish(Path("first").absolute(), train.model(), max_steps=4, **best)
    Path("first").rename(OUT)
    name = Path(json.loads((OUT / "checkpoint-4" / STATE).read_text())["best_model_checkpoint"]).name
    assert Report("repair", OUT / "checkpoint-4").finding("best-missing")["fixed"]
    state = transformers.TrainerState.load_from_json(OUT / "checkpoint-4" / STATE)
    assert Path(state.best_model_checkpoint) == (OUT / name).absolute()


def test_a_relative_best_checkpoint_is_not_missing_just_because_of_the_current_folder():
    folder = stopped("full", Path("project/out"), 2, 4)
    stating(best_model_checkpoint="out/checkpoint-2")(folder)
    assert Report("inspect", folder).codes == set()


@pytest.mark.parametrize(("kind", "last"), [("full", MODEL), ("lora", MODEL), ("lora", "optimizer.pt")])
def test_latest_passes_over_a_save_that_was_stopped_at_any_file(kind, last):
    folder = stopped(kind, OUT, 2, 4)
    order = [MODEL, "training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth", STATE]
    removing(*order[order.index(last) + 1 :])(folder)
    long_ago(folder)
    (OUT / "checkpoint-9.bak").mkdir()  # The Trainer doesn't see it.
    assert cli("latest", OUT).stdout.strip() == str(OUT / "checkpoint-2")
    command = ["--", "python", "train.py", "--per_device_train_batch_size", "2"]
    is_torn = last != "optimizer.pt"  # A whole older checkpoint beats a warm start, unless that is asked for by path.
    assert Report("repair", OUT, *command)["repaired"] == ([] if is_torn else ["checkpoint-4"])
    assert Report("repair", folder, *command).exit_code == 0
    assert resumed(kind, folder, resume=True)[0] == train.STEPS


def test_upcast_and_rename_keys_keep_the_run():
    train.finish(OUT, train.model().bfloat16(), max_steps=2)
    folder, half = OUT / "checkpoint-2", load(OUT / "checkpoint-2" / MODEL)
    rename_keys(folder, "module.{}".format, MODEL)
    assert (Report("rename-keys", folder).exit_code, Report("upcast", folder)["verdict"]) == (0, "resumes")
    assert all(
        tensor.dtype == torch.float32 and tensor.equal(half[key].float())
        for key, tensor in load(folder / MODEL).items()
    )
    assert load(folder / "optimizer.pt")["state"][0]["exp_avg"].dtype == torch.float32


def test_shards_and_a_named_adapter_are_read_where_the_trainer_finds_them():
    sharded, named = stopped("full", OUT, 2), stopped("lora", Path("other"), 2)
    model = transformers.AutoModelForCausalLM.from_pretrained(sharded)
    (sharded / MODEL).unlink()
    model.save_pretrained(sharded, max_shard_size="8KB")
    (named / "mine").mkdir()
    for file in (ADAPTER, "adapter_config.json"):
        (named / file).rename(named / "mine" / file)
    for folder in (sharded, named):
        report = Report("verify", folder)
        assert (report["verdict"], report.codes) == ("proved", set())


@pytest.mark.parametrize(
    ("kind", "cause", "code"),
    [
        ("full", removing("scheduler.pt"), "moments-not-restored"),
        ("full", renaming("base_model.model.{}".format, MODEL), "weights-left-initial"),
        ("lora", renaming("module.{}".format, ADAPTER), "weights-left-initial"),
        ("lora", stating(global_step=3), "state-not-restored"),
    ],
)
def test_verify_sees_in_a_real_trainer_what_it_skips_in_silence(kind, cause, code):
    folder = stopped(kind, OUT, 2)
    cause(folder)
    before, report = contents(OUT), Report("verify", folder)
    assert (report["verdict"], code in report.codes, contents(OUT)) == ("failed", True, before)
    proof = Report("repair", folder, "--verify")["verification"]
    assert (proof["verdict"], proof["strength"]) == ("proved", "model" if kind == "full" else "stand-in")
    assert "the Trainer goes on from step 2" in proof["proved"]


def test_a_scaler_is_loaded_in_fp16_and_would_stop_any_other_run():
    folder = stopped("lora", OUT, 2)
    torch.save(torch.amp.GradScaler("cpu", 1024.0).state_dict(), folder / "scaler.pt")
    assert "the scaler equals the file's" in Report("verify", folder)["proved"]
    with pytest.raises(AttributeError, match="load_state_dict"):
        resumed("lora", folder)
    assert Report("repair", folder, "--mixed-precision", "no").finding("scaler-unwanted")["fixed"]
    assert resumed("lora", folder) == ending("lora")
