"""The hook and `verify -- COMMAND` around a real Trainer."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import safetensors.torch
import torch
import transformers

import ckptfix
from tests.support import ROOT, Report, contents, editing, rename_keys
from tests.trainers.transformers import train
from tests.trainers.transformers.runs import ADAPTER, MODEL, STATE, ending, long_ago, resumed, stopped

OUT = Path("out")


def guarded(**options):
    return {"callbacks": [ckptfix.TrainerCallback(**options)]}


def cut_short(folder):
    for name in (STATE, "rng_state.pth", "scheduler.pt"):
        (folder / name).unlink()
    (folder / "optimizer.pt").write_bytes((folder / "optimizer.pt").read_bytes()[:999])
    long_ago(folder)


def test_run_falls_back_repairs_and_ends_as_the_run_that_never_stopped():
    cut_short(stopped("lora", OUT, 2, 4))
    rename_keys(OUT / "checkpoint-2", "module.{}".format, ADAPTER)
    command = [sys.executable, "-m", "ckptfix", "run", "--", sys.executable, train.__file__, "--resume"]
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(Path("result.json").read_text()) == ending("lora")
    for line in ("checkpoint-4: its save never finished", "2 steps lost", "step 2: 8 of 8 tensors and their optimizer"):
        assert done.stderr.count(line) == 1
    assert "recorded at the save" in Report("inspect", OUT / "checkpoint-6")["checkpoint"]["optimizers"][0]["evidence"]


def test_verify_runs_the_script_on_the_checkpoint_that_was_named():
    stopped("lora", OUT, 2, 4)
    before = contents(Path())
    report = Report("verify", OUT / "checkpoint-2", "--", sys.executable, train.__file__, "--resume")
    assert (report["verdict"], report["strength"], report["not_proved"]) == ("proved", "script", [])
    assert "the Trainer goes on from step 2" in report["proved"]
    assert contents(Path()) == before


@pytest.mark.parametrize("resume", [True, "out/checkpoint-4"])
def test_the_newest_checkpoint_is_passed_over_and_kept_if_it_has_gone_bad(resume, capsys):
    folder = stopped("full", OUT, 2, 4)
    with editing(folder / MODEL) as weights:
        weights["lm_head.weight"][0, 0] = torch.nan
    long_ago(folder)
    assert resumed("full", folder, resume, **guarded()) == ending("full")
    assert "the checkpoint-4 that was skipped is kept in" in capsys.readouterr().err


def test_a_run_never_starts_from_zero_in_silence(capsys):
    folder = stopped("full", OUT, 2)
    train.finish(OUT, train.model(), max_steps=1, save_strategy="no", **guarded())
    assert "training starts at step 0, although there is a" in capsys.readouterr().err
    (folder / MODEL).write_bytes(b"")
    long_ago(folder)
    with pytest.raises(ckptfix.ResumeError, match="won't start again from step 0"):
        resumed("full", folder, True, **guarded())
    with pytest.raises(ckptfix.ResumeError, match="there is no folder"):
        resumed("full", OUT / "checkpoint-3", **guarded())


@pytest.mark.parametrize("lora", [{"r": 2}, {"target_modules": ["q_proj"]}, {"target_modules": "all-linear"}])
def test_another_adapter_stops_the_run_and_changes_nothing(lora):
    folder = stopped("lora", OUT, 2)
    before = contents(OUT)
    with pytest.raises(ckptfix.ResumeError):
        train.finish(OUT, train.model(lora), str(folder), **guarded())
    assert contents(OUT) == before


def test_another_alpha_stops_the_run_and_a_script_that_catches_that_can_do_no_harm():
    folder = stopped("lora", OUT, 2, 4)
    before = contents(OUT)
    trainer = train.trainer(OUT, train.model({"lora_alpha": 4}), save_total_limit=1, **guarded())
    with pytest.raises(ckptfix.ResumeError, match=r"0\.5 x its strength"):
        trainer.train(True)
    shutil.rmtree(folder)
    for again in (trainer, train.trainer(OUT, train.model({"lora_alpha": 4}), save_total_limit=1, **guarded())):
        with pytest.raises(ckptfix.ResumeError, match=r"0\.5 x its strength"):
            again.train()
    assert contents(OUT) == before


def test_another_batch_size_is_accepted_if_the_epoch_starts_again():
    folder, changes = stopped("lora", OUT, 2), {"gradient_accumulation_steps": 2, "ignore_data_skip": True}
    assert train.finish(OUT, train.model({}), str(folder), **changes, **guarded())[0] == train.STEPS


def test_advice_names_a_flag_only_if_the_script_takes_it(monkeypatch, tmp_path):
    folder, script = stopped("lora", OUT, 2), tmp_path / "mine.py"
    monkeypatch.setattr("sys.argv", [str(script)])
    for source, advice in [
        ("parser.add_argument('--batch_size')", r"give TrainingArguments seed=\d+; .* ignore_data_skip=True"),
        ("parser.add_argument('--seed')", r"pass --seed \d+; .* ignore_data_skip=True"),
        ("HfArgumentParser(TrainingArguments)", r"pass --seed \d+; .* add --ignore_data_skip"),
    ]:
        script.write_text(source)
        with pytest.raises(ckptfix.ResumeError, match=advice):
            train.finish(OUT, train.model({}), str(folder), seed=123, **guarded())


def test_a_new_run_may_catch_the_error_of_a_missing_folder_and_start():
    trainer = train.trainer(OUT, train.model(), max_steps=1, **guarded())
    with pytest.raises(ValueError, match="there is no folder"):
        trainer.train("out/checkpoint-2")
    assert trainer.train().global_step == 1


class Embedder(torch.nn.Sequential):
    def forward(self, input_ids, labels):
        return {"loss": self[1](self[0](input_ids).last_hidden_state).square().mean()}


class ModuleTrainer(transformers.Trainer):
    """Like sentence-transformers', it saves the model inside its model, and each further module in a subfolder."""

    def _save(self, output_dir=None, state_dict=None):
        self.model[0].save_pretrained(output_dir)
        Path(output_dir, "1_Dense").mkdir(exist_ok=True)
        safetensors.torch.save_file(self.model[1].state_dict(), Path(output_dir, "1_Dense", MODEL))

    def _load_from_checkpoint(self, folder, model=None):
        with torch.random.fork_rng():
            self.model[0].load_state_dict(type(self.model[0]).from_pretrained(folder).state_dict())
        self.model[1].load_state_dict(safetensors.torch.load_file(Path(folder, "1_Dense", MODEL)))


