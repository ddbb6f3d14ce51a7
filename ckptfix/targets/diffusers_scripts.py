"""List the training scripts that ckptfix knows by name.

Their defaults, flags and trackers are in the data that `make models` writes. The LoRA scripts of the newer transformers
are all built alike, so those come from the data alone.
"""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from ckptfix.core.target import LayerChoice, Libraries, Script, ScriptText
from ckptfix.models import catalog

DATA = Path(__file__).with_suffix(".json")
SD, SDXL, FLUX, SD3, PIXART = "SD LoRA", "SDXL LoRA", "Flux LoRA", "SD3 LoRA", "PixArt LoRA"
UNET, UNCONDITIONAL = "UNet fine-tune", "unconditional model"
TEXT, DORA, RSLORA, EMA, OPTIMIZER = "train_text_encoder", "use_dora", "use_rslora", "use_ema", "optimizer"

# All scripts but these multiply their schedule's length by the number of processes.
FIXED_SCHEDULE = frozenset(
    {
        "train_instruct_pix2pix_sdxl.py",
        "train_t2i_adapter_sdxl.py",
        "train_text_to_image_lora_sdxl.py",
        "train_text_to_image_sdxl.py",
        "train_unconditional.py",
    }
)
_ENTRIES = json.loads(DATA.read_text(encoding="utf-8"))["scripts"]
STATEMENTS = DATA.with_name("diffusers_statements.txt")
# A script that is not known is given the defaults of these two.
DEFAULTS = _ENTRIES["train_text_to_image_lora.py"]["defaults"]
RECENT_LORA = {
    flag: value
    for flag, value in _ENTRIES["train_dreambooth_lora_qwen_image.py"]["defaults"].items()
    if flag in DEFAULTS
}


def lora_family(class_name: str) -> str:
    """Return the kind of run that trains a LoRA on this class of transformer, such as "Qwen-Image LoRA"."""
    return f"{catalog.title(class_name)} LoRA"


def is_edited(file: str, text: ScriptText) -> bool:
    """Return whether a script with a stock script's name differs from that where it touches the training state."""
    return not text.is_as_stock or (file in _ENTRIES and not text.statements <= known_statements())


@cache
def known_statements() -> frozenset[str]:
    """Return the digests of the statements that some version of a stock script has had."""
    return frozenset(STATEMENTS.read_text(encoding="utf-8").split())


def trackers(file: str) -> list[str]:
    """Return the names that a script gives its tracker by default."""
    return list(_ENTRIES.get(file, {}).get("trackers", ()))


def is_tracker(name: str) -> bool:
    """Return whether some script gives its tracker this name by default."""
    return any(name in trackers(file) for file in _ENTRIES)


def unrecorded_alpha(class_name: str | None) -> float | None:
    """Return the default alpha of the script for this transformer, if that script leaves no record of its alpha."""
    entries = (entry for entry in _ENTRIES.values() if class_name and entry.get("transformer") == class_name)
    return next((float(entry["unrecorded_alpha"]) for entry in entries if "unrecorded_alpha" in entry), None)


def layers(file: str, libraries: Libraries) -> LayerChoice | None:
    """Return how a script chooses its LoRA's layers, or None if that was otherwise in these libraries' release."""
    entry = _ENTRIES.get(file, {})
    if "layers" not in entry or not libraries.at_least("diffusers", *map(int, entry["layers_since"].split("."))):
        return None
    return LayerChoice(tuple(entry["layers"]), "lora_layers" if "lora_layers" in entry["options"] else None)


def _script(layout: str, family: str, file: str, *twins: str, has_groups: bool = False) -> Script:
    entry = _ENTRIES[file]
    options, transformer = frozenset(entry["options"]), entry.get("transformer")
    return Script(layout, file, family, options, entry["defaults"], has_groups, twins, transformer=transformer)


def _of_newer_transformers() -> Iterator[Script]:
    """Yield a script for each further class of transformer. The one with the shortest name stands for the others."""
    files: dict[str, list[str]] = {}
    for file in sorted(_ENTRIES, key=len):
        if (name := _ENTRIES[file].get("transformer")) and lora_family(name) not in (FLUX, SD3):
            files.setdefault(name, []).append(file)
    for name, (file, *twins) in sorted(files.items()):
        layout = file.removeprefix("train_").removesuffix(".py").replace("_", "-")
        yield _script(layout, lora_family(name), file, *twins)


LORA = (
    _script("dreambooth-lora", SD, "train_dreambooth_lora.py"),
    _script("text-to-image-lora", SD, "train_text_to_image_lora.py"),
    _script("dreambooth-lora-sdxl", SDXL, "train_dreambooth_lora_sdxl.py", has_groups=True),
    _script("text-to-image-lora-sdxl", SDXL, "train_text_to_image_lora_sdxl.py"),
    _script(
        "dreambooth-lora-flux",
        FLUX,
        *("train_dreambooth_lora_flux.py", "train_dreambooth_lora_flux_kontext.py"),
        has_groups=True,
    ),
    _script("dreambooth-lora-sd3", SD3, "train_dreambooth_lora_sd3.py", has_groups=True),
    *_of_newer_transformers(),
)
# This script is in PixArt's own repository.
PEFT = (
    Script(
        "pixart-lora",
        "train_pixart_lora_hf.py",
        PIXART,
        frozenset({DORA, RSLORA}),
        DEFAULTS | {"learning_rate": 1e-6, "lora_alpha": 8},
    ),
)
PRETRAINED = (
    _script("dreambooth", UNET, "train_dreambooth.py"),
    _script(
        "text-to-image",
        UNET,
        *("train_text_to_image.py", "train_text_to_image_sdxl.py"),
        *("train_instruct_pix2pix.py", "train_instruct_pix2pix_sdxl.py"),
    ),
    _script("unconditional", UNCONDITIONAL, "train_unconditional.py"),
    _script("controlnet", "ControlNet", "train_controlnet.py", "train_controlnet_sdxl.py", "train_controlnet_sd3.py"),
    _script("controlnet-flux", "Flux ControlNet", "train_controlnet_flux.py"),
    _script("control-flux", "Flux Control fine-tune", "train_control_flux.py"),
    _script("t2i-adapter", "T2I-Adapter", "train_t2i_adapter_sdxl.py"),
    _script("dreambooth-flux", "Flux fine-tune", "train_dreambooth_flux.py", has_groups=True),
    _script("dreambooth-sd3", "SD3 fine-tune", "train_dreambooth_sd3.py", has_groups=True),
)
TEXTUAL_INVERSION = (
    _script("textual-inversion", "textual inversion", "textual_inversion.py"),
    _script("textual-inversion-sdxl", "SDXL textual inversion", "textual_inversion_sdxl.py"),
)
ALL = (*LORA, *PEFT, *PRETRAINED, *TEXTUAL_INVERSION)
