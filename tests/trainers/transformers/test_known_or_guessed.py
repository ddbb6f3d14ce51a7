"""A Trainer's checkpoint is changed, and its state rebuilt, only from what the run or the user tells."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from ckptfix.core.checkpoint import Name
from ckptfix.models import decoders
from ckptfix.targets import libraries
from tests.support import Report, contents, load, rename_keys
from tests.trainers.transformers import train
from tests.trainers.transformers.runs import MODEL, STATE, ending, four_bit, four_bit_process, resumed, stopped

OUT, FOLDER = Path("out"), Path("out/checkpoint-2")
COMMAND = ["--", "python", "train.py"]
converts_keys = pytest.mark.skipif(
    not libraries.read().at_least("transformers", 5, 27), reason="the table of old keys is of a newer release"
)


def bert_with_gamma(seed):
    train.base("BertForMaskedLM", seed, num_hidden_layers=1).save_pretrained("base")
    rename_keys(
        Path("base"), lambda key: key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"), MODEL
    )
    return transformers.BertForMaskedLM.from_pretrained("base")


@converts_keys
@pytest.mark.parametrize("build", [bert_with_gamma, lambda seed: train.base("GPTNeoXForCausalLM", seed)])
def test_old_keys_are_renamed_exactly_where_the_trainer_drops_them(build):
    ended = train.finish(OUT, build(0), max_steps=3)
    is_sound = train.finish("plain", build(1), str(FOLDER), max_steps=3) == ended
    assert Report("inspect", FOLDER)["verdict"] == ("resumes" if is_sound else "repairable")
    assert Report("repair", FOLDER).exit_code == 0
    assert train.finish("again", build(1), str(FOLDER), max_steps=3) == ended


@converts_keys
@pytest.mark.parametrize("kind", ["ViTForImageClassification", "DeiTModel", "Dinov2Model"])
def test_a_renamed_model_has_the_keys_of_the_one_in_memory(kind):
    sizes = {"image_size": 8, "patch_size": 4, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**sizes))
    model.save_pretrained(FOLDER)
    shutil.copy(stopped("full", Path("other"), 2) / STATE, FOLDER)
    before = load(FOLDER / MODEL).keys()
    finding = Report("inspect", FOLDER).finding("keys-unconverted")
    assert (finding["found"] in before, finding["wanted"] in model.state_dict()) == (True, True)


def test_a_compiled_models_prefix_is_stripped_only_if_the_trainer_compiles():
    folder = stopped("full", OUT, 2)
    rename_keys(folder, "_orig_mod.{}".format, MODEL)
    assert (Report("repair", folder).exit_code, Report("repair", folder, *COMMAND)["written"]) == (1, [])
    assert Report("repair", folder, *COMMAND, "--torch_compile")["written"] == [MODEL]
    assert resumed("full", folder) == ending("full")


def test_four_bit_keys_stop_the_load_until_they_are_dropped():
    four_bit(FOLDER)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        four_bit_process()[0].load_state(FOLDER)
    assert Report("repair", FOLDER, "--allow", "quantization-refused")["written"] == [MODEL]
    four_bit_process()[0].load_state(FOLDER)


@pytest.mark.parametrize(
    "arguments",
    [{"optim": "adamw_torch_fused"}, {"optim": "adafactor"}, {"optim": "sgd", "optim_args": "momentum=0.9"}],
    ids=lambda arguments: arguments["optim"],
)
def test_a_new_optimizer_has_the_settings_that_the_trainer_gives_it(arguments):
    if "optim_args" in arguments and not libraries.read().at_least("transformers", 5):
        pytest.skip("this release gives SGD no arguments")
    train.finish(OUT, train.model({}), max_steps=2, adam_beta2=0.9, **arguments)
    lost = load(FOLDER / "optimizer.pt")["param_groups"]
    (FOLDER / "optimizer.pt").unlink()
    assert Report("repair", FOLDER).exit_code == 0
    for old, new in zip(lost, load(FOLDER / "optimizer.pt")["param_groups"], strict=True):
        # torch fills in these two by itself.
        expected = {k: v for k, v in old.items() if v and k not in ("initial_lr", "decoupled_weight_decay")}
        assert {key: value for key, value in new.items() if value} == expected


def frozen():
    model = train.model()
    model.model.layers[0].requires_grad_(False)
    return {"model": model}


def lora_plus():
    model = train.model({})
    downs, ups = ([p for name, p in model.named_parameters() if part in name] for part in ("lora_A", "lora_B"))
    return {"model": model, "optimizer": torch.optim.AdamW([{"params": downs}, {"params": ups, "lr": 0.1}], 0.01)}


@pytest.mark.parametrize("build", [frozen, lora_plus])
def test_a_scripts_own_groups_come_from_the_checkpoint_beside_it_or_not_at_all(build):
    train.finish(OUT, max_steps=4, **build())
    (FOLDER / "optimizer.pt").unlink()
    kept = (OUT / "checkpoint-4/optimizer.pt").rename("kept")
    assert Report("repair", FOLDER)["written"] == []
    kept.rename(OUT / "checkpoint-4/optimizer.pt")
    assert Report("repair", FOLDER).exit_code == 0
    assert train.finish("again", resume=str(FOLDER), max_steps=4, **build())[0] == 4


@pytest.mark.parametrize("has_list", [True, False])
def test_no_optimizer_is_made_that_leaves_out_the_weights_in_a_subfolder(has_list):
    folder = stopped("full", OUT, 2)
    (folder / "optimizer.pt").unlink()
    (folder / "2_Dense").mkdir()
    safetensors.torch.save_file({"linear.weight": torch.ones(2, 2)}, folder / "2_Dense" / MODEL)
    if has_list:
        (folder / "modules.json").write_text(json.dumps([{"path": ""}, {"path": "2_Dense"}]))
    before = contents(folder)
    assert (Report("repair", folder).exit_code, contents(folder)) == (1, before)


@pytest.mark.parametrize("model_type", decoders._PLAIN_TYPES)
def test_the_groups_that_names_tell_are_the_trainers_own(model_type):
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "d_ff": 8}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **sizes))
    model.save_pretrained("base")
    tensors = {Name("model", *key.rpartition(".")[::2]): tensor for key, tensor in load(Path("base", MODEL)).items()}
    groups = decoders.grouped(tensors, tensors, model_type, libraries.read())
    real = train.trainer(OUT, model).create_optimizer().param_groups
    assert [len(group) for group in groups] == [len(group["params"]) for group in real]


@pytest.mark.parametrize("schedule", ["plateau", "the script's"])
def test_no_scheduler_is_made_for_a_kind_that_keeps_more_than_its_position(schedule):
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps"}
    trainer = train.trainer(OUT, train.model({}), max_steps=2, **(plateau if schedule == "plateau" else {}))
    if schedule != "plateau":
        optimizer = trainer.create_optimizer()
        parts = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for _ in range(2)]
        trainer.lr_scheduler = torch.optim.lr_scheduler.SequentialLR(optimizer, parts, [1])
    trainer.train()
    (FOLDER / "scheduler.pt").unlink()
    report = Report("repair", FOLDER)
    assert (report["written"], "ckptfix run" in report.finding("scheduler-missing")["needs"]) == ([], True)


def test_a_new_trainer_state_takes_its_batch_size_and_intervals_from_the_run():
    folder = stopped("full", OUT, 2, 4)
    for name in (STATE, "training_args.bin"):
        (folder / name).unlink()
    alone = shutil.copytree(folder, Path("alone/checkpoint-4"))
    assert (Report("repair", alone).exit_code, Report("repair", folder).exit_code) == (1, 0)
    state = json.loads((folder / STATE).read_text())
    assert (state["train_batch_size"], state["save_steps"]) == (2, 2)


def test_the_log_shows_that_an_older_optimizer_and_scheduler_are_no_warm_start():
    folder, older = stopped("full", OUT, 4), stopped("full", Path("other"), 2)
    for name in ("optimizer.pt", "scheduler.pt"):
        shutil.copy(older / name, folder)
    assert "never started again" in Report("inspect", folder).finding("step-disputed")["message"]


def test_an_optimizer_that_is_ahead_after_a_second_call_of_train_is_healthy():
    trainer = train.trainer(OUT, train.model({}), max_steps=3)
    trainer.train()
    trainer.train()
    assert Report("inspect", FOLDER)["verdict"] == "resumes"


@pytest.mark.parametrize(
    ("flags", "exit_code"),
    [
        ("--gradient_accumulation_steps 2", 1),
        ("--gradient_accumulation_steps 2 --ignore_data_skip", 0),
        ("--seed 1", 1),
        ("--optim adafactor", 1),
        ("--optimizer adamw", 0),
        ("--lr_scheduler_type reduce_lr_on_plateau", 1),
        ("--max_steps 100 --lr_scheduler_type cosine", 0),
    ],
)
def test_a_command_fails_only_if_its_arguments_spoil_the_resume(flags, exit_code):
    assert Report("inspect", stopped("full", OUT, 2), *COMMAND, *flags.split()).exit_code == exit_code


def test_a_flag_about_bf16_does_not_cost_an_fp16_run_its_scaler():
    folder = stopped("lora", OUT, 2)
    torch.save(torch.amp.GradScaler("cpu").state_dict(), folder / "scaler.pt")
    assert "scaler-unwanted" not in Report("inspect", folder, *COMMAND, "--bf16", "false").codes
