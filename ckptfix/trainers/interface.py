"""What each trainer's file provides."""

from collections.abc import Callable
from dataclasses import dataclass

from ckptfix.core.target import Resume, Script, Target
from ckptfix.saves.folder import Folder


@dataclass(frozen=True)
class Layout:
    title: str  # Empty for one that is only another target for the same folders.
    scripts: tuple[Script, ...]
    read: Callable[[Folder, Target], Resume | None]  # None for a folder of another kind.
