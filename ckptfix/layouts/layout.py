"""What each trainer's file provides."""

from collections.abc import Callable

from ckptfix.immutable import immutable
from ckptfix.layouts.folder import Folder
from ckptfix.target import Resume, Script, Target


@immutable
class Layout:
    title: str  # Empty for one that is only another target for the same folders.
    scripts: tuple[Script, ...]
    read: Callable[[Folder, Target], Resume | None]  # None for a folder of another kind.
