import json
import os
import re
import shutil
from dataclasses import replace

import prodigyopt
import pytest
import torch

from ckptfix.commands.inspect import inspect
from ckptfix.core.target import Precision
from ckptfix.live.verify.built.prove import prove
from ckptfix.targets import TargetOptions, resolve
from tests.stack import needs_bare_clip_keys
from tests.support import BASES, WEIGHTS, Report, Sample, cli, contents, editing, load, samples, swap_layers
from tests.trainer import Trainer

SD = BASES / "tiny-sd"
UNET = "unet/diffusion_pytorch_model.safetensors"
SCRIPT = ["--", "python", "train_dreambooth_lora.py"]


def verify(folder, *words, base=SD):
    return Report("verify", folder, "--base", base, "--device", "cpu", *words)


def resume_of(folder):
    return inspect(folder, resolve(TargetOptions(base=str(SD)))).resume


def live_failures(resume):
    """What the load and the step find by themselves, with no help from the rules."""
    return {failure.code for failure in prove(resume, "cpu", Precision.FP16).failures}


@pytest.mark.parametrize("name", samples(expect=["exact", "warm"], state=["healthy", "broken"]))
def test_a_sample_fails_until_it_is_repaired_and_is_never_changed(copy_of, name):
    sample, folder = Sample(name), copy_of(name)
    if sample.facts["state"] == "broken" and not sample.is_native:
        before = contents(folder)
        report = verify(folder, base=sample.base)
        assert (report.exit_code, report["verdict"], contents(folder)) == (1, "failed", before)
        Report("repair", folder, *sample.lossy, *sample.target)
    before = contents(folder)
    report = verify(folder, base=sample.base)
    assert (report.exit_code, report["verdict"], contents(folder)) == (0, "proved", before)
    assert (report["strength"], report["device"], report["step_precision"]) == ("model", "cpu", "fp16")
    assert report["peak_memory"] > 100e6
    assert report["load_precision"] == ("fp16" if name == "sd-lora-fp16" else "no")


def test_the_step_really_runs_in_fp16_with_a_scaled_loss(healthy):
    seen = []

    def watch(module, _, output):
        if isinstance(module, torch.nn.Conv2d) and output.requires_grad:
            output.register_hook(lambda gradient: seen.append((output.dtype, gradient.abs().max().item())))

    with torch.nn.modules.module.register_module_forward_hook(watch):
        assert verify(healthy).exit_code == 0
    assert {dtype for dtype, _ in seen} == {torch.float16}
    assert seen[0][1] > 10  # Unscaled, the gradient of a mean over 1,024 values is about 0.01.


@needs_bare_clip_keys
def test_weights_that_the_loader_skips_are_found_at_their_initial_values(copy_of):
    assert live_failures(resume_of(copy_of("tf4-sd-lora-te"))) == {"weights-left-initial"}


def test_states_on_the_wrong_layers_fail_the_comparison(healthy):
    swap_layers(healthy, 0, 1)
    assert live_failures(resume_of(healthy)) == {"moments-not-restored"}


def test_an_optimizer_that_cannot_be_loaded_fails_the_load(copy_of):
    folder = copy_of("dblora-0.17.0.dev0-may11-te")
    assert live_failures(resume_of(folder)) == {"load-failed"}


@pytest.mark.parametrize(
    ("file", "change", "code"),
    [
        ("scheduler.bin", lambda state: state.update(last_epoch=0), "state-not-restored"),
        ("scaler.pt", lambda state: state.update(scale=2.0), "state-not-restored"),
        (
            "random_states_0.pkl",
            lambda state: state.update(torch_manual_seed=torch.manual_seed(5).get_state()),
            "state-not-restored",
        ),
        (WEIGHTS, lambda weights: next(iter(weights.values())).add_(1), "weights-not-restored"),
        ("optimizer.bin", lambda state: state["param_groups"][0].update(lr=1.0), "moments-not-restored"),
    ],
)
def test_any_difference_between_the_process_and_the_files_fails(copy_of, file, change, code):
    folder = copy_of("sd-lora-fp16")
    resume = resume_of(folder)
    other = shutil.copytree(folder, folder.with_name("checkpoint-3"))
    with editing(other / file) as state:
        change(state)
    assert live_failures(replace(resume, checkpoint=replace(resume.checkpoint, path=other))) == {code}


def test_underflowed_moments_fail_the_step(copy_of):
    assert live_failures(resume_of(copy_of("sd-lora-fp16-moments-underflow"))) == {"step-failed"}


def test_a_collapsed_scaler_fails_the_step(copy_of):
    assert live_failures(resume_of(copy_of("sd-lora-fp16-overflow"))) == {"step-failed"}


def test_a_scaler_that_only_has_to_back_off_passes(copy_of):
    folder = copy_of("sd-lora-fp16")
    with editing(folder / "scaler.pt") as scaler:
        scaler["scale"] = 2.0**26
    report = verify(folder)
    assert report["verdict"] == "proved"
    assert "skipped while the scaler backed off" in report["proved"][-1]


def test_fp16_overflow_fails_an_fp16_run_and_is_a_warning_for_another(copy_of, healthy):
    hot = BASES / "tiny-sd-hot"
    finding = verify(copy_of("sd-lora-fp16"), base=hot).finding("fp16-overflow")
    name, largest = re.match(r"unet\.(\S+) .* reaches ([\d,]+) in fp32", finding["found"]).groups()
    assert (finding["severity"], "--mixed_precision bf16" in finding["needs"]) == ("error", True)
    assert int(largest.replace(",", "")) > 65504
    changed = load(hot / UNET).items()
    assert any(key.startswith(name) and not torch.equal(value, load(SD / UNET)[key]) for key, value in changed)
    report = verify(healthy, base=hot)
    assert (report["verdict"], report["step_precision"]) == ("proved", "no")
    assert report.finding("fp16-overflow")["severity"] == "warning"
    assert verify(healthy, "--mixed-precision", "no", base=hot).codes == set()


