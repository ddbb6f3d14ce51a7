"""The arguments that the script's TensorBoard tracker left, from the start that wrote the checkpoint."""

import os
import shutil
import time

import pytest

from tests import tiny_models
from tests.runs import LoraRun, PlainRun
from tests.stack import tensorboard_tracker
from tests.support import BASES, Report, cli, contents, load
from tests.tiny_models import ATTENTION
from tests.tiny_transformers import BUILDERS

ARGUMENTS = {
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-6,
    "adam_weight_decay": 0.03,
    "learning_rate": 1e-3,
    "rank": 4,
    "checkpointing_steps": 2,
    "resume_from_checkpoint": None,
    "hub_token": "hf_secretsecretsecret",
}


def log_start(out, name="mine", steps=(), **arguments):
    tracker = tensorboard_tracker(name, out / "logs")
    tracker.store_init_configuration(ARGUMENTS | arguments)
    for step in steps:
        tracker.log({"loss": 1.0}, step)
    tracker.finish()


@pytest.fixture(autouse=True)
def _process_state():
    """accelerate's trackers need one."""
    from accelerate import PartialState

    PartialState(cpu=True)
    yield
    PartialState._reset_state()


def without_optimizer(out):
    folder = LoraRun(tiny_models.wan(), ATTENTION).train(2).save(out / "checkpoint-2")
    (folder / "optimizer.bin").unlink()
    return folder


def rebuilt_settings(folder):
    report = Report("repair", folder)
    assert (report.exit_code, "secret" in str(report)) == (0, False)
    group = load(folder / "optimizer.bin")["param_groups"][0]
    return group["betas"], group["eps"], group["weight_decay"]


@pytest.mark.parametrize("later", [{"resume_from_checkpoint": "latest"}, {}])
@pytest.mark.parametrize("is_copied", [False, True])
def test_a_later_attempt_is_not_taken_for_the_start_that_wrote_it(tmp_path, later, is_copied):
    log_start(tmp_path / "out", steps=[1, 2])
    folder = without_optimizer(tmp_path / "out")
    time.sleep(0.01)
    log_start(tmp_path / "out", adam_weight_decay=0.5, **later)
    if is_copied:  # An hour later, by a tool that doesn't keep the times.
        folder = shutil.copytree(tmp_path / "out", tmp_path / "copy") / folder.name
        for file in folder.parent.rglob("*"):
            os.utime(file, (time.time() + 3600,) * 2)
    assert rebuilt_settings(folder) == ((0.8, 0.95), 1e-6, 0.03)


def test_of_two_starts_from_scratch_the_one_that_saved_last_counts_even_if_its_log_was_cut(tmp_path):
    log_start(tmp_path, steps=[1, 2], adam_weight_decay=0.5)
    log_start(tmp_path)
    assert rebuilt_settings(without_optimizer(tmp_path))[2] == 0.03


def test_the_logs_rebuild_no_optimizer_whose_scheduler_began_at_another_rate(tmp_path):
    log_start(tmp_path, learning_rate=1e-4)
    report = Report("repair", without_optimizer(tmp_path))
    assert (report["verdict"], report["written"]) == ("needs-decision", [])


def test_a_logged_factor_of_alpha_is_held_against_the_command(tmp_path):
    log_start(tmp_path, ratio=2)
    folder = LoraRun(tiny_models.wan(), ATTENTION, lora_alpha=8).train(2).save(tmp_path / "checkpoint-2")
    source = "p.add_argument('--rank', type=int, default=4)\np.add_argument('--ratio', type=int)\n"
    (tmp_path / "mine.py").write_text(f"{source}LoraConfig(r=args.rank, lora_alpha=args.rank * args.ratio)")
    command = ["--", "python", tmp_path / "mine.py", "--ratio"]
    assert [Report("inspect", folder, *command, ratio).exit_code for ratio in (1, 2)] == [1, 0]


def test_the_logged_alpha_is_held_against_the_command(tmp_path):
    log_start(tmp_path, lora_alpha=16)
    folder = LoraRun(tiny_models.wan(), ATTENTION, lora_alpha=16).train(2).save(tmp_path / "checkpoint-2")
    command = ["--", "python", "mine.py", "--lora_alpha"]
    assert [Report("inspect", folder, *command, alpha).exit_code for alpha in (4, 16)] == [1, 0]


