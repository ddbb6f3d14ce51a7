"""The LoRA's header records another alpha for some layers, and the script would not use the same alphas.

The scripts never read a saved alpha, and diffusers' own give one alpha to all layers. So those layers would act more
weakly or strongly without a word. Resume with the script and the flags that trained it.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Resume
from ckptfix.core.wording import listed
from ckptfix.formats.safetensors import Safetensors
from ckptfix.models.lora import adapter
from ckptfix.rules import unchecked

CODE = "alpha-varies"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, command = resume.checkpoint, resume.target.command
    if checkpoint.adapter is None:
        return
    for file in sorted({weight.file for weight in checkpoint.weights} & checkpoint.files.keys()):
        content = checkpoint.files[file].content
        settings = adapter.readable_settings(content.metadata if isinstance(content, Safetensors) else None)
        for component, pattern in adapter.alpha_patterns(settings).items():
            alpha = settings.get(f"{component}.lora_alpha")
            message = f"{file} records another alpha for {listed(pattern)} in {component}"
            if command and not resume.loader.choice.is_custom:
                message += f", and {command.script} gives all layers the same"
                needs = "add the same alpha_pattern to the script's LoraConfig, or resume with the script that has it"
                yield Finding(CODE, Severity.WARNING, message, file, needs=needs, is_silent=True)
            elif command and isinstance(alpha, int | float) and command.number("lora_alpha", alpha) != alpha:
                message += f", and {alpha:g} for the rest, which is not the command's"
                yield Finding(
                    CODE, Severity.WARNING, message, file, needs=f"pass --lora_alpha {alpha:g}", is_silent=True
                )
            else:
                yield unchecked.finding(f"{message}; the script must have the same alpha_pattern", file)
