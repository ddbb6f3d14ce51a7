"""The flags of a script of the user's own, as its argparse and its `LoraConfig` would take them."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

from ckptfix import targets
from ckptfix.live.launch import watched
from tests import tiny_models
from tests.runs import LoraRun, PlainRun
from tests.support import Report
from tests.tiny_transformers import BUILDERS

SCRIPT = """
parser = argparse.ArgumentParser()
parser.add_argument("-r", "--rank", type=int, default=4)
parser.add_argument("--lora_alpha", type=float, default=None)
parser.add_argument("--optimizer", default="radam")
parser.add_argument("--target_modules", {layers})
parser.add_argument("--resume_from_checkpoint")
args = parser.parse_args()
alpha = {alpha}
model.add_adapter(LoraConfig(r=args.rank, lora_alpha=alpha, target_modules=args.target_modules))
"""
LIST, ALPHA = "nargs='+', default=['to_q', 'to_v']", "args.lora_alpha or args.rank"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lora():
    model = BUILDERS["QwenImageTransformer2DModel"]()
    LoraRun(model, ["to_q", "to_v"], records=True, r=8, lora_alpha=16).train().save(Path("checkpoint-2"))


def inspected(flags, layers=LIST, alpha=ALPHA):
    Path("mine.py").write_text(SCRIPT.format(layers=layers, alpha=alpha))
    return Report("inspect", "checkpoint-2", "--", "python", "mine.py", *flags.split())


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("-r8 --lora_alpha 16", None),
        ("-r 8 --lora 16", None),
        ("--ra=8 --lora_alpha 16 --target to_v to_q", None),
        ("-r 2 --lora_alpha 16", "command-differs"),
        ("-r8 --lora_alpha 16 --target to_q", "command-differs"),
        ("-r8", "alpha-differs"),
    ],
)
def test_short_and_abbreviated_flags_count(lora, flags, code):
    report = inspected(flags)
    assert (report.exit_code, report.codes & {"command-differs", "alpha-differs"}) == (bool(code), {code} - {None})


@pytest.mark.parametrize(("factor", "exit_code"), [(2, 0), (1, 1)])
def test_an_alpha_that_falls_back_on_the_rank_is_worked_out(lora, factor, exit_code):
    alpha = f"{factor} * args.rank if args.lora_alpha is None else args.lora_alpha"
    assert inspected("-r8", alpha=alpha).exit_code == exit_code


@pytest.mark.parametrize(
    ("layers", "exit_code"),
    [
        (r"default=r'.*attn\.to_[qv]'", 0),
        (r"default=r'.*attn\.to_k'", 1),
        ("type=lambda text: text.split(','), default='to_q,to_v'", 0),
        ("type=lambda text: text.split(','), default='to_q,to_k'", 1),
    ],
)
def test_layers_may_be_a_pattern_or_be_split_by_the_parser(lora, layers, exit_code):
    assert inspected("-r8 --lora_alpha 16", layers).exit_code == exit_code


def test_the_report_names_the_settings_that_it_could_not_compare(lora):
    compared, computed = inspected("-r8 --lora_alpha 16"), inspected("-r8", "type=layers_of", "alpha_for(args)")
    assert "Its layers outside the saved blocks, optimizer and other" in " ".join(compared["assumptions"])
    assert "Its alpha, adapted layers, optimizer and other" in " ".join(computed["assumptions"])


def test_a_config_without_rslora_does_not_resume_an_rslora():
    model = BUILDERS["QwenImageTransformer2DModel"]()
    LoraRun(model, ["to_q", "to_v"], records=True, use_rslora=True).train().save(Path("checkpoint-2"))
    assert inspected("").finding("alpha-differs")["needs"] == "turn use_rslora on"


def test_a_command_that_adapts_more_blocks_of_the_base_is_found():
    model = BUILDERS["QwenImageTransformer2DModel"]()
    model.save_pretrained("base/transformer")
    LoraRun(model, ["0.attn.to_q", "0.attn.to_v"]).train().save(Path("checkpoint-2"))
    report = inspected("--pretrained_model_name_or_path base")
    assert "adapts more layers" in report.finding("command-differs")["message"]


def test_a_parser_that_gets_flags_from_elsewhere_is_not_taken_to_abbreviate():
    Path("mine.py").write_text(SCRIPT.format(layers=LIST, alpha=ALPHA) + "add_more(parser)")
    options = targets.TargetOptions(command=["python", "mine.py", "--target", "speech"])
    assert targets.resolve(options).command.flags == {"target": "speech"}


@pytest.mark.parametrize(
    ("flags", "exit_code"),
    [
        ("--target_modules to_v to_q --optimizer RAdam", 0),
        ("--target_modules to_q to_k", 1),
        ("--target_modules to_q to_v proj_in", 1),
        ("--optimizer adamw", 1),
        ("--optimizer my_own", 0),
    ],
)
def test_the_layers_and_the_optimizer_are_compared_with_a_whole_model(flags, exit_code):
    unet = get_peft_model(tiny_models.unet(), LoraConfig(r=4, target_modules=["to_q", "to_v"]))
    PlainRun({"unet": unet}, optimizer=torch.optim.RAdam).train().save(Path("checkpoint-2"))
    assert inspected(flags).exit_code == exit_code


def test_verify_replaces_only_the_value_of_the_resume_flag(tmp_path):
    Path("mine.py").touch()
    typed = ["python", "mine.py", "--resume_from_checkpoint", "latest", "-r", "8", "--push_to_hub", "-v", "data"]
    words, _ = watched.prepared(targets.command.parse(typed), tmp_path, "checkpoint-2", None)
    assert words[2:] == ["-r", "8", "-v", "data", f"--resume_from_checkpoint={tmp_path / 'out/checkpoint-2'}"]


@pytest.mark.parametrize(("setting", "differs"), [("True", True), ("False", False), ("args.rank == 9", False)])
def test_dora_in_the_scripts_own_config_is_compared(lora, setting, differs):
    script = SCRIPT.format(layers=LIST, alpha=ALPHA).replace("LoraConfig(", f"LoraConfig(use_dora={setting}, ")
    Path("mine.py").write_text(script)
    report = Report("inspect", "checkpoint-2", "--", "python", "mine.py", "-r8", "--lora_alpha=16")
    assert ("command-differs" in report.codes) == differs


@pytest.mark.parametrize("was_dora", [False, True])
@pytest.mark.parametrize("is_dora", [False, True])
def test_dora_is_compared_in_a_whole_models_weights_too(was_dora, is_dora):
    model = get_peft_model(tiny_models.unet(), LoraConfig(target_modules=["to_q"], use_dora=was_dora))
    PlainRun({"model": model}).train().save(Path("checkpoint-2"))
    Path("mine.py").write_text(f"LoraConfig(target_modules=['to_q'], use_dora={is_dora})")
    assert Report("inspect", "checkpoint-2", "--", "python", "mine.py").exit_code == (was_dora != is_dora)


def with_switch(keyword, declaration, flags):
    text = SCRIPT.format(layers=LIST, alpha=ALPHA).replace("LoraConfig(", f"LoraConfig({keyword}=args.on, ")
    Path("mine.py").write_text(text.replace("args = ", f"parser.add_argument('--on', {declaration})\nargs = "))
    return Report("inspect", "checkpoint-2", "--", "python", "mine.py", *flags.split())


@pytest.mark.parametrize(("flags", "needs"), [("", []), ("--no-on", ["turn --on on"])])
def test_dora_is_followed_through_a_switch_of_any_name(flags, needs):
    model = BUILDERS["QwenImageTransformer2DModel"]()
    LoraRun(model, ["to_q", "to_v"], records=True, use_dora=True).train().save(Path("checkpoint-2"))
    report = with_switch("use_dora", "action=argparse.BooleanOptionalAction, default=True", flags)
    assert [found["needs"] for found in report["findings"] if found["code"] == "command-differs"] == needs
    assert report.exit_code == len(needs)


@pytest.mark.parametrize(("flags", "exit_code"), [("", 0), ("--on False", 1)])
def test_argparse_makes_any_word_a_true_bool(lora, flags, exit_code):
    assert with_switch("use_rslora", "type=bool, default=False", f"-r8 --lora_alpha 16 {flags}").exit_code == exit_code


def test_alpha_is_listed_as_not_compared_if_rslora_may_be_on(lora):
    report = with_switch("use_rslora", "type=my_bool", "-r8 --lora_alpha 16 --on yes")
    assert "Its alpha, " in " ".join(report["assumptions"])


def test_an_alpha_is_the_same_if_its_printed_digits_are():
    model = BUILDERS["QwenImageTransformer2DModel"]()
    LoraRun(model, ["to_q", "to_v"], records=True, r=8, lora_alpha=16 * 8**0.5).train().save(Path("checkpoint-2"))
    assert inspected("-r8").finding("alpha-differs")["needs"] == "pass --lora_alpha 45.2548"
    assert inspected("-r8 --lora_alpha 45.2548").exit_code == 0


def test_a_fraction_is_not_advised_or_accepted_for_a_flag_that_takes_integers():
    model = BUILDERS["QwenImageTransformer2DModel"]()
    LoraRun(model, ["to_q", "to_v"], records=True, lora_alpha=0.5).train().save(Path("checkpoint-2"))
    Path("mine.py").write_text(SCRIPT.format(layers=LIST, alpha=ALPHA).replace("float, default=None", "int, default=4"))
    command = "checkpoint-2", "--", "python", "mine.py"
    assert "--allow alpha-differs" in Report("inspect", *command).finding("alpha-differs")["needs"]
    assert Report("inspect", *command, "--lora_alpha", "0.5").exit_code == 1
    assert Report("repair", "--allow", "alpha-differs", *command).exit_code == 0


def test_layers_that_the_script_adds_to_its_config_later_are_not_missed(lora):
    script = "cfg = LoraConfig(r=8, lora_alpha=16, target_modules=['to_q'])\ncfg.target_modules |= {'to_v'}"
    Path("mine.py").write_text(script)
    report = Report("inspect", "checkpoint-2", "--", "python", "mine.py")
    assert (report.exit_code, "adapted layers" in " ".join(report["assumptions"])) == (0, True)


def with_logs(text, **config):
    Path("logs/mine/1700000000.0").mkdir(parents=True)
    Path("logs/mine/1700000000.0/hparams.yml").write_text(text)
    LoraRun(BUILDERS["QwenImageTransformer2DModel"](), ["to_q", "to_v"], **config).train().save(Path("checkpoint-2"))


def test_the_logged_alpha_is_advised_with_the_rank():
    with_logs("rank: 8\nlora_alpha: 16", r=8, lora_alpha=16)
    assert inspected("-r4 --lora_alpha 8").finding("command-differs")["needs"] == "pass --rank 8 --lora_alpha 16"


@pytest.mark.parametrize(("flags", "exit_code"), [("--on", 0), ("", 1)])
def test_an_rslora_switch_that_only_the_logs_show_is_missed(flags, exit_code):
    with_logs("rank: 4\n'on': true", use_rslora=True)
    assert with_switch("use_rslora", "action='store_true'", flags).exit_code == exit_code


@pytest.mark.parametrize(("flags", "told"), [("", []), ("--on v_prediction", ["--on is new"])])
def test_a_flag_that_the_logs_lack_gets_a_note(flags, told):
    with_logs("rank: 4\noptimizer: radam")
    report = with_switch("lora_dropout", "default=None", flags)
    notes = [found["message"] for found in report["findings"] if "run's arguments" in found["message"]]
    assert (report.exit_code, notes) == (
        0,
        [f"by the run's arguments, {text}; check that you mean that" for text in told],
    )
