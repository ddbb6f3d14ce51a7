"""Which file a command resumes from, and what becomes of it when that file is damaged."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.support import Report, cli, contents, editing

TRAIN = ["--", "python", "train.py"]


@pytest.mark.parametrize(
    ("words", "needs"),
    [
        ("--resume out/ckpt_4.pt", None),
        ("--restore ckpt_4.pt", None),  # The script may join it to its output folder.
        ("--ckpt_path pretrained/base.ckpt", None),
        ("--resume out/ckpt_2.pt", "pass --resume out/ckpt_4.pt"),
        ("--resume-from=out/ckpt_9.pt", "pass --resume-from=out/ckpt_4.pt"),
        ("ckpt_path=out/ckpt_2.pt", "pass ckpt_path=out/ckpt_4.pt"),
    ],
)
def test_the_file_in_the_command_must_be_this_one(out, words, needs):
    report = Report("inspect", out / "ckpt_4.pt", *TRAIN, *words.split())
    found = [finding["needs"] for finding in report["findings"] if finding["code"] == "resumes-elsewhere"]
    assert (report.exit_code, found) == ((1, [needs]) if needs else (0, []))


def test_a_damaged_file_that_the_command_names_is_not_set_aside(out, command):
    (out / "ckpt_4.pt").write_bytes(b"PK\x03\x04")
    before, report = contents(out), Report("repair", out, "--lossy", *command)
    assert (report.exit_code, contents(out)) == (1, before)
    assert report.finding("latest-fails")["needs"] == "give the command out/ckpt_2.pt instead"
    assert cli("latest", out, *command).stdout == "out/ckpt_2.pt\n"


def test_a_script_with_a_fixed_name_gets_no_go_ahead_until_that_file_is_there_again(out):
    (out / "ckpt_4.pt").rename(out / "last.pt").write_bytes(b"PK\x03\x04")
    Path("train.py").write_text("import torch\ntorch.load('out/last.pt')")
    assert Report("repair", out, "--lossy", *TRAIN).exit_code == 1
    assert Report("inspect", out / "ckpt_2.pt", *TRAIN).finding("last-missing")["needs"].endswith(" out/last.pt")
    shutil.copy(out / "ckpt_2.pt", out / "last.pt")
    assert Report("inspect", out, *TRAIN).exit_code == 0


def test_without_a_command_the_repair_says_which_name_to_resume_from(out):
    (out / "ckpt_4.pt").rename(out / "last.pt").write_bytes(b"PK\x03\x04")
    assert "from last.pt must now be given ckpt_2.pt" in " ".join(cli("repair", out, "--lossy").stdout.split())


@pytest.mark.parametrize(("name", "exit_code"), [("pretrained.pt", 2), ("stage1.ckpt", 2), ("last.pt", 0)])
def test_latest_does_not_take_a_pretrained_model_for_the_newest_save(out, name, exit_code):
    with editing(Path(shutil.copy(out / "ckpt_4.pt", out / name))) as saved:
        saved["step"], saved["optimizer"]["param_groups"][0]["initial_lr"] = 100, 0.5
    assert cli("latest", out).exit_code == exit_code


def test_saves_with_different_counters_are_ordered_by_those_that_all_have(out):
    with editing(out / "ckpt_2.pt") as saved:
        saved["epoch"] = saved.pop("step")
    with editing(out / "ckpt_4.pt") as saved:
        del saved["step"]
    assert cli("latest", out).stdout == "out/ckpt_4.pt\n"


def test_a_link_is_set_aside_with_its_damaged_file_and_comes_back_with_it(out):
    (out / "ckpt_4.pt").write_bytes(b"PK\x03\x04")
    (link := out / "last.pt").symlink_to("ckpt_4.pt")
    assert "from last.pt must now be given ckpt_2.pt" in " ".join(cli("repair", out, "--lossy").stdout.split())
    assert not link.is_symlink()
    assert cli("undo", out).exit_code == 0
    assert (link.readlink(), link.read_bytes()) == (Path("ckpt_4.pt"), b"PK\x03\x04")


@pytest.mark.parametrize(
    ("reading", "exit_code"),
    [
        ("ema.load_state_dict(saved['ema'])", 1),
        ("if 'ema' in saved: ema.load_state_dict(saved['ema'])", 0),
        ("saved.setdefault('ema', {}); ema.load_state_dict(saved['ema'])", 0),
        ("saved = torch.load(teacher); ema.load_state_dict(saved['ema'])", 0),
    ],
)
def test_an_entry_that_the_script_always_reads_must_be_in_the_file(out, reading, exit_code):
    lines = ["saved = torch.load(path)", "optimizer.load_state_dict(saved['optimizer'])", *reading.split("; ")]
    Path("train.py").write_text("if path:\n    " + "\n    ".join(lines))
    report = Report("inspect", out / "ckpt_4.pt", *TRAIN)
    assert (report.exit_code, "entry-missing" in report.codes) == (exit_code, bool(exit_code))


@pytest.mark.parametrize(
    ("rate", "source", "warns"), [("0.01", "", False), ("0.5", "", True), ("0.5", "rate = args.lr / 50", False)]
)
def test_a_typed_rate_is_compared_with_the_one_that_the_schedule_began_with(out, rate, source, warns):
    Path("train.py").write_text(source)
    assert ("settings-overridden" in Report("inspect", out / "ckpt_4.pt", *TRAIN, "--lr", rate).codes) == warns


def test_latest_prefers_a_save_to_its_copy_as_the_best_model(out):
    shutil.copy(out / "ckpt_4.pt", out / "model_best.pt")
    assert cli("latest", out).output.strip() == str(out / "ckpt_4.pt")


def test_latest_does_not_choose_between_two_attempts_with_other_rates(out):
    with editing(out / "ckpt_2.pt") as saved:
        saved["optimizer"]["param_groups"][0]["initial_lr"] = 0.5
    assert cli("latest", out).exit_code == 2


def test_a_bare_name_is_not_looked_for_in_the_run_if_the_script_loads_it_as_typed(out, command, forks):
    words = [*command[:-1], "ckpt_4.pt", "--out", "out"]
    assert "not find ckpt_4.pt" in Report("inspect", out / "ckpt_4.pt", *words).finding("resumes-elsewhere")["message"]
    Path("train.py").write_text(Path("train.py").read_text().replace('"--out"', '"--out", "--output_dir"'))
    assert "has not loaded ckpt_4.pt" in forks("run", *words[:-2], "--output_dir", "out").stderr


def test_a_folder_is_no_argument_for_a_script_that_loads_it_as_a_file(out):
    report = Report("inspect", out / "ckpt_4.pt", *TRAIN, "--resume", "out")
    assert report.finding("resumes-elsewhere")["needs"] == "pass --resume out/ckpt_4.pt"
    Path("train.py").write_text(Path("train.py").read_text() + "\nos.path.isdir(args.resume)")
    assert Report("inspect", out / "ckpt_4.pt", *TRAIN, "--resume", "out").exit_code == 0


def test_latest_takes_the_backup_of_a_save_that_was_cut(out):
    (out / "ckpt_4.pt").rename(out / "last.pt.bak")
    (out / "last.pt").write_bytes(b"PK\x03\x04")
    assert (cli("latest", out).stdout, Report("inspect", out / "last.pt.bak").exit_code) == ("out/last.pt.bak\n", 0)


@pytest.mark.parametrize("names", [("final", "step_8"), ("step_12", "step_8")])
def test_latest_orders_files_whose_counter_has_an_unusual_name_or_is_only_in_their_names(out, names):
    model = torch.nn.Linear(2, 2)
    state = {"model": model.state_dict(), "optimizer": torch.optim.SGD(model.parameters(), 0.1).state_dict()}
    Path("copy").mkdir()
    for name, step in zip(names, (12, 8), strict=True):
        torch.save(state | ({"total_steps": step} if "final" in names else {}), f"copy/{name}.pt")
    assert cli("latest", "copy").stdout == f"copy/{names[0]}.pt\n"


@pytest.mark.parametrize(
    ("key", "is_trained", "exit_code"), [("prompt", True, 1), ("loss", True, 0), ("grid", False, 0)]
)
def test_nan_beside_the_state_dicts_counts_in_a_trained_tensor(out, key, is_trained, exit_code):
    with editing(out / "ckpt_4.pt") as saved:
        saved[key] = torch.full((3, 7), torch.nan, requires_grad=is_trained)
    report = Report("inspect", out / "ckpt_4.pt")
    assert (report.exit_code, any("NaN" in each["message"] for each in report["findings"])) == (
        exit_code,
        key != "loss",
    )
