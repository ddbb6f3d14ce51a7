"""What each trainer's file provides."""

from collections.abc import Callable

from ckptfix.core.target import Resume, Script, Target
from ckptfix.immutable import immutable
from ckptfix.saves.folder import Folder


@immutable
class Layout:
    title: str  # Empty for one that is only another target for the same folders.
    scripts: tuple[Script, ...]
    read: Callable[[Folder, Target], Resume | None]  # None for a folder of another kind.
