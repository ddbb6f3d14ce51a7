"""Sharded folders for the harness in tests/rules, as the fields of a `Defect`."""

from tests.rules.causes import copy, edit_json, remove, write
from tests.trainers.sharded.support import (
    MODEL,
    OPTIMIZER,
    PARTITION,
    age_a_shard,
    delete,
    edit_store,
    flip_a_weight,
    sample,
    shorten,
)

FSDP, TRAINER, BARE = sample("fsdp"), sample("zero3-trainer-lora"), sample("zero3-lora")


def _drop_a_setting(optimizer):
    for group in optimizer["param_groups"]:
        del group["decoupled_weight_decay"]


def _spoil(model):
    model["model.norm.weight"][-1] = float("nan")


def cases():
    """Code, verdict, cause, sample, target, and the safety of the fix."""
    older = PARTITION.format(1).replace("step2", "step1")
    return [
        ("shards-missing", "lost", remove(f"{MODEL}/__1_0.distcp"), FSDP),
        ("shards-missing", "lost", remove(f"{MODEL}/.metadata"), FSDP),
        ("shards-missing", "lost", delete(MODEL), FSDP),
        ("shards-missing", "needs-decision", remove(f"{OPTIMIZER}/__0_0.distcp"), FSDP),
        ("shards-missing", "needs-decision", delete(OPTIMIZER), FSDP),
        ("shards-missing", "needs-decision", remove("optimizer.bin"), sample("fsdp-full-trainer")),
        ("shards-missing", "resumes", remove("random_states_1.pkl"), FSDP),
        ("shards-missing", "needs-decision", remove(PARTITION.format(1)), TRAINER),
        ("shards-missing", "lost", remove(PARTITION.format(0)), sample("zero3-trainer")),
        ("shards-missing", "lost", delete("global_step2"), sample("zero3-trainer")),
        ("shards-damaged", "lost", shorten(f"{MODEL}/__0_0.distcp", 1), FSDP),
        ("shards-damaged", "lost", shorten(f"{MODEL}/.metadata", 100), FSDP),
        ("shards-damaged", "lost", flip_a_weight, FSDP),
        ("shards-damaged", "lost", copy(f"{MODEL}/__0_0.distcp", f"{MODEL}/__1_0.distcp"), FSDP),
        ("shards-damaged", "lost", copy(f"{OPTIMIZER}/.metadata", f"{MODEL}/.metadata"), FSDP),
        ("shards-damaged", "needs-decision", write(f"{MODEL}/__1_0.distcp", "version https://git-lfs.x"), FSDP),
        ("shards-damaged", "needs-decision", shorten(f"{OPTIMIZER}/__1_0.distcp", 5000), FSDP),
        ("shards-damaged", "needs-decision", shorten(PARTITION.format(1), 500), TRAINER),
        ("shards-mixed", "needs-decision", age_a_shard, FSDP),
        ("shards-mixed", "needs-decision", copy(older, PARTITION.format(1)), BARE),
        ("latest-wrong", "repairable", remove("latest"), TRAINER, "", "rebuilt"),
        ("latest-wrong", "repairable", write("latest", "global_step500"), TRAINER, "", "exact"),
        ("latest-wrong", "needs-decision", write("latest", ""), BARE, "", "lossy"),
        ("latest-wrong", "needs-decision", remove(PARTITION.format(1)), BARE, "", "lossy"),
        ("latest-wrong", "resumes", write("latest", "global_step1"), BARE, "", "lossy"),
        ("latest-wrong", "resumes", remove("latest"), sample("zero2-bf16"), "", "rebuilt"),
        ("world-size-differs", "resumes-if", None, TRAINER, "-- deepspeed --num_gpus 4 train.py"),
        ("world-size-differs", "resumes-if", None, FSDP, "-- python train.py"),
        ("adapter-empty", "resumes", None, BARE),
        ("moments-absent", "resumes", edit_store(OPTIMIZER, lambda store: store["state"].popitem()), FSDP),
        ("settings-absent", "resumes-if", edit_store(OPTIMIZER, _drop_a_setting), FSDP),
        ("weights-not-finite", "lost", edit_store(MODEL, _spoil), FSDP),
        ("optimizer-mismatch", "needs-decision", edit_store(MODEL, lambda store: store.pop("model.norm.weight")), FSDP),
        ("scheduler-missing", "resumes-if", remove("scheduler.bin"), FSDP, "", None),
        ("step-missing", "repairable", remove("trainer_state.json"), TRAINER, "", "rebuilt"),
        ("step-misrecorded", "repairable", edit_json("trainer_state.json", global_step=9), TRAINER, "", "exact"),
        ("scheduler-missing", "repairable", remove("scheduler.pt"), TRAINER, "", "rebuilt"),
    ]
