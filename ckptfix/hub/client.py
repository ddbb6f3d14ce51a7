"""One model repo, and every request that ckptfix makes about it.

Each method tries its request once. Wrap a call in `Repo.retried` to try it again after a temporary error.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ckptfix.core.errors import CkptfixError
from ckptfix.core.wording import listed
from ckptfix.hub import failures
from ckptfix.hub.entries import Content, RepoEntry, Tree
from ckptfix.hub.failures import HubError

T = TypeVar("T")
Tell = Callable[[str], None]  # A callback that is given each line of progress.
SILENCE = 120.0  # A request times out after this many seconds without a byte. The client would wait for ever.
_WHOLE = 16 << 20  # Up to this size, a server may answer a range with the whole file.


@dataclass(frozen=True)
class Head:
    """The commit that a revision points at, and whether its repo is private."""

    commit: str
    is_private: bool


class Repo:
    """A model repo on the Hub. Its methods raise `HubError` when a request fails."""

    def __init__(self, name: str, tell: Tell) -> None:
        try:
            import huggingface_hub.utils
        except ImportError as error:
            raise CkptfixError(f"huggingface_hub can't be imported: {error}") from error
        self._hub: Any = huggingface_hub
        if not hasattr(self._hub, "get_token"):
            raise CkptfixError(f"the Hub needs huggingface_hub 0.20 or later, and this is {self._hub.__version__}")
        self.name, self.tell, self._api = name, tell, self._hub.HfApi(library_name="ckptfix")
        self._additions: dict[tuple[str, Content], Any] = {}

    def retried(self, attempt: Callable[[], T]) -> T:
        return failures.retried(attempt, self.tell)

    def page(self, *parts: str) -> str:
        """Return the URL of one of the repo's web pages."""
        return "/".join([self._api.endpoint, self.name, *filter(None, parts)])

    def head(self, revision: str | None) -> Head:
        with self._making_requests():
            info = self._api.model_info(self.name, revision=revision or "main", timeout=SILENCE)
        return Head(info.sha, bool(info.private))

    def tree(self, commit: str, folder: str, *, recursive: bool) -> Tree:
        """Return the files and folders in a folder at a commit. The tree is empty if there is no such folder."""
        try:
            with self._making_requests():
                found = list(self._api.list_repo_tree(self.name, folder or None, recursive=recursive, revision=commit))
        except HubError as error:
            if error.code != "EntryNotFound":
                raise
            return Tree()
        files, folders, prefix = {}, [], folder and f"{folder}/"
        for item in (item for item in found if item.path.startswith(prefix)):
            if hasattr(item, "blob_id"):
                oid = item.lfs["sha256"] if item.lfs else item.blob_id
                files[item.path.removeprefix(prefix)] = RepoEntry(item.path, item.size, oid, bool(item.lfs))
            else:
                folders.append(item.path.removeprefix(prefix))
        return Tree(files, tuple(folders))

    def check_login(self) -> None:
        with self._making_requests():
            self._api.whoami(token=self._hub.get_token() or True)

    def create(self, *, is_private: bool) -> None:
        with self._making_requests():
            self._api.create_repo(self.name, private=is_private, exist_ok=True)

    def create_branch(self, branch: str) -> None:
        with self._making_requests():
            self._api.create_branch(self.name, branch=branch, exist_ok=True)

    def open_pull_requests(self, title: str) -> list[str]:
        """Return the revisions of the open pull requests that have this title."""
        with self._making_requests():
            found = self._api.get_repo_discussions(self.name, discussion_type="pull_request", discussion_status="open")
            return [f"refs/pr/{request.num}" for request in found if request.title == title]

    def send(self, files: Mapping[str, Content], revision: str | None, *, as_pr: bool) -> None:
        """Prepare files for a commit, and upload the large ones. Nothing shows in the repo until the commit."""
        with self._making_requests():
            for path, content in files.items():
                if (path, content) not in self._additions:
                    source = content.source if isinstance(content.source, bytes) else str(content.source.resolve())
                    self._additions[path, content] = self._hub.CommitOperationAdd(path, source)
            additions = [self._additions[item] for item in files.items()]
            self._api.preupload_lfs_files(self.name, additions, revision=revision, create_pr=as_pr, free_memory=False)
        if ignored := [addition.path_in_repo for addition in additions if getattr(addition, "_should_ignore", False)]:
            raise HubError(f"the .gitignore of {self.name} would drop {listed(ignored)} from the commit; change it")

    def commit(
        self,
        files: Mapping[str, Content],
        deletions: Sequence[str],
        title: str,
        *,
        revision: str | None,
        parent: str,
        as_pr: bool,
    ) -> tuple[str, str | None]:
        """Commit the deletions, and files that went through `send`.

        Return the new commit, and the revision of its pull request if it has one.
        """
        with self._making_requests():
            operations = [self._additions[item] for item in files.items()]
            operations += [self._hub.CommitOperationDelete(path, is_folder=False) for path in deletions]
            made = self._api.create_commit(
                self.name, operations, commit_message=title, revision=revision, parent_commit=parent, create_pr=as_pr
            )
        return made.oid, made.pr_revision

    def download(self, commit: str, entry: RepoEntry, folder: Path, *, skips_cache: bool) -> Path:
        options: dict[str, Any] = {"revision": commit, "local_dir": folder, "force_download": skips_cache}
        linking = inspect.signature(self._hub.hf_hub_download).parameters.get("local_dir_use_symlinks")
        if linking and tuple(map(int, self._hub.__version__.split(".")[:2])) < (0, 23):
            options[linking.name] = False  # Those releases would link large files to the cache.
        with self._making_requests():
            return Path(self._api.hf_hub_download(self.name, entry.path, **options))

    def storage_url(self, commit: str, entry: RepoEntry) -> str | None:
        """Return the signed URL that the Hub redirects a large file's requests to, or None if there is none.

        Requests to that URL count against no rate limit.
        """
        url = self._hub.hf_hub_url(self.name, entry.path, revision=commit)
        with self._making_requests(), self._stream("HEAD", url, self._hub.utils.build_hf_headers()) as (response, _):
            location = response.headers.get("Location", "")
        return location if "://" in location and not location.startswith(f"{self._api.endpoint}/") else None

    def read(self, commit: str, entry: RepoEntry, start: int, stop: int, storage_url: str | None = None) -> bytes:
        """Return a file's bytes from `start` up to `stop`, from `storage_url` if that is given."""
        if start >= stop:
            return b""
        url = storage_url or self._hub.hf_hub_url(self.name, entry.path, revision=commit)
        with self._making_requests():
            headers = {} if storage_url else self._hub.utils.build_hf_headers()  # The token is for the Hub alone.
            headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            with self._stream("GET", url, headers) as (response, body):
                is_whole = response.status_code != 206
                if is_whole and entry.size > max(_WHOLE, stop - start):
                    raise HubError(f"the server won't send parts of {entry.path}; download it instead")
                data = body()[start:stop] if is_whole else body()
        if len(data) != stop - start:
            raise HubError(f"the Hub's answer for {entry.path} was incomplete", wait=0)
        return data

    @contextmanager
    def _stream(self, method: str, url: str, headers: Mapping[str, str]) -> Iterator[tuple[Any, Callable[[], bytes]]]:
        """Yield the response, and a function that reads its body. Only a GET follows redirects."""
        session, options = self._hub.utils.get_session(), {"headers": headers, "timeout": SILENCE}
        if is_httpx := hasattr(session, "event_hooks"):
            opened = session.stream(method, url, follow_redirects=method == "GET", **options)
        else:
            opened = closing(session.request(method, url, allow_redirects=method == "GET", stream=True, **options))
        with opened as response:
            if response.status_code >= 400:
                self._hub.utils.hf_raise_for_status(response)
            yield response, response.read if is_httpx else lambda: response.content

    @contextmanager
    def _making_requests(self) -> Iterator[None]:
        """Apply the timeout to the requests in this block, and turn the client's errors into ckptfix's."""
        try:
            _install_timeout(self._hub.utils)
            yield
        except CkptfixError:
            raise
        except Exception as error:
            raise failures.translated(error, self.name, self._hub.get_token()) from None


def _install_timeout(utils: Any) -> None:
    """Give a timeout to every request that has none. The rest of the user's HTTP settings are kept."""
    if hooks := getattr(utils.get_session(), "event_hooks", None):
        if _with_timeout not in hooks["request"]:
            hooks["request"].append(_with_timeout)
        return
    factory = utils._http._GLOBAL_BACKEND_FACTORY  # Before 1.0, it makes a requests session for each thread.
    if getattr(factory, "func", None) is not _session_with_timeout:
        utils.configure_http_backend(partial(_session_with_timeout, factory))


def _session_with_timeout(factory: Callable[[], Any]) -> Any:
    session = factory()
    send = session.send
    session.send = lambda request, timeout=None, **options: send(request, timeout=timeout or SILENCE, **options)
    return session


def _with_timeout(request: Any) -> None:
    timeouts = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {
        phase: timeouts.get(phase) or SILENCE for phase in ("connect", "read", "write", "pool")
    }
