"""A Trainer subclass that saves and loads the parts of its model by itself."""

import sys
from pathlib import Path

import pytest

REWARD = """
import sys, torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaModel, Trainer, TrainingArguments

class Reward(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = LlamaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
        self.backbone = get_peft_model(LlamaModel(config), LoraConfig(r=2, target_modules=["v_proj"]))
        self.head = torch.nn.Linear(8, 1)

    def forward(self, input_ids):
        return {"loss": self.head(self.backbone(input_ids=input_ids).last_hidden_state).square().mean()}

class Own(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        self.model.backbone.save_pretrained(output_dir)
        torch.save(self.model.head.state_dict(), f"{output_dir}/head.pt")

    def _load_from_checkpoint(self, folder, model=None):
        self.model.backbone.load_adapter(folder, "default", is_trainable=True)
        self.model.head.load_state_dict(torch.load(f"{folder}/head.pt"))

torch.manual_seed(0)
arguments = TrainingArguments("out", max_steps=4, save_steps=2, learning_rate=1e-2, report_to=[], use_cpu=True)
trainer = Own(Reward(), arguments, train_dataset=[{"input_ids": torch.arange(4)}] * 16)
trainer.train(resume_from_checkpoint=sys.argv[1] if sys.argv[1:] else None)
"""


@pytest.mark.parametrize(("left_out", "status"), [("nothing of it", 0), ("load_adapter", 1)])
def test_verify_compares_the_part_of_the_model_that_was_saved(tmp_path, monkeypatch, forks, left_out, status):
    monkeypatch.chdir(tmp_path)
    Path("reward.py").write_text("\n".join(line for line in REWARD.splitlines() if left_out not in line))
    assert forks("run", "--", sys.executable, "reward.py").status == 0
    done = forks("verify", "out/checkpoint-2", "--", sys.executable, "reward.py", "out/checkpoint-2")
    assert done.status == status, done.stdout


def test_the_hook_stops_a_loader_that_leaves_out_its_own_file(tmp_path, monkeypatch, forks):
    monkeypatch.chdir(tmp_path)
    Path("reward.py").write_text("\n".join(line for line in REWARD.splitlines() if "head.load" not in line))
    forks("run", "--", sys.executable, "reward.py")
    done = forks("run", "--", sys.executable, "reward.py", "out/checkpoint-2")
    assert (done.status != 0, "not those of head.pt" in done.stderr) == (True, True)
