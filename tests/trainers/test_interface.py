"""A trainer that is known only through the interface, and keeps its whole state in one file, gets the shared rules."""

import re
from dataclasses import replace

import pytest
import torch

from ckptfix.core.behavior import Behavior
from ckptfix.core.checkpoint import Address, Certainty, Checkpoint, Name, Weight
from ckptfix.core.target import Choice, Loader, Resume, WantedOptimizer, WantedWeight
from ckptfix.models.optimizers.decide import SlotOrder
from ckptfix.saves import accelerate_state, model_files
from ckptfix.targets import choice
from ckptfix.trainers import registry
from ckptfix.trainers.interface import Trainer
from tests.support import Report, contents, editing

FILE = "state.bin"
SCRIPT = replace(choice.generic("single"), options=frozenset())


def read(folder, target):
    if FILE not in folder.files:
        return None
    model, optimizer = (folder.expose(Address(FILE, path)) for path in [("model",), ("optimizers", 0)])
    tensors = folder.use(model, model_files.tensors_of) or {}
    weights = tuple(Weight(model, key, tensor, Name("model", "", key)) for key, tensor in tensors.items())
    order = tuple(weight.name for weight in weights)
    found = folder.use_all(re.escape(optimizer), accelerate_state.optimizer)
    optimizers = {name: saved.named(SlotOrder(Certainty.DECIDED, "its keys", order)) for name, saved in found.items()}
    checkpoint = Checkpoint(
        folder.path,
        "one file",
        None,
        frozenset(folder.files),
        folder.used,
        weights,
        addresses=folder.addresses,
        optimizers=optimizers,
    )
    loader = Loader(
        Choice(SCRIPT, is_custom=True),
        gate=FILE,
        behavior=Behavior(name="this script", library="toy"),
        weights={weight.name: WantedWeight(model, weight.key) for weight in weights},
        trained=frozenset(order),
        required=frozenset([FILE, model]),
        optimizers=tuple(
            WantedOptimizer(name, None, saved.kind, (order,), ({},)) for name, saved in optimizers.items()
        ),
    )
    return Resume(checkpoint, target, loader, folder.reads_values)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "PLAIN", (Trainer("one file", (SCRIPT,), read), *registry.PLAIN))
    model = torch.nn.Linear(3, 2).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(3).bfloat16()).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizers": [optimizer.state_dict()], "epoch": 7}, tmp_path / FILE)
    return tmp_path


def test_a_healthy_file_is_left_alone(folder):
    report = Report("repair", folder)
    assert (report["verdict"], report["written"]) == ("resumes", [])


def test_changes_of_several_parts_write_the_file_once_and_keep_the_rest(folder):
    original, before = torch.load(folder / FILE), contents(folder)
    assert Report("upcast", folder)["written"] == [FILE]
    widened = torch.load(folder / FILE)
    assert torch.equal(widened["model"]["weight"], original["model"]["weight"].float())
    assert widened["model"]["weight"].dtype == widened["optimizers"][0]["state"][0]["exp_avg"].dtype == torch.float32
    assert (list(widened), widened["epoch"]) == (list(original), 7)
    assert (Report("undo", folder).exit_code, contents(folder)) == (0, before)


def test_a_finding_names_the_part_that_it_is_about(folder):
    with editing(folder / FILE) as saved:
        saved["optimizers"][0]["state"][0]["exp_avg"][0] = torch.nan
    assert Report("inspect", folder).finding("moments-not-finite")["file"] == "state.bin['optimizers'][0]"
    assert Report("repair", folder, "--lossy")["written"] == [FILE]
    assert Report("inspect", folder).exit_code == 0


def test_a_file_that_is_cut_short_is_lost(folder):
    (folder / FILE).write_bytes((folder / FILE).read_bytes()[:-50])
    assert Report("repair", folder, "--lossy")["verdict"] == "lost"


def test_verify_says_that_it_cannot_build_such_a_run(folder):
    report = Report("verify", folder)
    assert (report.exit_code, "loads as this script does" in report["obstacle"]) == (3, True)
