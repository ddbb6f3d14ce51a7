"""A file per trainer: what its folder holds, what its loader wants, and its parameter order. Nothing here writes."""

from collections.abc import Mapping
from pathlib import Path

from ckptfix.errors import CkptfixError, UnsupportedError
from ckptfix.layouts import unet_lora
from ckptfix.layouts.folder import Folder
from ckptfix.layouts.layout import Layout
from ckptfix.target import Resume, Target
from ckptfix.wording import listed

LAYOUTS: tuple[Layout, ...] = (unet_lora.LAYOUT,)
NAMES = tuple(script.layout for layout in LAYOUTS for script in layout.scripts)


def read(path: Path, files: Mapping[str, Path], target: Target, *, reads_values: bool) -> Resume:
    """`files` says where each file of the folder lies, which for a staged repair is partly elsewhere."""
    if target.layout and target.layout not in NAMES:
        raise CkptfixError(f"--layout {target.layout} is none of {', '.join(NAMES)}")
    folder = Folder(path, files, reads_values)
    for layout in LAYOUTS:
        if resume := layout.read(folder, target):
            return resume
    raise UnsupportedError(
        f"{path} is a kind of checkpoint that ckptfix can't judge (it holds {listed(files, 5) or 'nothing'}). "
        f"It knows {listed(layout.title for layout in LAYOUTS)}"
    )
