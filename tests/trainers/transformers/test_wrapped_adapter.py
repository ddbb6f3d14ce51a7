"""A Trainer whose model is a module of the script's own, with a PEFT model inside. It saves the whole module."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import Report

SCRIPT = """
import argparse, torch, peft, transformers
parser = argparse.ArgumentParser()
parser.add_argument("--resume_from_checkpoint")
parser.add_argument("--lora_r", type=int, default=2)
parser.add_argument("--lora_alpha", type=int, default=8)
args = parser.parse_args()
class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = peft.LoraConfig(r=args.lora_r, lora_alpha=args.lora_alpha, target_modules=["0"])
        self.body = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), config)
        self.head = torch.nn.Linear(4, 1)
    def forward(self, inputs):
        return {"loss": self.head(self.body(inputs)).square().mean()}
arguments = transformers.TrainingArguments("out", max_steps=4, save_steps=2, report_to=[], use_cpu=True)
samples = [{"inputs": row} for row in torch.randn(32, 4)]
transformers.Trainer(Scorer(), arguments, train_dataset=samples).train(args.resume_from_checkpoint)
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_its_rank_and_its_recorded_alpha_are_held_against_the_command():
    Path("train.py").write_text(SCRIPT)
    assert subprocess.run([sys.executable, "-m", "ckptfix", "run", "--", sys.executable, "train.py"]).returncode == 0
    inspect = [
        "inspect",
        "out/checkpoint-2",
        "--",
        "python",
        "train.py",
        "--resume_from_checkpoint",
        "out/checkpoint-2",
    ]
    assert Report(*inspect).exit_code == 0
    assert Report(*inspect, "--lora_alpha", "32").finding("alpha-differs")["needs"] == "pass --lora_alpha 8"
    assert Report(*inspect, "--lora_r", "4").finding("command-differs")["needs"].startswith("pass --lora_r 2")
