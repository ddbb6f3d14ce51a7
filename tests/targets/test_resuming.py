"""Whether the command would load this checkpoint, and with the engine that saved it."""

import shutil
import sys
from pathlib import Path

import pytest

from ckptfix import targets
from ckptfix.live.guard import latest
from ckptfix.live.launch import watched
from ckptfix.targets import command
from ckptfix.targets.scripts import resuming
from tests.support import Report, Sample, cli
from tests.trainers.sharded.support import source

STOCK = "python train_dreambooth_lora.py --train_text_encoder"
BY_NAME = """
path = os.path.basename(args.resume_from_checkpoint)
accelerator.load_state(os.path.join(args.output_dir, path))
"""
BY_PATH = """
accelerator.load_state(args.resume_from_checkpoint)
path = os.path.basename(args.resume_from_checkpoint)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Sample("sd-lora-te").copy(Path("out"))


def judged(folder, text, verb="inspect"):
    return Report(*verb.split(), folder, "--", text)


@pytest.mark.parametrize(
    ("flags", "exit_code"),
    [
        ("--output_dir out --resume_from_checkpoint checkpoint-2", 0),
        ("--output_dir ./out/ --resume_from_checkpoint anywhere/checkpoint-2", 0),
        ("--output_dir out --resume_from_checkpoint latest", 0),
        ("--output_dir out", 0),
        ("--resume_from_checkpoint checkpoint-2", 0),
        ("--output_dir on/another/machine --resume_from_checkpoint checkpoint-2", 0),
        ("--output_dir out --resume_from_checkpoint out/checkpoint-2/", 1),
        ("--output_dir out --resume checkpoint-4", 1),
        ("--output_dir . --resume_from_checkpoint out/checkpoint-2", 1),
        ("--output_dir . --resume_from_checkpoint latest", 1),
    ],
)
def test_a_stock_script_looks_for_the_name_in_its_output_folder(folder, flags, exit_code):
    report = judged(folder, f"{STOCK} {flags}")
    assert (report.exit_code, "resumes-elsewhere" in report.codes) == (exit_code, bool(exit_code))
    if exit_code:
        offered = report.finding("resumes-elsewhere")["needs"].removeprefix("pass ")
        assert judged(folder, f"{STOCK} {flags} {offered}").codes == set()


@pytest.mark.parametrize("name", ["checkpoint-4", "checkpoint-2-fixed", "checkpoint-2.bak"])
def test_latest_must_take_this_very_checkpoint(folder, name):
    shutil.copytree(folder, folder.with_name(name))
    assert "resumes-elsewhere" in judged(folder, f"{STOCK} --output_dir out --resume_from_checkpoint latest").codes


@pytest.mark.parametrize("verb", ["repair --dry-run", "repair"])
def test_a_copy_counts_only_if_the_command_leads_to_it(folder, verb):
    text = f"{STOCK} --resume_from_checkpoint checkpoint-2 --output_dir"
    assert judged(folder, f"{text} out", f"{verb} --output a/checkpoint-2").exit_code == 1
    Path("b").mkdir()
    assert judged(folder, f"{text} b", f"{verb} --output b/checkpoint-2").exit_code == 0


@pytest.mark.parametrize(
    ("code", "keeps_only_name"),
    [
        (BY_NAME, True),
        (BY_PATH, False),
        ("last = None\nlast = training.resume_from_checkpoint\ntrainer.train(resume_from_checkpoint=last)", False),
        (BY_NAME.replace("checkpoint)", "checkpoint.rstrip('/'))"), None),
        (f"args.output_dir = os.path.join(args.output_dir, name){BY_NAME}", None),
        ("# accelerator.load_state(args.resume_from_checkpoint)", None),
        ("resume_from_checkpoint is no Python", None),
    ],
)
def test_the_source_counts_before_a_stock_name(folder, code, keeps_only_name):
    Path("train_dreambooth_lora.py").write_text(code)
    way = resuming.of(command.parse([STOCK]))
    assert (way and way.keeps_only_name) == keeps_only_name
    for path, is_wrong in (("out/checkpoint-2/", keeps_only_name is True), ("checkpoint-2", keeps_only_name is False)):
        assert judged(folder, f"{STOCK} --output_dir out --resume_from_checkpoint {path}").exit_code == is_wrong


def test_a_script_of_ones_own_need_not_take_its_step_from_the_name(folder):
    folder = folder.rename("out/best")
    assert "folder-name" not in judged(folder, "python mine.py --train_text_encoder").codes
    assert "folder-name" in judged(folder, STOCK).codes


@pytest.mark.parametrize(
    ("launcher", "exit_code"),
    [
        ("accelerate launch --use_fsdp", 1),
        ("accelerate launch --config_file launch.yaml", 1),
        ("export ACCELERATE_USE_DEEPSPEED=true; python", 1),
        ("ACCELERATE_USE_FSDP=true torchrun", 1),
        ("ACCELERATE_USE_FSDP=true python", 0),
        ("accelerate launch --cpu --config_file launch.yaml", 0),
    ],
)
def test_a_plain_folder_does_not_resume_under_an_engine(folder, launcher, exit_code):
    Path("launch.yaml").write_text("distributed_type: DEEPSPEED\nnum_processes: 1\n")
    report = judged(folder, STOCK.replace("python", launcher))
    assert (report.exit_code, "shards-missing" in report.codes) == (exit_code, bool(exit_code))


@pytest.mark.parametrize(
    ("text", "is_other"),
    [
        ("accelerate launch --use_fsdp mine.py", True),
        ("accelerate launch --multi_gpu train_text_to_image.py", True),
        ("accelerate launch --multi_gpu mine.py", False),
        ("accelerate launch --use_deepspeed train_text_to_image.py", False),
    ],
)
def test_shards_resume_only_under_their_own_engine(text, is_other):
    assert ("shards-missing" in judged(source("zero2-bf16"), text).codes) == is_other


LISTED = "names = sorted((x for x in os.listdir(args.output_dir) if x.startswith('checkpoint')){})"
OWN_WAY = """
args = build_parser().parse_args()
path = args.resume_from_checkpoint
if path == 'latest':
    {}
    path = os.path.join(args.output_dir, names[-1])
