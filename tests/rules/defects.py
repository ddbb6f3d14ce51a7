"""For each rule, folders that have its defect."""

import json
import os
import shutil
from dataclasses import dataclass
from importlib.metadata import version

import safetensors.torch
import torch

from tests.rules.causes import (
    BASE,
    EMA,
    INDEX,
    UNET,
    add_twin_with_nan,
    as_torch_file,
    attached,
    both,
    control_flux,
    copy,
    cut,
    drop_ema,
    drop_from_a_shard,
    drop_keys,
    edit,
    edit_json,
    flip_a_bit,
    flux_with_text_encoder,
    full,
    inversion,
    leak,
    logged,
    plain,
    recorded,
    remove,
    renamed,
    repair,
    repeat_random_state,
    save,
    second_of_two,
    sharded,
    spoil,
    train_tokens,
    write,
    zero_the_tail,
)
from tests.support import BASES, WEIGHTS, rename_keys, swap_layers
from tests.trainer import Trainer
from tests.trainers.sharded.defects import cases as sharded_cases

FIRST = "unet.down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_q.lora"
SD = BASES / "tiny-sd"
SCRIPT = "-- python train_dreambooth_lora.py --train_text_encoder"


@dataclass
class Defect:
    code: str
    verdict: str
    cause: object = None  # Breaks a folder, and may return its new path.
    sample: object = "sd-lora-te"  # A name, or what saves a run in a folder.
    target: str = ""
    safety: str | None = None
    libraries: dict | None = None


