import json
import shlex
import subprocess
import sys

import pytest

from ckptfix.core.errors import CkptfixError
from ckptfix.core.target import Precision
from ckptfix.targets import TargetOptions, resolve
from tests.stack import needs_bare_clip_keys
from tests.support import WEIGHTS, Report, cli


def target(line, **options):
    return resolve(TargetOptions(command=shlex.split(line), **options))


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "hf-home/accelerate/default_config.yaml"
    path.parent.mkdir(parents=True)
    path.write_text("distributed_type: MULTI_GPU\nmixed_precision: fp16\nnum_processes: 4\n")
    return path


def test_script_base_and_flags_are_read_as_argparse_would():
    read = target(
        "A=b python -u x/train.py --pretrained_model=org/sd --variant fp16 --rank 2 --rank=8 --train_text --seed -1"
    )
    assert (read.command.script, read.base.location, read.base.variant) == ("train.py", "org/sd", "fp16")
    assert read.command.number("rank", 4) == 8
    assert read.command.flags["train_text_encoder"] is None
    assert read.command.flags["seed"] == "-1"


def test_a_command_in_one_quoted_string_is_split():
    assert resolve(TargetOptions(command=["python t.py \\\n --rank 8"])).command.flags == {"rank": "8"}


def test_options_override_the_command():
    read = target(
        "python t.py --mixed_precision fp16 --pretrained_model_name_or_path a", base="b", mixed_precision="no"
    )
    assert (read.base.location, read.precision) == ("b", Precision.NO)


@pytest.mark.parametrize(
    ("line", "precision", "processes"),
    [
        ("python t.py", "no", 1),
        ("ACCELERATE_MIXED_PRECISION=bf16 python t.py", "bf16", 1),
        ("torchrun --nproc-per-node 2 --nnodes=3 t.py", "no", 6),
        ("python -m torch.distributed.run --nproc_per_node gpu t.py", "no", None),
        ("accelerate launch t.py", "fp16", 4),
        ("ACCELERATE_MIXED_PRECISION=bf16 /env/bin/accelerate launch t.py", "fp16", 4),
        ("accelerate launch --mixed_precision=bf16 --num_processes 2 t.py", "bf16", 2),
        ("accelerate launch --mixed_precision=bf16 t.py --mixed_precision no", "no", 4),
        ("accelerate launch --cpu --num_processes 2 t.py", "no", 1),
        ("HF_HOME=/nowhere accelerate launch --multi_gpu t.py", "no", None),
    ],
)
def test_precision_and_processes_follow_the_launchers_precedence(config, line, precision, processes):
    read = target(line)
    assert (read.precision.value, read.command.launch.processes) == (precision, processes)


@pytest.mark.parametrize(
    "text",
    [
        "distributed_type: NO\r\nmixed_precision: no\r\nnum_processes: 2\r\n",
        "\ufeffdistributed_type: 'NO'\nmixed_precision: 'no'\n",
        json.dumps({"distributed_type": "NO", "mixed_precision": "no"}),
    ],
)
def test_a_named_config_beats_the_default_one(config, tmp_path, text):
    (tmp_path / "mine").write_bytes(text.encode())
    read = target(f"accelerate launch --config_file {tmp_path / 'mine'} t.py")
    assert (read.precision, read.command.launch.processes) == (Precision.NO, 1)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("bash train.sh", "names no .py script"),
        ("accelerate launch --config_file gone.yaml t.py", "gone.yaml can't be read"),
        ("python t.py --mixed_precision half", "'half'"),
    ],
)
def test_a_command_that_cannot_be_read_is_refused(line, cause):
    with pytest.raises(CkptfixError, match=cause):
        target(line)


def test_an_engine_that_accelerate_refuses_is_not_taken_for_none(config):
    config.write_text("distributed_type: deepspeed\n")
    with pytest.raises(CkptfixError, match="distributed_type 'deepspeed'"):
        target("accelerate launch t.py")


@pytest.mark.parametrize(
    ("sample", "flags", "needs"),
    [
        ("sd-lora-te", "train_dreambooth_lora.py --train_text_encoder --rank 8", "pass --rank 4"),
        ("sd-lora-te", "train_dreambooth_lora.py", "add --train_text_encoder"),
        ("sd-lora-te", "train_dreambooth_lora.py --train_text_encoder --use_8bit_adam", "--use_8bit_adam"),
        ("sd-lora-te", "train_text_to_image_lora.py", "a script that has --train_text_encoder"),
        ("t2ilora-0.25.0", "train_dreambooth_lora.py --train_text_encoder", "remove --train_text_encoder"),
        ("sdxl-dora-te", "train_dreambooth_lora_sdxl.py --train_text_encoder", "add --use_dora"),
        ("sdxl-lora-te", "train_dreambooth_lora_sdxl.py --train_text_encoder --use_dora", "remove --use_dora"),
        ("sdxl-lora-te", "train_dreambooth_lora_sdxl.py --train_text_encoder --optimizer prodigy", "--optimizer"),
        ("sdxl-lora-te", "train_dreambooth_lora.py --train_text_encoder", "train_dreambooth_lora_sdxl.py"),
    ],
)
def test_a_contradicting_command_is_told_the_flag_to_restore(copy_of, sample, flags, needs):
    folder, command = copy_of(sample), ["--", "python", *flags.split()]
    report = Report("inspect", folder, *command)
    assert (report["verdict"], report.exit_code) == ("resumes-if", 1)
    assert needs in report.finding("command-differs")["needs"]
    assert Report("repair", folder, "--dry-run", *command).exit_code == 1


def test_fp16_that_is_only_in_the_config_is_named(config, copy_of):
    command = ["--", "accelerate", "launch", "--num_processes=1", "train_dreambooth_lora.py", "--train_text_encoder"]
    folder = copy_of("sd-lora-fp16")
    finding = Report("inspect", folder, *command).finding("fp16-not-upcast")
    assert str(config) in finding["message"]
    assert "--mixed_precision fp16" in finding["needs"]
    assert Report("inspect", folder, *command, "--mixed_precision", "fp16").codes == {"unchecked"}


def test_only_verify_runs_the_command_and_its_tokens_are_never_printed(broken, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"open({str(tmp_path / 'ran')!r}, 'w'); import sys; print(sys.argv)")
    command = ["--", "HF_TOKEN=hf_one", sys.executable, script, "--hub_token", "hf_two", "--train_text_encoder"]
    for verb in ("inspect", "repair", "verify"):
        output = cli(verb, broken, *command).output
        assert "--train_text_encoder" in output
        assert "hf_one" not in output
        assert "hf_two" not in output
        assert (tmp_path / "ran").exists() == (verb == "verify")


@pytest.mark.skipif(sys.platform == "win32", reason="a venv has another layout there")
@needs_bare_clip_keys
def test_a_checkpoint_can_be_repaired_for_an_older_environment(healthy, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "old"], check=True)
    (packages,) = (tmp_path / "old").glob("lib/*/site-packages")
    for name, version in {"transformers": "4.54.1", "numpy": "1.26.4"}.items():
        (packages / f"{name}-{version}.dist-info").mkdir()
        (packages / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    python = ["--python", tmp_path / "old/bin/python"]
    assert Report("repair", healthy, *python).codes == {"keys-not-loaded", "random-state-outdated"}
    assert b"text_encoder.text_model.encoder" in (healthy / WEIGHTS).read_bytes()
    assert b"numpy.core.multiarray" in (healthy / "random_states_0.pkl").read_bytes()
    assert Report("verify", healthy, "--base", "any/model", *python)["verdict"] == "unverified"
