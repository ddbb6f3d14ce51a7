"""The training script of every generated run. Its flags are the recipe.

Its last line of output holds each step's loss, a hash of the final weights and the optimizer's final settings.
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path

import diffusers.loaders
import peft
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers.utils import convert_state_dict_to_diffusers, convert_unet_state_dict_to_peft

sys.path.append(str(Path(__file__).parents[2]))

from tests.generated import models, optimizers, recipes

STEPS_PER_EPOCH = 3
REPORTED_SETTINGS = ("lr", "betas", "eps", "weight_decay", "momentum", "amsgrad")
LORA_LOADERS = {
    "unet": "StableDiffusionLoraLoaderMixin",
    "flux": "FluxLoraLoaderMixin",
    "hunyuan_video": "HunyuanVideoLoraLoaderMixin",
}


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--resume_from_checkpoint")
    parser.add_argument("--model", required=True)
    parser.add_argument("--adapter", required=True)
    parser.add_argument("--rank", type=int)
    parser.add_argument("--lora_alpha", type=int)
    parser.add_argument("--use_dora", action="store_true")
    parser.add_argument("--use_rslora", action="store_true")
    parser.add_argument("--optimizer", required=True)
    parser.add_argument("--learning_rate", type=float, required=True)
    parser.add_argument("--grouping", required=True)
    parser.add_argument("--lr_scheduler", required=True)
    parser.add_argument("--lr_warmup_steps", type=int, default=1)
    parser.add_argument("--scheduler_saving", required=True)
    parser.add_argument("--wrapping", required=True)
    parser.add_argument("--mixed_precision", required=True)
    parser.add_argument("--bf16_weights", action="store_true")
    parser.add_argument("--saving", required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--max_train_steps", type=int, default=6)
    parser.add_argument("--checkpointing_steps", type=int, default=2)
    return parser.parse_args()


def add_cpu_scaler(accelerator, args):
    """accelerate makes no gradient scaler on a CPU. With this one, it takes the same path as on a GPU."""
    if args.mixed_precision == "fp16" and accelerator.scaler is None:
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler("cpu")


def register_hooks(accelerator, model, args):
    """Save and load the weights in place of accelerate, the way that diffusers' and PEFT's example scripts do."""
    component = {"unet": "unet", "llama": "language_model"}.get(args.model, "transformer")

    def save(_, weights, folder):
        weights.clear()
        if args.saving == "peft_hooks":
            model.save_pretrained(folder)
        elif args.saving == "pretrained_hooks":
            model.save_pretrained(Path(folder, component))
        else:
            layers = peft.get_peft_model_state_dict(model)
            if args.model == "unet":
                layers = convert_state_dict_to_diffusers(layers)
            parts = {f"{component}_lora_layers": layers}
            if args.saving == "lora_hooks_with_metadata":
                parts[f"{component}_lora_adapter_metadata"] = model.peft_config["default"].to_dict()
            getattr(diffusers.loaders, LORA_LOADERS[args.model]).save_lora_weights(folder, **parts)

    def load(prepared_models, folder):
        prepared_models.clear()
        if args.saving == "peft_hooks":
            peft.set_peft_model_state_dict(model, peft.load_peft_weights(folder, device="cpu"))
        elif args.saving == "pretrained_hooks":
            # Without a config.json, LlamaForCausalLM itself would build its default model of 7 billion weights.
            model_class = transformers.AutoModelForCausalLM if args.model == "llama" else type(model)
            model.load_state_dict(model_class.from_pretrained(folder, subfolder=component).state_dict())
        else:
            saved = getattr(diffusers.loaders, LORA_LOADERS[args.model]).lora_state_dict(folder)
            saved = saved[0] if args.model == "unet" else saved
            prefix = f"{component}."
            layers = {key.removeprefix(prefix): value for key, value in saved.items() if key.startswith(prefix)}
            peft.set_peft_model_state_dict(model, convert_unet_state_dict_to_peft(layers))

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def checkpoint_to_load(args):
    if args.resume_from_checkpoint != "latest":
        return args.resume_from_checkpoint and Path(args.resume_from_checkpoint)
    return max(Path(args.output_dir).glob("checkpoint-*"), key=step_of, default=None)


def step_of(checkpoint):
    return int(checkpoint.name.split("-")[1])


def train_with_accelerate(model, args):
    accelerator = Accelerator(cpu=True, mixed_precision=args.mixed_precision)
    add_cpu_scaler(accelerator, args)
    if args.saving not in ("safetensors", "bin"):
        register_hooks(accelerator, model, args)
    optimizer = optimizers.optimizer_for(model, args)
    scheduler = optimizers.scheduler_for(optimizer, args)
    prepared_model, optimizer = accelerator.prepare(models.wrapped(model, args), optimizer)
    if scheduler and args.scheduler_saving == "registered":
        accelerator.register_for_checkpointing(scheduler)
    elif scheduler:
        scheduler = accelerator.prepare(scheduler)

    steps_taken = 0
    if checkpoint := checkpoint_to_load(args):
        accelerator.load_state(str(checkpoint))
        steps_taken = step_of(checkpoint)

    losses = {}
    for step in range(steps_taken + 1, args.max_train_steps + 1):
        loss = models.loss(prepared_model, args, step)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.item()
        if args.lr_scheduler == "plateau":
            scheduler.step(losses[step])
        elif scheduler and (args.lr_scheduler != "by_epoch" or step % STEPS_PER_EPOCH == 0):
            scheduler.step()
        if step % args.checkpointing_steps == 0:
            folder = Path(args.output_dir, f"checkpoint-{step}")
            accelerator.save_state(str(folder), safe_serialization=args.saving != "bin")
    return losses, optimizer


def train_with_trainer(model, args):
    settings, optimizer, scheduler = {}, None, None
    if args.saving == "trainer":
        settings = {"optim": recipes.TRAINER_OPTIMIZERS[args.optimizer], "lr_scheduler_type": args.lr_scheduler}
    else:
        optimizer = optimizers.optimizer_for(model, args)
        scheduler = optimizers.scheduler_for(optimizer, args)
    arguments = transformers.TrainingArguments(
        args.output_dir,
        max_steps=args.max_train_steps,
        save_steps=args.checkpointing_steps,
        learning_rate=args.learning_rate,
        warmup_steps=args.lr_warmup_steps,
        weight_decay=0.05,
        per_device_train_batch_size=4,
        seed=args.seed,
        fp16=args.mixed_precision == "fp16",
        bf16=args.mixed_precision == "bf16",
        use_cpu=True,
        logging_steps=1,
        logging_nan_inf_filter=False,
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
        **settings,
    )
    rows = [{"input_ids": row, "labels": row} for row in models.text(args.seed, rows=4 * STEPS_PER_EPOCH)]
    trainer = transformers.Trainer(
        models.wrapped(model, args), arguments, train_dataset=rows, optimizers=(optimizer, scheduler)
    )
    add_cpu_scaler(trainer.accelerator, args)
    losses = {}

    class LossRecorder(transformers.TrainerCallback):
        def on_log(self, _, state, control, logs, **__):
            if "loss" in logs:
                losses[state.global_step] = logs["loss"]

    trainer.add_callback(LossRecorder())
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint == "latest" or args.resume_from_checkpoint)
    return losses, trainer.optimizer


def main():
    args = parse_args()
    set_seed(args.seed)
    model = models.trained_model(args)
    train = train_with_trainer if args.saving in recipes.TRAINERS else train_with_accelerate
    losses, optimizer = train(model, args)
    weights = torch.cat([parameter.detach().float().flatten() for parameter in model.parameters()])
    counts = [int(state["step"]) for state in optimizer.state.values() if "step" in state]
    result = {
        "optimizer_steps": max(counts, default=0),
        "losses": losses,
        "weights": hashlib.sha256(weights.numpy().tobytes()).hexdigest(),
        "is_finite": bool(weights.isfinite().all()),
        "settings": [{name: group.get(name) for name in REPORTED_SETTINGS} for group in optimizer.param_groups],
    }
    print(f"RESULT {json.dumps(result, default=float)}")


if __name__ == "__main__":
    main()
