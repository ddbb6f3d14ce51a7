"""The part of `inspect`'s report that says what a lone LoRA file is."""

from dataclasses import asdict
from typing import Any

from ckptfix.cli.screen import Screen
from ckptfix.commands.describe_lora import Description, describe
from ckptfix.core.target import Resume
from ckptfix.core.wording import count, listed

_TITLES = {
    "kohya": "kohya",
    "musubi": "musubi-tuner",
    "comfyui": "ComfyUI",
    "diffusers": "diffusers",
    "peft": "PEFT",
    "onetrainer": "OneTrainer",
    "lycoris": "LyCORIS",
    "bare": "a model's own state dict",
}


def show(screen: Screen, resume: Resume) -> None:
    """Print the facts of the file, if it is a LoRA."""
    if description := describe(resume):
        screen.line()
        for label, text in _rows(description).items():
            screen.hanging([(f" {label:<10}", "dim")], text)


def as_json(resume: Resume) -> dict[str, Any]:
    """Return the report's `lora` entry, which is None unless the file is a LoRA."""
    description = describe(resume)
    return {"lora": description and asdict(description)}


def _alpha(lora: Description) -> str:
    alphas = listed(f"{alpha:g}" for alpha in lora.alphas)
    if lora.alpha_is_logged:
        return f"not in the file; the run's logs give {alphas}"
    return alphas if lora.alpha_is_recorded else f"not in the file; taken to be {alphas}"


def _rows(lora: Description) -> dict[str, str]:
    health = "; ".join(lora.problems) or "all values are finite, and every layer has an effect"
    if not lora.layers:
        return {"Dtype": listed(lora.dtypes), "Health": health}
    model = listed(lora.models, 6, conjunction="or") or "its layers don't tell"
    tools = listed((_TITLES[tool] for tool in lora.loads_in), 5)
    loads = f"{tools}, as it is" if tools else "no tool, as far as ckptfix knows"
    return {
        "Model": model + (", as its layers suggest" if lora.models and lora.model_is_guess else ""),
        "Layers": f"{count(lora.layers, 'layer')} of the {listed(lora.components, 4)}",
        "Spelling": listed(_TITLES[spelling] for spelling in lora.spellings),
        "Rank": listed(lora.ranks),
        "Alpha": _alpha(lora),
        "Dtype": listed(lora.dtypes),
        "Health": health,
        "Loads in": f"{loads}; `ckptfix export` writes it for others",
    }
