import shutil
import subprocess
import sys
import zipfile

import pytest
from huggingface_hub import constants

from ckptfix.core.position import Position, Rank
from ckptfix.core.process import Record, Setup
from ckptfix.hub import client
from ckptfix.store import disk, record
from tests.hub.server import files_of, oid
from tests.support import BASES, CASES, ROOT, WEIGHTS, Report, Sample, cli, contents
from tests.trainer import Trainer


@pytest.fixture
def out(tmp_path):
    return tmp_path / "work/out"


@pytest.fixture
def repo(hub, healthy):
    return hub.seed("me/run", files_of(healthy) | files_of(healthy, "checkpoint-10/") | {WEIGHTS: b"final"})


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["me/run"], "checkpoint-10"),
        (["me/run", "--checkpoint", "2"], "checkpoint-2"),
        (["me/run", "--checkpoint", "checkpoint-2"], "checkpoint-2"),
        (["hf://me/run/checkpoint-2/optimizer.bin"], "checkpoint-2"),
        (["me/run", "--revision", "later/on"], "checkpoint-11"),
        (["hf://me/run@later%2Fon/"], "checkpoint-11"),
    ],
)
def test_the_newest_or_the_named_arrives_as_real_files_and_nothing_else(repo, healthy, out, words, name):
    repo.put(files_of(healthy, "checkpoint-11/") | {"checkpoint-11/.ckptfix/0001/journal.json": b"{}"}, "later/on")
    report = Report("download", words[0], out, *words[1:])
    assert (report.exit_code, report["path"], report["verdict"]) == (0, str(out / name), "resumes")
    assert (list(out.iterdir()), contents(out / name)) == ([out / name], contents(healthy))
    assert not any(path.is_symlink() for path in out.rglob("*"))


def test_a_broken_checkpoint_arrives_and_exits_1(hub, broken, out):
    hub.seed("me/run", files_of(broken))
    result = cli("download", "me/run", out)
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (1, f"Next: ckptfix repair {out / 'checkpoint-2'}")


def test_a_saved_model_or_a_lone_file_arrives_when_it_is_named(hub, healthy, out, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    hub.seed("me/sd", files_of(BASES / "tiny-sd", "") | {WEIGHTS: (healthy / WEIGHTS).read_bytes()}, private=False)
    assert "--path-in-repo ." in Report("download", "me/sd", out)["error"]
    assert Report("inspect", "hf://me/sd")["verdict"] == "resumes"
    assert cli("download", "me/sd", out, "--path-in-repo", ".").exit_code == 0
    assert contents(out / "sd") == contents(BASES / "tiny-sd") | {WEIGHTS: contents(healthy)[WEIGHTS]}
    assert "lone-file" in Report("download", f"me/sd/{WEIGHTS}", out).codes
    assert (out / WEIGHTS).read_bytes() == (healthy / WEIGHTS).read_bytes()


def test_what_is_there_is_never_overwritten(hub, repo, out):
    assert (cli("download", "me/run", out, "--dry-run").exit_code, out.exists()) == (0, False)
    assert [Report("download", "me/run", out)["hub"]["downloaded"] for _ in range(2)] == [True, False]
    (out / "checkpoint-10/scheduler.bin").write_bytes(b"mine")
    before = contents(out)
    assert "already exists" in Report("download", "me/run", out)["error"]
    assert contents(out) == before


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint-10/../../up.bin",
        "checkpoint-10/{scratch}/absolute.bin",
        "checkpoint-10/..\\..\\up.bin",
        "checkpoint-10/C:up.bin",
        "checkpoint-10/a\0.bin",
        "checkpoint-11-\\..\\../optimizer.bin",
    ],
)
def test_no_name_in_the_listing_leads_outside(hub, repo, out, tmp_path, name):
    repo.put({name.format(scratch=tmp_path): b"bad"})
    before = contents(tmp_path)
    for words in (["download", "me/run", out], ["inspect", "hf://me/run"]):
        assert "could lead outside" in Report(*words)["error"]
    assert (contents(tmp_path), hub.requests("resolve")) == (before, [])


@pytest.mark.parametrize("effect", ["cut", "drop", "flip", 429, 503])
def test_a_passing_fault_is_retried(hub, repo, healthy, out, effect):
    hub.fail("GET /blobs", effect)
    assert (cli("download", "me/run", out).exit_code, hub.faults[0].times) == (0, 0)
    assert contents(out / "checkpoint-10") == contents(healthy)


@pytest.mark.parametrize(
    ("effect", "cause", "folder"),
    [("flip", "another hash", "out"), ("cut", "connection", "out"), (403, "forbids", "checkpoints")],
)
def test_a_failed_download_leaves_nothing_to_load_and_the_next_goes_on(hub, repo, healthy, out, effect, cause, folder):
    out, last = out.with_name(folder), f"GET /blobs/{oid('.bin', (healthy / 'scheduler.bin').read_bytes())}"
    hub.fail(last, effect, times=1000)
    report = Report("download", "me/run", out)
    assert (report.exit_code, cause in report["error"]) == (2, True)
    assert [path for path in out.parent.rglob("*") if path.suffix or path.name.startswith("checkpoint-")] == []
    assert folder != "checkpoints" or not out.exists()  # accelerate would crash on any entry there.
    hub.faults.clear()
    hub.log.clear()
    assert cli("download", "me/run", out).exit_code == 0
    assert hub.requests("GET /blobs") == hub.requests(last)
    assert (list(out.parent.iterdir()), list(out.iterdir())) == ([out], [out / "checkpoint-10"])
    assert contents(out / "checkpoint-10") == contents(healthy)


