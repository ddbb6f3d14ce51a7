"""Each fault gets another try or a clear message, and none costs the local repair."""

import pytest
from huggingface_hub import constants

from ckptfix.hub import client
from tests.hub.server import READ_TOKEN, TOKEN, below, files_of
from tests.support import WEIGHTS, Report, cli, contents

COMMIT = "POST .*/commit/"


@pytest.mark.parametrize(
    ("pattern", "effect"),
    [
        (COMMIT, 503),
        (COMMIT, "drop"),
        ("repos/create", 502),
        ("/revision/", "drop"),
        ("/tree/", 429),
        ("/tree/", "cut"),
        ("preupload", 500),
        ("validate-yaml", 503),
        ("PUT", "drop"),
    ],
)
def test_a_passing_fault_is_retried(hub, healthy, pattern, effect):
    hub.fail(pattern, effect, times=2)
    result = cli("upload", healthy, "me/run")
    assert (result.exit_code, hub.faults[0].times, TOKEN in result.output) == (0, 0, False)
    assert below(hub.repos["me/run"].files(), "check") == files_of(healthy)
    assert len(hub.repos["me/run"].commits) == 2


@pytest.mark.parametrize("headers", [{"Retry-After": "40"}, {"RateLimit": '"api";r=0;t=40'}])
def test_a_rate_limit_is_waited_out(hub, healthy, waits, headers):
    hub.fail(COMMIT, 429, headers=headers)
    assert (cli("upload", healthy, "me/run").exit_code, waits) == (0, [40])


@pytest.mark.parametrize("as_pr", [[], ["--create-pr"]])
@pytest.mark.parametrize("effect", [504, "drop", "hang"])
def test_a_commit_that_landed_without_an_answer_is_not_made_twice(hub, healthy, monkeypatch, effect, as_pr):
    monkeypatch.setattr(client, "SILENCE", 1.0)
    hub.fail(COMMIT, effect, lands=True)
    report, repo = Report("upload", healthy, "me/run", *as_pr), hub.repos["me/run"]
    assert (report.exit_code, len(hub.requests(COMMIT)), len(repo.pulls)) == (0, 1, len(as_pr))
    assert report["hub"]["commit"] == repo.refs["refs/pr/1" if as_pr else "main"]
    assert set(report["hub"]["sent"]) == {"README.md", *files_of(healthy)}


def test_a_silent_transfer_is_given_up_and_made_again(hub, healthy, monkeypatch):
    """Large files go up in threads of the client's own."""
    monkeypatch.setattr(client, "SILENCE", 1.0)
    hub.fail("PUT", "hang")
    assert (cli("upload", healthy, "me/run").exit_code, hub.faults[0].times) == (0, 0)
    assert below(hub.repos["me/run"].files(), "check") == files_of(healthy)


def test_the_last_try_too_may_have_landed(hub, healthy):
    hub.fail(COMMIT, 503, times=4)
    hub.fail(COMMIT, 504, lands=True)
    assert (cli("upload", healthy, "me/run").exit_code, len(hub.requests(COMMIT))) == (0, 5)
    assert len(hub.requests("PUT")) == len(files_of(healthy))


def test_a_commit_of_someone_else_meanwhile_is_built_on(hub, healthy):
    repo = hub.seed("me/run", {})
    hub.fail(COMMIT, lambda: repo.put({"README.md": b"Theirs", "checkpoint-2/model.safetensors": b"stale"}))
    assert cli("upload", healthy, "me/run").exit_code == 0
    assert below(repo.files(), ("check", "README")) == files_of(healthy) | {"README.md": b"Theirs"}


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"token": ""}, "not logged in"),
        ({"token": "hf_" + "x" * 34}, "doesn't accept your token"),
        ({"token": READ_TOKEN}, "forbids this"),
        ({"offline": True}, "unset HF_HUB_OFFLINE"),
        ({"fail": (COMMIT, 404)}, "refused a request about me/run (404"),
        ({"fail": (COMMIT, 429)}, "rate limit"),
        ({"fail": (COMMIT, 503)}, "tried 5 times"),
        ({"fail": ("PUT", 403)}, "forbids this"),
        ({"fail": (".", "drop")}, "the connection to the Hub failed"),
        ({"seed": {".gitignore": b"*.pkl"}}, "would drop checkpoint-2/random_states_0.pkl"),
    ],
)
def test_a_lasting_fault_is_named_and_the_repair_is_kept(hub, broken, monkeypatch, fault, cause):
    original, token = contents(broken), fault.get("token", TOKEN)
    repo = hub.seed("me/run", fault.get("seed", {}))
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", "offline" in fault)
    if "fail" in fault:
        hub.fail(*fault["fail"], times=1000)
    result = cli("repair", broken, "--push-to-hub", "me/run")
    assert (result.exit_code, len(repo.commits)) == (2, 2)
    assert cause in result.stderr
    assert [secret for secret in (token or TOKEN, "Signature") if secret in result.output] == []
    assert result.stdout.splitlines()[-1] == f"Next: ckptfix upload {broken} me/run"
    assert cli("inspect", broken, "--strict").exit_code == 0
    cli("undo", broken)
    assert contents(broken) == original


def test_json_tells_of_the_repair_and_of_the_failed_upload(hub, broken):
    hub.fail("repos/create", 403)
    report = Report("repair", broken, "--push-to-hub", "me/run")
    assert (report.exit_code, report["verdict"], report["hub"]["uploaded"]) == (2, "resumes", False)
    assert WEIGHTS in report["written"]
    assert "403" in report["error"]


def test_the_stored_login_is_used(hub, healthy, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    (tmp_path / "hf-home").mkdir()
    (tmp_path / "hf-home/token").write_text(f"{TOKEN}\n")
    assert cli("upload", healthy, "me/run").exit_code == 0


def test_a_file_that_the_hub_holds_wrongly_is_reported(hub, healthy):
    hub.fail(COMMIT, lambda: hub.blobs.update({name: data[::-1] for name, data in hub.blobs.items()}))
    report = Report("upload", healthy, "me/run")
    assert (report.exit_code, report["hub"]["uploaded"]) == (2, False)
    assert "but it has checkpoint-2/optimizer.bin" in report["error"]


def test_files_that_change_during_the_upload_are_not_committed(hub, healthy):
    hub.fail("PUT", lambda: (healthy / "scaler.pt").touch())
    assert "changed after it was inspected" in Report("upload", healthy, "me/run")["error"]
    assert hub.requests(COMMIT) == []