accelerator.load_state(path)
step = int(path.split('-')[-1])
"""


def by_own_script(path, text, resume):
    Path("mine.py").write_text(text)
    return ["inspect", path, "--", f"python mine.py --output_dir out --resume_from_checkpoint {resume}"]


@pytest.mark.parametrize(
    ("listing", "is_reported"),
    [
        (LISTED.format(""), True),
        ("names = sorted(os.listdir(args.output_dir))", True),
        (LISTED.format(", key=number"), False),
        (LISTED.format("").replace("(x for", "((number(x), x) for"), False),
        (LISTED.format("") + "; names.sort(key=number)", False),
    ],
)
def test_a_script_that_sorts_the_names_as_text_misses_the_newest(folder, listing, is_reported):
    newest = shutil.copytree(folder, folder.with_name("checkpoint-10"))
    report = Report(*by_own_script(newest, OWN_WAY.format(listing), "latest"))
    assert ("resumes-elsewhere" in report.codes) == is_reported


@pytest.mark.parametrize(("tidying", "is_reported"), [("", True), ("path = path.rstrip('/')", False)])
def test_a_trailing_slash_fails_a_script_that_reads_its_step_there(folder, tidying, is_reported):
    text = OWN_WAY.format("pass").replace("accelerator.", f"{tidying}\naccelerator.")
    assert ("resumes-elsewhere" in Report(*by_own_script(folder, text, f"{folder}/")).codes) == is_reported


def test_latest_is_only_a_name_to_a_script_that_hands_its_flag_to_accelerate(folder):
    text = (
        "from accelerate import Accelerator\nparser.add_argument('--resume_from_checkpoint')\n"
        "if args.resume_from_checkpoint:\n    Accelerator().load_state(args.resume_from_checkpoint)"
    )
    assert "doesn't exist" in Report(*by_own_script(folder, text, "latest")).finding("resumes-elsewhere")["message"]


def test_the_report_on_a_run_says_what_is_assumed_and_not_checked(folder):
    shown = cli(*by_own_script("out", OWN_WAY.format("names = saves()"), "latest")).stdout
    assert ("`latest` would" in shown, "is not checked" in shown, "Assumed:" in shown) == (False, True, True)


BY_LAST_PART = """
name = os.path.basename(args.resume_from_checkpoint)
accelerator.load_state(args.resume_from_checkpoint)
"""


@pytest.mark.parametrize(
    ("text", "fails"),
    [
        (BY_LAST_PART + "step = int(name.replace('step_', ''))", True),
        (BY_LAST_PART + "stem = os.path.splitext(name)[0]\nif 'epoch' in stem: pass\nelse: step = int(stem[5:])", True),
        (BY_LAST_PART + "if name.startswith('step_'): step = int(name[5:])", False),
        (BY_LAST_PART + "step = int(open(args.resume_from_checkpoint + 'step.txt').read())", False),
    ],
)
def test_a_trailing_slash_is_dropped_only_for_a_script_that_would_fail_on_it(folder, monkeypatch, text, fails):
    words = by_own_script(folder, text, f"{folder}/")
    assert ("resumes-elsewhere" in Report(*words).codes) == fails
    command = targets.resolve(targets.TargetOptions(command=tuple(words[3].split()))).command
    assert watched.prepared(command, Path("work"), folder.name, None)[0][-1].endswith("/") != fails
    monkeypatch.setattr(sys, "argv", list(command.words[1:]))
    monkeypatch.setattr(latest, "CHOICE", latest.ResumeChoice())
    latest._change_command_line(lossy=False)
    assert sys.argv[-1].endswith("/") != fails


def test_a_run_whose_only_save_has_no_number_is_judged_by_that_save(folder):
    last = shutil.copytree(folder, Path("rolling/last"))
    report = Report("inspect", "rolling")
    assert (report.exit_code, report["path"]) == (0, str(last))


@pytest.mark.parametrize("typed", ["latest", "out/latest"])
def test_a_save_beside_the_numbered_ones_is_judged_if_the_command_names_it(folder, typed):
    (shutil.copytree(folder, folder.with_name("latest")) / "optimizer.bin").write_bytes(b"PK\x03\x04")
    text = "accelerator.load_state(find(args.resume_from_checkpoint))"
    assert "would take latest" in Report(*by_own_script("out", text, typed)).finding("latest-fails")["message"]
    assert "to judge latest, name it" in Report("inspect", "out").finding("unchecked")["message"]
