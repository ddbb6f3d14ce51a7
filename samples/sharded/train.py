"""Train a tiny Llama under a sharding engine on CPU ranks, or in one plain process. README.md has the commands.

Every rank sees the same batch, so a run takes the same steps whatever its number of processes.
"""

import argparse
import os
from pathlib import Path

import accelerate
import safetensors.torch
import torch
import transformers

SAVED_AT, LAST = 2, 3
BATCH = torch.arange(16).reshape(2, 8) * 7 % 15


def build(lora):
    """Sizes are odd, so that shards are uneven. Without a LoRA, the embeddings are tied."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 15, "hidden_size": 8, "intermediate_size": 11, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=not lora, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=6, target_modules=["q_proj", "v_proj"]))
    return model


def optimizer_of(model):
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    groups = [
        {"params": [p for name, p in trained if "norm" not in name]},
        {"params": [p for name, p in trained if "norm" in name], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], lr=0.01)


def allow_fsdp_on_a_cpu():
    """accelerate turns FSDP on only where it finds an accelerator. All that follows is its own code."""
    real_init = accelerate.state.AcceleratorState.__init__

    def init(self, *args, **kwargs):
        real_init(self, *args, **kwargs)
        if plugin := kwargs.get("fsdp_plugin"):
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, plugin
            accelerate.PartialState().distributed_type = self.distributed_type

    accelerate.state.AcceleratorState.__init__ = init


def allow_deepspeed_on_a_cpu():
    """With no accelerator, accelerate picks no backend for DeepSpeed, and each process believes it is alone."""
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)


def zero_config(args):
    return {
        "train_micro_batch_size_per_gpu": len(BATCH),
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": args.bf16},
        "zero_optimization": {
            "stage": int(args.engine[-1]),
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
            "stage3_param_persistence_threshold": 0,  # Else weights this small are never split.
        },
    }


def record(args, model, step):
    """The trained weights that the processes hold, gathered by the engine itself."""
    weights = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if args.engine.startswith("zero"):
            from deepspeed.utils import safe_get_full_fp32_param

            whole = safe_get_full_fp32_param(parameter)
        else:
            whole = parameter.full_tensor() if args.engine.startswith("fsdp") else parameter
        weights[name.removeprefix("module.")] = whole.detach().clone()
    if os.environ.get("RANK", "0") == "0" and step >= SAVED_AT:
        args.output_dir.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(weights, args.output_dir / f"truth-{step}.safetensors")


def with_accelerate(args):
    plugins = {}
    if args.engine.startswith("fsdp"):
        plugins["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=args.kind)
    elif args.engine.startswith("zero"):
        plugins["deepspeed_plugin"] = accelerate.DeepSpeedPlugin(hf_ds_config=zero_config(args))
    accelerator = accelerate.Accelerator(cpu=not args.engine.startswith("zero"), **plugins)
    model = build(args.lora)
    optimizer = optimizer_of(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    if args.resume_from_checkpoint:
        accelerator.load_state(args.resume_from_checkpoint)
    for step in range(SAVED_AT + 1 if args.resume_from_checkpoint else 1, LAST + 1):
        accelerator.backward(model(input_ids=BATCH, labels=BATCH).loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        record(args, model, step)
        if step == SAVED_AT:
            accelerator.save_state(args.output_dir / f"checkpoint-{step}")


def with_trainer(args):
    class Recorder(transformers.TrainerCallback):
        def on_step_end(self, _, state, control, model, **__):
            record(args, model, state.global_step)

    class Trainer(transformers.Trainer):
        def _save_checkpoint(self, *given, **named):
            if self.state.global_step == SAVED_AT:
                super()._save_checkpoint(*given, **named)

    engine = {}
    if args.engine.startswith("fsdp"):
        engine = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": args.kind}}
    elif args.engine.startswith("zero"):
        engine = {"deepspeed": zero_config(args)}
    arguments = transformers.TrainingArguments(
        str(args.output_dir),
        max_steps=LAST,
        save_steps=SAVED_AT,
        per_device_train_batch_size=len(BATCH),
        learning_rate=0.01,
        weight_decay=0.01,
        max_grad_norm=0.0,
        optim="adamw_torch",
        use_cpu=not args.engine.startswith("zero"),
        report_to=[],
        disable_tqdm=True,
        **engine,
    )
    labels = BATCH[0].clone()
    labels[0] = -100  # It is never predicted, but an older Trainer counts it when it averages the loss.
    rows = [{"input_ids": BATCH[0], "labels": labels}] * 64
    trainer = Trainer(build(args.lora), arguments, train_dataset=rows, callbacks=[Recorder()])
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)


def with_deepspeed(args):
    import deepspeed

    model = build(args.lora)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer_of(model), config=zero_config(args))
    if args.resume_from_checkpoint:
        engine.load_checkpoint(args.resume_from_checkpoint)
    for step in range(engine.global_steps + 1, LAST + 1):
        engine.backward(engine(input_ids=BATCH, labels=BATCH).loss)
        engine.step()
        record(args, model, step)
        if step <= SAVED_AT:
            engine.save_checkpoint(args.output_dir / "saves", exclude_frozen_parameters=args.lora)
        if step == SAVED_AT and args.lora and engine.global_rank == 0:
            model.save_pretrained(args.output_dir / "saves")  # The common mistake: nothing has gathered the weights.


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["none", "fsdp", "fsdp-full", "zero1", "zero2", "zero3"], default="none")
    parser.add_argument("--loop", choices=["accelerate", "trainer", "deepspeed"], default="accelerate")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--resume_from_checkpoint")
    args = parser.parse_args(words)
    args.kind = "FULL_STATE_DICT" if args.engine == "fsdp-full" else "SHARDED_STATE_DICT"
    if args.engine.startswith("fsdp"):
        allow_fsdp_on_a_cpu()
    elif args.engine.startswith("zero"):
        allow_deepspeed_on_a_cpu()
    {"accelerate": with_accelerate, "trainer": with_trainer, "deepspeed": with_deepspeed}[args.loop](args)


if __name__ == "__main__":
    main()
