"""A script of one's own is taken to load what it saved, and nothing is changed on a guess about it."""

from functools import partial

import pytest
import safetensors.torch
import torch
from peft import get_peft_model_state_dict

from tests import tiny_models
from tests.runs import LoraRun, PlainRun
from tests.stack import needs
from tests.support import WEIGHTS, Report, contents, editing, rename_keys
from tests.tiny_models import ATTENTION, FLUX_LAYERS

MINE = ["--", "python", "mine.py"]
MAIN_BLOCKS = r"(single_)?transformer_blocks.*\.(to_[qkv]|to_out\.0|add_[qkv]_proj|to_add_out)"


def assert_resumes_untouched(folder):
    before = contents(folder)
    for target in ([], MINE):
        report = Report("repair", folder, "--lossy", *target)
        assert (report.exit_code, report["verdict"], contents(folder)) == (0, "resumes", before)
        assert {finding["severity"] for finding in report["findings"]} <= {"info"}


def with_optimizer(run, groups, kind=torch.optim.AdamW, **settings):
    trained = {name: parameter for name, parameter in run.main.named_parameters() if parameter.requires_grad}
    run.optimizers = [kind(groups(trained, run.main), lr=1e-3, **settings)]
    run.schedulers = [torch.optim.lr_scheduler.LambdaLR(run.optimizers[0], lambda _: 1)]
    return run


def by_words(*words):
    return lambda trained, _: [{"params": [p for name, p in trained.items() if word in name]} for word in words]


GROUPINGS = {
    "LoRA+": by_words("lora_A", "lora_B"),
    "by layer": by_words("to_out", "to_v", "to_k", "to_q", ".add_", "to_add", "ff"),
    "all parameters": lambda _, model: model.parameters(),
    "reversed": lambda trained, _: list(trained.values())[::-1],
    "named and sorted": lambda trained, _: sorted(trained.items()),
    "only B": by_words("lora_B"),
}


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_a_scripts_own_groups_and_order_are_healthy(tmp_path, grouping):
    run = with_optimizer(LoraRun(tiny_models.flux(), FLUX_LAYERS), GROUPINGS[grouping])
    assert_resumes_untouched(run.train(5).save(tmp_path / "checkpoint-5"))


def test_an_optimizer_in_its_own_groups_from_another_run_is_found(tmp_path):
    runs = (with_optimizer(LoraRun(tiny_models.flux(), FLUX_LAYERS), GROUPINGS["LoRA+"]).train(5) for _ in "ab")
    folder, other = (run.save(tmp_path / name / "checkpoint-5") for run, name in zip(runs, "ab", strict=True))
    (other / "optimizer.bin").replace(folder / "optimizer.bin")
    assert Report("inspect", folder, *MINE).codes == {"optimizer-mismatch", "unchecked"}


def test_adam_with_l2_decay_is_healthy_and_on_an_older_torch_only_in_doubt(tmp_path):
    run = with_optimizer(LoraRun(tiny_models.wan(), ATTENTION), by_words("lora"), torch.optim.Adam, weight_decay=1e3)
    folder = run.train(30).save(tmp_path / "checkpoint-30")
    assert_resumes_untouched(folder)
    with editing(folder / "optimizer.bin") as saved:
        del saved["param_groups"][0]["decoupled_weight_decay"]
    assert Report("inspect", folder, *MINE)["verdict"] == "resumes"
    assert not any(finding["fix"] for finding in Report("inspect", folder)["findings"])


@needs("diffusers", "0.33", "an order that is not Flux's")
def test_a_lookalike_of_flux_is_a_question_until_something_names_the_model(tmp_path):
    folder = LoraRun(tiny_models.hunyuan(), MAIN_BLOCKS).train(5).save(tmp_path / "checkpoint-5")
    before = contents(folder)
    report = Report("repair", folder, "--lossy")
    assert (report.exit_code, report["verdict"], contents(folder)) == (1, "needs-decision", before)
    assert "--layout dreambooth-lora-flux" in report.finding("moments-misplaced")["needs"]
    (tmp_path / "mine.py").write_text("model = HunyuanVideoTransformer3DModel.from_pretrained(base)")
    report = Report("repair", folder, "--", "python", tmp_path / "mine.py")
    assert (report.exit_code, report["verdict"], contents(folder)) == (0, "resumes", before)


def test_registered_objects_are_the_scripts_own(tmp_path):
    run = LoraRun(tiny_models.flux(), FLUX_LAYERS).train(3)
    run.registered = list(run.schedulers)
    assert_resumes_untouched(run.save(tmp_path / "both/checkpoint-3"))
    run.schedulers = []
    assert_resumes_untouched(run.save(tmp_path / "registered/checkpoint-3"))


def test_no_scheduler_is_added_to_a_run_that_never_had_one(tmp_path):
    run = LoraRun(tiny_models.flux(), FLUX_LAYERS)
    run.optimizers, run.schedulers = [torch.optim.AdamW(run.optimizers[0].param_groups[0]["params"])], []
    assert_resumes_untouched(run.train(3).save(tmp_path / "checkpoint-3"))


def test_a_scheduler_that_advances_once_an_epoch_is_healthy(tmp_path):
    run = LoraRun(tiny_models.flux(), FLUX_LAYERS)
    scheduler, run.schedulers = torch.optim.lr_scheduler.LambdaLR(run.optimizers[0], lambda epoch: 0.5**epoch), []
    run.train(4)
    scheduler.step()
    run.train(2).schedulers = [scheduler]
    for step in (5, 6):
        folder = run.save(tmp_path / f"checkpoint-{step}")
    assert_resumes_untouched(folder)