ALPHA_16 = {"lora_adapter_metadata": json.dumps({"unet.r": 4, "unet.lora_alpha": 16})}
RSLORA = {"lora_adapter_metadata": json.dumps({"unet.r": 4, "unet.lora_alpha": 4, "unet.use_rslora": True})}
PATTERNED = {"lora_adapter_metadata": json.dumps({"unet.lora_alpha": 4, "unet.alpha_pattern": {"to_q": 8}})}
FRAGILE = {"transformers": version("transformers"), "diffusers": "0.30.3", "accelerate": "0.33.0"}
DEFECTS = [
    Defect("adapter-untrained", "resumes", sample="sd-lora-fp16-overflow", target="--mixed-precision no"),
    Defect("alpha-differs", "resumes-if", target="--lora-alpha 8", safety="lossy"),
    Defect("alpha-differs", "resumes-if", edit(WEIGHTS, len, ALPHA_16), safety="lossy"),
    Defect("alpha-differs", "resumes-if", edit(WEIGHTS, len, RSLORA), target=SCRIPT, safety="lossy"),
    Defect("base-changed", "resumes", recorded(base="someone/another-model"), target=BASE),
    Defect("save-unfinished", "lost", both(recorded(is_overwritten=True), edit(WEIGHTS, len, {"step": "4"}))),
    Defect("base-differs", "resumes-if", target=f"--base {BASES / 'tiny-sdxl'}"),
    Defect("command-differs", "resumes-if", target=f"{SCRIPT} --rank 8"),
    Defect("custom-leftover", "repairable", sample="dblora-0.14.0", safety="exact"),
    Defect(
        "custom-leftover", "repairable", copy("scheduler.bin", "custom_checkpoint_0.pkl"), target=SCRIPT, safety="exact"
    ),
    Defect(
        "custom-leftover",
        "needs-decision",
        save("custom_checkpoint_0.pkl", {"shadow": [1]}),
        target=SCRIPT,
        safety="lossy",
    ),
    Defect("custom-leftover", "needs-decision", save("custom_checkpoint_0.pkl", None), target=SCRIPT, safety="lossy"),
    Defect("file-damaged", "needs-decision", sample="sd-lora-disk-full", safety="lossy"),
    Defect("file-damaged", "needs-decision", flip_a_bit, safety="lossy"),
    Defect("file-damaged", "needs-decision", cut("scheduler.bin"), safety="lossy"),
    Defect("file-damaged", "needs-decision", cut("scaler.pt"), "sd-lora-fp16", safety="lossy"),
    Defect("file-damaged", "needs-decision", copy("scheduler.bin", "optimizer.bin"), safety="lossy"),
    Defect(
        "file-damaged",
        "needs-decision",
        edit("optimizer.bin", lambda o: o["state"][5].pop("exp_avg_sq")),
        safety="lossy",
    ),
    Defect("file-damaged", "needs-decision", cut(WEIGHTS), "t2ilora-0.25.0", safety="lossy"),
    Defect("file-damaged", "needs-decision", cut("pytorch_model.bin"), "dblora-0.14.0", safety="lossy"),
    Defect("file-damaged", "resumes", cut("random_states_0.pkl"), safety="lossy"),
    Defect("file-damaged", "lost", cut(WEIGHTS)),
    Defect("file-damaged", "lost", edit(WEIGHTS, dict.clear)),
    Defect("folder-name", "resumes-if", renamed("best")),
    Defect("folder-name", "resumes-if", renamed("checkpoint-1")),
    Defect(
        "fp16-not-upcast",
        "resumes-if",
        None,
        "sd-lora-fp16",
        SCRIPT.replace("python", "accelerate launch --mixed_precision fp16"),
    ),
    Defect(
        "keys-conflict",
        "needs-decision",
        edit(WEIGHTS, lambda w: w.update({f"{FIRST}_B.weight": w[f"{FIRST}.up.weight"] * 2})),
    ),
    Defect("keys-not-loaded", "repairable", sample="tf4-sd-lora-te", safety="exact", libraries={"transformers": "5.6"}),
    Defect(
        "keys-not-loaded",
        "repairable",
        lambda f: rename_keys(f, lambda key: key.removeprefix("unet.")),
        target=SCRIPT,
        safety="exact",
    ),
    Defect("keys-not-loaded", "needs-decision", lambda f: rename_keys(f, lambda key: key.removeprefix("unet."))),
    Defect(
        "keys-outdated", "resumes", lambda f: rename_keys(f, lambda k: k.replace("unet.", "unet.unet.")), safety="exact"
    ),
    Defect("keys-surplus", "needs-decision", sample="dblora-0.17.0.dev0-may11-te", safety="lossy"),
    Defect(
        "keys-surplus",
        "needs-decision",
        edit(WEIGHTS, lambda w: w.update({"unet.x.alpha": torch.ones(())})),
        target=SCRIPT,
        safety="lossy",
    ),
    Defect("moments-misplaced", "repairable", lambda folder: swap_layers(folder, 1, 2), target=SCRIPT, safety="exact"),
    Defect(
        "moments-not-finite",
        "needs-decision",
        edit("optimizer.bin", lambda o: o["state"][9]["exp_avg_sq"].fill_(torch.inf)),
        safety="lossy",
    ),
    Defect("moments-underflowed", "needs-decision", sample="sd-lora-fp16-moments-underflow", safety="lossy"),
    Defect("optimizer-groups", "repairable", None, "sdxllora-0.21.4-te", "--layout dreambooth-lora-sdxl", "exact"),
    Defect("optimizer-groups", "needs-decision", None, "sdxl-lora-te", "--layout text-to-image-lora-sdxl", "lossy"),
    Defect("optimizer-mismatch", "needs-decision", drop_keys("text_encoder"), safety="lossy"),
    Defect("optimizer-missing", "repairable", remove("optimizer.bin"), "sdxl-dora-te", safety="rebuilt"),
    Defect(
        "order-unconfirmed", "resumes", edit(WEIGHTS, lambda w: [w[k].zero_() for k in w if "linear_layer.up" in k])
    ),
    Defect("pickle-unsafe", "needs-decision", edit("scheduler.bin", lambda s: s.update(x=os.getcwd)), safety="lossy"),
    Defect("precision-narrowed", "resumes", target="--mixed-precision bf16"),
    Defect("processes-differ", "resumes", sample="sd-lora-ddp", target=SCRIPT),
    Defect("processes-differ", "resumes-if", sample="sd-lora-ddp", target=f"{SCRIPT} --lr_scheduler cosine"),
    Defect("random-state-missing", "resumes", remove("random_states_0.pkl")),
    Defect("random-state-missing", "resumes-if", remove("random_states_0.pkl"), libraries=FRAGILE),
    Defect("random-state-repeated", "resumes", repeat_random_state),
    Defect("random-state-outdated", "repairable", safety="exact", libraries=FRAGILE),
    Defect("random-state-outdated", "resumes", sample="t2ilora-0.25.0", safety="exact"),
    Defect("scaler-collapsed", "needs-decision", sample="sd-lora-fp16-overflow", safety="lossy"),
    Defect("scaler-missing", "repairable", target="--mixed-precision fp16", safety="rebuilt"),
    Defect("scaler-missing", "repairable", sample="dblora-0.17.0.dev0-apr28", safety="rebuilt"),
    Defect(
        "scheduler-groups", "repairable", edit("scheduler.bin", lambda s: s["lr_lambdas"].append(None)), safety="exact"
    ),
    Defect("scheduler-missing", "repairable", remove("scheduler.bin"), safety="rebuilt"),
    Defect(
        "scheduler-missing",
        "repairable",
        both(copy("scheduler.bin", "custom_checkpoint_0.pkl"), remove("scheduler.bin")),
        target=SCRIPT,
        safety="exact",
    ),
    Defect("scheduler-missing", "needs-decision", renamed("mine"), "dblora-0.17.0.dev0-apr28"),
    Defect("script-ambiguous", "needs-decision", sample="sdxllora-0.21.4-te"),
    Defect(
        "script-custom",
        "resumes-if",
        sample=lambda folder: Trainer(SD, layers=["to_q", "to_v"]).train(2).save(folder),
        target="--layout dreambooth-lora",
    ),
    Defect("warm-start", "resumes", edit("optimizer.bin", lambda o: o["state"].clear())),
    Defect("weights-ambiguous", "repairable", copy("scheduler.bin", f"._{WEIGHTS}"), safety="exact"),
    Defect("weights-ambiguous", "needs-decision", copy(WEIGHTS, f"old_{WEIGHTS}"), safety="lossy"),
    Defect(
        "weights-ambiguous",
        "needs-decision",
        both(both(copy(WEIGHTS, "a.safetensors"), as_torch_file("b.bin")), remove(WEIGHTS)),
    ),
    Defect("weights-malformed", "lost", edit(WEIGHTS, lambda w: w.update({f"{FIRST}.up.weight": torch.ones(8, 3)}))),
    Defect(
        "weights-misnamed",
        "resumes",
        both(copy(WEIGHTS, "mine.safetensors"), remove(WEIGHTS)),
        target=SCRIPT,
        safety="exact",
    ),
    Defect("weights-misnamed", "repairable", as_torch_file(WEIGHTS), safety="exact"),
    Defect(
        "weights-misnamed",
        "repairable",
        lambda f: safetensors.torch.save_file({"w": torch.ones(1)}, f / "model.safetensors"),
        "dblora-0.19.3-te",
        safety="exact",
    ),
    Defect("weights-missing", "lost", sample="t2ilora-0.24.0"),
    Defect("weights-missing", "lost", drop_keys(f"{FIRST}.up")),
    Defect("weights-missing", "lost", both(drop_keys(FIRST), remove("optimizer.bin"))),
    Defect("state-mixed", "needs-decision", edit("scheduler.bin", lambda s: s.update(last_epoch=7, _last_lr=[1.0]))),
    Defect("weights-not-finite", "lost", edit(WEIGHTS, lambda w: w[f"{FIRST}.up.weight"].fill_(torch.nan))),
    Defect("weights-not-finite", "lost", edit(UNET, spoil), full),
    Defect("weights-not-finite", "needs-decision", edit(EMA, spoil), full, safety="lossy"),
    Defect("twin-differs", "needs-decision", add_twin_with_nan),
    Defect("weights-zeroed", "lost", zero_the_tail),
    Defect("buffer-outdated", "repairable", sample="ti-0.11.1", safety="exact"),
    Defect("buffer-outdated", "repairable", sample=inversion, safety="exact", libraries={"transformers": "4.28.1"}),
    Defect("command-differs", "resumes-if", target="-- python train_dreambooth.py --train_text_encoder"),
    Defect("command-differs", "resumes-if", target=f"{SCRIPT} --use_dora"),
    Defect("command-differs", "resumes-if", sample=full, target="-- python train_text_to_image.py"),
    Defect("config-missing", "needs-decision", sample="t2i-0.12.1-ema"),
    Defect("config-missing", "needs-decision", sample="t2i-0.12.1-ema", target=f"--base {BASES / 'tiny-sdxl'}"),
    Defect("config-missing", "repairable", sample="t2i-0.12.1-ema", target=BASE, safety="rebuilt"),
    Defect("config-missing", "repairable", remove("unet/config.json"), full, safety="rebuilt"),
    Defect("config-missing", "needs-decision", remove("unet_ema/config.json"), full, safety="lossy"),
    Defect("copy-missing", "repairable", None, "dblora-0.17.0.dev0-apr28", "--layout attn-procs", "rebuilt"),
    Defect("counters-differ", "resumes", both(remove("scheduler.bin"), both(repair, renamed("checkpoint-900")))),
    Defect("counters-differ", "resumes", edit("scheduler.bin", lambda s: s.update(last_epoch=5)), target=SCRIPT),
    Defect(
        "counters-differ",
        "needs-decision",
        edit("scheduler.bin", lambda s: s.update(last_epoch=1)),
        target=SCRIPT,
        safety="lossy",
    ),
    Defect("counters-differ", "resumes", edit_json("unet_ema/config.json", optimization_step=1), full),
    Defect("ema-mismatch", "needs-decision", edit(EMA, dict.popitem), full, safety="lossy"),
    Defect("ema-mismatch", "lost", both(edit(UNET, dict.popitem), remove("optimizer.bin")), full),
    Defect("ema-missing", "repairable", drop_ema, full, "-- python train_text_to_image.py --use_ema", "rebuilt"),
    Defect("ema-outdated", "repairable", sample="t2i-0.12.1-ema", target=BASE, safety="exact"),
    Defect("ema-outdated", "repairable", sample="t2i-0.12.1-ema", target="--layout accelerate", safety="exact"),
    Defect(
        "ema-outdated",
        "repairable",
        edit_json("unet_ema/config.json", _diffusers_version="0.13.0.dev0", min_decay=0.9999),
        full,
        safety="exact",
    ),
    Defect("file-damaged", "lost", cut(UNET), full),
    Defect("file-damaged", "needs-decision", both(drop_ema, lambda f: rename_keys(f, "x.{}".format, UNET)), full),
    Defect("file-damaged", "needs-decision", write("unet/config.json", "{}"), full, safety="lossy"),
    Defect("file-damaged", "needs-decision", edit_json("unet/config.json", in_channels=9), full, safety="lossy"),
    Defect("file-damaged", "lost", remove(UNET), full),
    Defect("file-damaged", "needs-decision", cut(EMA), full, safety="lossy"),
    Defect("file-damaged", "needs-decision", remove(EMA), full, safety="lossy"),
    Defect("file-damaged", "needs-decision", cut("unet/config.json"), full, safety="lossy"),
    Defect("file-damaged", "needs-decision", cut("unet_ema/config.json"), full, safety="lossy"),
    Defect("file-damaged", "needs-decision", both(drop_ema, cut("unet/config.json")), full),
    Defect("file-damaged", "needs-decision", write("optimizer.bin", "version https://git-lfs.github.com/spec/v1")),
    Defect("file-damaged", "lost", lambda folder: next(folder.glob("unet/*-00002-of-*")).unlink(), sharded),
    Defect("file-damaged", "repairable", cut(INDEX), sharded, safety="exact"),
    Defect("file-damaged", "repairable", edit_json(INDEX, weight_map={"a": "../../b"}), sharded, safety="exact"),
    Defect("index-outdated", "repairable", remove(INDEX), sharded, safety="rebuilt"),
    Defect("index-outdated", "needs-decision", both(drop_from_a_shard, remove("optimizer.bin")), sharded),
    Defect("keys-leaked", "resumes-if", leak("module."), plain),
    Defect("keys-leaked", "repairable", leak("_orig_mod."), inversion, "-- python textual_inversion.py", "exact"),
    Defect("lone-file", "needs-decision", lambda folder: (folder / WEIGHTS).rename(folder.parent / WEIGHTS)),
    Defect("lora-attached", "repairable", sample=attached, safety="exact"),
    Defect(
        "lora-attached", "needs-decision", copy("text_encoder/model.safetensors", WEIGHTS), attached, safety="lossy"
    ),
    Defect("optimizer-mismatch", "needs-decision", drop_keys("mid_block")),
    Defect("optimizer-mismatch", "needs-decision", both(drop_ema, edit(UNET, dict.popitem)), full),
    Defect("optimizer-mismatch", "needs-decision", edit("optimizer.bin", train_tokens)),
    Defect(
        "base-differs",
        "needs-decision",
        both(drop_ema, both(edit(UNET, dict.popitem), remove("optimizer.bin"))),
        full,
        BASE,
    ),
    Defect("file-damaged", "lost", lambda folder: shutil.rmtree(folder / "unet"), full),
    Defect("script-broken", "resumes-if", sample=control_flux),
    Defect("script-broken", "resumes-if", sample=flux_with_text_encoder),
    Defect("script-outdated", "needs-decision", sample="dblora-0.19.3-te", libraries={"diffusers": "0.19.3"}),
    Defect("settings-overridden", "resumes", target=f"{SCRIPT} --learning_rate 1e-6"),
    Defect("alpha-varies", "resumes-if", edit(WEIGHTS, len, PATTERNED), target=SCRIPT),
    Defect("resumes-elsewhere", "resumes-if", target=f"{SCRIPT} --resume_from_checkpoint checkpoint-2/"),
    Defect("logs-differ", "resumes", logged, target=f"-- python {__file__} --lr_scheduler linear"),
    Defect("unchecked", "resumes", target=SCRIPT),
    Defect("file-missing", "needs-decision", remove("custom_checkpoint_0.pkl"), second_of_two),
    Defect("keys-changed", "needs-decision", leak("module."), second_of_two),
]
DEFECTS += [Defect(*case) for case in sharded_cases()]
