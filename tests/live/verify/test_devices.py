"""verify and the hook on a device: its random state, its errors, and what goes where."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from diffusers import UNet2DConditionModel
from peft import LoraConfig, get_peft_model
from torch.utils.checkpoint import checkpoint

from ckptfix import ResumeError
from ckptfix.core.proof import Proof
from ckptfix.live.guard.loading import attempt
from ckptfix.live.process import diagnoses
from ckptfix.live.verify.moves import Sample
from ckptfix.live.verify.overflow import OverflowFinder
from tests import tiny_models
from tests.runs import FolderRun, LoraRun, PlainRun
from tests.support import BASES, Report, editing

SCRIPT = Path(__file__).with_name("train.py")
DEVICE_ERRORS = [
    "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx( handle, opa, opb, m, n, k)`",
    "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
    "GET was unable to find an engine to execute this computation",
    "CUDA error: invalid device ordinal",
    "Found no NVIDIA driver on your system.",
    "NCCL error in: ProcessGroupNCCL.cpp:1275, unhandled system error",
    "Method 'cprefetch' not available in CPU-only version of bitsandbytes.",
    "CUDA out of memory. Tried to allocate 20.00 MiB",
]


@pytest.fixture
def last_device(device):
    """The machine's last device of that kind, which is not the one that the libraries choose."""
    if device not in ("cuda", "standin"):
        yield torch.device(device)
        return
    backend = getattr(torch, device)
    yield torch.device(device, backend.device_count() - 1)
    backend.set_device(0)


@pytest.fixture
def seen():
    """The device and dtype of each linear layer's weight, whenever one runs."""
    found = set()

    def note(module, _):
        if isinstance(module, torch.nn.Linear):
            found.add((module.weight.device, module.weight.dtype, module.weight.requires_grad))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield found


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))


def saved_by_trainer(model, out, device, **options):
    arguments = transformers.TrainingArguments(
        out, max_steps=2, save_steps=2, use_cpu=device == "cpu", report_to=[], disable_tqdm=True, **options
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (16, 8))]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    return out / "checkpoint-2"


@pytest.mark.gpu
@pytest.mark.parametrize("is_adapter", [False, True])
def test_the_trainer_stays_on_the_device_that_was_named(tmp_path, last_device, seen, is_adapter):
    model, options = llama(), ["--device", last_device]
    if is_adapter:
        model.save_pretrained(tmp_path / "base")
        model, options = (
            get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")),
            [*options, "--base", tmp_path / "base"],
        )
    folder = saved_by_trainer(model, tmp_path / "out", "cpu")
    seen.clear()
    report = Report("verify", folder, *options)
    assert (report["verdict"], report["strength"]) == ("proved", "model"), report
    assert {where for where, *_ in seen} == {torch.empty(0, device=last_device).device}


@pytest.mark.gpu
def test_a_base_is_never_whole_on_the_host(healthy, last_device, monkeypatch):
    loaded, load = [], UNet2DConditionModel.from_pretrained.__func__

    def watched(*args, **kwargs):
        model = load(*args, **kwargs)
        loaded.extend((parameter.device.type, parameter.dtype) for parameter in model.parameters())
        return model

    monkeypatch.setattr(UNet2DConditionModel, "from_pretrained", classmethod(watched))
    report = Report("verify", healthy, "--base", BASES / "tiny-sd", "--device", last_device)
    assert (report["verdict"], set(loaded)) == ("proved", {(last_device.type, torch.float16)}), report


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_a_base_of_16_bits_is_not_widened(tmp_path, device, seen, stored):
    tiny_models.flux().to(stored).save_pretrained(tmp_path / "base/transformer", max_shard_size="20KB")
    folder = LoraRun(tiny_models.flux(), tiny_models.FLUX_LAYERS).train().save(tmp_path / "checkpoint-2")
    seen.clear()
    report = Report("verify", folder, "--base", tmp_path / "base", "--device", device, "--mixed-precision", "no")
    assert (report["verdict"], report["step_precision"]) == ("proved", "bf16"), report
    assert {dtype for _, dtype, is_trained in seen if not is_trained} == {torch.bfloat16}
    assert any("stored in 16 bits" in text for text in report["not_proved"])


def test_a_fine_tune_in_pure_bf16_is_not_widened_for_a_step_in_bf16(tmp_path, seen):
    folder = FolderRun({"unet": tiny_models.unet().bfloat16()}, lr=0.01).train().save(tmp_path / "checkpoint-2")
    assert Report("verify", folder, "--device", "cpu", "--mixed-precision", "bf16")["verdict"] == "proved"
    assert {dtype for _, dtype, _ in seen} == {torch.bfloat16}


