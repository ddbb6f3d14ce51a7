"""A quoted command is read as a shell reads it."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest

from ckptfix.core.errors import CkptfixError
from ckptfix.targets import TargetOptions, command, resolve
from tests.support import Report

TEXTS = [
    "PY t.py \\\n  --rank 8 \\\n  # --lora_alpha 4 \\\n  --seed 1",
    "#!/bin/bash\n# PY old.py --rank 2 it's old\nPY t.py --prompt a#b --rank 8 # --rank 2",
    "PY t.py --rank 8 \\ # a comment\n --rank 2",
    "PY t.py `# the rank` \\\n --rank 8 --prompt '#1 $dog' --x \"a \\\"b\\\" \\c \\$d 5$\" ''",
    'export A=8; B="x  y"\nA=2 PY t.py --rank $A --a=${A}0 "$B" $B ${C:-3} ~/o --o=~/o "~"',
    "R=2; R=8; O=~/out; cd sub && nohup env A=1 PY ../t.py --rank=$R --o $O > log 2>&1 &\nwait",
    "(R=2; cd sub); R=8; PY t.py --rank $R --seed -1 2>log </dev/null | tee log",
    "cat > a.yaml <<EOF\nit's: PY no.py\nEOF\nset -e\nif true; then\n PY t.py --ra\\\nnk 8\nfi",
    "bash -c 'PY t.py --rank 8 # --rank 2'",
]


def read(text):
    return resolve(TargetOptions(command=[text]))


@pytest.mark.skipif(not shutil.which("bash") or sys.platform == "win32", reason="the truth is bash's")
@pytest.mark.parametrize("text", TEXTS)
def test_the_script_gets_the_arguments_that_bash_would_give_it(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sub").mkdir()
    seen = tmp_path / "seen.json"
    (tmp_path / "t.py").write_text(
        f"import json, os, sys; json.dump([os.getcwd(), sys.argv], open({str(seen)!r}, 'w'))"
    )
    text = text.replace("PY", f"{shlex.quote(sys.executable)} -S")
    subprocess.run(["bash", "-c", text], capture_output=True, check=False)
    for typed in (text, text.replace("\n", "\r\n")):
        parsed = command.parse([typed])
        found = [str(command.directory(parsed).resolve()), list(parsed.words[parsed.script_at :])]
        assert found == json.loads(seen.read_text())
        assert command.parse(command.without_secrets([typed])).flags == parsed.flags


def test_flags_that_a_comment_cuts_off_are_pointed_out():
    assert "ends the command before --seed" in read(TEXTS[0]).unchecked[0]


@pytest.mark.parametrize("launcher", ["nohup", "srun -n 2", "uv run", "python prepare.py && accelerate launch"])
def test_the_training_is_found_behind_a_wrapper(launcher):
    parsed = read(f"{launcher} t.py --rank 2 --lora_rank 4 --use_dora -v --rank 8 --min -1e-3; cat t.py").command
    assert (parsed.script, parsed.flags) == ("t.py", {"rank": "8", "use_dora": None, "min": "-1e-3"})


@pytest.mark.parametrize(
    "flags", ["--rank $UNSET", "--rank $(cat rank)", '"$@"', "--train_text_encoder $MORE", '--seed 1 "${ARGS[@]}"']
)
def test_no_default_stands_in_for_what_cannot_be_resolved(healthy, flags):
    report = Report("inspect", healthy, "--strict", "--", f"python train_dreambooth_lora.py {flags}")
    assert (report.exit_code, report.codes) == (0, {"unchecked"})


def test_an_unresolved_path_leaves_the_other_flags_to_be_judged():
    target = read("accelerate launch --config_file $C t.py --pretrained_model_name_or_path=$MODEL --rank 8")
    assert (target.base, target.precision, target.command.flags) == (None, None, {"rank": "8"})
    assert read("for r in 2 4; do python t.py --rank $r; done").command is None


def test_a_config_file_is_looked_for_where_the_command_starts(tmp_path):
    (tmp_path / "launch.yaml").write_text("distributed_type: 'NO'\nmixed_precision: bf16\n")
    assert read(f"cd {tmp_path} && accelerate launch --config_file launch.yaml t.py").precision.value == "bf16"


@pytest.mark.parametrize("text", ["python t.py > log", "python t.py | tee log", "python t.py --rank $UNSET"])
def test_text_that_only_a_shell_can_run_is_never_run_in_part(text):
    with pytest.raises(CkptfixError, match="Let your shell read it"):
        command.split([text])
