import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from markdown_it import MarkdownIt

from tests.hub.server import READ_TOKEN, below, files_of, oid
from tests.support import BASES, CASES, ROOT, WEIGHTS, Report, Sample, cli, contents, editing, editing_json, load
from tests.trainer import Trainer

COMMIT = "POST .*/commit/"


def card(hub, name="README.md"):
    return hub.repos["me/run"].files()[name].decode()


def test_a_broken_sample_is_repaired_verified_uploaded_downloaded_and_resumed(hub, broken, tmp_path):
    sample, truth = Sample("dblora-0.19.3-te"), json.loads((CASES / "dblora-0.19.3-te/truth.json").read_text())
    assert Report("inspect", broken)["verdict"] == "repairable"
    report = Report("repair", broken, "--verify", "--base", sample.base, "--push-to-hub", "me/run")
    assert (report.exit_code, report["verification"]["verdict"], report["hub"]["uploaded"]) == (0, "proved", True)
    assert len(hub.requests(COMMIT)) == 1
    assert hub.repos["me/run"].private
    held, text = hub.repos["me/run"].files(), card(hub)
    assert held.keys() == {".gitattributes", "README.md", *files_of(broken)}
    assert "`moments-misplaced`" in text.partition("Repaired:")[2]
    assert "optimizer states is on its owner" in text.partition("Proved with the real model:")[2]
    assert "--resume_from_checkpoint checkpoint-2" in text
    sent = b"".join([*held.values(), *(request.body for request in hub.log)])
    assert [path for path in (tmp_path, ROOT, ".ckptfix") if str(path).encode() in sent] == []

    assert cli("upload", broken, "me/run").exit_code == 0
    assert (len(hub.requests(COMMIT)), card(hub)) == (1, text)  # The proof is still that of these bytes.

    shutil.rmtree(broken)
    (line,) = (line for line in text.splitlines() if "ckptfix download" in line)
    assert cli(*shlex.split(line)[1:-1], tmp_path / "out").exit_code == 0
    trainer = Trainer.for_sample(sample).resume(tmp_path / "out/checkpoint-2")
    assert trainer.digests() == truth["parameters"]
    assert trainer.train(1).scheduler.last_epoch == truth["scheduler_step"] + 1


def test_what_would_not_resume_goes_up_only_by_force(hub, broken):
    report = Report("upload", broken, "me/run")
    assert (report.exit_code, report["verdict"], report["hub"]["uploaded"], hub.log) == (1, "repairable", False, [])
    assert Report("upload", broken, "me/run", "--force").exit_code == 0
    assert "does not resume" in card(hub)
    assert "--resume_from_checkpoint" not in card(hub)


def test_a_kind_that_cannot_be_judged_goes_up_only_by_force(hub, tmp_path):
    (folder := tmp_path / "checkpoint-9").mkdir()
    (folder / "pytorch_model.bin").write_bytes(b"\x80\x02 a bare pickle")
    assert "--force" in Report("upload", folder, "me/run")["error"]
    report = Report("upload", folder, "me/run", "--force")
    assert (report.exit_code, report["verdict"], "could not judge" in card(hub)) == (0, None, True)


def test_an_unfinished_copy_cannot_be_forced(hub, healthy):
    (healthy / ".ckptfix").mkdir()
    (healthy / ".ckptfix/incomplete-copy").touch()
    assert (cli("upload", healthy, "me/run", "--force").exit_code, hub.log) == (1, [])


def test_with_verify_only_a_pass_goes_up(hub, healthy, broken):
    assert cli("upload", broken, "me/run", "--verify").exit_code == 1
    report = Report("upload", healthy, "me/run", "--verify", "--", "python", "absent.py", "--train_text_encoder")
    assert (report.exit_code, report["verification"]["verdict"], hub.log) == (3, "unverified", [])


def test_a_refused_repair_uploads_nothing(hub, copy_of):
    report = Report("repair", copy_of("sd-lora-disk-full"), "--push-to-hub", "me/run")
    assert (report.exit_code, report["hub"], hub.log) == (1, None, [])


@pytest.mark.usefixtures("for_newer_libraries")
def test_a_repaired_copy_goes_up_under_its_step_with_its_repairs(hub, broken, tmp_path):
    assert cli("repair", broken, "--output", tmp_path / "checkpoint-2-fixed", "--push-to-hub", "me/run").exit_code == 0
    assert below(hub.repos["me/run"].files(), "check") == files_of(tmp_path / "checkpoint-2-fixed", "checkpoint-2/")
    assert "keys-not-loaded" in card(hub).partition("Repaired:")[2]


