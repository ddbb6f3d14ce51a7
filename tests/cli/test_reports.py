import pickle
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ckptfix.cli.main import main
from tests.support import WEIGHTS, Report, cli, contents, editing, samples

TRANSCRIPT = Path(__file__).with_name("transcript.txt")


@pytest.mark.usefixtures("for_newer_libraries")
def test_the_wording_is_that_of_the_transcript(broken, monkeypatch):
    monkeypatch.chdir(broken.parent)
    lines = re.findall(r"^\$ ckptfix (.*)$", TRANSCRIPT.read_text(), re.MULTILINE)
    session = "".join(f"$ ckptfix {line}\n{cli(*shlex.split(line)).output}\n" for line in lines)
    assert lines
    assert (
        re.sub(r"diffusers \S+ / transformers [0-9.]*[0-9]", "diffusers N / transformers N", session)
        == TRANSCRIPT.read_text()
    )


@pytest.mark.parametrize("name", samples())
def test_a_report_fits_one_screen(copy_of, monkeypatch, name):
    folder = copy_of(name)
    monkeypatch.chdir(folder.parent)
    assert len(cli("inspect", folder.name).output.splitlines()) <= 24


def test_the_next_command_can_be_pasted_whatever_the_path(broken):
    folder = broken.parent.rename(broken.parent.with_name("it's [my] $run 画")) / broken.name
    line = cli("inspect", f"{folder}/", "--mixed-precision", "fp16").output.splitlines()[-1]
    assert shlex.split(line) == ["Next:", "ckptfix", "repair", str(folder), "--mixed-precision", "fp16"]
    assert cli(*shlex.split(line)[2:]).exit_code == 0


def test_text_from_a_checkpoint_stays_text(healthy):
    with editing(healthy / WEIGHTS) as weights:
        weights["[bold]\x1b[2J\nNext: rm"] = torch.ones(1)
    output = cli("inspect", healthy).output
    assert r"[bold]\x1b[2J\nNext: rm" in output
    assert "\x1b" not in output


NEED_MORE_THAN_A_PATH = {"completion", "consolidate", "diff", "download", "export", "run", "set", "upload"}


@pytest.mark.parametrize("verb", sorted(main.commands.keys() - NEED_MORE_THAN_A_PATH - {"latest"}))
@pytest.mark.parametrize("exists", [True, False])
def test_json_is_one_object_with_the_promised_keys(broken, verb, exists):
    report = Report(verb, broken if exists else broken / "gone")
    assert report.keys() >= {"schema", "path", "verdict", "assumptions", "findings"}
    assert all(f.keys() >= {"code", "severity", "message", "file", "fix"} for f in report["findings"])


def test_a_weights_file_stands_for_its_checkpoint(broken):
    assert Report("inspect", broken / "pytorch_lora_weights.bin") == Report("inspect", broken)


@pytest.mark.parametrize("verb", ["inspect", "repair", "verify", "rename-keys", "upcast", "rebuild"])
def test_bad_input_gets_its_cause_and_changes_nothing(tmp_path, healthy, verb):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").touch()
    (tmp_path / "trainer").mkdir()
    (tmp_path / "trainer/optimizer.pt").touch()
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/pytorch_lora_weights.bin").write_bytes(pickle.dumps({"step": 500}))
    before = contents(tmp_path)
    for words, cause in [
        ([tmp_path / "gone"], "gone doesn't exist"),
        ([tmp_path / "empty"], "empty is not a checkpoint"),
        ([tmp_path / "notes.txt"], "notes.txt is neither"),
        ([tmp_path / "bare"], "pytorch_lora_weights.bin is a bare pickle"),
        *([([healthy.parent], f"name one of them: {healthy}")] if verb not in ("inspect", "repair") else []),
        ([tmp_path / "trainer"], "with its own way of loading"),
        ([healthy, "--layout", "dreambooth-lora-sdxl"], "is for a run of SDXL LoRA, and this is SD LoRA"),
        ([healthy, "--layout", "dreambooth"], "has no weights that --layout dreambooth can be given"),
        ([healthy, "--lora-alpha", "nan"], "--lora-alpha needs a number"),
        ([healthy, "--", "python", "t.py", "--adam_beta1", "7"], "--adam_beta1 is 7, which no optimizer accepts"),
        ([healthy, "--layout", "mine"], "--layout mine is none of"),
        ([healthy, "--python", tmp_path / "gone"], "gone can't be run"),
        ([healthy, "--", "python", "t.py", "--rank", "four"], "--rank needs a number"),
    ]:
        result = cli(verb, *words)
        assert (result.exit_code, result.stdout) == (2, "")
        assert cause in result.stderr
    assert contents(tmp_path) == before


def test_only_verify_imports_a_training_library(broken):
    program = f"""
import sys
from ckptfix.cli.main import main
for verb in ("inspect", "repair", "rename-keys", "upcast", "rebuild", "set --lr 1 --num-processes 2 --step 2", "undo"):
    try:
        main([*verb.split(), {str(broken)!r}])
    except SystemExit as end:
        print("exit", end.code, file=sys.stderr)
print(sorted({{"torch", "diffusers", "peft", "transformers", "accelerate"}} & sys.modules.keys()), file=sys.stderr)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stderr.splitlines() == ["exit 1", *["exit 0"] * 6, "[]"]
