"""Folders of transformers' Trainer and of kohya that have each rule's defect."""

import shutil

import torch

from tests.rules.causes import both, cut, edit, remove, renamed, save, write
from tests.rules.defects import Defect
from tests.support import rename_keys
from tests.trainers.foreign_runs import JOB_FILES, ai_toolkit, onetrainer, simpletuner
from tests.trainers.transformers.runs import (
    ADAPTER,
    MODEL,
    STATE,
    adapted,
    four_bit,
    kohya,
    p_tuned,
    stating,
    stopped,
    vit,
    whole,
)

CONFIG, TRAIN = "adapter_config.json", "-- python train.py"
RANK_8 = "config: {process: [{network: {linear: 8}}]}"
LOKR = "config: {process: [{network: {type: lokr}}]}"
ADAFACTOR = "config: {process: [{train: {optimizer: adafactor}}]}"
LIGHTNING = {"pytorch-lightning_version": "2.6.6", "lr_schedulers": []}
SCALER = torch.amp.GradScaler("cpu").state_dict()


def taking(file, kind, step):
    """From another checkpoint."""

    def cause(folder):
        shutil.copy(stopped(kind, folder.parent / "other", step) / file, folder / file)

    return cause


def one_file(name="last.ckpt", **entries):
    """A folder whose one file holds a model and its optimizer, with these entries besides or instead."""

    def sample(folder):
        model = torch.nn.Linear(4, 2)
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        folder.mkdir()
        state = {"model": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}
        torch.save(state | entries, folder / name)
        return folder

    return sample


def saved_alone(folder):
    """As if a later run with save_only_model had written into it."""
    arguments = torch.load(folder / "training_args.bin", weights_only=False)
    arguments.save_only_model = True
    torch.save(arguments, folder / "training_args.bin")


def dropping(file, word):
    return edit(file, lambda weights: [weights.pop(key) for key in list(weights) if word in key])


def spoiling(file):
    return edit(file, lambda weights: weights[min(key for key in weights if "weight" in key)].fill_(torch.nan))


def as_named(rename):
    return lambda folder: rename_keys(folder, rename, MODEL)


def as_old_network(folder):
    """Until 2024 the frozen models were saved ahead of it."""
    (folder / MODEL).rename(folder / "model_1.safetensors")
    shutil.copy(stopped("full", folder.parent / "other", 2) / MODEL, folder / MODEL)


def with_reference(folder):
    (folder / "ref").mkdir()
    shutil.copy(folder / ADAPTER, folder / "ref")


