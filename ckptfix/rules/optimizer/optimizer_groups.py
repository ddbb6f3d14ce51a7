"""The optimizer's parameter groups are not those that the script makes.

Loading stops with "loaded state dict has a different number of parameter groups". DreamBooth SDXL had one group up to
diffusers 0.23.1, and now has one for each component. Splitting a group is exact. Merging groups whose settings differ
is lossy, as the first one's settings win.
"""

from collections.abc import Iterator

from ckptfix.core.edits import ArrangeOptimizer
from ckptfix.core.findings import Finding, Fix, Safety, Severity
from ckptfix.core.sources import Fact
from ckptfix.core.target import Resume
from ckptfix.core.wording import count
from ckptfix.rules.optimizer import state_fixes

CODE = "optimizer-groups"


def check(resume: Resume) -> Iterator[Finding]:
    for saved, wanted in state_fixes.named_optimizers(resume):
        sizes = [len(resume.loader.weights.keys() & group.names) for group in saved.groups]
        wanted_sizes = [len(group) for group in wanted.groups]
        if sizes == wanted_sizes:
            continue
        settings = {name: group.settings for group in saved.groups for name in group.names}
        if all(settings[name] == settings[group[0]] for group in wanted.groups for name in group):
            safety, description = Safety.EXACT, "regroup it; each parameter keeps its settings"
        else:
            safety, description = Safety.LOSSY, "merge the groups, with the settings of the first"
        message = f"the optimizer has {count(len(sizes), 'group')} {sizes}, and the script makes {wanted_sizes}"
        if safety is Safety.LOSSY and resume.loader.choice.alike:
            message += f"; {resume.loader.choice.alike[0].file} loads it as it is"
        yield Finding(
            CODE,
            Severity.ERROR,
            message,
            wanted.file,
            Fix(safety, description, (ArrangeOptimizer(wanted.file, wanted.groups),)),
            premise=Fact.SCRIPT,
        )
