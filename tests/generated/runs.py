"""A generated run's output folder, its command, and what came of training it."""

import json
import math
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from tests.generated import processes
from tests.generated.recipes import RESUME_STEP, Recipe


@dataclass(frozen=True)
class Training:
    """What train.py printed at its end, or why it never got there."""

    losses: dict[int, float]
    weights: str = ""
    is_finite: bool = False
    settings: list[dict] | None = None  # Those of each parameter group.
    optimizer_steps: int = 0
    error: str | None = None

    @classmethod
    def of(cls, output):
        _, marker, text = output.stdout.rpartition("RESULT ")
        if output.status != 0 or not marker:
            return cls({}, error=output.last_words)
        result = json.loads(text.splitlines()[0])
        losses = {int(step): loss for step, loss in result["losses"].items()}
        is_finite = result["is_finite"] and all(map(math.isfinite, losses.values()))
        return cls(losses, result["weights"], is_finite, result["settings"], result["optimizer_steps"])

    def trouble(self):
        """Return why this is no usable training, or None."""
        if self.error:
            return f"it stops: {self.error}"
        return None if self.is_finite else "its losses or weights are not finite"

    def difference_from(self, twin, first_step=RESUME_STEP + 1):
        """Return how this differs from the unbroken twin, or None if it is the same to the bit."""
        if trouble := self.trouble():
            return trouble
        if min(self.losses, default=None) != first_step:
            return f"its first step is {min(self.losses, default=None)}, not {first_step}"
        for step, loss in self.losses.items():
            if loss != twin.losses.get(step):
                return f"the loss of step {step} is {loss}, not {twin.losses.get(step)}"
        if self.optimizer_steps != twin.optimizer_steps:  # In bf16, the missing updates may have rounded to nothing.
            return f"its optimizer ends at step {self.optimizer_steps}, not {twin.optimizer_steps}"
        return None if self.weights == twin.weights else "it ends with other weights"


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    folder: Path

    def checkpoint(self, step=RESUME_STEP):
        return self.folder / f"checkpoint-{step}"

    def start_command(self):
        return [sys.executable, processes.SCRIPT, *self.recipe.flags(), "--output_dir", str(self.folder)]

    def resume_command(self):
        source = "latest" if self.recipe.resume_by == "latest" else str(self.checkpoint())
        return [*self.start_command(), "--resume_from_checkpoint", source]

    def start(self, *, is_guarded=False):
        return _train(self.start_command(), is_guarded)

    def resume(self, *, is_guarded=False):
        """Resume in a copy of the folder, so that the saves of the resumed run are not left in this one."""
        copy = self.copy_to(self.folder.with_name(f"{self.folder.name}-resumed"))
        training = _train(copy.resume_command(), is_guarded)
        shutil.rmtree(copy.folder)
        return training

    def copy_to(self, folder):
        shutil.copytree(self.folder, folder)
        return replace(self, folder=folder)

    def contents(self):
        """Return the bytes of every file, by its path in the folder."""
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return {str(path.relative_to(self.folder)): path.read_bytes() for path in files}

    def restore(self, contents):
        """Put back what `contents` returned, if anything has changed since."""
        if self.contents() == contents:
            return
        shutil.rmtree(self.folder)
        for name, data in sorted(contents.items()):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(data)

    def ask(self, action, *, with_command, path=None):
        """Run `inspect`, `repair` or `verify` with their default options."""
        command = ["--", *self.resume_command()] if with_command else []
        return processes.ckptfix(action, path or self.checkpoint(), "--json", *command)


def _train(command, is_guarded):
    return Training.of(processes.ckptfix("run", "--", *command) if is_guarded else processes.train(command))
