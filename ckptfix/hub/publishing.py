"""Make a folder of a repo hold some files, in one commit, and check that it does.

A commit whose answer was lost may have landed. So each try starts by looking at what the repo holds, and names the
commit that it saw as its parent: nothing lands twice, and no file is deleted on the word of an old listing.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from urllib.parse import quote

from ckptfix.core.wording import listed
from ckptfix.hub import card
from ckptfix.hub.address import Address, is_hidden, is_plain
from ckptfix.hub.client import Head, Repo
from ckptfix.hub.entries import Content, RepoEntry, Tree
from ckptfix.hub.failures import HubError
from ckptfix.hub.lookup import is_nested
from ckptfix.hub.outgoing import SETTINGS
from ckptfix.saves.folder import TENSOR_SUFFIXES
from ckptfix.store import disk


@dataclass(frozen=True)
class Request:
    """The files to upload, where they go, and what the model card says about them."""

    address: Address  # This names the folder, or a lone file.
    files: Mapping[str, Content]  # The keys are their names in the folder.
    facts: card.Facts
    is_lone: bool = False
    is_public: bool = False
    as_pr: bool = False

    @property
    def folder(self) -> Address:
        return self.address.at((self.address.path or "").rpartition("/")[0]) if self.is_lone else self.address

    @property
    def title(self) -> str:
        return f"Upload {self.address.path or 'the model'} with ckptfix"


@dataclass(frozen=True)
class Plan:
    """The files that a commit writes, leaves and deletes, named from the top of the repo.

    `card` is the name of the file that holds the model card. A plan is false if it changes nothing.
    """

    writes: Mapping[str, Content]
    unchanged: Mapping[str, Content]
    deletions: tuple[str, ...]
    card: str

    def __bool__(self) -> bool:
        return bool(self.writes or self.deletions)


@dataclass(frozen=True)
class Publication:
    """The result of an upload, or what a dry run would do."""

    plan: Plan
    address: Address  # It has the revision that holds the files.
    is_private: bool
    is_new_repo: bool
    is_new_branch: bool
    is_pr: bool
    commit: str | None = None  # This and the URL are None in a dry run.
    url: str | None = None


def publish(repo: Repo, request: Request, check_files: Callable[[], None], *, dry_run: bool) -> Publication:
    """Upload the files in one commit, check their hashes on the Hub, and return what was done.

    `check_files` must raise if the local files are no longer those that were judged.
    """
    head, is_new_repo, is_new_branch = _prepare(repo, request, dry_run)
    plan = repo.retried(lambda: _plan(repo, request, head.commit if head else None))
    is_private = head.is_private if head else not request.is_public
    result = Publication(plan, request.address, is_private, is_new_repo, is_new_branch, request.as_pr)
    if dry_run or head is None:
        return result
    commit, revision, plan = _commit_files(repo, request, plan, check_files) if plan else (head.commit, None, plan)
    try:
        wrong = repo.retried(lambda: _differences(repo, request, plan, commit))
    except HubError as error:
        raise HubError(f"commit {commit[:8]} was made, but its hashes could not be checked: {error}") from error
    if wrong:
        raise HubError(f"commit {commit[:8]} was made, but it has {listed(wrong)} wrong. Don't use it; upload again")
    address = replace(request.address, revision=revision or request.address.revision)
    page = ("tree", quote(address.revision or "main", safe=""), quote(request.folder.path or ""))
    url = repo.page(*(("discussions", revision.rpartition("/")[2]) if revision else page))
    return replace(result, plan=plan, address=address, commit=commit, url=url)


def _prepare(repo: Repo, request: Request, dry_run: bool) -> tuple[Head | None, bool, bool]:
    """Create the repo and the branch if they are missing, except in a dry run.

    Return the commit to build on, whether the repo is new, and whether the branch is new.
    """
    revision = request.address.revision

    def look(revision: str | None) -> Head:
        return repo.retried(lambda: repo.head(revision))

    is_branch = revision not in (None, "main") and not re.fullmatch(r"refs/.*|[0-9a-f]{40}", revision or "")
    can_branch = is_branch and not request.as_pr
    try:
        return look(revision), False, False
    except HubError as error:
        is_new_repo = error.code == "RepoNotFound" or (error.status in (401, 404) and not error.code)
        if not (is_new_repo or (error.code == "RevisionNotFound" and can_branch)):
            raise
    if is_new_repo and not (can_branch or revision in (None, "main")):
        raise HubError(f"there is no repo {repo.name} that you may see, and so no revision {revision}")
    if is_new_repo and dry_run:  # Without a good token, a private repo looks like none.
        repo.retried(repo.check_login)
    if dry_run:
        return None if is_new_repo else look(None), is_new_repo, can_branch
    if is_new_repo:
        repo.retried(lambda: repo.create(is_private=not request.is_public))
    if can_branch:
        repo.retried(lambda: repo.create_branch(revision or ""))
    return look(revision), is_new_repo, can_branch


def _commit_files(
    repo: Repo, request: Request, first_plan: Plan, check_files: Callable[[], None]
) -> tuple[str, str | None, Plan]:
    """Make the commit, with retries, unless the files are there already.

    Return the commit that holds the files, its pull request's revision, and the plan of what it changed.
    """
    revision, sent_plans = request.address.revision, list[Plan]()

    def landed() -> tuple[str, str | None, Plan] | None:
        plan = sent_plans[-1] if sent_plans else first_plan
        for pull_request in repo.open_pull_requests(request.title) if request.as_pr else [None]:
            commit = repo.head(pull_request or revision).commit
            if (sent_plans or pull_request) and not _differences(repo, request, plan, commit):
                return commit, pull_request, plan
        return None

    def attempt() -> tuple[str, str | None, Plan]:
        if (sent_plans or request.as_pr) and (found := landed()):
            return found
        parent = repo.head(revision).commit
        if not (plan := _plan(repo, request, parent)):
            return parent, None, plan
        repo.send(plan.writes, revision, as_pr=request.as_pr)
        check_files()
        sent_plans.append(plan)
        made = repo.commit(
            plan.writes, plan.deletions, request.title, revision=revision, parent=parent, as_pr=request.as_pr
        )
        return *made, plan

    try:
        return repo.retried(attempt)
    except HubError as error:
        if not sent_plans:
            raise
        try:
            if found := landed():
                return found
        except HubError:
            raise HubError(f"{error}. The commit may have landed: the same command finds out") from error
        raise


def _plan(repo: Repo, request: Request, commit: str | None) -> Plan:
    """Return what must change in the repo at `commit`, which is None for a repo that doesn't exist yet."""
    top, remote = _remote_files(repo, request, commit) if commit else ({}, {})
    files = {request.folder.child(name): content for name, content in request.files.items()}
    for name in {card.CARD, card.BESIDE} & top.keys():
        files.pop(name, None)
    writes = {path: content for path, content in files.items() if not content.is_at(remote.get(path))}
    unchanged = {path: content for path, content in files.items() if path not in writes}
    deletions = tuple(path for path in remote if path not in files and _is_stale(path, request))

    def text(name: str) -> str | None:
        if name in files:  # A saved model brings its own.
            source = files[name].source
            return (source if isinstance(source, bytes) else source.read_bytes()).decode(errors="surrogateescape")
        if not (commit and name in top):
            return None
        return repo.read(commit, top[name], 0, top[name].size).decode(errors="surrogateescape")

    name, old = card.BESIDE, text(card.BESIDE)
    if old is None and ((readme := text(card.CARD)) is None or card.is_ours(readme)):
        name, old = card.CARD, readme
    new = card.with_section(old, name, request.address, request.files, request.facts)
    # An earlier proof of the same bytes is worth more than an upload that has none.
    is_described = old and card.describes(old, request.address, request.files) and not request.facts.proof
    if new != old and not is_described:
        writes[name] = Content(new.encode(errors="surrogateescape"))
    return Plan(writes, unchanged, deletions, name)


