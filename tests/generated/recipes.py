"""Draw the recipe of a healthy training run from a seed. This module imports no training library."""

import random
from dataclasses import asdict, dataclass

EARLIER_STEP, RESUME_STEP, LATER_STEP = 2, 4, 6

LORAS = {"lora", "dora", "rslora"}
RANKED_ADAPTERS = LORAS | {"vera", "loha", "lokr"}
ADAPTERS = RANKED_ADAPTERS | {"ia3"}
TRAINERS = {"trainer", "trainer_given_optimizer"}
LORA_HOOKS = {"lora_hooks", "lora_hooks_with_metadata"}
BITSANDBYTES = {"adamw_8bit", "ademamix"}
# The optimizers and schedules that the Trainer can build by itself, with its names for them.
TRAINER_OPTIMIZERS = {"adamw": "adamw_torch", "adamw_fused": "adamw_torch_fused", "adafactor": "adafactor"}
TRAINER_SCHEDULES = {"linear", "cosine"}

# The values of each axis, with their weights. Cheap models and common choices are drawn more often.
AXES = {
    "saving": {
        "safetensors": 5,
        "bin": 4,
        "lora_hooks": 1,
        "lora_hooks_with_metadata": 2,
        "pretrained_hooks": 1,
        "peft_hooks": 3,
        "trainer": 2,
        "trainer_given_optimizer": 2,
    },
    "model": {"plain": 16, "llama": 4, "flux": 2, "hunyuan_video": 1, "unet": 1},
    "adapter": {"none": 4, "lora": 6, "dora": 1, "rslora": 1, "vera": 1, "ia3": 1, "loha": 1, "lokr": 1},
    "alpha": {4: 1, 16: 1},
    "optimizer": {
        "adamw": 7,
        "adamw_fused": 2,
        "adam_l2": 2,
        "amsgrad": 1,
        "sgd": 1,
        "nesterov": 1,
        "rmsprop": 1,
        "adagrad": 1,
        "adadelta": 1,
        "adamax": 1,
        "nadam": 1,
        "radam": 1,
        "adafactor": 1,
        "torch_adafactor": 1,
        "prodigy": 2,
        "handwritten": 1,
        "adamw_8bit": 0.5,
        "ademamix": 0.5,
    },
    "scheduler": {
        "none": 2,
        "linear": 2,
        "cosine": 1,
        "lambda": 1,
        "cosine_annealing": 1,
        "warm_restarts": 1,
        "sequential": 1,
        "one_cycle": 1,
        "plateau": 1,
        "by_epoch": 1,
    },
    "scheduler_saving": {"prepared": 3, "registered": 1},
    "grouping": {"one": 3, "lora_plus": 2, "by_block": 1, "decay": 1, "all_parameters": 1, "reversed": 1},
    "wrapping": {"none": 4, "compile": 1, "module": 1},
    "precision": {"fp32": 5, "bf16": 1, "bf16_weights": 1, "fp16": 2},
    "resume_by": {"latest": 1, "path": 1},
    "written_under": {"no_hook": 3, "hook": 1},
}


def _all_but(axis, values):
    return set(AXES[axis]) - set(values)


# Combinations that make no training script. A recipe is never drawn if each listed axis has one of the listed values.
# No entry here may be about ckptfix.
IMPOSSIBLE = {
    "save_lora_weights belongs to diffusers' models": {"saving": LORA_HOOKS, "model": {"plain", "llama"}},
    "save_lora_weights saves only a LoRA": {"saving": LORA_HOOKS, "adapter": _all_but("adapter", LORAS)},
    "a plain module has no save_pretrained": {"saving": {"pretrained_hooks"}, "model": {"plain"}},
    "a whole model's save_pretrained is for full fine-tunes": {"saving": {"pretrained_hooks"}, "adapter": ADAPTERS},
    "PEFT's save_pretrained needs an adapter": {"saving": {"peft_hooks"}, "adapter": {"none"}},
    "the Trainer has no diffusion loss": {"saving": TRAINERS, "model": {"flux", "hunyuan_video", "unet"}},
    "the Trainer builds only optimizers that it knows": {
        "saving": {"trainer"},
        "optimizer": _all_but("optimizer", TRAINER_OPTIMIZERS),
    },
    "the Trainer builds only schedules that it knows": {
        "saving": {"trainer"},
        "scheduler": _all_but("scheduler", TRAINER_SCHEDULES),
    },
    "the Trainer's optimizer is grouped by decay": {"saving": {"trainer"}, "grouping": _all_but("grouping", {"decay"})},
    "the Trainer steps a scheduler at each step": {"saving": TRAINERS, "scheduler": {"none", "plateau", "by_epoch"}},
    "the Trainer saves its scheduler by itself": {"saving": TRAINERS, "scheduler_saving": {"registered"}},
    "the Trainer can't load an adapter into a wrapped model": {
        "saving": TRAINERS,
        "adapter": ADAPTERS,
        "wrapping": {"compile", "module"},
    },
    "there is no scheduler to register": {"scheduler": {"none"}, "scheduler_saving": {"registered"}},
    "only a LoRA's alpha is varied": {"adapter": _all_but("adapter", LORAS), "alpha": {16}},
    "LoRA+ needs a LoRA": {"adapter": _all_but("adapter", LORAS), "grouping": {"lora_plus"}},
    "Prodigy refuses groups with different rates": {"optimizer": {"prodigy"}, "grouping": {"lora_plus", "by_block"}},
}


