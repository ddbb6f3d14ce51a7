"""The files are sound, but the script's own load hook can't load them.

With `--train_text_encoder`, today's SD3 LoRA script and the full SD3 and Flux DreamBooth scripts crash while loading.
No change to the files can cure that: the hook must be mended.
"""

from collections.abc import Iterator

from ckptfix.findings import Finding, Severity
from ckptfix.target import Resume

CODE = "script-broken"


def check(resume: Resume) -> Iterator[Finding]:
    script = resume.loader.script
    for option in sorted(script.flaws.keys() & resume.loader.choice.used):
        message = f"with --{option}, the load hook of {script.file} {script.flaws[option]}"
        needs = "mend the script's load_model_hook, so that it gives each text encoder its own weights"
        yield Finding(CODE, Severity.WARNING, message, needs=needs)
