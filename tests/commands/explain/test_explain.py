import json
import re
import shlex
import textwrap
import traceback
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml
from click.testing import CliRunner
from diffusers import StableDiffusionPipeline
from rich.console import Console
from rich.traceback import Traceback

from ckptfix.cli.main import main
from ckptfix.commands.explain.catalogue import Fault, codes, messages
from ckptfix.commands.explain.matching import explanations
from ckptfix.trainers.registry import all_rules
from tests import tiny_models
from tests.runs import PlainRun
from tests.support import CASES, ROOT, Report, cli, editing


def explain(*words, stdin=None):
    result = CliRunner().invoke(main, ["explain", "--json", *words], input=stdin, catch_exceptions=False)
    report = json.loads(result.stdout)
    assert result.exit_code == (0 if report["explanations"] else 1)
    return report["explanations"]


def test_each_text_of_the_index_finds_its_own_entry_and_no_other():
    found = {
        text: [explanation.happened for explanation in explanations(text)]
        for message in messages()
        for text in message.texts
    }
    assert found == {text: [message.explanation.happened] for message in messages() for text in message.texts}


def test_each_collected_text_gets_its_one_explanation_and_a_look_alike_gets_none():
    groups = yaml.safe_load(Path(__file__).with_name("error_texts.yaml").read_text())
    for text, phrase in (pair for pairs in groups.values() for pair in pairs):
        found = [explanation.happened for explanation in explanations(text)]
        assert len(found) == (1 if phrase else 0), text
        assert not phrase or phrase in found[0], text


def test_no_command_is_offered_where_only_a_change_to_the_script_helps():
    result = cli("explain", "You restored a checkpoint with current_epoch=2")
    assert (result.exit_code, "max_epochs counts" in result.output, "Type" in result.output) == (0, True, False)
    assert all(message.explanation.commands for message in messages() if message.explanation.fault is Fault.EITHER)


def test_what_each_broken_sample_does_unrepaired_is_known():
    facts = [json.loads(path.read_text()) for path in CASES.glob("*/case.json")]
    texts = {fact["unrepaired"] for fact in facts} - {"resumes"}
    assert len(texts) > 10
    assert [text for text in texts if not explanations(text)] == []


def test_every_code_is_explained_and_every_code_that_is_named_exists():
    assert all(explanations(rule.code)[0].happened == rule.explanation.strip() for rule in all_rules())
    in_verify = re.findall(r"\| `([a-z0-9]+-[a-z-]+)` \|$", (ROOT / "docs/verify.md").read_text(), re.MULTILINE)
    named = {code for message in messages() for code in message.explanation.findings}
    cells = re.findall(r"^\| (`[a-z].*?) \|", (ROOT / "docs/export.md").read_text(), re.MULTILINE)
    in_export = set(re.findall(r"`([a-z]+-[a-z-]+)`", " ".join(cells))) - {"same-numbers"}  # That is a verdict.
    assert in_verify
    assert in_export
    assert {*in_verify, *in_export, *named} - codes().keys() == set()


def resumed_after(change, *, width=6, **options):
    def fail(tmp_path):
        folder = PlainRun({"m": tiny_models.small()}).train().save(tmp_path / "checkpoint-2")
        change(folder)
        PlainRun({"m": tiny_models.small(width)}, **options).resume(folder).train()

    return fail


def edited(file, change):
    def edit(folder):
        with editing(folder / file) as value:
            change(value)

    return edit


def cut(file, size):
    return lambda folder: (folder / file).write_bytes((folder / file).read_bytes()[:size])


def wrapped(weights):
    weights.update({f"module.{key}": weights.pop(key) for key in list(weights)})


def scaled_step(dtype, *, is_detached=False):
    def fail(_):
        weight, scaler = torch.ones(2, dtype=dtype, requires_grad=True), torch.amp.GradScaler("cpu", 2.0)
        optimizer = torch.optim.SGD([torch.ones(2, requires_grad=True) if is_detached else weight], lr=1)
        scaler.scale(weight.float().sum()).backward()
        scaler.step(optimizer)

    return fail


def pointer(load):
    def fail(tmp_path):
        (tmp_path / "file").write_text("version https://git-lfs.github.com/spec/v1\n")
        load(tmp_path / "file")

    return fail


def sgd_state_into_adam(_):
    weight = torch.ones(1, requires_grad=True)
    weight.sum().backward()
    sgd = torch.optim.SGD([weight], lr=1, momentum=0.9)
    sgd.step()
    torch.optim.AdamW([weight]).load_state_dict(sgd.state_dict())