@dataclass(frozen=True)
class Recipe:
    saving: str
    model: str
    adapter: str
    alpha: int
    optimizer: str
    scheduler: str
    scheduler_saving: str
    grouping: str
    wrapping: str
    precision: str
    resume_by: str
    written_under: str
    seed: int
    rank: int = 4
    rate_factor: float = 1.0

    def __str__(self):
        return " ".join(f"{axis}={getattr(self, axis)}" for axis in AXES)

    def values(self):
        """Return the pairs of an axis and its value."""
        return {(axis, value) for axis, value in asdict(self).items() if axis in AXES}

    def flags(self):
        """Return the flags of train.py. They have diffusers' names wherever its scripts have such a flag."""
        rate = 1.0 if self.optimizer in ("prodigy", "adadelta") else 0.004
        flags = {
            "model": self.model,
            "adapter": self.adapter,
            "optimizer": self.optimizer,
            "learning_rate": rate * self.rate_factor,
            "lr_scheduler": self.scheduler,
            "scheduler_saving": self.scheduler_saving,
            "grouping": self.grouping,
            "wrapping": self.wrapping,
            "saving": self.saving,
            "mixed_precision": self.precision if self.precision in ("bf16", "fp16") else "no",
            "seed": self.seed,
        }
        if self.adapter in RANKED_ADAPTERS:
            flags["rank"] = self.rank
        if self.adapter in LORAS:
            flags |= {"adapter": "lora", "lora_alpha": self.alpha}
        words = [word for flag, value in flags.items() for word in (f"--{flag}", str(value))]
        if self.adapter in ("dora", "rslora"):
            words.append(f"--use_{self.adapter}")
        if self.precision == "bf16_weights":
            words.append("--bf16_weights")
        return words


def _is_possible(chosen):
    return not any(all(chosen.get(axis) in values for axis, values in rule.items()) for rule in IMPOSSIBLE.values())


def draw(seed):
    """Return the recipe of a seed. It does not depend on what is installed."""
    generator = random.Random(seed)
    chosen = {}
    for axis, weights in AXES.items():
        possible = [value for value in weights if _is_possible(chosen | {axis: value})]
        chosen[axis] = generator.choices(possible, [weights[value] for value in possible])[0]
    return Recipe(**chosen, seed=seed)


def covering_seeds():
    """Return a few seeds that have every value of every axis between them, but for bitsandbytes' optimizers."""
    recipes = [recipe for recipe in map(draw, range(400)) if recipe.optimizer not in BITSANDBYTES]
    values = {recipe: recipe.values() for recipe in recipes}
    missing = set().union(*values.values())
    # The most usual run is always the last of them. Some damages leave evidence only in such a run.
    usual = {("adapter", "lora"), ("optimizer", "adamw"), ("precision", "fp32"), ("saving", "lora_hooks_with_metadata")}
    first = next(recipe for recipe in recipes if usual <= values[recipe])
    seeds = [first.seed]
    missing -= values[first]
    while missing:
        # Among recipes that add as much, the one with the cheapest model is taken.
        best = max(recipes, key=lambda recipe: (len(values[recipe] & missing), AXES["model"][recipe.model]))
        seeds.append(best.seed)
        missing -= values[best]
    return seeds[::-1]
