"""A place on the Hub, as the user types it: `[hf://]USER/NAME[@REVISION][/PATH]`."""

import re
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from urllib.parse import quote, unquote

from ckptfix.core.errors import CkptfixError
from ckptfix.core.label import Label

_ADDRESS = re.compile(
    r"(?:hf:/+)?(?:models/(?=[^/]+/[^/]))?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/pr/[0-9]+|[^/]+))?(?:/(?P<path>.*))?",
    re.ASCII | re.DOTALL,
)


@dataclass(frozen=True)
class Address:
    repo: str
    revision: str | None = None
    path: str | None = None  # Empty for the top of the repo, and None if the user didn't say.

    def at(self, path: str) -> "Address":
        return replace(self, path=path)

    def child(self, name: str) -> str:
        return f"{self.path}/{name}" if self.path else name

    def into(self, folder: str) -> list[str]:
        """What follows the label in the command that downloads it."""
        return [folder, *["--path-in-repo", "."] * (not self.path)]

    @property
    def label(self) -> Label:
        revision = self.revision or ""
        revision = revision if re.fullmatch(r"refs/pr/[0-9]+", revision) else quote(revision, safe="")
        return Label("hf:", self.repo + f"@{revision}" * bool(revision), self.path or "")


def is_address(path: Path) -> bool:
    return path.parts[:1] == ("hf:",)


def parse(text: str, revision: str | None = None, path: str | None = None) -> Address:
    """`revision` and `path` are the options that say the same. What was typed is not echoed: it may be a token."""
    match = _ADDRESS.fullmatch(text)
    if not match or re.search(r"--|\.\.|[.-](/|$)|\.git$", match["repo"]):
        raise CkptfixError("a repo is written USER/NAME, or hf://USER/NAME[@REVISION][/FOLDER]")
    if match["repo"].startswith(("datasets/", "spaces/", "buckets/")):
        raise CkptfixError("ckptfix works with model repos only")
    own_revision, own_path = match["revision"] and unquote(match["revision"]), match["path"] or None
    for option, given, own in (("--revision", revision, own_revision), ("--path-in-repo", path, own_path)):
        if given is not None and own is not None and given.strip("/") != own.strip("/"):
            raise CkptfixError(f"{option} {given} contradicts the {own} in the repo's address; give only one")
    path = own_path if path is None else path
    if path is not None:
        path = "" if path in (".", "./") else path.removeprefix("./").strip("/")
        if path and (not is_plain(path) or is_hidden(path)):
            raise CkptfixError(f"{path} is no place for a checkpoint in a repo; give a name such as checkpoint-500")
    return Address(match["repo"], revision or own_revision, path)


def is_plain(name: str) -> bool:
    """Whether it stays below any folder that it is joined to, on every system. Windows drops a last dot or space."""
    parts = name.split("/")
    return name.isprintable() and all(p.strip(". ") and "\\" not in p and not PureWindowsPath(p).drive for p in parts)


def is_hidden(name: str) -> bool:
    """Such as ckptfix's backups, `.git` and `.env`. FSDP's `.metadata` alone is part of a checkpoint."""
    return any(part.startswith(".") for part in name.removesuffix(".metadata").split("/"))