DEFECTS = [
    Defect("adapter-differs", "resumes-if", stating(CONFIG, r=8), adapted),
    Defect("adapter-incomplete", "needs-decision", None, p_tuned),
    Defect("adapter-unloadable", "resumes-if", stating(CONFIG, inference_mode=False), adapted),
    Defect("adapter-shadowed", "needs-decision", taking(MODEL, "full", 2), adapted, safety="lossy"),
    Defect("adapter-shadowed", "needs-decision", with_reference, adapted, "", "lossy", {"transformers": "4.54.1"}),
    Defect("alpha-differs", "resumes-if", None, adapted, f"{TRAIN} --lora_alpha 16"),
    Defect("arguments-differ", "resumes", None, whole, f"{TRAIN} --max_steps 9"),
    Defect("arguments-differ", "resumes-if", None, whole, f"{TRAIN} --gradient_accumulation_steps 2"),
    Defect("arguments-differ", "resumes-if", None, whole, f"{TRAIN} --optim adafactor"),
    Defect("best-missing", "resumes", stating(best_model_checkpoint="/gone/checkpoint-1"), whole, safety="exact"),
    Defect(
        "best-missing",
        "repairable",
        stating(best_model_checkpoint="/gone/checkpoint-1"),
        whole,
        f"{TRAIN} --save_total_limit 1",
        "exact",
        {"transformers": "4.54.1"},
    ),
    Defect("command-differs", "resumes-if", None, adapted, f"{TRAIN} --lora_r 8"),
    Defect("fields-rejected", "needs-decision", stating(added_later=3), whole, safety="lossy"),
    Defect("fields-rejected", "repairable", stating(train_batch_size=None), whole, safety="rebuilt"),
    Defect("fields-rejected", "resumes-if", None, adapted, "", "exact", {"transformers": "4.54", "peft": "0.13.2"}),
    Defect(
        "fields-rejected",
        "needs-decision",
        stating(CONFIG, use_rslora=True),
        adapted,
        libraries={"transformers": "4.54", "peft": "0.7.1"},
    ),
    Defect("file-damaged", "needs-decision", cut(STATE), whole, safety="lossy"),
    Defect("file-damaged", "needs-decision", cut("rng_state.pth"), adapted, safety="lossy"),
    Defect("file-damaged", "needs-decision", cut("config.json"), whole, safety="lossy"),
    Defect("file-damaged", "resumes", cut("training_args.bin"), whole, safety="lossy"),
    Defect("file-damaged", "resumes", remove(CONFIG), adapted),
    Defect("file-damaged", "lost", edit(ADAPTER, dict.clear), adapted),
    Defect("file-damaged", "lost", remove(ADAPTER), adapted),
    Defect("folder-name", "resumes", renamed("checkpoint-9"), whole),
    Defect("keys-leaked", "needs-decision", as_named("_orig_mod.{}".format), whole),
    Defect("keys-leaked", "repairable", as_named("_orig_mod.{}".format), whole, f"{TRAIN} --torch_compile", "exact"),
    Defect("keys-unconverted", "resumes-if", None, vit, libraries={"transformers": "5.9"}),
    Defect("keys-unconverted", "repairable", None, vit, safety="exact", libraries={"transformers": "5.27"}),
    Defect("quantization-refused", "resumes-if", None, four_bit, safety="lossy"),
    Defect("optimizer-mismatch", "needs-decision", taking("optimizer.pt", "full", 2), adapted, safety="lossy"),
    Defect("optimizer-mismatch", "needs-decision", dropping(ADAPTER, "layers.1"), adapted),
    Defect("optimizer-missing", "repairable", remove("optimizer.pt"), adapted, safety="rebuilt"),
    Defect("scaler-unwanted", "repairable", save("scaler.pt", SCALER), whole, f"{TRAIN} --bf16", "exact"),
    Defect("state-leftover", "needs-decision", saved_alone, whole),
    Defect("step-disputed", "needs-decision", taking("scheduler.pt", "full", 4), whole, safety="lossy"),
    Defect("step-disputed", "needs-decision", taking("optimizer.pt", "full", 4), whole),
    Defect("step-misrecorded", "repairable", taking(STATE, "full", 4), whole, safety="exact"),
    Defect("step-misrecorded", "repairable", write(STATE, "{}"), whole, safety="exact"),
    Defect("step-missing", "repairable", remove(STATE), adapted, safety="rebuilt"),
    Defect("weights-missing", "lost", both(dropping(MODEL, "1.mlp.up"), remove("optimizer.pt")), whole),
    Defect("weights-missing", "lost", remove(MODEL), whole),
    Defect("weights-not-finite", "lost", spoiling(ADAPTER), adapted),
    # kohya
    Defect("alpha-differs", "resumes-if", None, kohya, f"{TRAIN} --network_alpha 16"),
    Defect("command-differs", "resumes-if", None, kohya, f"{TRAIN} --network_dim 8"),
    Defect("optimizer-type-differs", "resumes-if", None, kohya, f"{TRAIN} --optimizer_type Prodigy"),
    Defect("network-differs", "resumes-if", None, kohya, f"{TRAIN} --network_train_unet_only"),
    Defect("run-too-long", "resumes-if", None, kohya, "-- python wan_train_network.py --max_train_steps 10"),
    Defect("file-damaged", "lost", cut(MODEL), kohya),
    Defect("optimizer-mismatch", "needs-decision", dropping(MODEL, "mid_block"), kohya),
    Defect("weights-misnamed", "repairable", as_old_network, kohya, safety="exact"),
    # ai-toolkit
    Defect("optimizer-missing", "repairable", remove("optimizer.pt"), ai_toolkit, safety="rebuilt"),
    Defect("optimizer-stale", "needs-decision", remove(*JOB_FILES[1:]), ai_toolkit, safety="lossy"),
    Defect("rank-differs", "resumes-if", write("config.yaml", RANK_8), ai_toolkit),
    Defect("optimizer-changed", "resumes-if", write("config.yaml", ADAFACTOR), ai_toolkit),
    Defect("config-differs", "resumes-if", write("config.yaml", LOKR), ai_toolkit),
    # SimpleTuner and OneTrainer
    Defect("guard-missing", "resumes", remove(".guard"), simpletuner, safety="exact"),
    Defect("step-missing", "repairable", remove("training_state.json"), simpletuner, safety="rebuilt"),
    Defect("step-missing", "repairable", remove("meta.json"), onetrainer, safety="rebuilt"),
    Defect("file-damaged", "needs-decision", cut("optimizer/optimizer.pt"), onetrainer, safety="lossy"),
    # Checkpoints in one file
    Defect("loops-differ", "needs-decision", None, one_file(**LIGHTNING)),
    Defect(
        "last-missing",
        "needs-decision",
        None,
        one_file("epoch=0.ckpt", **LIGHTNING),
        "-- python train.py --resume last",
    ),
    Defect("trained-unsaved", "needs-decision", None, one_file(model={"weight": torch.ones(2, 4)})),
]