@pytest.mark.parametrize("kind", ["BertModel", "LlamaModel"])
def test_a_trainer_with_its_own_loader_resumes_untouched(kind, monkeypatch, capsys):
    def embedder(seed):
        return Embedder(train.base(kind, seed, num_hidden_layers=1), torch.nn.Linear(16, 4))

    monkeypatch.setattr(
        train,
        "transformers",
        SimpleNamespace(
            Trainer=ModuleTrainer,
            TrainingArguments=transformers.TrainingArguments,
            **{kind: getattr(transformers, kind)},
        ),
    )
    ended, folder = train.finish("first", embedder(0), max_steps=3), OUT / "checkpoint-2"
    shutil.copytree("first/checkpoint-2", folder)
    before = contents(folder)
    assert train.finish(OUT, embedder(1), True, max_steps=3, **guarded()) == ended
    said = [line for line in capsys.readouterr().err.splitlines() if "ckptfix" in line]
    assert (contents(folder), len(said)) == (before, 1), said


def test_a_lost_optimizer_is_rebuilt_for_what_the_script_trains(capsys):
    folder, model = stopped("full", OUT, 2), train.model(seed=1)
    (folder / "optimizer.pt").unlink()
    model.model.layers[0].requires_grad_(False)
    trainer = train.trainer(OUT, model)
    trainer.add_callback(ckptfix.TrainerCallback)
    trainer.train(True)
    assert (trainer.lr_scheduler.last_epoch, "warm start" in capsys.readouterr().err) == (train.STEPS, True)


def test_a_read_only_checkpoint_is_repaired_in_a_copy():
    folder = stopped("full", Path("input"), 2)
    (folder / "scheduler.pt").unlink()
    folder.chmod(0o555)
    before = contents(folder)
    assert train.finish(OUT, train.model(seed=1), str(folder), **guarded()) == ending("full")
    assert contents(folder) == before


def test_a_model_that_is_saved_under_other_keys_is_restored():
    """transformers 5 does that to a mixture of experts, and its Trainer then loads none of them."""

    def mixture(seed):
        return train.base("MixtralForCausalLM", seed, num_local_experts=2, num_hidden_layers=1)

    ended, folder = train.finish("first", mixture(0), max_steps=3), OUT / "checkpoint-2"
    shutil.copytree("first/checkpoint-2", folder)
    is_sound = train.finish("plain", mixture(1), str(folder), max_steps=3) == ended
    assert Report("inspect", folder)["verdict"] == ("resumes" if is_sound else "resumes-if")
    assert Report("verify", folder, "--mixed-precision", "no")["verdict"] == ("proved" if is_sound else "failed")
    assert train.finish(OUT, mixture(1), True, max_steps=3, **guarded()) == ended