def test_the_card_tells_of_a_repair_only_while_the_files_are_its_result(hub, broken):
    cli("repair", broken)
    cli("upload", broken, "me/run")
    assert "Repaired:" in card(hub)
    with editing(broken / WEIGHTS) as weights:
        next(iter(weights.values())).mul_(1.01)
    hub.seed("me/run", files_of(broken))  # As a script's own --push_to_hub would, which leaves the card behind.
    assert cli("upload", broken, "me/run").exit_code == 0
    assert "Repaired:" not in card(hub)


def test_stale_files_go_in_the_same_commit_and_nothing_else_does(hub, healthy):
    stale = ["model.safetensors", "custom_checkpoint_0.pkl", "unet/config.json", ".ckptfix/0001/journal.json"]
    kept = ["checkpoint-2/notes.txt", "checkpoint-20/optimizer.bin", WEIGHTS]
    repo = hub.seed("me/run", dict.fromkeys([*kept, *(f"checkpoint-2/{name}" for name in [*stale, WEIGHTS])], b"old"))
    report = Report("upload", healthy, "me/run")
    assert sorted(report["hub"]["deleted"]) == sorted(f"checkpoint-2/{name}" for name in stale)
    assert below(repo.files(), ("check", "pytorch")) == files_of(healthy) | dict.fromkeys(kept, b"old")
    assert len(hub.requests(COMMIT)) == 1
    assert any("cursor" in request.query for request in hub.log)


def test_a_dry_run_tells_the_plan_and_only_reads(hub, healthy, monkeypatch):
    hub.seed("me/run", {"checkpoint-2/model.safetensors": b"old"})
    known, new = (Report("upload", healthy, name, "--dry-run", "--revision", "b")["hub"] for name in ("me/run", "me/x"))
    assert (known["deleted"], known["new_repo"], new["new_repo"]) == (["checkpoint-2/model.safetensors"], False, True)
    assert set(new["sent"]) == {"README.md", *files_of(healthy)}
    monkeypatch.delenv("HF_TOKEN")
    assert "not logged in" in Report("upload", healthy, "me/run", "--dry-run")["error"]
    assert {request.method for request in hub.log} == {"GET"}


def test_public_is_for_a_new_repo_only(hub, healthy):
    hub.seed("me/old", {})
    assert [Report("upload", healthy, n, "--public")["hub"]["private"] for n in ("me/old", "me/new")] == [True, False]
    assert not hub.repos["me/new"].private


def test_a_branch_or_a_pull_request_leaves_main_alone(hub, healthy, monkeypatch):
    repo = hub.seed("me/run", {})
    before = repo.refs["main"]
    assert cli("upload", healthy, "me/run", "--revision", "fix/one", "--path-in-repo", "a/b").exit_code == 0
    assert below(repo.files("fix/one"), "a/") == files_of(healthy, "a/b/checkpoint-2/")
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    for _ in range(2):
        assert Report("upload", healthy, "me/run", "--create-pr")["hub"]["revision"] == "refs/pr/1"
    assert below(repo.files("refs/pr/1"), "check") == files_of(healthy)
    assert (repo.refs["main"], len(repo.pulls)) == (before, 1)


def test_a_card_of_someone_else_is_kept(hub, healthy):
    hub.seed("me/run", {"README.md": b"# Mine \xff\r\n"})
    assert Report("upload", healthy, "me/run")["hub"]["card"] == "ckptfix.md"
    assert hub.repos["me/run"].files()["README.md"] == b"# Mine \xff\r\n"
    assert "checkpoint-2" in card(hub, "ckptfix.md")


def test_another_checkpoint_adds_to_the_card_and_to_what_the_user_wrote_in_it(hub, healthy):
    cli("upload", healthy, "me/run")
    edited = f"{card(hub)}\nMy notes.\n"
    hub.seed("me/run", {"README.md": edited.encode()})
    cli("upload", healthy.rename(healthy.with_name("checkpoint-3")), "me/run")
    assert card(hub).startswith(edited)
    assert "`checkpoint-3`" in card(hub).removeprefix(edited)


