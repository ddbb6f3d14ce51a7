"""A place on the Hub, as the user types it: `[hf://]USER/NAME[@REVISION][/PATH]`."""

import re
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from urllib.parse import quote, unquote

from ckptfix.core.errors import CkptfixError
from ckptfix.core.label import Label
from ckptfix.saves import waivers

_ADDRESS = re.compile(
    r"(?:hf:/+)?(?:models/(?=[^/]+/[^/]))?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/pr/[0-9]+|[^/]+))?(?:/(?P<path>.*))?",
    re.ASCII | re.DOTALL,
)


@dataclass(frozen=True)
class Address:
    """A model repo on the Hub, with an optional revision and an optional path inside it."""

    repo: str
    revision: str | None = None
    path: str | None = None  # It is empty for the top of the repo, and None if the user didn't say.

    def at(self, path: str) -> "Address":
        """Return the address of another path in the same repo and revision."""
        return replace(self, path=path)

    def child(self, name: str) -> str:
        """Return the path, from the top of the repo, of a name inside this folder."""
        return f"{self.path}/{name}" if self.path else name

    def into(self, folder: str) -> list[str]:
        """Return the arguments that follow the label in the command that downloads this address into `folder`."""
        return [folder] if self.path else [folder, "--path-in-repo", "."]

    @property
    def label(self) -> Label:
        revision = self.revision or ""
        revision = revision if re.fullmatch(r"refs/pr/[0-9]+", revision) else quote(revision, safe="")
        return Label("hf:", f"{self.repo}@{revision}" if revision else self.repo, self.path or "")


def is_address(path: Path) -> bool:
    """Return whether a path that the user typed is really an `hf://` address."""
    return path.parts[:1] == ("hf:",)


def parse(text: str, revision: str | None = None, path: str | None = None) -> Address:
    """Return the address that the user typed, combined with the `--revision` and `--path-in-repo` options.

    An error about a malformed address doesn't repeat the text, because it may be a token.
    """
    match = _ADDRESS.fullmatch(text)
    if not match or re.search(r"--|\.\.|[.-](/|$)|\.git$", match["repo"]):
        raise CkptfixError("a repo is written USER/NAME, or hf://USER/NAME[@REVISION][/FOLDER]")
    if match["repo"].startswith(("datasets/", "spaces/", "buckets/")):
        raise CkptfixError("ckptfix works with model repos only")
    revision_in_text, path_in_text = match["revision"] and unquote(match["revision"]), match["path"] or None
    for option, given, in_text in (("--revision", revision, revision_in_text), ("--path-in-repo", path, path_in_text)):
        if given is not None and in_text is not None and given.strip("/") != in_text.strip("/"):
            raise CkptfixError(f"{option} {given} contradicts the {in_text} in the repo's address; give only one")
    path = path_in_text if path is None else path
    if path is not None:
        path = "" if path in (".", "./") else path.removeprefix("./").strip("/")
        if path and (not is_plain(path) or is_hidden(path)):
            raise CkptfixError(f"{path} is no place for a checkpoint in a repo; give a name such as checkpoint-500")
    return Address(match["repo"], revision or revision_in_text, path)


def is_plain(name: str) -> bool:
    """Return whether a name stays below any folder that it is joined to, on every system.

    A part that has only dots and spaces is refused, because Windows drops a last dot or space.
    """
    parts = name.split("/")
    return name.isprintable() and all(p.strip(". ") and "\\" not in p and not PureWindowsPath(p).drive for p in parts)


def is_hidden(name: str) -> bool:
    """Return whether any part of a name starts with a dot, as ckptfix's backups, `.git` and `.env` do.

    FSDP's `.metadata`, SimpleTuner's `.guard` and the note of absent files are parts of a checkpoint, and don't count.
    """
    *folders, file = name.split("/")
    is_part = file in (".metadata", ".guard", waivers.FILE)
    return any(folder.startswith(".") for folder in folders) or (file.startswith(".") and not is_part)