def test_weights_that_turn_to_nan_are_not_saved_over_the_last_good_checkpoint():
    class Spoil(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.lm_head.weight.data[0, 0] *= torch.nan if state.global_step == 4 else 1

    with pytest.raises(ckptfix.ResumeError, match="NaN"):
        train.finish(OUT, train.model(), save_total_limit=1, callbacks=[Spoil(), ckptfix.TrainerCallback()])
    assert [path.name for path in OUT.iterdir()] == ["checkpoint-2"]


def test_an_adapter_that_was_added_in_place_is_resumed_though_the_trainer_cannot():
    def adapted(seed):
        model = train.base()
        torch.manual_seed(seed)
        model.add_adapter(peft.LoraConfig(**train.LORA))
        return model

    ended = train.finish(OUT, adapted(0), max_steps=3)
    assert train.finish(OUT, adapted(1), str(OUT / "checkpoint-2"), max_steps=3, **guarded()) == ended


def test_the_record_shows_that_a_prefix_is_the_scripts_own():
    class Wrapper(torch.nn.Module):
        """As torch.compile's."""

        def __init__(self):
            super().__init__()
            self._orig_mod = train.model()

        def forward(self, input_ids, labels):
            return self._orig_mod(input_ids, labels=labels)

    train.finish(OUT, Wrapper(), max_steps=2, **guarded())
    assert Report("inspect", OUT / "checkpoint-2")["verdict"] == "resumes"
    shutil.rmtree(OUT / "checkpoint-2/.ckptfix")
    assert Report("repair", OUT / "checkpoint-2")["written"] == []


def test_a_save_that_stops_half_way_over_an_older_one_is_found():
    stopped("full", OUT, 2)
    trainer = train.trainer(OUT, train.model(seed=1), **guarded())
    trainer._save_optimizer_and_scheduler = sys.exit
    with pytest.raises(SystemExit):
        trainer.train()
    assert "save-unfinished" in Report("inspect", OUT / "checkpoint-2").codes


def test_a_trainer_without_the_callback_is_left_as_it_is():
    ckptfix.TrainerCallback()
    folder = stopped("full", OUT, 2)
    (folder / "scheduler.pt").unlink()
    assert resumed("full", folder) != ending("full")
    assert not list(OUT.glob("*/.ckptfix"))


WITH_EMA = """
import os, torch
from transformers.trainer_utils import get_last_checkpoint
from tests.trainers.transformers import train
last = get_last_checkpoint("out")
if last:
    ema = torch.load(os.path.join(last, "ema.pt"))
train.trainer("out", train.model()).train(resume_from_checkpoint=last)
"""


def stopped_with_ema():
    Path("mine.py").write_text(WITH_EMA)
    folder = stopped("full", OUT, 2, 4)
    for step in (2, 4):
        torch.save({"weight": torch.full([2], float(step))}, OUT / f"checkpoint-{step}/ema.pt")
    return folder


def test_the_hook_does_not_go_back_behind_a_script_that_loads_its_own_files_from_the_newest(forks):
    cut_short(stopped_with_ema())
    done = forks("run", "--", sys.executable, "mine.py")
    assert done.status != 0
    assert "It may take ema.pt from there too" in done.stderr


def test_a_save_that_lacks_a_file_of_the_script_is_set_aside_and_not_rebuilt():
    folder = stopped_with_ema()
    for name in ("ema.pt", STATE):
        (folder / name).unlink()
    long_ago(folder)
    assert Report("repair", OUT, "--", "python", "mine.py").exit_code == 1
    assert Report("repair", OUT, "--lossy", "--", "python", "mine.py").exit_code == 0
    assert not folder.exists()


def test_a_trained_parameter_outside_the_model_is_named(capsys):
    def finish(resume):
        model, extra = train.model({}), torch.nn.Parameter(torch.zeros(()))
        extra.grad = torch.ones(())
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW([{"params": trained}, {"params": [extra]}])
        train.finish(OUT, model, resume, optimizer=optimizer, **guarded())

    finish(None)
    assert "seems to lack 1 weight" in Report("inspect", OUT / "checkpoint-2").finding("optimizer-mismatch")["message"]
    finish(str(OUT / "checkpoint-2"))
    assert "also trains 1 parameter outside the model" in capsys.readouterr().err


def test_verify_does_not_judge_a_checkpoint_by_the_trainer_of_another_stage():
    stopped("lora", OUT / "head", 2)
    folder = stopped("full", OUT / "full", 2)
    source = "from tests.trainers.transformers import train\ntrain.finish('out/head', train.model({}), True)"
    Path("mine.py").write_text(source)
    report = Report("verify", folder, "--", sys.executable, "mine.py")
    assert (report["verdict"], "first trains in `head`" in report["obstacle"]) == ("unverified", True)


def test_an_adapter_that_changed_its_base_must_be_started_in_the_same_way():
    train.finish(OUT, train.model({"init_lora_weights": "pissa"}))
    folder = OUT / "checkpoint-2"
    Path("mine.py").write_text(
        "parser.add_argument('--init', default='plain')\nargs = parser.parse_args()\n"
        "LoraConfig(r=4, lora_alpha=8, init_lora_weights=True if args.init == 'plain' else args.init)"
    )
    reports = [Report("inspect", folder, "--", "python", "mine.py", *flags) for flags in ([], ["--init", "pissa"])]
    assert [report.exit_code for report in reports] == [1, 0]
    train.finish(OUT, train.model({"init_lora_weights": "pissa"}), str(folder), **guarded())
    with pytest.raises(ckptfix.ResumeError, match="trained with pissa"):
        train.finish(OUT, train.model({}), str(folder), **guarded())
