"""A model has no `config.json`, without which `from_pretrained` can't build it.

Scripts before diffusers 0.13 saved none. It is copied from the base model, once the shapes are seen to fit. Shapes
don't tell everything, such as the number of attention heads, so name the base that the run was trained on. For
`train_unconditional.py`, which has no base, give the command. If a script of your own loads the folder as it is, give
that command or `--layout accelerate`.

An EMA's config also holds its decay and its step. They are taken from another checkpoint of the run. Without one, the
EMA would start again at its step 0, which is lossy.
"""

from collections.abc import Iterator

from ckptfix.core.findings import Finding, Safety, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume
from ckptfix.rules.files import replacements

CODE = "config-missing"


def check(resume: Resume) -> Iterator[Finding]:
    for file in sorted(resume.loader.configs.keys() - resume.checkpoint.listing):
        fix = replacements.new_config(resume, file, Safety.REBUILT)
        needs = replacements.config_advice(file)
        if resume.target.command is None and not any("/" in weight.file for weight in resume.checkpoint.weights):
            needs = "give your training command after --, or the run's base model as --base"
        yield Finding(
            CODE, Severity.ERROR, f"there is no {file}", file, fix, needs=None if fix else needs, premise=Fact.KEYS
        )
