"""The guide's commands are run on the samples, and must print the lines that it shows."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.hub.conftest import _only_loopback, hub  # noqa: F401
from tests.live.data import train as script
from tests.support import BASES, ROOT, WEIGHTS, Sample, cli, editing
from tests.trainers.foreign_runs import age

SECTIONS = dict(re.findall(r"(?ms)^## ([^\n]+)\n(.*?)(?=^## |\Z)", (ROOT / "docs/guide.md").read_text("utf-8")))


def sample(name):
    return lambda _: Sample(name).copy(Path("out"))


def gone_nan(_):
    spoiled = shutil.copytree(Sample("sd-lora-te").copy(Path("out")), Path("out/checkpoint-4"))
    with editing(spoiled / WEIGHTS) as weights:
        weights[min(weights)].fill_(torch.nan)
    age(spoiled)


def lone_lora(_):
    shutil.copy(Sample("sd-lora-te").copy(Path("other")) / WEIGHTS, "my-lora.safetensors")


def killed(forks):
    shutil.copy(script.__file__, "train.py")
    forks("run", "--", sys.executable, "train.py", "--stop_at", 4, "--ends_with", "kill")
    age(Path("out/checkpoint-4"))


SITUATIONS = {
    "It won't resume": sample("dblora-0.17.0.dev0-apr28"),
    "It resumed, and the loss jumped": sample("dblora-0.19.3-te"),
    "It went NaN": gone_nan,
    "Only the LoRA file is left": lone_lora,
    "I want another learning rate or GPU count": sample("sd-lora-te"),
    "My machine can be preempted": killed,
    "I want it in ComfyUI or on the Hub": sample("sd-lora-te"),
}


def without_versions(text):
    return re.sub(r"diffusers [0-9.]+ / transformers [0-9]+\.[0-9]+", "VERSIONS", text)


@pytest.mark.parametrize("heading", SECTIONS)
def test_each_command_prints_what_the_guide_shows(heading, tmp_path, monkeypatch, forks):
    monkeypatch.chdir(tmp_path)
    Path("tiny-sd").symlink_to(BASES / "tiny-sd")
    SITUATIONS[heading](forks)
    commands = re.findall(r"(?m)^\$ ckptfix (.*)\n((?:(?!\$ |```).*\n)*)", SECTIONS[heading])
    assert commands
    for line, shown in commands:
        words = [sys.executable if word == "python" else word for word in shlex.split(line)]
        printed = forks(*words).stderr.replace(f"{tmp_path}/", "") if words[0] == "run" else cli(*words).output
        pattern = "(?:.*\n)*".join(map(re.escape, without_versions(shown).split("…\n")))
        assert re.search(pattern, without_versions(printed)), f"{line} printed:\n{printed}"