def test_the_logs_name_the_script_and_the_base(tmp_path, copy_of):
    log_start(tmp_path, "dreambooth-lora-sd-xl", train_text_encoder=True, pretrained_model_name_or_path="some/sdxl")
    folder = dated_now(copy_of("sdxllora-0.21.4-te"), tmp_path)
    assert Report("repair", folder).finding("optimizer-groups")["fixed"]
    assert cli("inspect", folder).stdout.rstrip().endswith("--base some/sdxl")


@pytest.mark.parametrize(("base", "is_reordered"), [("org/FLUX.1-dev", True), ("org/HunyuanVideo", False)])
@pytest.mark.usefixtures("for_newer_libraries")
def test_a_copy_of_fluxs_script_for_another_model_is_not_taken_for_it(tmp_path, copy_of, base, is_reordered):
    log_start(tmp_path, "dreambooth-flux-dev-lora", pretrained_model_name_or_path=base)
    folder = dated_now(copy_of("tf4-flux-lora"), tmp_path)
    assert ("optimizer.bin" in Report("repair", folder)["written"]) == is_reordered


def test_a_local_base_in_the_logs_supplies_a_missing_config(tmp_path, copy_of):
    log_start(tmp_path, "text2image-fine-tune", use_ema=True, pretrained_model_name_or_path=str(BASES / "tiny-sd"))
    assert "unet/config.json" in Report("repair", dated_now(copy_of("t2i-0.12.1-ema"), tmp_path))["written"]


@pytest.mark.parametrize("text", ["{", "- a list", "!!python/object/apply:os.getcwd []", "rank: [1"])
def test_logs_that_cannot_be_read_are_passed_over(healthy, text):
    file = healthy.parent / "logs/mine/1700000000.5/hparams.yml"
    file.parent.mkdir(parents=True)
    file.write_text(text)
    before = contents(healthy)
    assert (Report("repair", healthy)["verdict"], contents(healthy)) == ("resumes", before)


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--lora_layers to_k,to_q --lr_scheduler cosine", 0),
        ("--lora_layers to_q,to_k --lr_scheduler linear", 0),
        ("--lr_scheduler cosine", 1),
        ("--lora_layers to_q --lr_scheduler cosine", 1),
        ("--lora_layers to_q,to_k", 1),
    ],
)
def test_other_layers_or_a_forgotten_schedule_fail_the_command(tmp_path, flags, code):
    log_start(tmp_path, lora_layers="to_q,to_k", lr_scheduler="cosine")
    folder = LoraRun(tiny_models.wan(), ["to_q", "to_k"]).train(2).save(tmp_path / "checkpoint-2")
    script = tmp_path / "mine.py"
    script.write_text("p.add_argument('--lora_layers'); p.add_argument('--lr_scheduler', default='constant')\n")
    script.write_text(script.read_text() + "f(args.lora_layers, args.lr_scheduler)")
    assert Report("inspect", folder, "--", "python", script, *flags.split()).exit_code == code


@pytest.mark.parametrize("source", ["optimizer = AdamW(p, betas=(0.5, 0.9))", "optimizer = torch.optim.RAdam(p)"])
def test_logged_settings_do_not_count_where_the_script_has_its_own(tmp_path, source):
    log_start(tmp_path)
    (tmp_path / "mine.py").write_text(source)
    report = Report("repair", without_optimizer(tmp_path), "--", "python", tmp_path / "mine.py")
    assert (report["verdict"], report["written"]) == ("needs-decision", [])


def dated_now(folder, out):
    folder = folder.rename(out / folder.name)
    for file in folder.rglob("*"):
        os.utime(file)
    return folder