def test_keys_without_a_prefix_are_a_question_and_the_scripts_own_once_it_is_named(tmp_path):
    run = LoraRun(tiny_models.flux(), FLUX_LAYERS).train(3)
    folder = run.save(tmp_path / "checkpoint-3")
    safetensors.torch.save_file(get_peft_model_state_dict(run.main), folder / WEIGHTS)
    before = contents(folder)
    asked, answered = Report("repair", folder, "--lossy"), Report("repair", folder, "--lossy", *MINE)
    assert (asked["verdict"], answered["verdict"], contents(folder)) == ("needs-decision", "resumes", before)
    assert f"ckptfix repair {folder} -- COMMAND" in asked.finding("keys-not-loaded")["needs"]


def test_a_script_whose_source_loads_as_diffusers_does_gets_its_keys_repaired(tmp_path):
    run = LoraRun(tiny_models.flux(), FLUX_LAYERS).train(3)
    folder = run.save(tmp_path / "checkpoint-3")
    rename_keys(folder, lambda key: key.removeprefix("transformer."))
    (tmp_path / "mine.py").write_text("m.add_adapter(c); P.save_lora_weights(d); P.lora_state_dict(d)")
    assert Report("repair", folder, "--", "python", tmp_path / "mine.py")["written"] == [WEIGHTS]
    assert LoraRun(tiny_models.flux(), FLUX_LAYERS).resume(folder).digests() == run.digests()


def test_a_weights_file_with_a_name_of_its_own_keeps_it(tmp_path):
    folder = LoraRun(tiny_models.flux(), FLUX_LAYERS).train(3).save(tmp_path / "checkpoint-3")
    (folder / WEIGHTS).rename(folder / "lora.safetensors")
    assert_resumes_untouched(folder)


def test_an_adapter_on_irregular_layers_is_whole_if_its_optimizer_says_so(tmp_path):
    run = LoraRun(tiny_models.unet(), r".*(to_q|mid_block.*to_k|up_blocks.*to_k)")
    run.save_hook = lambda weights, folder: (weights.clear(), save_for_unet(run, folder))
    assert_resumes_untouched(run.train(3).save(tmp_path / "checkpoint-3"))


def save_for_unet(run, folder):
    tensors = {f"unet.{key}": value for key, value in get_peft_model_state_dict(run.main).items()}
    safetensors.torch.save_file(tensors, folder / WEIGHTS)


def test_a_trained_parameter_outside_the_models_must_be_saved_somewhere(tmp_path):
    model, scale = tiny_models.small(), torch.nn.ParameterList([torch.ones(7, 3)])
    run = PlainRun({"model": model}, trained=[*model.parameters(), *scale])
    run.loss = partial(lambda loss: loss() + scale[0].sum(), run.loss)
    assert Report("inspect", run.train().save(tmp_path / "a/checkpoint-2"), *MINE).codes == {
        "optimizer-mismatch",
        "unchecked",
    }
    run.registered = [scale]
    assert_resumes_untouched(run.save(tmp_path / "b/checkpoint-2"))


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("p.add_argument('--lora_alpha', default=4); f(args.lora_alpha)", 1),
        ("p.add_argument('--lora_alpha', default=4); f(lora_alpha=16)", 0),
        ("p.add_argument('--lora_alpha', default=16); f(args.lora_alpha)", 0),
        ("p.add_argument('--lora_alpha', default=4); args.lora_alpha = 4 * args.rank", 0),
        ("p.add_argument('--lora_alpha', default=4); p.set_defaults(**config); f(args.lora_alpha)", 0),
        ("p.add_argument('--rank', default=8); f(args.rank)", 1),
        ("not Python at all (", 0),
    ],
)
def test_the_defaults_in_the_scripts_source_count_where_they_are_certain(tmp_path, source, code):
    folder = LoraRun(tiny_models.wan(), ATTENTION, records=True, lora_alpha=16).train(3).save(tmp_path / "checkpoint-3")
    (tmp_path / "mine.py").write_text(source)
    assert Report("inspect", folder, "--lora-alpha", 16, "--", "python", tmp_path / "mine.py").exit_code == code


@pytest.mark.parametrize("flag", ["adamax", "adamw", "prodigy"])
def test_a_flag_cannot_be_held_against_an_optimizer_that_is_not_known(tmp_path, flag):
    folder = LoraRun(tiny_models.wan(), ATTENTION, optimizer=torch.optim.Adamax).train().save(tmp_path / "checkpoint-2")
    assert Report("inspect", folder, *MINE, "--optimizer", flag).exit_code == 0


def test_a_flag_for_another_known_optimizer_fails_the_command(tmp_path):
    folder = LoraRun(tiny_models.wan(), ATTENTION).train().save(tmp_path / "checkpoint-2")
    assert Report("inspect", folder, *MINE, "--optimizer", "prodigy").exit_code == 1


def test_a_lone_lora_that_no_stock_script_trains_gets_a_folder_and_no_optimizer(tmp_path):
    run = LoraRun(tiny_models.unet(), ["to_q"]).train()
    save_for_unet(run, tmp_path)
    report = Report("rebuild", tmp_path / WEIGHTS, "--step", 2)
    assert (report.exit_code, report["verdict"]) == (0, "needs-decision")
    assert "ckptfix run" in report.finding("optimizer-missing")["needs"]
    assert {file.name for file in (tmp_path / "checkpoint-2").iterdir()} <= {WEIGHTS, "scaler.pt"}
