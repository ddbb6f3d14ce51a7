"""A loop that writes each save as two numbered files, side by side."""

import sys
from pathlib import Path

import pytest
import torch

from tests.support import Report, cli, editing

GAN = """
import glob, os, torch
generator, critic, first = torch.nn.Linear(2, 3), torch.nn.Linear(3, 1), 1
optimizer = torch.optim.Adam([*generator.parameters(), *critic.parameters()])
if os.path.exists("gan"):
    weights = torch.load(max(glob.glob("gan/g_*")))
    state = torch.load(max(glob.glob("gan/do_*")))
    generator.load_state_dict(weights["generator"]), critic.load_state_dict(state["critic"])
    optimizer.load_state_dict(state["optimizer"])
    first = state["step"] + 1
os.makedirs("gan", exist_ok=True)
for step in range(first, first + 2):
    critic(generator(torch.ones(2))).sum().backward()
    optimizer.step()
    torch.save({"generator": generator.state_dict()}, f"gan/g_{step}.pth")
    torch.save({"critic": critic.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, f"gan/do_{step}.pth")
"""
COMMAND = "--", sys.executable, "gan.py"


@pytest.fixture(autouse=True)
def _run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gan.py").write_text(GAN)
    exec(GAN, {})


@pytest.mark.parametrize("command", [(), COMMAND])
@pytest.mark.parametrize("fault", [None, "is missing", "is damaged", "has NaN"])
def test_the_file_with_the_other_trained_weights_must_be_sound(command, fault):
    file = Path("gan/g_2.pth")
    if fault == "is missing":
        file.unlink()
    elif fault == "is damaged":
        file.write_bytes(file.read_bytes()[:300])
    elif fault:
        with editing(file) as saved:
            saved["generator"]["weight"].fill_(torch.nan)
    assert cli("latest", "gan", *command).stdout == f"gan/do_{1 if fault else 2}.pth\n"
    assert not fault or Report("inspect", "gan/do_2.pth", *command).finding("trained-unsaved")["message"].endswith(
        fault
    )


def test_an_entry_that_is_read_from_the_other_file_is_not_missed():
    with editing(Path("gan/g_2.pth")) as saved:
        saved["step"] = 2
    assert "entry-missing" not in Report("inspect", "gan/g_2.pth", *COMMAND).codes


def test_the_hook_names_files_of_two_saves(forks):
    Path("gan/do_2.pth").unlink()
    assert "has loaded g_2.pth with do_1.pth, and not g_1.pth" in forks("run", *COMMAND).stderr