@pytest.mark.parametrize(
    ("flags", "needs"),
    [("--lora_blocks 0", None), ("", "pass --lora_blocks 0"), ("--lora_blocks 1", "pass --lora_blocks 0")],
)
def test_the_blocks_of_a_lora_are_known_without_its_base(tmp_path, flags, needs):
    log_start(tmp_path, lora_layers="attn.to_q", lora_blocks="0")
    run = LoraRun(BUILDERS["SD3Transformer2DModel"](), ["transformer_blocks.0.attn.to_q"])
    folder, script = run.train(2).save(tmp_path / "checkpoint-2"), tmp_path / "train_dreambooth_lora_sd3.py"
    declared = "p.add_argument('--lora_layers'); p.add_argument('--lora_blocks'); p.add_argument('--rank')"
    config = "LoraConfig(target_modules=args.lora_layers.split(',') if args.lora_layers else ['to_q'])"
    script.write_text(f"{declared}\n{config}")
    report = Report("inspect", folder, "--", "python", script, "--lora_layers", "attn.to_q", *flags.split())
    assert [finding["needs"] for finding in report["findings"] if finding["needs"]] == ([needs] if needs else [])


@pytest.mark.parametrize(("flags", "code"), [([], 1), (["--num_vectors", "2"], 0)])
def test_another_number_of_token_vectors_fails_the_command(tmp_path, flags, code):
    log_start(tmp_path, num_vectors=2)
    folder = PlainRun({"encoder": tiny_models.small()}).train().save(tmp_path / "checkpoint-2")
    (tmp_path / "mine.py").write_text("p.add_argument('--num_vectors', type=int, default=1)\nf(args.num_vectors)")
    assert Report("inspect", folder, "--", "python", tmp_path / "mine.py", *flags).exit_code == code


@pytest.mark.parametrize(("schedule", "rate"), [("constant", 1e-3), ("cosine", 0)])
def test_a_new_optimizer_does_not_take_its_first_step_at_the_peak_of_a_schedule(tmp_path, schedule, rate):
    log_start(tmp_path, lr_scheduler=schedule, lr_warmup_steps=500)
    folder = without_optimizer(tmp_path)
    (folder / "scheduler.bin").unlink()
    assert Report("repair", folder).exit_code == 0
    assert load(folder / "optimizer.bin")["param_groups"][0]["lr"] == rate


def test_a_save_that_lost_its_optimizer_and_its_scheduler_is_repaired_under_a_logged_schedule(tmp_path):
    log_start(tmp_path, lr_scheduler="cosine", lr_warmup_steps=0)
    run = LoraRun(tiny_models.flux(), tiny_models.FLUX_LAYERS)
    run.train(2).save(tmp_path / "checkpoint-2")
    folder = run.train(2).save(tmp_path / "checkpoint-4")
    for name in ("optimizer.bin", "scheduler.bin"):
        (folder / name).unlink()
    assert Report("repair", folder).exit_code == 0
    assert LoraRun(tiny_models.flux(), tiny_models.FLUX_LAYERS).resume(folder).schedulers[0].last_epoch == 4


def test_a_script_whose_logs_show_a_flag_for_alpha_is_not_held_to_the_stock_scripts_alpha(healthy, tmp_path):
    log_start(tmp_path / "mine", steps=[1, 2], lora_alpha=16)
    folder = shutil.copytree(healthy, tmp_path / "mine" / healthy.name, copy_function=shutil.copy)
    assert Report("inspect", folder)["verdict"] == "resumes"
    stock = ("--", "python", "train_text_to_image_lora.py", "--rank", "4")
    assert "alpha-differs" in Report("inspect", folder, *stock).codes


@pytest.mark.parametrize("was_on", [False, True])
@pytest.mark.parametrize("flags", [[], ["--rslora"]])
def test_a_switch_for_rslora_must_be_as_the_logs_have_it(tmp_path, was_on, flags):
    log_start(tmp_path, rslora=was_on, output_dir="out")
    folder = LoraRun(tiny_models.wan(), ATTENTION).train(2).save(tmp_path / "checkpoint-2")
    source = (
        "p.add_argument('--rslora', action='store_true')\nargs = p.parse_args()\nLoraConfig(use_rslora=args.rslora)"
    )
    (tmp_path / "mine.py").write_text(source)
    report = Report("inspect", folder, "--", "python", tmp_path / "mine.py", *flags)
    assert ("logs-differ" in report.codes) == (was_on != bool(flags))
