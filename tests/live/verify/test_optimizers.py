"""verify builds the optimizer that a run used, and says so where it can't."""

import logging
from fractions import Fraction
from functools import partial

import prodigyopt
import pytest
import torch
from torch import optim
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests import tiny_models
from tests.runs import LoraRun, PlainRun
from tests.support import Report, cli, editing
from tests.tiny_models import ATTENTION, SD


class Sign(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "beta": 0.9})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["trend"] = parameter.grad.sign().to(torch.int8)
            parameter.sub_(parameter.grad.sign(), alpha=self.param_groups[0]["lr"])


class Closure(optim.LBFGS):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr * 1000, max_iter=2)

    def step(self):
        super().step(lambda: torch.ones(()))


KINDS = {
    "RMSprop": partial(optim.RMSprop, momentum=0.9, centered=True),
    "Adagrad": optim.Adagrad,
    "Adamax": optim.Adamax,
    "NAdam": optim.NAdam,
    "RAdam": optim.RAdam,
    "Adadelta": optim.Adadelta,
    "ASGD": optim.ASGD,
    "Rprop": optim.Rprop,
    "LBFGS": Closure,
    "Muon": getattr(optim, "Muon", optim.SGD),
    "Adam": partial(optim.Adam, weight_decay=0.1, foreach=True),
    "AdamW": partial(optim.AdamW, fused=True),
    "Prodigy": prodigyopt.Prodigy,
}


def matrices():
    return torch.nn.Sequential(torch.nn.Linear(5, 6, bias=False), torch.nn.Linear(6, 3, bias=False))


def stepped(folder, *words):
    """Verify the folder, and return the report with the classes of the optimizers that took a step."""
    seen = set()
    with register_optimizer_step_post_hook(lambda one, *_: seen.add(type(one).__name__)):
        report = Report("verify", folder, *words)
    assert (report["verdict"], report.exit_code) == ("proved", 0), (report["findings"], report["obstacle"])
    return report, seen


@pytest.mark.parametrize("name", KINDS)
def test_the_runs_own_class_of_optimizer_takes_the_step(tmp_path, name):
    run = PlainRun({"model": matrices()}, optimizer=KINDS[name]).train()
    report, seen = stepped(run.save(tmp_path / "checkpoint-2"))
    assert seen == {name if hasattr(optim, name) or name == "Prodigy" else "SGD"}
    assert "moved the weights" in report["proved"][-1]


@pytest.mark.parametrize("kind", [optim.SparseAdam, partial(optim.SGD, momentum=0.9)])
def test_an_optimizer_of_sparse_gradients_is_given_those(tmp_path, kind):
    run = PlainRun({"model": torch.nn.Embedding(9, 4, sparse=True)}, optimizer=kind)
    run.loss = lambda: run.main(torch.arange(4)).square().sum()
    assert stepped(run.train().save(tmp_path / "checkpoint-2"))[1] == {type(run.optimizers[0]).__name__}


def test_an_unknown_optimizer_is_not_proved_and_the_first_line_says_so(tmp_path):
    folder = PlainRun({"model": matrices()}, optimizer=Sign).train().save(tmp_path / "checkpoint-2")
    assert any("used a stand-in" in text for text in stepped(folder)[0]["not_proved"])
    headline = " ".join(cli("verify", folder).output.split()).partition("STAND-INS ONLY")[2]
    assert "the optimizer," in headline.partition("Also not proved: ")[2].partition(".")[0]


def test_adam_with_a_low_first_beta_may_move_a_weight_by_many_rates(tmp_path):
    run = PlainRun({"model": matrices()}, optimizer=partial(optim.Adam, betas=(0.0, 0.999)))
    run.loss = lambda: sum(parameter.sum() for parameter in run.main.parameters()) * 1e-6
    folder = run.train().save(tmp_path / "checkpoint-2")
    with editing(folder / "optimizer.bin") as saved:
        for state in saved["state"].values():
            state["step"] += 5000
    stepped(folder)


