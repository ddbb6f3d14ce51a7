"""Whatever state the real loader takes is called healthy, and what it refuses for a small reason is fixed exactly."""

import argparse
import collections
import copy
import inspect
import io
import pickle

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import load as accelerate_load
from torch._weights_only_unpickler import _get_allowed_globals

from ckptfix.core.checkpoint import OptimizerKind
from ckptfix.core.tensor import Tensor
from ckptfix.formats import detect, safe_loading, torchzip
from ckptfix.formats.inert import Global
from ckptfix.models.optimizers import moments
from ckptfix.saves import accelerate_state
from tests.support import Report, contents, editing, environment

TORCH_OPTIMIZERS = [
    kind
    for _, kind in inspect.getmembers(torch.optim, inspect.isclass)
    if issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
]
KINDS = {
    "Adam": OptimizerKind.ADAMW,
    "AdamW": OptimizerKind.ADAMW,
    "SGD": OptimizerKind.SGD,
    "Adafactor": OptimizerKind.ADAFACTOR,
}


class Subclass(torch.Tensor):
    pass


def saved_run(home, build=torch.optim.AdamW, *, is_sparse=False):
    layers = [torch.nn.Embedding(9, 8, sparse=is_sparse), *([] if is_sparse else [torch.nn.Linear(8, 4, bias=False)])]
    accelerator, model = Accelerator(cpu=True), torch.nn.Sequential(*layers)
    optimizer = build(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    accelerator.prepare(model, optimizer, scheduler)

    def loss():
        optimizer.zero_grad()
        value = model(torch.arange(4)).square().mean()
        value.backward()
        return value

    for _ in range(2):
        optimizer.step(loss)
        scheduler.step()
    accelerator.save_state(home / "checkpoint-2")
    return home / "checkpoint-2", accelerator


def complaints(folder, *words):
    """Return the errors and warnings, but for the note that the order of an unknown model is not checked."""
    report = Report("inspect", folder, *words)
    assert report["verdict"], report["error"]
    return [f["message"] for f in report["findings"] if f["severity"] != "info" and f["code"] != "order-unconfirmed"]


def pickled(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def with_attributes(tensor):
    tensor.is_paged, tensor.page_deviceid = True, 0
    return tensor


def odd_tensors():
    return {
        "paged": with_attributes(torch.rand(3)),
        "paged fp8": with_attributes(torch.rand(3).to(torch.float8_e4m3fn)),
        "parameter": with_attributes(torch.nn.Parameter(torch.rand(3))),
        "coo": torch.eye(3).to_sparse(),
        "csr": torch.eye(3).to_sparse_csr(),
        "quantized": torch.quantize_per_tensor(torch.rand(3), 0.1, 0, torch.qint8),
        "per channel": torch.quantize_per_channel(torch.rand(2, 2), torch.ones(2), torch.zeros(2), 0, torch.qint8),
        "nested": torch.nested.nested_tensor([torch.rand(2), torch.rand(3)]),
        "conjugate": torch.rand(2, dtype=torch.complex64).conj(),
        "meta": torch.empty(2, device="meta"),
        "plain values": [torch.Size([2]), torch.float16, torch.device("cuda", 0), {1}, 1j, b"x", bytearray(b"y")],
        "counter": collections.Counter([3, 3]),
    }


def test_every_name_that_torch_accepts_is_accepted():
    names = (Global(*name.rsplit(".", 1)) for name in _get_allowed_globals())
    assert [str(name) for name in names if not safe_loading.is_accepted(name)] == []


@pytest.mark.filterwarnings("ignore")
def test_odd_tensors_are_healthy_and_survive_a_rewrite(tmp_path):
    folder, _ = saved_run(tmp_path)
    with editing(folder / "optimizer.bin") as optimizer:
        optimizer["state"][0].update(odd_tensors())
    assert complaints(folder) == []

    value = detect.read(folder / "optimizer.bin").value
    assert isinstance(value["state"][0]["paged"], Tensor)
    with (tmp_path / "again.bin").open("wb") as stream:
        torchzip.write(stream, value)
    before, after = (torch.load(f)["state"][0] for f in (folder / "optimizer.bin", tmp_path / "again.bin"))
    assert [key for key in before if pickled(before[key]) != pickled(after[key])] == []


def test_attributes_and_the_cuda_tag_survive_a_repair(tmp_path, copy_of, monkeypatch):
    folder = copy_of("dblora-0.19.3-te")  # Its repair reorders the optimizer.
    with monkeypatch.context() as patch, editing(folder / "optimizer.bin") as optimizer:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        for state in optimizer["state"].values():
            with_attributes(state["exp_avg"])
    assert "optimizer.bin" in Report("repair", folder)["written"]
    states = torch.load(folder / "optimizer.bin", map_location="cpu")["state"].values()
    assert all(state["exp_avg"].is_paged for state in states)
    assert {storage.device for storage in detect.read(folder / "optimizer.bin").storages} == {"cuda:0"}


@pytest.mark.parametrize("kind", TORCH_OPTIMIZERS)
def test_each_of_torchs_optimizers_is_healthy_and_known_for_what_it_is(tmp_path, kind):
    options = {"momentum": 0.9} if kind is torch.optim.SGD else {}
    folder, _ = saved_run(tmp_path, lambda p: kind(p, lr=0.01, **options), is_sparse=kind is torch.optim.SparseAdam)
    assert complaints(folder) == []
    saved = accelerate_state.optimizer(detect.read(folder / "optimizer.bin").value)
    assert saved.kind is KINDS.get(kind.__name__, OptimizerKind.OTHER)


def as_ademamix(optimizer):
    optimizer["param_groups"] = [{"lr": 0.1, "betas": (0.9, 0.99, 0.999), "eps": 1e-8, "params": [0, 1]}]
    for slot, state in optimizer["state"].items():
        stacked = torch.stack([state["exp_avg"]] * 2)
        optimizer["state"][slot] = {"step": 2, "state1": stacked, "state2": state["exp_avg_sq"]}


def as_novograd(optimizer):
    optimizer["param_groups"] = [{"lr": 0.1, "amsgrad": False, "grad_averaging": False, "params": [0, 1]}]
    for state in optimizer["state"].values():
        state["exp_avg_sq"] = state["exp_avg_sq"].sum()


def as_lookahead(optimizer):
    optimizer.update(fast_state=optimizer.pop("state"), slow_state={140000: {"slow": torch.ones(2)}})


def keyed_by_strings(optimizer):
    optimizer["state"] = {f"layer{slot}.lora": state for slot, state in optimizer["state"].items()}
    optimizer["state"]["k"] = torch.tensor([2])
    del optimizer["param_groups"][0]["amsgrad"]


def with_subclasses(optimizer):
    optimizer["state"][0]["exp_avg"] = optimizer["state"][0]["exp_avg"].as_subclass(Subclass)


OPTIMIZER_FORMS = {
    "AdEMAMix": as_ademamix,
    "NovoGrad": as_novograd,
    "Lookahead": as_lookahead,
    "LoRA-FA": keyed_by_strings,
    "subclass": with_subclasses,
    "two in one": lambda o: o.update(muon=dict(o), adam={key: o.pop(key) for key in ("state", "param_groups")}),
    "a parameter twice": lambda o: o["param_groups"][0]["params"].append(0),
    "tensor rate": lambda o: o["param_groups"][0].update(lr=torch.tensor(0.1)),
    "sparse": lambda o: o["state"][0].update(exp_avg=o["state"][0]["exp_avg"].to_sparse()),
    "an infinite bound": lambda o: o["state"][0].update(lowest_norm=torch.full((2,), torch.inf)),
}


@pytest.mark.parametrize("form", OPTIMIZER_FORMS)
def test_other_forms_of_optimizer_state_are_left_alone(tmp_path, form):
    folder, _ = saved_run(tmp_path)
    with editing(folder / "optimizer.bin") as optimizer:
        OPTIMIZER_FORMS[form](optimizer)
    assert complaints(folder) == []
    assert Report("repair", folder)["written"] == []


@pytest.mark.parametrize("form", ["AdEMAMix", "Lookahead", "LoRA-FA"])
def test_nan_is_found_in_those_too(tmp_path, form):
    folder, _ = saved_run(tmp_path)
    with editing(folder / "optimizer.bin") as optimizer:
        optimizer["state"][0]["exp_avg"][0, 0] = torch.nan
        OPTIMIZER_FORMS[form](optimizer)
    assert "moments-not-finite" in Report("inspect", folder).codes


def test_ademamix_has_its_parameters_shape(tmp_path):
    folder, _ = saved_run(tmp_path)
    with editing(folder / "optimizer.bin") as optimizer:
        as_ademamix(optimizer)
    assert moments.shape(detect.read(folder / "optimizer.bin").value["state"][0]) == (9, 8)


@pytest.mark.parametrize(
    ("file", "value"),
    [
        ("scheduler.bin", {"base_values": [0.1], "t_initial": 9}),
        ("scheduler.bin", {}),
        ("scheduler.bin", 2),
        ("scheduler.bin", {"by": {((1, 2), 3): 4}}),
        ("scaler.pt", {}),
        ("custom_checkpoint_0.pkl", {"best": np.float32(1), "args": argparse.Namespace(), "all": np.ones(2)}),
        ("custom_checkpoint_0.pkl", {((1, 2), 3): 4}),
    ],
)
def test_schedulers_scalers_and_registered_objects_of_any_form_are_healthy(tmp_path, file, value):
    folder, _ = saved_run(tmp_path)
    torch.save(value, folder / file)
    assert complaints(folder) == []


def test_a_file_that_is_not_understood_still_has_its_checksums_checked(tmp_path):
    folder, _ = saved_run(tmp_path)
    data = pickled({((1, 2), 3): torch.full((4,), 7.0)})
    seven = np.float32(7).tobytes()
    (folder / "custom_checkpoint_0.pkl").write_bytes(data.replace(seven * 4, seven * 3 + bytes(4)))
    assert "CRC" in Report("inspect", folder).finding("file-damaged")["message"]


@pytest.mark.parametrize(
    ("value", "protocol"),
    [
        (np.float64(0.1), 2),
        ({np.int64(0): (np.float32(0.1), np.bool_(False))}, 2),
        (np.linspace(0, 1, 3), 2),
        (collections.defaultdict(list, a=[1]), 2),
        (collections.defaultdict(int, a=1), 4),
        (frozenset({1}), 4),
        (b"", 2),
        (b"bytes", 3),
        (bytearray(b"bytes"), 5),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore")
def test_a_small_reason_to_refuse_a_file_has_an_exact_fix(tmp_path, value, protocol):
    folder, accelerator = saved_run(tmp_path)
    optimizer = torch.load(folder / "optimizer.bin")
    moments_before = copy.deepcopy(optimizer["state"])
    optimizer["param_groups"][0]["note"] = value
    torch.save(optimizer, folder / "optimizer.bin", pickle_protocol=protocol)
    with pytest.raises(pickle.UnpicklingError):
        accelerator.load_state(folder)
    assert Report("inspect", folder).finding("pickle-unsafe")["fix"]["safety"] == "exact"
    assert Report("repair", folder)["written"] == ["optimizer.bin"]
    accelerator.load_state(folder)
    loaded = accelerate_load(folder / "optimizer.bin")
    torch.testing.assert_close(loaded["state"], moments_before, rtol=0, atol=0)
    assert np.all(loaded["param_groups"][0]["note"] == value)


def test_a_numpy_rate_is_fixed_along_with_the_order_and_only_where_the_loader_refuses_it(tmp_path, broken):
    with editing(broken / "optimizer.bin") as optimizer:
        optimizer["param_groups"][0]["lr"] = np.float64(1e-4)
    old = environment(tmp_path / "old", torch="2.1.0", accelerate="0.25.0", numpy="1.26.0")
    assert "pickle-unsafe" not in Report("inspect", broken, *old).codes
    assert Report("repair", broken).exit_code == 0
    assert torch.load(broken / "optimizer.bin")["param_groups"][0]["lr"] == 1e-4


def test_a_class_of_the_scripts_own_is_a_condition_and_a_deque_needs_consent(tmp_path):
    folder, accelerator = saved_run(tmp_path)
    with editing(folder / "scheduler.bin") as scheduler:
        scheduler["args"] = argparse.Namespace()
    report = Report("inspect", folder)
    assert (report["verdict"], report.finding("pickle-unsafe")["fix"]) == ("resumes-if", None)
    script = tmp_path / "train.py"
    for source, codes in (("pass", {"pickle-unsafe"}), ("torch.serialization.add_safe_globals([Namespace])", set())):
        script.write_text(source)
        assert Report("inspect", folder, "--", "python", script).codes & {"pickle-unsafe"} == codes

    with editing(folder / "scheduler.bin") as scheduler:
        scheduler["args"] = collections.deque([1.0], 5)
    before = contents(folder)
    assert (Report("repair", folder).exit_code, contents(folder)) == (1, before)
    assert Report("repair", folder, "--lossy").exit_code == 0
    accelerator.load_state(folder)
