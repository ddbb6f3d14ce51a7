import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from click.shell_completion import ShellComplete

import ckptfix
from ckptfix.cli import examples
from ckptfix.cli.main import main
from tests.support import cli


@pytest.mark.parametrize("name", main.commands)
def test_the_help_of_each_command_has_examples_that_it_accepts(name):
    assert examples.of(name), "add a line to ckptfix/cli/examples.py"
    shown = cli(name, "--help").output
    for line in examples.of(name):
        assert line in shown
        main.commands[name].make_context(name, shlex.split(re.search(rf"ckptfix {name}([^)>]*)", line)[1]))


def test_the_help_lists_every_command_once_with_the_main_job_first():
    listed = re.findall(r"(?m)^  ([a-z][a-z-]+)  +[A-Z]", cli("--help").output)
    assert (listed[:3], sorted(listed)) == (["inspect", "repair", "verify"], sorted(main.commands))


def test_the_version_is_the_package_s():
    assert cli("--version").output.split()[-1] == ckptfix.__version__


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("up", ["upcast", "upload"]),
        ("explain fp16-", ["fp16-adam", "fp16-gradients", "fp16-not-upcast", "fp16-overflow"]),
        ("repair P --allow alpha", ["alpha-differs", "alpha-varies"]),
        ("inspect P --layout textual", ["textual-inversion", "textual-inversion-sdxl"]),
        ("set P --mixed-precision b", ["bf16"]),
        ("set P --nu", ["--num-processes"]),
    ],
)
def test_commands_codes_and_choices_complete(line, offered):
    *words, start = line.split()
    found = ShellComplete(main, {}, "ckptfix", "_CKPTFIX_COMPLETE").get_completions(words, start)
    assert [item.value for item in found] == offered


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_with_the_printed_script(tmp_path):
    (tmp_path / "ckptfix").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m ckptfix "$@"\n')
    (tmp_path / "ckptfix").chmod(0o755)
    typing = 'COMP_WORDS=(ckptfix explain alpha-d); COMP_CWORD=2; _ckptfix_completion ckptfix; echo "${COMPREPLY[@]}"'
    done = subprocess.run(
        ["bash", "-c", f"{cli('completion', 'bash').stdout}\n{typing}"],
        env=os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout == "alpha-differs\n"
