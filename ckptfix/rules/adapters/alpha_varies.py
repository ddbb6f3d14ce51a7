"""The LoRA's header records another alpha for some layers, and the script would not use the same alphas.

The scripts never read a saved alpha, and diffusers' own give one alpha to all layers. So those layers would act more
weakly or strongly without a word. Resume with the script and the flags that trained it.
"""

from collections.abc import Iterator
from contextlib import suppress

from ckptfix.core.findings import Finding, Severity
from ckptfix.core.target import Command, Resume
from ckptfix.core.wording import listed
from ckptfix.models.lora import adapter
from ckptfix.rules import unchecked
from ckptfix.saves import lora_files
from ckptfix.targets.scripts import passed_on
from ckptfix.targets.scripts.flag_values import Flag

CODE = "alpha-varies"


def check(resume: Resume) -> Iterator[Finding]:
    checkpoint, command = resume.checkpoint, resume.target.command
    if checkpoint.adapter is None:
        return
    passed = passed_on.keywords_of(passed_on.LORA, command).get("lora_alpha")
    for file, settings in lora_files.settings_by_file(checkpoint).items():
        for component, pattern in adapter.alpha_patterns(settings).items():
            alpha = settings.get(f"{component}.lora_alpha")
            message = f"{file} records another alpha for {listed(pattern)} in {component}"
            if command and not resume.loader.choice.is_custom:
                message += f", and {command.script} gives all layers the same"
                needs = "add the same alpha_pattern to the script's LoraConfig, or resume with the script that has it"
                yield Finding(CODE, Severity.WARNING, message, file, needs=needs, is_silent=True)
            elif command and isinstance(alpha, int | float) and _given_alpha(command, passed, alpha) != alpha:
                message += f", and {alpha:g} for the rest, which is not the command's"
                needs = f"pass {passed.spelling if passed else '--lora_alpha'} {alpha:g}"
                yield Finding(CODE, Severity.WARNING, message, file, needs=needs, is_silent=True)
            else:
                yield unchecked.finding(f"{message}; the script must have the same alpha_pattern", file)


def _given_alpha(command: Command, passed: Flag | None, saved: float) -> float:
    """Return the flag that the script passes to `LoraConfig`, or else `--lora_alpha`, or else the saved alpha."""
    with suppress(ValueError):
        if passed and float(passed.value) > 0:
            return float(passed.value)
    return command.number("lora_alpha", saved)
