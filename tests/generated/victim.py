"""A copy of a healthy run that is about to be damaged, and access to its files through the real libraries."""

import random
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from tests.generated.recipes import EARLIER_STEP
from tests.generated.runs import Run

RANDOM_STATE_FILES = ("random_states_0.pkl", "rng_state.pth")
_FILE_PATTERNS = {
    "weights": ("*.safetensors", "*/*.safetensors", "pytorch_model.bin"),
    "optimizer": ("optimizer.*",),
    "scheduler": ("scheduler.*", "custom_checkpoint_0.pkl"),
    "scaler": ("scaler.pt",),
    "random-state": RANDOM_STATE_FILES,
    "trainer-state": ("trainer_state.json",),
    "config": ("adapter_config.json", "config.json", "*/config.json"),
}


def _find(checkpoint, part):
    return next((file for pattern in _FILE_PATTERNS[part] for file in checkpoint.glob(pattern)), None)


def load(file):
    if file.suffix == ".safetensors":
        return safetensors.torch.load(file.read_bytes())
    return torch.load(file, weights_only=False)  # The generator wrote it a moment ago.


@contextmanager
def editing(file):
    """Yield what a file holds, and then write it back as a well-formed file."""
    contents = load(file)
    yield contents
    if file.suffix == ".safetensors":
        with safetensors.safe_open(file, "pt") as opened:
            metadata = opened.metadata()
        file.write_bytes(safetensors.torch.save(dict(sorted(contents.items())), metadata))
    else:
        torch.save(contents, file)


@dataclass
class Victim:
    run: Run
    later_checkpoint: Path  # The unbroken twin's last save. It is outside the run's folder.
    random: random.Random
    is_command_changed: bool = False

    def file(self, part):
        """Return the checkpoint's file for a part of the state, or None if this run saves none."""
        return _find(self.run.checkpoint(), part)

    def earlier_file(self, part):
        return _find(self.run.checkpoint(EARLIER_STEP), part)

    def later_file(self, part):
        return _find(self.later_checkpoint, part)

    def other_run_file(self, part):
        """Return the file of the same step from a run with another seed and learning rate."""
        recipe = self.run.recipe
        return self.file_of_recipe(replace(recipe, seed=recipe.seed + 1, rate_factor=0.5), part)

    def file_of_recipe(self, recipe, part):
        other = Run(recipe, self.later_checkpoint.with_name(f"other-seed-{recipe.seed}-rank-{recipe.rank}"))
        if not other.folder.exists() and (error := other.start().error):
            raise RuntimeError(f"the other run can't be trained: {error}")
        return _find(other.checkpoint(), part)

    def trained_key(self):
        """Return the key of a tensor that has changed since the earlier checkpoint, or None if none has."""
        now, earlier = load(self.file("weights")), load(self.earlier_file("weights"))
        keys = sorted(key for key in now if not torch.equal(now[key], earlier[key]))
        return self.random.choice(keys) if keys else None

    def change_command(self, **changes):
        self.run = replace(self.run, recipe=replace(self.run.recipe, **changes))
        self.is_command_changed = True