def test_a_new_scaler_does_not_hide_the_overflow_that_collapsed_the_old_one(copy_of):
    report = Report("repair", copy_of("sd-lora-fp16-overflow"), "--lossy", "--verify", "--base", BASES / "tiny-sd-hot")
    assert (report.exit_code, report["verification"]["findings"][0]["code"]) == (1, "fp16-overflow")


def test_a_scaler_that_never_finds_a_scale_fails(copy_of):
    folder = copy_of("sd-lora-fp16")
    with editing(folder / "scaler.pt") as scaler:
        scaler["scale"] = 2.0**80
    assert verify(folder).codes == {"step-skipped"}


def test_a_rate_of_0_at_this_step_is_waited_out(healthy):
    with editing(healthy / "optimizer.bin") as optimizer:
        optimizer["param_groups"][0]["lr"] = 0.0
    assert "1 at a rate of 0" in verify(healthy)["proved"][-1]


def test_repair_can_go_on_to_verify(broken, tmp_path):
    output = tmp_path / "new" / broken.name
    report = Report("repair", broken, "--verify", "--base", SD, "--output", output)
    assert (report.exit_code, report["verdict"], report["verification"]["verdict"]) == (0, "resumes", "proved")
    assert cli("repair", broken, "--verify", "--base", tmp_path / "gone").exit_code == 3
    assert Report("inspect", broken)["verdict"] == "resumes"


@pytest.mark.parametrize(
    ("sample", "target", "error"),
    [
        ("sd-lora-te", [*SCRIPT, "--train_text_encoder", "--rank=8"], "size mismatch"),
        ("sd-lora-te", SCRIPT, "doesn't match the size of optimizer's group"),
        (
            "sd-lora-fp16",
            ["--", "ACCELERATE_MIXED_PRECISION=fp16", *SCRIPT[1:], "--train_text_encoder"],
            "Attempting to unscale FP16 gradients",
        ),
        ("sd-lora-te", ["--lora-alpha", "8", *SCRIPT, "--train_text_encoder"], "0.5 x its strength"),
    ],
)
def test_a_contradicting_target_fails_as_the_script_would(copy_of, sample, target, error):
    report = verify(copy_of(sample), *target)
    assert report["verdict"] == "failed"
    assert error in report["findings"][0]["message"]


@pytest.mark.parametrize(
    ("options", "precision"),
    [({"dtype": torch.bfloat16}, "bf16"), ({"optimizer": prodigyopt.Prodigy, "lr": 1.0}, "no")],
)
def test_bf16_and_prodigy_runs_are_loaded_as_they_were_trained(tmp_path, options, precision):
    report = verify(Trainer(SD, text=True, **options).train(3).save(tmp_path / "checkpoint-3"))
    assert (report["verdict"], report["load_precision"], report["step_precision"]) == ("proved", precision, "fp16")


def huge_base(folder):
    """A sparse file with the header of a model of four terabytes."""
    header = json.dumps({"w.weight": {"dtype": "U8", "shape": [1 << 41], "data_offsets": [0, 1 << 41]}}).encode()
    (folder / "unet").mkdir(parents=True)
    (folder / UNET).write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(folder / UNET, 8 + len(header) + (1 << 41))
    return folder


def test_what_this_machine_lacks_is_no_verdict_on_the_checkpoint(healthy, tmp_path):
    reports = {
        "neither a folder nor a Hub id": verify(healthy, base=tmp_path / "gone"),
        "can't be loaded": verify(healthy, base=tmp_path),
        "memory": verify(healthy, base=huge_base(tmp_path / "huge")),
        "no cuda:99": verify(healthy, "--device", "cuda:99"),
    }
    for cause, report in reports.items():
        assert (report.exit_code, report["verdict"]) == (3, "unverified")
        assert cause in report["obstacle"]


def test_a_pickle_that_asks_for_code_never_reaches_torch(healthy):
    with editing(healthy / "random_states_0.pkl") as state:
        state["more"] = os.getcwd
    report = verify(healthy)
    assert (report["verdict"], report["device"], report.codes) == ("failed", None, {"pickle-unsafe"})


def test_nan_weights_fail(healthy):
    with editing(healthy / WEIGHTS) as weights:
        next(iter(weights.values())).fill_(torch.nan)
    assert verify(healthy)["verdict"] == "failed"


def test_a_lora_is_loaded_in_offline_mode(healthy, monkeypatch):
    monkeypatch.setattr("diffusers.loaders.lora_base.HF_HUB_OFFLINE", True)
    assert Report("verify", healthy)["verdict"] == "proved"


@pytest.mark.parametrize(("flags", "exit_code"), [(None, 0), (["--use_blora"], 0), ([], 1)])
def test_a_lora_on_some_blocks_fits_its_base_unless_the_script_adapts_them_all(tmp_path, flags, exit_code):
    layers = r"mid_block.*\.(to_q|to_k|to_v|to_out\.0)"
    folder = Trainer(SD, layers=layers).train(2).save(tmp_path / "checkpoint-2")
    command = [] if flags is None else ["--", "python", "train_dreambooth_lora.py", *flags]
    assert ("base-differs" in Report("inspect", folder, "--base", SD, *command).codes) == bool(exit_code)
    if flags is None:
        assert Report("verify", folder, "--base", SD).exit_code == 0
