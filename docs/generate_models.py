"""Write docs/models.md from the catalog, the scripts' data, and the tables of export and verify."""

from pathlib import Path

from ckptfix.commands.export import tools_for
from ckptfix.live.verify.built.families import LOSSES
from ckptfix.models import catalog
from ckptfix.targets import diffusers_scripts

PAGE = Path(__file__).with_name("models.md")
INTRODUCTION = """<!-- Written by `make docs` with docs/generate_models.py. Edit that, not this page. -->
# Models

ckptfix knows the layers of each class below, and the order in which it gives them to an optimizer. For all of them,
`inspect` and `repair` check that [order](optimizer-order.md), and compare a denoiser's LoRA with a local `--base`.
The knowledge is [generated](development.md#adding-a-model) from the libraries themselves.

## Which model a LoRA is for

A LoRA's file seldom names its model. Every command takes the first of these:

1. The class in the config of a local base, in the hook's record, or in the script's source.
2. The class that a stock script trains, if you or the tracker's logs name the script.
3. The model in a header that ckptfix or kohya wrote, or the only original model that has its keys.
4. The class whose default config has the LoRA's widths and depth.
5. The classes that have its layers. This is [a guess](known-or-guessed.md), so the report lists it, and nothing is
   changed on it. If several are as likely, the report says `transformer LoRA`.

A class that the script defines, or imports from elsewhere than diffusers, is an unknown model, whatever its name.

If a base or a script names a class of diffusers that is newer than this table, ckptfix builds it on the `meta` device
in the target's Python. That takes a few seconds, and is the only time that `inspect` starts torch, in a child process.
Only installed classes are built, and no code is taken from the base.

## Denoisers

"Script" gives the `--layout` of a diffusers script whose defaults are known without its source. "Real step" says
whether `verify --base` runs the model's own forward pass and loss. Otherwise it steps on random inputs to the trained
layers. Any LoRA can be [exported](export.md) to `diffusers` and `peft`, and the last column has the other tools.

| Class | Order changed in | Script | Real step | Export to |
|---|---|---|---|---|
"""


def changes(known):
    return ", ".join(f"{known.architecture.library} {release}" for release in known.architecture.before)


def row(known):
    layouts = [f"`{script.layout}`" for script in diffusers_scripts.LORA if script.transformer == known.name]
    tools = [f"`{tool}`" for tool in tools_for(known.name) if tool not in ("diffusers", "peft")]
    cells = known.name, changes(known), ", ".join(layouts), "yes" if known.name in LOSSES else "", ", ".join(tools)
    return f"| {' | '.join(cells)} |\n"


def paragraph(kind):
    of_kind = (known for known in catalog.classes().values() if known.kind == kind)
    names = (f"{known.name} (changed in {changes(known)})" if changes(known) else known.name for known in of_kind)
    return ",\n".join(sorted(names))


def page():
    denoisers = [known for known in catalog.classes().values() if known.architecture.library == "diffusers"]
    return (
        INTRODUCTION
        + "".join(map(row, denoisers))
        + "\nThe scripts for UNets, ControlNets and whole models are under [layouts](checkpoints.md#layouts).\n"
        + f"\n## Text encoders\n\n{paragraph('text encoder')}.\n"
        + f"\n## Language models\n\n{paragraph('language model')}.\n"
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