def test_a_rate_too_small_to_change_a_weight_is_no_failure(tmp_path):
    folder = PlainRun({"model": matrices()}, optimizer=optim.SGD, lr=1e-20).train().save(tmp_path / "checkpoint-2")
    assert any("that the weights move" in text for text in stepped(folder)[0]["not_proved"])


def test_wrapped_keys_a_mask_and_a_registered_scheduler_load_as_they_are(tmp_path):
    model = torch.nn.ModuleDict({"_orig_mod": tiny_models.small()})  # The keys that torch.compile gives.
    model["_orig_mod"].register_buffer("bias_of_attention", torch.full((6, 6), -torch.inf).triu(1))
    model["_orig_mod"].register_buffer("lowest", torch.full((6,), -1e9))
    run = PlainRun({"model": model}, scheduled=False).train()
    run.registered = [optim.lr_scheduler.StepLR(run.optimizers[0], 1)]
    assert any("compiles or wraps" in text for text in stepped(run.save(tmp_path / "checkpoint-2"))[0]["not_proved"])


@pytest.mark.parametrize("parts", [("lora_A", "lora_B"), ("blocks.0", "blocks.1"), None])
def test_a_scripts_own_groups_are_built_with_and_without_the_base(tmp_path, parts):
    model = tiny_models.wan()
    model.save_pretrained(tmp_path / "base/transformer")

    def grouped(_, lr):
        trained = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
        groups = [{"params": [trained[key] for key in trained if part in key]} for part in parts or ()]
        return optim.AdamW(groups or model.parameters(), lr)

    folder = LoraRun(model, ATTENTION, optimizer=grouped).train(3).save(tmp_path / "checkpoint-3")
    stepped(folder)
    stepped(folder, "--base", tmp_path / "base")


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adadelta])
def test_a_scripts_own_order_is_never_failed(tmp_path, kind):
    model = tiny_models.flux()
    model.save_pretrained(tmp_path / "base/transformer")
    run = LoraRun(model, tiny_models.FLUX_LAYERS, optimizer=lambda parameters, lr: kind(parameters[::-1], lr))
    folder = run.train(3).save(tmp_path / "checkpoint-3")
    assert Report("verify", folder)["verdict"] != "failed"
    assert Report("verify", folder, "--base", tmp_path / "base")["verdict"] != "failed"


def test_a_class_that_only_the_script_may_allow_is_a_question(tmp_path):
    run = PlainRun({"model": matrices()}).train()
    run.schedulers[0].shape = Fraction(1, 3)
    report = Report("verify", run.save(tmp_path / "checkpoint-2"))
    assert (report["verdict"], "how your script loads scheduler.bin" in report["obstacle"]) == ("unverified", True)


def test_the_code_in_a_registered_objects_file_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return logging.FileHandler, (str(tmp_path / "ran"),)

    folder = PlainRun({"model": matrices()}).train().save(tmp_path / "checkpoint-2")
    torch.save({"log": Trap()}, folder / "custom_checkpoint_0.pkl")
    assert any("custom checkpoints" in text for text in stepped(folder)[0]["not_proved"])
    assert not (tmp_path / "ran").exists()


def test_the_order_is_proved_only_by_a_real_model(healthy):
    alone, real = stepped(healthy)[0], stepped(healthy, "--base", SD)[0]
    assert not any("on its owner" in text for text in alone["proved"])
    assert any("saved order" in text for text in alone["not_proved"])
    assert any("on its owner" in text for text in real["proved"])


def test_prodigy_with_sliced_state_is_proved_as_itself(tmp_path):
    run = PlainRun({"model": torch.nn.Linear(8, 12)}, optimizer=partial(prodigyopt.Prodigy, slice_p=11), lr=1.0)
    report = Report("verify", run.train().save(tmp_path / "checkpoint-2"))
    assert (report["verdict"], "the optimizer" in report["guessed"]) == ("proved", False)