def test_a_killed_download_leaves_nothing_to_load(hub, repo, healthy, out):
    hub.fail("resolve.*scheduler", lambda: process.kill() or "drop")
    process = subprocess.Popen([sys.executable, "-m", "ckptfix", "download", "me/run", out], cwd=ROOT)
    assert process.wait() == -9
    assert ([path.name for path in out.iterdir()], list(out.rglob("optimizer.bin"))) == ([".ckptfix"], [])
    assert cli("download", "me/run", out).exit_code == 0
    assert (list(out.iterdir()), contents(out / "checkpoint-10")) == ([out / "checkpoint-10"], contents(healthy))


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://me/other", "there is no repo me/other"),
        ("hf://me/run@gone", "no such branch"),
        ("hf://me/run/checkpoint-3", "doesn't exist; the repo has checkpoint-10 and checkpoint-2"),
        ("hf://me", "USER/NAME"),
        ("offline", "offline mode"),
        ("anonymous", "not logged in"),
    ],
)
def test_what_cannot_be_had_is_named(repo, out, monkeypatch, address, cause):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", address == "offline")
    if address == "anonymous":
        monkeypatch.delenv("HF_TOKEN")
    address = address if "/" in address else "hf://me/run"
    for report in (Report("download", address, out), Report("inspect", address)):
        assert (report.exit_code, cause in report["error"], out.exists()) == (2, True, False)


@pytest.mark.parametrize(
    "name", ["dblora-0.19.3-te", "sd-lora-disk-full", "sd-lora-fp16", "t2i-0.12.1-ema", "ti-0.11.1"]
)
def test_inspect_says_on_the_hub_what_quick_says_here(hub, name):
    folder = CASES / name / Sample(name).facts["checkpoint"]
    hub.seed("me/run", files_of(folder))
    remote, local = Report("inspect", f"hf://me/run/{folder.name}"), Report("inspect", folder, "--quick")
    assert remote.pop("hub")["fetched"] == hub.served
    assert (remote.exit_code, remote) == (local.exit_code, local | {"path": f"hf://me/run/{folder.name}"})


def test_inspect_leaves_the_tensors_on_the_hub_and_the_token_off_the_storage_host(hub, tmp_path):
    folder = Trainer(BASES / "tiny-sd", r=1024).train(1).save(tmp_path / "checkpoint-1")
    hub.seed("me/run", files := files_of(folder))
    hub.fail("GET /blobs", "cut")
    assert Report("inspect", "hf://me/run")["verdict"] == "resumes"
    assert hub.served < sum(map(len, files.values())) / 20
    assert len(hub.requests("/resolve/")) == len(files)
    assert not any("Authorization" in request.headers for request in hub.requests("/blobs/"))


def test_inspect_outlives_a_signed_address_and_a_server_without_ranges(hub, repo, monkeypatch):
    hub.fail("GET /blobs", 403)
    hub.takes_ranges = False
    assert Report("inspect", "hf://me/run")["verdict"] == "resumes"
    monkeypatch.setattr(client, "_WHOLE", 1000)
    assert "download it instead" in Report("inspect", "hf://me/run")["error"]


def test_trouble_with_the_hub_is_never_called_damage(hub, repo):
    hub.fail("GET /blobs", lambda: None, times=3)
    hub.fail("GET /blobs", "cut", times=10_000)
    report = Report("inspect", "hf://me/run")
    assert (report.exit_code, report["verdict"], report["path"]) == (2, None, "hf://me/run")


def test_a_file_that_was_zipped_again_is_never_called_damaged(hub, healthy, tmp_path):
    original = shutil.copy(healthy / "optimizer.bin", tmp_path)
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(healthy / "optimizer.bin", "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    hub.seed("me/run", files_of(healthy))
    report = Report("inspect", "hf://me/run")
    assert report["verdict"] == "resumes" or "download it instead" in report["error"]


def test_other_commands_say_to_download_first(hub):
    assert "ckptfix download" in Report("repair", "hf://me/run/checkpoint-2")["error"]
    assert hub.log == []


def test_the_hub_needs_no_training_library_and_a_local_command_no_client(repo, healthy, out):
    program = f"""
import sys
from ckptfix.cli.main import main
for words in (["repair", {str(healthy)!r}], ["inspect", "hf://me/run"], ["upload", {str(healthy)!r}, "me/run"]):
    try:
        main(words)
    except SystemExit as end:
        print("loaded", end.code, sorted({{"torch", "transformers", "huggingface_hub"}} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True)
    lines = [line for line in done.stdout.splitlines() if line.startswith("loaded")]
    assert lines == ["loaded 0 []", *["loaded 0 ['huggingface_hub']"] * 2]


def test_the_hooks_record_travels_there_and_back_without_a_local_path(hub, healthy, out):
    position = Position((Rank(0, {"python": b"state"}, False, None),), None, "an obstacle")
    files = {name: record.fingerprint(path) for name, path in disk.listing(healthy).items()}
    record.write(healthy, Record(Setup((), ()), "train.py", "base", {}, 1, files, position=position))
    file = healthy / record.FILE
    file.write_text(file.read_text().replace('"base": "base"', '"base": "/home/ann/base"'))
    assert Report("upload", healthy, "me/recorded").exit_code == 0
    assert Report("upload", healthy, "me/recorded").exit_code == Report("inspect", "hf://me/recorded").exit_code == 0
    for _ in range(2):
        assert Report("download", "me/recorded", out).exit_code == 0
    arrived = record.read(out / healthy.name)
    assert (arrived.position, arrived.base, arrived.files) == (position, "base", files)
