"""Arguments that move the Trainer's place in the data, wherever the script takes them from."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ckptfix
from tests.stack import needs_free_batch_size
from tests.support import Report
from tests.trainers.transformers import train
from tests.trainers.transformers.runs import KINDS, ending, resumed, stopped

OUT, FOLDER = Path("out"), Path("out/checkpoint-2")
SCRIPT = """
from transformers import HfArgumentParser, Trainer, TrainingArguments
parser = HfArgumentParser(TrainingArguments)
(args,) = parser.parse_json_file(sys.argv[1]) if len(sys.argv) == 2 else parser.parse_args_into_dataclasses()
{}
Trainer(model, args).train(resume_from_checkpoint=args.resume_from_checkpoint)
"""
BATCH = "--per_device_train_batch_size 2"


def inspected(words, line=""):
    stopped("lora", OUT, 2)
    Path("train.py").write_text(SCRIPT.format(line))
    return Report("inspect", FOLDER, "--", "python", "train.py", *words.split())


@pytest.mark.parametrize(
    ("flags", "line", "exit_code"),
    [
        (BATCH, "", 0),
        (f"{BATCH} --data_seed 42", "", 0),
        (f"{BATCH} --data_seed 7", "", 1),
        (f"{BATCH} --dataloader_drop_last", "", 1),
        (f"{BATCH} --train_sampling_strategy sequential", "", 1),
        ("", "", 1),
        ("--ignore_data_skip", "", 0),
        ("--per_device_train_batch 2", "", 0),
        ("", "args.per_device_train_batch_size = 2", 0),
        ("", "parser.set_defaults(**mine)", 0),
    ],
)
@needs_free_batch_size
def test_a_flag_that_is_left_out_has_the_parsers_default(flags, line, exit_code):
    assert inspected(f"--resume_from_checkpoint {FOLDER} {flags}", line).exit_code == exit_code


@pytest.mark.parametrize(
    ("entries", "code"),
    [({}, None), ({"seed": 3}, "arguments-differ"), ({"resume_from_checkpoint": "other"}, "resumes-elsewhere")],
)
def test_a_json_file_of_arguments_is_read(entries, code):
    usual = {"per_device_train_batch_size": 2, "resume_from_checkpoint": str(FOLDER)}
    Path("run.json").write_text(json.dumps(usual | entries))
    needed = [finding["code"] for finding in inspected("run.json")["findings"] if finding["needs"]]
    assert needed == ([code] if code else [])


@pytest.mark.parametrize("change", [{"per_device_train_batch_size": 1}, {"data_seed": 7}])
@needs_free_batch_size
def test_the_hook_stops_a_trainer_that_would_lose_its_place(change):
    stopped("lora", OUT, 2)
    assert resumed("lora", FOLDER, **change) != ending("lora")
    with pytest.raises(ckptfix.ResumeError, match="another place in the data"):
        resumed("lora", FOLDER, callbacks=[ckptfix.TrainerCallback()], **change)


@pytest.mark.parametrize(
    ("default", "given", "exit_code"), [(42, "args.seed", 0), (7, "args.seed", 1), (7, "args.seed + 35", 0)]
)
def test_a_default_of_the_scripts_own_parser_counts_where_it_is_passed_on(default, given, exit_code):
    stopped("lora", OUT, 2)
    Path("train.py").write_text(
        f"parser.add_argument('--seed', type=int, default={default})\n"
        f"Trainer(model, TrainingArguments(seed={given})).train(resume_from_checkpoint=True)"
    )
    assert Report("inspect", FOLDER, "--", "python", "train.py").exit_code == exit_code


@needs_free_batch_size
def test_verify_compares_the_arguments_that_the_script_really_gives_the_trainer():
    stopped("lora", OUT, 2)
    Path("mine.py").write_text(Path(train.__file__).read_text().replace('batch_size": 2', 'batch_size": 1'))
    report = Report("verify", FOLDER, "--", sys.executable, "mine.py", "--resume")
    assert (report["verdict"], "arguments-differ" in report.codes) == ("failed", True)


RENAMING = """
from peft import LoraConfig
from transformers import Trainer, TrainingArguments
parser.add_argument("-b", "--batch-size", type=int, default=2)
parser.add_argument("--scale", type=int, default={alpha})
parser.add_argument("--layers", nargs="+", default={layers})
parser.add_argument("--resume_from_checkpoint")
a = parser.parse_args()
{line}
config = LoraConfig(lora_alpha=a.scale, target_modules=a.layers)
arguments = TrainingArguments("out", per_device_train_batch_size=a.batch_size)
Trainer(model, arguments).train(resume_from_checkpoint=a.resume_from_checkpoint)
"""


def with_renaming_script(path, words, line=""):
    stopped("lora", OUT, 2)
    config = json.loads((FOLDER / "adapter_config.json").read_text())
    Path("train.py").write_text(RENAMING.format(alpha=config["lora_alpha"], layers=config["target_modules"], line=line))
    return Report("inspect", path, "--", "python", "train.py", *words.split())


@pytest.mark.parametrize(
    ("flags", "line", "advice"),
    [
        ("", "", None),
        ("--batch-size 4", "", "pass --batch-size 2"),
        ("-b 4", "", "pass --batch-size 2"),
        ("--batch-size 4", "a.batch_size //= 2", None),
        ("--scale 99", "", "resume with --scale"),
        ("--layers nowhere", "", "resume with --layers"),
    ],
)
@needs_free_batch_size
def test_a_flag_counts_under_the_scripts_own_name_for_it(flags, line, advice):
    report = with_renaming_script(FOLDER, f"--resume_from_checkpoint {FOLDER} {flags}", line)
    assert report.exit_code == bool(advice)
    assert advice is None or report.finding("arguments-differ")["needs"].startswith(advice)


@pytest.mark.parametrize("path", [FOLDER, OUT])
@pytest.mark.parametrize("word", ["latest", "True"])
def test_the_trainer_takes_a_word_for_a_path_unless_the_script_knows_it(path, word):
    assert with_renaming_script(path, f"--resume_from_checkpoint {word}").exit_code == 1


def test_a_script_may_know_latest():
    line = "found = find() if a.resume_from_checkpoint == 'latest' else None"
    assert with_renaming_script(FOLDER, "--resume_from_checkpoint latest", line).exit_code == 0


WITH_FIELDS = """
@dataclass
class Mine:
    lora_alpha: int = field(default={alpha})
    use_rslora: bool = False
    layers: list[str] = None
