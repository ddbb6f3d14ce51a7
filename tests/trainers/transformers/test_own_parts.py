"""Runs whose script builds its own optimizer, trains biases, or saves only what it trains."""

from pathlib import Path

import peft
import pytest
import torch

import ckptfix
from tests.stack import needs
from tests.support import Report
from tests.trainers.transformers import train
from tests.trainers.transformers.runs import stating, stopped

OUT, FOLDER = Path("out"), Path("out/checkpoint-2")


def with_biases():
    base = train.base("BertForSequenceClassification", num_hidden_layers=1)
    base.save_pretrained("base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, bias="all", task_type="SEQ_CLS"))
    train.finish(OUT, model, max_steps=2)


def with_own_rate():
    model = train.model({})
    groups = [{"params": [p for p in model.parameters() if p.requires_grad]}, {"params": []}]
    train.finish(OUT, model, optimizer=torch.optim.Adadelta(groups, lr=1.0), max_steps=2)


@pytest.mark.parametrize("run", [with_biases, with_own_rate])
def test_a_lost_optimizer_is_not_rebuilt_against_a_clue(run):
    run()
    (FOLDER / "optimizer.pt").unlink()
    report = Report("repair", FOLDER)
    assert (report.exit_code, report["written"]) == (1, [])
    assert report.finding("optimizer-missing")["needs"]


def test_a_scripts_own_order_stands_even_in_the_trainers_two_groups():
    model = train.model()
    matrices, norms = ([p for p in model.parameters() if p.ndim == ndim][::-1] for ndim in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": norms, "weight_decay": 0.0}], 0.01)
    train.finish(OUT, model, optimizer=optimizer, max_steps=2)
    Path("mine.py").write_text("Trainer(model, args, optimizers=(optimizer, None)).train()")
    report = Report("repair", FOLDER, "--", "python", "mine.py")
    assert (report.exit_code, report["written"]) == (0, [])


def test_verify_steps_a_lora_that_trains_the_biases_of_norms():
    with_biases()
    assert Report("verify", FOLDER, "--base", "base", "--device", "cpu").exit_code == 0


def test_verify_freezes_what_was_neither_trained_nor_saved():
    model = train.model()
    model.model.layers[0].requires_grad_(False)
    trainer = train.trainer(OUT, model, max_steps=2)
    save, trained = trainer._save, {name: p.data for name, p in model.named_parameters() if p.requires_grad}
    trainer._save = lambda folder, **_: save(folder, trained)
    trainer.train()
    assert Report("verify", FOLDER, "--device", "cpu").exit_code == 0


def test_verify_does_not_prove_an_adapter_that_the_trainer_cannot_load():
    stating("adapter_config.json", inference_mode=False)(stopped("lora", OUT, 2))
    assert Report("verify", FOLDER, "--device", "cpu")["verdict"] == "unverified"


@needs("peft", "0.22", "a load that replaces the parameters")
def test_a_16_bit_adapter_stays_in_the_optimizer_that_the_script_gave():
    def finish(resume=None, **options):
        model = train.model({}).bfloat16()
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
        return train.finish(OUT, model, resume, optimizer=optimizer, max_steps=3, **options)

    ended = finish()
    Path("mine.py").write_text("Trainer(model, args, optimizers=(optimizer, None)).train()")
    is_sound = finish(str(FOLDER)) == ended
    assert Report("inspect", FOLDER, "--", "python", "mine.py").exit_code == (0 if is_sound else 1)
    assert finish(str(FOLDER), callbacks=[ckptfix.TrainerCallback()]) == ended