REAL = {
    "__setstate__": sgd_state_into_adam,
    "ByteTensor": lambda _: torch.set_rng_state(torch.get_rng_state().float()),
    "FP16 gradients": scaled_step(torch.float16),
    "No inf checks": scaled_step(torch.float32, is_detached=True),
    "scheduler.bin": resumed_after(lambda folder: (folder / "scheduler.bin").unlink()),
    "pytorch_model.bin": resumed_after(lambda folder: (folder / "model.safetensors").unlink()),
    "custom checkpoints": resumed_after(lambda folder: torch.save({}, folder / "custom_checkpoint_0.pkl")),
    "PytorchStreamReader": resumed_after(cut("optimizer.bin", 2000)),
    "SafetensorError": resumed_after(cut("model.safetensors", -4)),
    "Weights only": resumed_after(edited("optimizer.bin", lambda saved: saved.update(code=print))),
    '"module.': resumed_after(edited("model.safetensors", wrapped)),
    "size mismatch": resumed_after(lambda _: None, width=7),
    "size of optimizer's group": resumed_after(lambda _: None, trained=[torch.ones(1, requires_grad=True)]),
    "size of tensor": resumed_after(edited("optimizer.bin", lambda s: s["state"].update({1: s["state"][5]}))),
    "operand 118": pointer(torch.load),
    "header too large": pointer(safetensors.torch.load_file),
}


@pytest.mark.parametrize("title", REAL)
def test_a_real_traceback_is_known_however_it_is_dressed(tmp_path, title):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        REAL[title](tmp_path)
    plain = "".join(traceback.format_exception(caught.value))
    ranked = "".join(f"[rank1]: {line}\r\n" for line in plain.splitlines())
    wrapped = "\n".join(part for line in plain.splitlines() for part in textwrap.wrap(line, 70))
    for text in (plain.encode(), ranked.encode("utf-16"), f"\x1b[31m{wrapped}\x1b[0m".encode()):
        found = [entry["title"] for entry in explain(stdin=b"Steps: 1/9 loss=nan\n" + text)]
        assert [title in heading for heading in found] == [True], found


def test_errors_in_the_source_lines_that_rich_shows_were_not_raised():
    try:
        scaled_step(torch.float32, is_detached=True)(None)
        raise ValueError("Attempting to unscale FP16 gradients.")
    except AssertionError:
        shown = Traceback()
    console = Console(width=100, force_terminal=True)
    with console.capture() as capture:
        console.print(shown)
    assert "unscale FP16" in capture.get()
    assert ["No inf checks" in entry["title"] for entry in explain(stdin=capture.get())] == [True]


def test_a_loader_that_finds_no_weights_is_told_from_any_other_index_error(tmp_path):
    with pytest.raises(IndexError) as caught:
        [][0]
    assert explain(stdin="".join(traceback.format_exception(caught.value))) == []
    with pytest.raises((IndexError, OSError, ValueError)) as caught:
        StableDiffusionPipeline.lora_state_dict(str(tmp_path))
    assert "weights-missing" in explain(stdin="".join(traceback.format_exception(caught.value)))[0]["codes"]


def test_the_command_names_the_checkpoint_of_the_error_and_cures_it(copy_of, tmp_path):
    folder = copy_of("dblora-0.14.0")
    folder = folder.parent.rename(tmp_path / "my run") / folder.name
    (tmp_path / "train.log").write_text(f"[Errno 2] No such file or directory: '{folder}/scheduler.bin'")
    (found,) = explain(str(tmp_path / "train.log"))
    assert (found["fault"], found["commands"][0]) == ("files", f"ckptfix repair '{folder}'")
    assert cli(*shlex.split(found["commands"][0])[1:]).exit_code == Report("inspect", folder).exit_code == 0


def test_a_pasted_report_gives_its_findings(broken):
    report = Report("inspect", broken)
    assert {entry["title"] for entry in explain(stdin=cli("inspect", broken).output)} == report.codes


def test_what_is_not_known_is_said_so():
    result = cli("explain", "moments-misplace")
    assert (result.exit_code, "Did you mean moments-misplaced" in result.output) == (1, True)
    assert explain("x" * 5000) == explain(stdin=bytes(range(256))) == []
    assert CliRunner().invoke(main, ["explain"], input="").exit_code == 2