def test_a_saved_model_goes_to_the_top_as_text_and_without_local_paths(hub, tmp_path):
    folder = shutil.copytree(BASES / "tiny-sd", tmp_path / "model")
    with editing_json(folder / "model_index.json") as index:
        index["_class_name"] = "X` <img src=x> [a](b)\n\n# Title\n<!-- ckptfix end -->"
        index["_name_or_path"] = "/home/ann/.cache/huggingface/hub/models--org--base/snapshots/abc"
    with editing_json(folder / "unet/config.json") as config:
        config["_name_or_path"] = "C:\\Users\\ann\\base"
    (folder / "README.md").write_text("---\nbase_model: /home/ann/my models/base\n---\n")
    private = [".env", ".git/config", "logs/hparams.yml", "checkpoint-5/optimizer.bin"]
    for name in private:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("/home/ann")
    others = ["single.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors", "checkpoint-1/optimizer.bin"]
    repo = hub.seed("me/run", dict.fromkeys([*others, "unet/diffusion_pytorch_model.bin"], b"old"))
    before = contents(folder)
    report = Report("upload", folder, "me/run", "--layout", "pipeline")["hub"]
    assert (sorted(report["left_out"]), report["deleted"]) == (sorted(private), ["unet/diffusion_pytorch_model.bin"])
    assert [path for path, data in repo.files().items() if b"/ann" in data or b"\\ann" in data] == []
    assert json.loads(repo.files()["model_index.json"]) == index | {"_name_or_path": "org/base"}
    assert card(hub) == "---\nbase_model: base\n---\n"
    html = MarkdownIt().render(card(hub, "ckptfix.md"))
    assert "&lt;img" in html
    assert [html.count(tag) for tag in ("<img", "<a ", "<h1", "<!-- ckptfix end")] == [0, 0, 1, 1]
    assert contents(folder) == before


def test_a_path_in_a_weights_header_is_cut_and_the_tensors_are_kept(hub, healthy, tmp_path):
    with editing(healthy / WEIGHTS, {"lora_adapter_metadata": '{"text_encoder.base_model_name_or_path": "/ann/sd"}'}):
        pass
    assert Report("upload", healthy, "me/run")["hub"]["scrubbed"] == [WEIGHTS]
    data = hub.repos["me/run"].files()[f"checkpoint-2/{WEIGHTS}"]
    assert (b"/ann" in data, b'name_or_path\\": \\"sd' in data) == (False, True)
    torch.testing.assert_close(safetensors.torch.load(data), load(healthy / WEIGHTS), rtol=0, atol=0)
    assert Report("upload", healthy, "me/run")["hub"]["sent"] == []


def test_a_link_is_followed_only_to_a_part_of_the_checkpoint(hub, healthy, tmp_path):
    (healthy / WEIGHTS).symlink_to((healthy / WEIGHTS).rename(tmp_path / "blob"))
    (tmp_path / "diary").write_text("private")
    (healthy / "notes.txt").symlink_to(tmp_path / "diary")
    assert "notes.txt is a link" in Report("upload", healthy, "me/run", "--force")["error"]
    assert hub.log == []
    (healthy / "notes.txt").unlink()
    assert cli("upload", healthy, "me/run").exit_code == 0
    assert below(hub.repos["me/run"].files(), "check") == files_of(healthy)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run"], "USER/NAME"),
        (["hf://datasets/me/run"], "model repos only"),
        (["me/run", "--path-in-repo", "../up"], "no place for a checkpoint"),
        (["me/run/checkpoint-7"], "is of step 2"),
        (["me/run@a", "--revision", "b"], "contradicts"),
        (["me/run", "--force", "--verify"], "contradict"),
    ],
)
def test_a_wrong_call_makes_no_request(hub, healthy, words, cause):
    result = cli("upload", healthy, *words)
    assert (result.exit_code, cause in result.stderr, hub.log) == (2, True, [])


@pytest.mark.parametrize("words", [["--public"], ["--push-to-hub", "me/run", "--dry-run"], ["--push-to-hub", "run"]])
def test_a_wrong_call_for_the_hub_repairs_nothing(broken, words):
    before = contents(broken)
    assert (cli("repair", broken, *words).exit_code, contents(broken)) == (2, before)


def test_xet_uploads_and_says_how_to_do_without_it_when_it_fails(hub, healthy):
    """The server doesn't put Xet's chunks together: it has the bytes already, under the hashes that must be named."""
    pytest.importorskip("hf_xet")
    hub.blobs |= {oid(path, data): data for path, data in files_of(healthy).items()}
    env = os.environ | {"HF_HUB_DISABLE_XET": "0", "HF_XET_TELEMETRY_ENABLED": "0"}
    command = [sys.executable, "-m", "ckptfix", "upload", healthy, "me/run"]
    hub.fail("xorbs", 403)
    failed = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert (failed.returncode, "HF_HUB_DISABLE_XET=1" in failed.stderr, hub.requests(COMMIT)) == (2, True, [])
    subprocess.run(command, env=env, cwd=ROOT, capture_output=True, check=True)
    for_lfs = [request for request in hub.requests("lfs/objects") if "xet" not in json.loads(request.body)["transfers"]]
    assert (bool(hub.requests("shards")), for_lfs, hub.requests("PUT")) == (True, [], [])
    assert below(hub.repos["me/run"].files(), "check") == files_of(healthy)