def _remote_files(repo: Repo, request: Request, commit: str) -> tuple[Mapping[str, RepoEntry], dict[str, RepoEntry]]:
    """Return the files at the top of the repo, and then those together with the files of the request's folder."""
    top = repo.tree(commit, "", recursive=False)
    is_top = request.is_lone and not request.folder.path
    folder_tree = Tree() if is_top else repo.tree(commit, request.folder.path or "", recursive=not request.is_lone)
    return top.files, {**top.files, **{entry.path: entry for entry in folder_tree.files.values()}}


def _differences(repo: Repo, request: Request, plan: Plan, commit: str) -> list[str]:
    """Return the paths that are missing, different or stale at a commit, compared with the plan."""
    remote = _remote_files(repo, request, commit)[1]
    wanted = {**plan.unchanged, **plan.writes}
    wrong = [path for path, content in wanted.items() if not content.is_at(remote.get(path))]
    return wrong + [path for path in remote if path not in wanted and _is_stale(path, request)]


def _is_stale(path: str, request: Request) -> bool:
    """Return whether to delete a file of the repo that the local folder lacks.

    It is deleted if a loader could take it, or if it is one of ckptfix's backups. Other files, such as notes, are kept.
    """
    prefix = request.folder.child("")
    name = path.removeprefix(prefix)
    if request.is_lone or not path.startswith(prefix) or is_nested(name) or not is_plain(name):
        return False
    if name.startswith(f"{disk.HOME}/"):
        return True
    if is_hidden(name) or not (name.endswith(TENSOR_SUFFIXES) or SETTINGS.fullmatch(name)):
        return False
    # The top of a repo is shared. There, only another form of one of these files is stale.
    return bool(prefix) or _stem(name) in map(_stem, request.files)


def _stem(name: str) -> str:
    """Return a name that is the same for a model's .bin and .safetensors files, its shards and its index.

    A variant such as fp16 gets another name.
    """
    stem = re.sub(r"(-[0-9]+-of-[0-9]+)?\.(bin|safetensors)(\.index\.json)?$", "", name)
    return re.sub(r"(^|/)pytorch_model$", r"\1model", stem)