@pytest.mark.gpu
def test_a_base_that_was_saved_in_4_bits_stays_so(tmp_path, device, seen):
    pytest.importorskip("bitsandbytes")
    if device not in ("cpu", "cuda"):
        pytest.skip("bitsandbytes has no kernels for this device")
    llama().save_pretrained(tmp_path / "plain")
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain", device_map={"": device}, **options)
    model.save_pretrained(tmp_path / "base")
    folder = saved_by_trainer(get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")), tmp_path / "out", device)
    seen.clear()
    report = Report("verify", folder, "--base", tmp_path / "base", "--device", device)
    assert (report["verdict"], report["strength"]) == ("proved", "model"), report
    assert torch.uint8 in {dtype for _, dtype, _ in seen}


@pytest.mark.gpu
def test_the_devices_random_state_is_compared(tmp_path, device):
    if device == "cpu":
        pytest.skip("it needs a second device")
    folder = PlainRun({"model": tiny_models.small()}).train().save(tmp_path / "checkpoint-2")
    state, key = getattr(torch, device).get_rng_state(), f"torch_{device}_manual_seed"

    def verified(saved):
        with editing(folder / "random_states_0.pkl") as states:
            states.pop(key, None)
            states.update({} if saved is None else {key: [saved] if device == "cuda" else saved})
        torch.rand(9, device=device)
        return Report("verify", folder, "--device", device)

    assert any(f"the CPU and of {device}" in text for text in verified(state)["proved"])
    assert any(f"random state of {device}" in text for text in verified(None)["not_proved"])
    assert f"random state of {device}" in verified(state[:5].clone()).finding("state-not-restored")["message"]


@pytest.mark.gpu
def test_a_script_runs_on_the_device_that_is_named(tmp_path, device):
    folder = PlainRun({"model": tiny_models.small()}).train().save(tmp_path / "out/checkpoint-2")
    last = device if device == "cpu" else f"{device}:{getattr(torch, device).device_count() - 1}"
    report = Report("verify", folder, "--device", last, "--", sys.executable, SCRIPT)
    seen = "cuda" if device == "cuda" else last  # The script sees only the GPU that was named.
    assert (report["verdict"], report["device"].startswith(seen)) == ("proved", True), report


def test_tensors_that_were_saved_on_a_gpu_load_without_one(tmp_path, monkeypatch):
    run = PlainRun(
        {"model": tiny_models.small()}, lr=torch.tensor(1e-3)
    ).train()  # The scheduler then holds tensors too.
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:7")
        folder = run.save(tmp_path / "checkpoint-2", safe_serialization=False)
    report = Report("verify", folder, "--device", "cpu")
    assert report["verdict"] == "proved", report


@pytest.mark.gpu
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_the_watch_for_overflow_leaves_gradient_checkpointing_alone(device, is_reentrant):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 8)).to(device)
    batch = (60000 * model[0].weight[:1].detach().sign()).requires_grad_()
    watch = OverflowFinder({id(model): "model"})
    try:
        with torch.autocast(device, torch.float16):
            loss = checkpoint(model, batch, use_reentrant=is_reentrant).float().sum()
        loss.backward()
    finally:
        watch.stop()
    assert watch.culprit().startswith("model.0 (Linear), whose output reaches")


@pytest.mark.gpu
def test_an_overflow_in_a_checkpointed_model_is_only_a_warning_for_an_fp32_run(healthy, device):
    report = Report("verify", healthy, "--base", BASES / "tiny-sd-hot", "--device", device)
    assert (report["verdict"], report.finding("fp16-overflow")["severity"]) == ("proved", "warning")


@pytest.mark.parametrize("text", DEVICE_ERRORS)
def test_an_error_of_the_device_is_no_verdict_and_no_stop(text):
    def load():
        raise OSError("the model can't be loaded") from RuntimeError(text)

    proof = Proof()
    diagnoses.record(proof, RuntimeError(text), "step-failed", "the step")
    assert (bool(proof.obstacle), proof.findings) == (True, [])
    with pytest.raises(OSError, match="can't be loaded") as raised:
        attempt("loading", load)
    assert not isinstance(raised.value, ResumeError)


@pytest.mark.parametrize("register", ["register_full_backward_pre_hook", "register_state_dict_pre_hook"])
def test_a_device_that_fails_in_the_step_or_the_comparison_leaves_it_unverified(healthy, register):
    def fail(*_):
        raise RuntimeError(DEVICE_ERRORS[0])

    def arm(module, name, _):
        if isinstance(module, torch.nn.Linear) and name == "weight":
            getattr(module, register)(fail)

    with torch.nn.modules.module.register_module_parameter_registration_hook(arm):
        report = Report("verify", healthy, "--base", BASES / "tiny-sd", "--device", "cpu")
    assert (report.exit_code, "error of the device" in report["obstacle"]) == (3, True), report


@pytest.mark.gpu
def test_a_move_is_seen_in_the_one_row_that_has_a_gradient(device):
    table = torch.nn.Parameter(torch.zeros(1 << 21, 2, device=device))
    table.grad = torch.zeros_like(table)
    table.grad[-2] = 1
    sample = Sample.of(table)
    table.data -= table.grad
    assert (sample.largest_move(), sample.before.numel() < table.numel() / 10) == (1, True)


@pytest.mark.gpu
def test_the_overflow_watch_takes_bf16_outputs_under_fp16_autocast(device):
    embedding = torch.nn.Embedding(4, 4).to(device, torch.bfloat16)
    watch = OverflowFinder({})
    try:
        with torch.autocast(device, torch.float16):
            embedding(torch.arange(4, device=device))
    finally:
        watch.stop()
    assert watch.culprit() is None
