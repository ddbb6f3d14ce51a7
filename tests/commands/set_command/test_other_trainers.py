import json

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from tests.support import Report, contents


class Watch(TrainerCallback):
    def __init__(self):
        self.rates, self.noise = {}, []

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        self.rates[state.global_step] = optimizer.param_groups[0]["lr"]
        self.noise.append(torch.rand(1).item())


def train(run, resume=None, accumulation=2):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, watch = LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes)), Watch()
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (32, 4))]
    arguments = TrainingArguments(
        str(run),
        learning_rate=1e-2,
        max_steps=6,
        save_steps=2,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=accumulation,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=data, callbacks=[watch]).train(resume and str(resume))
    return watch.rates, watch.noise


def train_as_a_rank(run, resume):
    """transformers 4 loads a rank's optimizer to its device, and torch.load knows no "cpu:0" unless it is told."""
    torch.serialization.register_package(11, lambda _: None, lambda data, place: data if place == "cpu:0" else None)
    return train(run, resume, accumulation=1)


def test_a_trainer_goes_on_with_the_new_rate_and_step(tmp_path, run):
    rates, _ = train(tmp_path / "first")
    folder = tmp_path / "again/checkpoint-4"
    report = Report("set", tmp_path / "first/checkpoint-2", "--lr", 1e-3, "--step", 4, "--output", folder)
    assert report.codes == {"settings-changed"}
    assert train(tmp_path / "again", folder)[0] == pytest.approx({4: rates[2] / 10, 5: rates[5] / 10})


def test_a_trainer_on_two_processes_keeps_its_schedule_and_each_has_its_own_noise(tmp_path, run, on_ranks):
    rates, noise = train(tmp_path / "first")
    folder = tmp_path / "first/checkpoint-2"
    before = contents(folder)
    report = Report("set", folder, "--num-processes", 2)
    assert (report["written"], report.codes) == (["rng_state_0.pth", "rng_state_1.pth"], {"settings-changed"})
    assert report["findings"][-1]["message"].endswith("--gradient_accumulation_steps 1")
    assert Report("inspect", folder, "--", "torchrun", "--nproc_per_node", 2, "train.py").codes == {"unchecked"}
    ranks = on_ranks(2, lambda: train_as_a_rank(tmp_path / "again", folder))
    assert ranks[0][0] == ranks[1][0] == {step: rates[step] for step in range(2, 6)}
    assert ranks[0][1] == noise[2:]
    assert not {*ranks[0][1]} & {*ranks[1][1]}
    Report("undo", folder)
    assert contents(folder) == before


def test_a_state_with_kohya_s_note_is_changed_in_place(tmp_path, run):
    folder = run().saved(tmp_path / "lora-step00000006-state", 6)
    (folder / "train_state.json").write_text(json.dumps({"current_epoch": 1, "current_step": 6}))
    report = Report("set", folder, "--step", 3)
    assert (report["output"], report["verdict"], report["checkpoint"]["step"]) == (None, "resumes", 3)
    assert json.loads((folder / "train_state.json").read_text()) == {"current_epoch": 1, "current_step": 3}
    assert run().resume(folder).train(3)[2:] == pytest.approx(run().train(6)[8:])
