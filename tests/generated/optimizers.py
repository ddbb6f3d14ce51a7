"""The optimizers, parameter groups and schedulers of train.py."""

import importlib

import torch
from diffusers.optimization import get_scheduler
from torch.optim import lr_scheduler

# For each optimizer: its module, its class and its settings.
_OPTIMIZERS = {
    "adamw": ("torch.optim", "AdamW", {}),
    "adamw_fused": ("torch.optim", "AdamW", {"fused": True}),
    "adam_l2": ("torch.optim", "Adam", {"weight_decay": 0.1}),
    "amsgrad": ("torch.optim", "AdamW", {"amsgrad": True, "betas": (0.8, 0.95)}),
    "sgd": ("torch.optim", "SGD", {}),
    "nesterov": ("torch.optim", "SGD", {"momentum": 0.9, "nesterov": True}),
    "rmsprop": ("torch.optim", "RMSprop", {"momentum": 0.5, "centered": True}),
    "adagrad": ("torch.optim", "Adagrad", {}),
    "adadelta": ("torch.optim", "Adadelta", {}),
    "adamax": ("torch.optim", "Adamax", {}),
    "nadam": ("torch.optim", "NAdam", {}),
    "radam": ("torch.optim", "RAdam", {}),
    "adafactor": ("transformers.optimization", "Adafactor", {"relative_step": False, "scale_parameter": False}),
    "torch_adafactor": ("torch.optim", "Adafactor", {}),
    "prodigy": ("prodigyopt", "Prodigy", {"d0": 1e-3}),
    "handwritten": (__name__, "SignMomentum", {}),
    "adamw_8bit": ("bitsandbytes.optim", "AdamW8bit", {"min_8bit_size": 32}),
    "ademamix": ("bitsandbytes.optim", "AdEMAMix", {}),
}


class SignMomentum(torch.optim.Optimizer):
    """An optimizer whose state and settings have names that no library uses."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "smoothing": 0.9})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state.update(velocity=torch.zeros_like(parameter), updates=0)
                state["updates"] += 1
                state["velocity"].lerp_(parameter.grad, 1 - group["smoothing"])
                parameter.sub_(state["velocity"].sign(), alpha=group["lr"])


def _groups(model, args):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if args.grouping == "one":
        return list(trained.values())
    if args.grouping == "all_parameters":
        return list(model.parameters())
    if args.grouping == "reversed":
        return list(reversed(trained.values()))

    groups = {}
    for name, parameter in trained.items():
        if args.grouping == "lora_plus":
            key = "lora_B" in name
            settings = {"lr": args.learning_rate * 4} if key else {}
        elif args.grouping == "decay":
            key = parameter.ndim < 2
            settings = {"weight_decay": 0.0 if key else 0.05}
        else:
            key = name.removeprefix("base_model.model.").split(".attn")[0].split(".")[:2]
            key = ".".join(key) if key[-1].isdigit() else key[0]
            settings = {"lr": args.learning_rate * 0.9 ** len(groups)}
        groups.setdefault(key, {"params": [], **settings})["params"].append(parameter)
    return list(groups.values())


def optimizer_for(model, args):
    module, name, settings = _OPTIMIZERS[args.optimizer]
    optimizer_class = getattr(importlib.import_module(module), name)
    return optimizer_class(_groups(model, args), lr=args.learning_rate, **settings)


def scheduler_for(optimizer, args):
    """Each of these schedules changes the rate after the resume, so that a wrong position shows in the weights."""
    name, steps = args.lr_scheduler, args.max_train_steps
    if name == "none":
        return None
    if name in ("linear", "cosine"):
        return get_scheduler(name, optimizer, num_warmup_steps=args.lr_warmup_steps, num_training_steps=steps)
    if name == "lambda":
        return lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)
    if name == "cosine_annealing":
        return lr_scheduler.CosineAnnealingLR(optimizer, steps)
    if name == "warm_restarts":
        return lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=3, T_mult=2)
    if name == "sequential":
        phases = [lr_scheduler.LinearLR(optimizer, 0.5, total_iters=3), lr_scheduler.ExponentialLR(optimizer, 0.8)]
        return lr_scheduler.SequentialLR(optimizer, phases, milestones=[3])
    if name == "one_cycle":
        peaks = [group["lr"] for group in optimizer.param_groups]
        has_betas = len(optimizer.defaults.get("betas", ())) == 2
        return lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=steps + 1, pct_start=0.4, cycle_momentum=has_betas)
    if name == "plateau":
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.9)
    return lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
