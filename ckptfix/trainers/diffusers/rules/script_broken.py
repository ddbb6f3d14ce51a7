"""The files are sound, but the script's own load hook can't load them.

With `--train_text_encoder`, today's `train_dreambooth_lora_sd3.py`, `train_dreambooth_sd3.py`,
`train_dreambooth_flux.py` and `train_dreambooth_lora_sd15_advanced.py` crash while loading. So does
`train_t2i_adapter_sdxl.py`, always. `train_control_flux.py` and `train_control_cogview4.py` load no weights, and say
nothing. No change to the files can cure that. `ckptfix run` loads the weights in that hook's place.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.targets.diffusers_scripts import TEXT

CODE = "script-broken"
_LOADS_NOTHING = "loads no weights, so the run would start again from the base model"
# Each script maps to the option that triggers the flaw (None for always), and to what its hook then does.
_FLAWS = {
    "train_dreambooth_lora_sd3.py": (TEXT, "can't tell the two text encoders apart"),
    "train_dreambooth_sd3.py": (TEXT, "fails on any text encoder"),
    "train_dreambooth_flux.py": (TEXT, "fails on any text encoder"),
    "train_dreambooth_lora_sd15_advanced.py": (TEXT, "fails on a second text encoder, which SD 1.5 doesn't have"),
    "train_t2i_adapter_sdxl.py": (None, "fails on args.control_type, which is no flag of the script"),
    "train_control_flux.py": (None, _LOADS_NOTHING),
    "train_control_cogview4.py": (None, _LOADS_NOTHING),
}


def check(resume: Resume) -> Iterator[Finding]:
    file = resume.loader.script.file
    if file in _FLAWS and resume.loader.optimizers:
        option, flaw = _FLAWS[file]
        if option is None or option in resume.loader.choice.used:
            message = f"{f'with --{option}, ' if option else ''}the load hook of {file} {flaw}"
            needs = "put `ckptfix run --` before the training command, or correct the script's load_model_hook"
            yield Finding(CODE, Severity.WARNING, message, needs=needs, is_silent=flaw == _LOADS_NOTHING)
