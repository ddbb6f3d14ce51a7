"""Commands that name their script as a module."""

from pathlib import Path

import pytest

from ckptfix.targets import command
from ckptfix.targets.scripts import script_text


@pytest.mark.parametrize(
    ("typed", "processes"),
    [
        ("python -m pkg.train", 1),
        ("python3.11 -u -m pkg.train", 1),
        ("accelerate launch --num_processes 2 -m pkg.train", 2),
        ("accelerate launch -m --num_processes 2 --mixed_precision fp16 --multi_gpu pkg.train", 2),
        ("python -m accelerate.commands.launch --num_processes 2 --module pkg.train", 2),
        ("srun -m block torchrun --nproc_per_node 2 -m pkg.train", 2),
        ("python -m pip install peft; python -m pkg.train", 1),
    ],
)
def test_a_module_is_the_script_and_its_source_is_read(tmp_path, monkeypatch, typed, processes):
    monkeypatch.chdir(tmp_path)
    Path("pkg").mkdir()
    Path("pkg/train.py").write_text("parser.add_argument('--rank', default=32)")
    parsed = command.parse([f"{typed} --config other.py"])
    assert (parsed.script, dict(parsed.flags), parsed.launch.processes) == (
        "train.py",
        {"config": "other.py"},
        processes,
    )
    assert script_text.read(parsed).declared == {"rank": 32}


def test_a_package_on_the_commands_path_is_found(tmp_path):
    (tmp_path / "trainer").mkdir()
    (tmp_path / "trainer/__main__.py").touch()
    parsed = command.parse([f"PYTHONPATH={tmp_path}", "python", "-m", "trainer"])
    assert command.script_path(parsed) == tmp_path / "trainer/__main__.py"


def test_a_module_that_runs_a_file_is_not_the_script():
    assert command.parse(["python", "-m", "pdb", "train.py"]).script == "train.py"