mine, args = HfArgumentParser((Mine, Other)).parse_args_into_dataclasses()
config = LoraConfig(lora_alpha=mine.lora_alpha, use_rslora=mine.use_rslora, target_modules=mine.layers)
"""


@pytest.mark.parametrize(
    ("factor", "flags", "exit_code"),
    [
        (1, "", 0),
        (2, "", 1),
        (1, "--layers q_proj v_proj", 0),
        (1, "--layers q_proj k_proj", 1),
        (1, "--layers q_proj v_proj c_attn", 0),
        (1, "--layers q_proj v_proj o_proj", 1),
    ],
)
def test_the_fields_of_a_dataclass_are_flags_with_defaults(factor, flags, exit_code):
    stopped("lora", OUT, 2)
    alpha = json.loads((FOLDER / "adapter_config.json").read_text())["lora_alpha"]
    Path("train.py").write_text(WITH_FIELDS.format(alpha=factor * alpha))
    assert Report("inspect", FOLDER, "--", "python", "train.py", *flags.split()).exit_code == exit_code


@pytest.mark.parametrize(("name", "is_told", "exit_code"), [("base", 0, 0), ("copy", 1, 0), ("tuned", 1, 1)])
def test_another_base_is_told_by_the_adapters_config(name, is_told, exit_code):
    stopped("lora", OUT, 2)
    file = FOLDER / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "base"}))
    for folder, value in (("base", 0.0), ("copy", 0.0), ("tuned", 1.0)):
        Path(folder).mkdir(exist_ok=True)
        save_file({"weight": torch.full((4,), value)}, f"{folder}/model.safetensors")
    report = Report("inspect", FOLDER, "--", "python", "absent.py", "--model_name_or_path", name)
    assert ("base-changed" in report.codes, report.exit_code) == (is_told, exit_code)
    with_teacher = ["--model_name_or_path", name, "--student", "base"]
    assert "base-changed" not in Report("inspect", FOLDER, "--", "python", "absent.py", *with_teacher).codes


@pytest.mark.parametrize(("size", "exit_code"), [(2, 0), (4, 1)])
@needs_free_batch_size
def test_lost_arguments_are_taken_from_the_save_before(size, exit_code):
    stopped("lora", OUT, 2, 4)
    (OUT / "checkpoint-4/training_args.bin").unlink()
    command = ["--", "python", "absent.py", "--per_device_train_batch_size", size]
    assert Report("inspect", OUT / "checkpoint-4", *command).exit_code == exit_code
    (FOLDER / "training_args.bin").unlink()
    assert any("not compared" in finding["message"] for finding in Report("inspect", FOLDER, *command)["findings"])


@pytest.mark.parametrize(("flags", "exit_code"), [("--optim adafactor", 0), ("", 1)])
def test_without_its_flag_the_optimizer_is_adamw(flags, exit_code):
    train.finish(OUT, train.model(KINDS["lora"]), None, optim="adafactor")
    Path("train.py").write_text(SCRIPT.format(""))
    assert Report("inspect", FOLDER, "--", "python", "train.py", *f"{BATCH} {flags}".split()).exit_code == exit_code


@pytest.mark.parametrize(
    ("lines", "exit_code"),
    [
        ("given = dict(per_device_train_batch_size=args.bs)", 1),
        ("given = {'per_device_train_batch_size': args.bs}; given['seed'] = 42", 1),
        ("given = dict(per_device_train_batch_size=args.bs); given['per_device_train_batch_size'] = 2", 0),
        ("given = dict(per_device_train_batch_size=args.bs); given.update(overrides)", 0),
    ],
)
@needs_free_batch_size
def test_a_flag_is_followed_through_a_dict_of_arguments(lines, exit_code):
    stopped("lora", OUT, 2)
    Path("train.py").write_text(f"parser.add_argument('--bs', type=int)\n{lines}\nTrainingArguments(**given)")
    assert Report("inspect", FOLDER, "--", "python", "train.py", "--bs", "4").exit_code == exit_code


@pytest.mark.parametrize(("given", "exit_code"), [("", 0), (", seed=args.seed", 1)])
def test_a_flag_of_the_scripts_own_counts_only_if_it_reaches_the_trainer(given, exit_code):
    stopped("lora", OUT, 2)
    source = "parser.add_argument('--seed', type=int)\nargs = parser.parse_args()\nset_seed(args.seed)\n"
    Path("train.py").write_text(f"{source}Trainer(model, TrainingArguments('out'{given}))")
    assert Report("inspect", FOLDER, "--", "python", "train.py", "--seed", 7).exit_code == exit_code


def test_the_items_of_a_list_flag_are_advised_as_separate_words():
    stopped("lora", OUT, 2)
    source = "parser.add_argument('--targets', nargs='+')\nargs = parser.parse_args()\n"
    Path("train.py").write_text(f"{source}LoraConfig(target_modules=args.targets)")
    report = Report("inspect", FOLDER, "--", "python", "train.py", "--targets", "q_proj", "k_proj")
    assert report.finding("arguments-differ")["needs"] == "resume with --targets q_proj v_proj"
