"""`ckptfix run` around real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, contents, editing, rename_keys

SCRIPT, RUN = str(Path(__file__).with_name("train.py")), [sys.executable, "-m", "ckptfix", "run"]
LATEST = ["--resume_from_checkpoint", "latest"]


def start(*words, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*RUN, *map(str, words)], env=environment, text=True, **pipes)


def run(*words, exits=0, **variables):
    process = start(*words, **variables)
    out, err = process.communicate(timeout=300)
    assert process.returncode == exits, err
    return out + err


@pytest.fixture
def quick_run(forks):
    """`run`, with a fork in place of the script's new Python, which would spend seconds on its imports."""

    def guarded(*flags, exits=0, **variables):
        output = forks("run", "--", sys.executable, SCRIPT, *flags, **variables)
        assert (1 if output.status > 0 else output.status) == exits, output.stderr
        return output.stdout + output.stderr

    return guarded


def result(rank=0):
    return json.loads(Path(f"result-{rank}.json").read_text())


def test_output_the_exit_code_and_another_sitecustomize_pass_through(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.MINE = 'mine'")
    code = "import sys; print(MINE, 'torch' in sys.modules); print('oops', file=sys.stderr); sys.exit(7)"
    assert run("--", f"PYTHONPATH={tmp_path}", sys.executable, "-c", code, exits=7) == "mine False\noops\n"


def test_a_signal_reaches_the_command():
    code = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(42)); print(flush=True); time.sleep(99)"
    process = start("--", sys.executable, "-c", code)
    process.stdout.readline()
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=60)
    assert process.returncode == 42


@pytest.mark.parametrize("words", [[], ["no-such-program"], [sys.executable, "-I", SCRIPT]])
def test_a_command_that_cannot_be_guarded_is_refused(words):
    assert run("--", *words, exits=2).startswith("Error: ")


@pytest.mark.parametrize("file", ["optimizer.bin", "random_states_0.pkl"])
def test_a_run_that_is_killed_while_saving_ends_as_one_that_was_stopped_cleanly(train, quick_run, file):
    flags = ["--steps", 8, "--limit", 2, *LATEST]
    train("--output_dir", "clean", "--steps", 4, guard=None)
    clean = train("--output_dir", "clean", *flags, guard=None)
    assert "no checkpoint yet" in quick_run(*flags, DIE_AT=file, exits=-signal.SIGKILL)
    assert Path("out/checkpoint-6/model.safetensors").exists()
    assert "checkpoint-4: 2 steps lost" in quick_run(*flags)
    assert result() == clean
    assert sorted(path.name for path in Path("out").iterdir()) == ["checkpoint-6", "checkpoint-8"]


def spoil(folder):
    with editing(Path(folder, "model.safetensors")) as weights:
        weights["0.bias"][0] = float("nan")


def test_a_skipped_checkpoint_is_kept_and_never_outlives_the_last_good_one(train, quick_run):
    train("--steps", 6, guard=None)
    spoil("out/checkpoint-4")
    spoil("out/checkpoint-6")
    skipped = contents(Path("out/checkpoint-4"))
    flags = ["--steps", 6, "--limit", 3, "--output_dir=out", *LATEST]
    assert "4 steps lost" in quick_run(*flags, DIE_AT="optimizer.bin", exits=-signal.SIGKILL)
    assert Path("out/checkpoint-2/optimizer.bin").exists()
    assert contents(next(Path("out/.ckptfix").rglob("checkpoint-4"))) == skipped


def test_a_script_that_takes_an_older_save_for_the_latest_is_told_so(train, quick_run):
    train("--steps", 10, guard=None)
    told = quick_run("--steps", 12, "--fault", "sorts as text", *LATEST)
    assert "took checkpoint-8 for `latest`, and checkpoint-10 is newer" in told


def test_a_run_with_only_broken_checkpoints_does_not_start_again(train):
    train("--steps", 2, guard=None)
    spoil("out/checkpoint-2")
    for where in ([], ["--output_dir", "out"]):  # From argparse's default, and from the command line.
        told = run("--", sys.executable, SCRIPT, *LATEST, *where, exits=1)
        assert ("won't start again from step 0" in told, "Traceback" in told) == (True, False)


def test_a_script_that_loads_by_itself_or_not_at_all_is_compared_too(train, quick_run):
    train("--steps", 2, guard=None)
    assert "weights-not-restored" in quick_run(*LATEST, "--fault", "never loads", exits=1)
    told = quick_run("--resume_from_checkpoint", "out/checkpoint-2/", "--fault", "loads by hand")
    assert "step 2: 4 of 4 tensors" in told
    assert result()["weights"] == train("--output_dir", "reference", guard=None)["weights"]


def launcher(kind):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    if kind == "torchrun":
        return f"-m torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}".split()
    options = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}"
    return ["-m", "accelerate.commands.launch", *options.split()]


@pytest.mark.parametrize(("kind", "fault"), [("accelerate", "hook halves"), ("torchrun", "halves")])
def test_two_processes_repair_once_and_hold_equal_weights_after_a_step(train, kind, fault):
    train("--steps", 2, "--hooks", guard=None)
    with editing(Path("out/checkpoint-2/net/model.safetensors")) as weights:
        saved = {key: value.tolist() for key, value in weights.items()}
    flags = [*LATEST, "--steps", 3, "--hooks", "--mixed_precision", "fp16", "--fault", fault]
    told = run("--", sys.executable, *launcher(kind), SCRIPT, *flags, ACCELERATE_USE_CPU="true")
    assert (told.count("repaired "), told.count("step 2: 4 of 4")) == (1, 1)
    assert "share their gradients again" in told
    assert saved != result(0)["weights"] == result(1)["weights"]


def test_jobs_that_share_a_folder_repair_it_once(train):
    train("--steps", 2, guard=None)
    rename_keys(Path("out/checkpoint-2"), "module.{}".format, "model.safetensors")
    jobs = [start("--", sys.executable, SCRIPT, *LATEST, "--steps", 3) for _ in range(3)]
    told = [job.communicate(timeout=300)[1] for job in jobs]
    assert ([job.returncode for job in jobs], sum("repaired " in text for text in told)) == ([0, 0, 0], 1), told
    assert result()["weights"] == train("--output_dir", "reference", "--steps", 3, guard=None)["weights"]


def test_a_script_without_accelerate_is_told_that_it_is_not_guarded():
    code = "import torch; torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()"
    assert "NOT guarded" in run("--", sys.executable, "-c", code)


def test_nodes_that_would_resume_from_different_steps_stop(train, tmp_path):
    for node in "01":
        train("--output_dir", f"{node}/out", guard=None)
    spoil("1/out/checkpoint-4")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    nodes = [
        start("--", sys.executable, SCRIPT, *LATEST, "--steps", 6, f"--output_dir={node}/out", RANK=node, **world)
        for node in "01"
    ]
    told = "".join(node.communicate(timeout=300)[1] for node in nodes)
    assert "the ranks would go on from different states" in told
    assert (all(node.returncode for node in nodes), list(tmp_path.glob("result-*"))) == (True, [])
