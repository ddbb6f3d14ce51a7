"""A Hub on loopback, with the routes that the real client uses, and faults on demand.

Large files are served from a second port, as the Hub's are from another host.
"""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

TOKEN, READ_TOKEN = "hf_" + "w" * 34, "hf_" + "r" * 34
LARGE = (".bin", ".safetensors", ".pt", ".pkl")
_REPO = r"([^/]+/[^/]+)"


class RefusalError(Exception):
    def __init__(self, status, message, code=None):
        self.answer = (
            status,
            {"error": message},
            {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {}),
        )


@dataclass
class Fault:
    """`effect` is a status, "drop" (no answer), "cut" (half of one), "flip" (a wrong bit), "hang", or a function."""

    pattern: str  # Searched for in "METHOD /path".
    effect: object
    times: int = 1
    lands: bool = False  # The request has its effect first.
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: object
    body: bytes


class Repo:
    def __init__(self, private):
        self.private, self.commits, self.refs, self.pulls = private, {}, {}, []
        self.refs["main"] = self.add({".gitattributes": b"*.bin filter=lfs\n"})

    def add(self, files):
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[sha] = files
        return sha

    def sha(self, revision):
        if (sha := self.refs.get(revision, revision)) not in self.commits:
            raise RefusalError(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        return sha

    def files(self, revision="main"):
        return self.commits[self.sha(revision)]

    def put(self, files, revision="main"):
        self.refs[revision] = self.add(self.files() | files)


def oid(path, data):
    if path.endswith(LARGE) and data:
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Hub:
    def __init__(self):
        self.repos, self.blobs, self.faults, self.log = {}, {}, [], []
        self.page_size, self.served, self.takes_ranges, self.ended = 3, 0, True, threading.Event()
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
        for server in self._servers:
            server.hub = self
            server.socket.listen(64)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.url, self.storage = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)

    def close(self):
        self.ended.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def fail(self, *args, **kwargs):
        self.faults.append(Fault(*args, **kwargs))

    def requests(self, pattern):
        return [request for request in self.log if re.search(pattern, f"{request.method} {request.path}")]

    def seed(self, name, files, private=True):
        self.repos.setdefault(name, Repo(private)).put(files)
        return self.repos[name]

    def answer(self, request):
        routes = {
            "GET /api/whoami-v2": lambda r: self._check(r, needs_login=True) or (200, {"name": "me"}),
            "POST /api/repos/create": self._create,
            "POST /api/validate-yaml": lambda _: (200, {}),
            f"GET /api/models/{_REPO}/revision/([^/]+)": self._info,
            f"GET /api/models/{_REPO}": lambda r, name: self._info(r, name, "main"),
            f"GET /api/models/{_REPO}/tree/([^/]+)/?(.*)": self._tree,
            f"GET /api/models/{_REPO}/discussions": self._discussions,
            f"POST /api/models/{_REPO}/branch/([^/]+)": self._branch,
            f"POST /api/models/{_REPO}/preupload/([^/]+)": self._preupload,
            f"POST /api/models/{_REPO}/commit/([^/]+)": self._commit,
            f"GET /api/models/{_REPO}/xet-write-token/([^/]+)": self._xet_token,
            r"POST /v1/xorbs/.*": lambda _: (200, {"was_inserted": True}),  # Xet's chunks are taken, and not kept.
            r"POST (?:/v1)?/shards": lambda _: (200, {"result": 1}),
            rf"POST /{_REPO}\.git/info/lfs/objects/batch": self._batch,
            f"(?:GET|HEAD) /{_REPO}/resolve/([^/]+)/(.+)": self._resolve,
            r"PUT /blobs/(\w+)": lambda r, _: self.blobs.update({oid(".bin", r.body): r.body}) or (200, b""),
            r"GET /blobs/(\w+)": lambda r, name: self._bytes(r, self.blobs[name], {}),
        }
        try:
            for pattern, route in routes.items():
                if match := re.fullmatch(pattern, f"{request.method} {request.path}"):
                    return (*route(request, *map(unquote, match.groups())), {})[:3]
            raise RefusalError(404, "no such route")
        except RefusalError as refusal:
            return refusal.answer

    def _check(self, request, needs_login=False, writes=False):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token and token not in (TOKEN, READ_TOKEN):
            raise RefusalError(401, "Invalid credentials in Authorization header")
        if not token and (needs_login or writes):
            raise RefusalError(401, "Invalid username or password.")
        if writes and token != TOKEN and "create_pr" not in request.query:
            raise RefusalError(403, "You don't have the rights to write here")

    def _repo(self, request, name, writes=False):
        self._check(request, needs_login=name not in self.repos or self.repos[name].private, writes=writes)
        if name not in self.repos:
            raise RefusalError(404, "Repository not found", "RepoNotFound")
        return self.repos[name]

    def _create(self, request):
        self._check(request, writes=True)
        asked = json.loads(request.body)
        name = f"{asked['organization']}/{asked['name']}"
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(asked.get("private", asked.get("visibility") == "private")))
        return status, {"url": f"{self.url}/{name}"}

    def _info(self, request, name, revision):
        repo = self._repo(request, name)
        counts = {"likes": 0, "downloads": 0, "tags": []}
        return 200, {"id": name, "sha": repo.sha(revision), "private": repo.private, **counts}

    def _tree(self, request, name, revision, folder):
        prefix, items = folder and f"{folder}/", {}
        for path, data in self._repo(request, name).files(revision).items():
            first, slash, _ = path.removeprefix(prefix).partition("/")
            if path.startswith(prefix) and slash:
                items[prefix + first] = {"type": "directory", "oid": "0" * 40}
            if path.startswith(prefix) and (not slash or request.query["recursive"].lower() == "true"):
                items[path] = {"type": "file", "size": len(data), "oid": oid(path, data)}
                if len(oid(path, data)) == 64:
                    large = {"oid": oid(path, data), "size": len(data), "pointerSize": 130}
                    items[path] |= {"oid": "1" * 40, "lfs": large}
        if not items:
            raise RefusalError(404, "Entry not found", "EntryNotFound")
        start = int(request.query.get("cursor", 0))
        page = [{"path": path, **item} for path, item in sorted(items.items())][start : start + self.page_size]
        following = f"{self.url}{request.path}?{urlencode(request.query | {'cursor': start + self.page_size})}"
        return 200, page, {"Link": f'<{following}>; rel="next"'} if start + self.page_size < len(items) else {}

    def _discussions(self, request, name):
        same = {"createdAt": "2025-01-01T00:00:00.000Z", "status": "open", "isPullRequest": True}
        same["repo"] = {"name": name, "type": "model"}
        found = [{"title": title, "num": i, **same} for i, title in enumerate(self._repo(request, name).pulls, 1)]
        return 200, {"count": len(found), "start": 0, "discussions": found}

    def _branch(self, request, name, branch):
        repo = self._repo(request, name, writes=True)
        repo.refs.setdefault(branch, repo.refs["main"])
        return 200, {}

    def _preupload(self, request, name, revision):
        held = self._repo(request, name, writes=True).files(revision)
        files = [
            {
                "path": path,
                "uploadMode": "lfs" if path.endswith(LARGE) else "regular",
                "shouldIgnore": any(fnmatch(path, line) for line in held.get(".gitignore", b"").decode().split()),
                "oid": oid(path, held[path]) if path in held else None,
            }
            for path in (file["path"] for file in json.loads(request.body)["files"])
        ]
        return 200, {"files": files}

    def _xet_token(self, request, name, _):
        self._repo(request, name, writes=True)
        grant = {"casUrl": self.storage, "accessToken": "xet-secret", "exp": 2**32}
        names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
        return 200, grant, dict(zip(names, grant.values(), strict=True))

    def _batch(self, request, name):
        self._repo(request, name)
        asked = json.loads(request.body)
        objects = asked["objects"]
        if "xet" in asked["transfers"]:  # 0.36 asks here. Later clients go straight to Xet.
            return 200, {"transfer": "xet", "objects": objects}
        for item in (item for item in objects if item["oid"] not in self.blobs):
            item["actions"] = {"upload": {"href": f"{self.storage}/blobs/{item['oid']}?Signature=secret"}}
        return 200, {"transfer": "basic", "objects": objects}

    def _commit(self, request, name, revision):
        repo = self._repo(request, name, writes=True)
        header, *lines = map(json.loads, request.body.splitlines())
        parent, is_pr = header["value"].get("parentCommit", repo.sha(revision)), "create_pr" in request.query
        if parent != repo.sha(revision) and not is_pr:
            raise RefusalError(412, "A commit has happened since. Please refresh and try again.")
        files = dict(repo.files(parent))
        for key, value in ((line["key"], line["value"]) for line in lines):
            if key == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"]) if key == "file" else self.blobs[value["oid"]]
        repo.pulls += [header["value"]["summary"]] if is_pr else []
        sha = repo.refs[f"refs/pr/{len(repo.pulls)}" if is_pr else revision] = repo.add(files)
        pull = f"{self.url}/{name}/discussions/{len(repo.pulls)}"
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{sha}", "commitOid": sha, "pullRequestUrl": pull}

    def _resolve(self, request, name, revision, path):
        repo = self._repo(request, name)
        if (data := repo.files(revision).get(path)) is None:
            raise RefusalError(404, "Entry not found", "EntryNotFound")
        object_id, headers = oid(path, data), {"X-Repo-Commit": repo.sha(revision)}
        if len(object_id) == 40:
            return self._bytes(request, data, headers | {"ETag": f'"{object_id}"'})
        self.blobs[object_id] = data
        linked = {"X-Linked-Etag": f'"{object_id}"', "X-Linked-Size": len(data)}
        return 302, b"", headers | linked | {"Location": f"{self.storage}/blobs/{object_id}?Signature=secret"}

    def _bytes(self, request, data, headers):
        if self.takes_ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
            start, last = int(span[1]), int(span[2] or len(data) - 1)
            status, headers = 206, headers | {"Content-Range": f"bytes {start}-{last}/{len(data)}"}
            data = data[start : last + 1]
        else:
            status = 200
        self.served += len(data) * (request.method == "GET")
        return status, data, headers


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def _serve(self):
        hub, url = self.server.hub, urlsplit(self.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.log.append(request := Request(self.command, url.path, query, self.headers, body))
        fault = next((f for f in hub.faults if f.times and re.search(f.pattern, f"{self.command} {url.path}")), None)
        effect = fault and fault.effect
        if fault:
            fault.times -= 1
        if callable(effect):
            effect = effect()
        if effect in (None, "cut", "flip") or fault.lands:
            status, data, headers = hub.answer(request)
        if isinstance(effect, int):  # It echoes the token, as a careless proxy might.
            status, data, headers = effect, {"error": f"No, {self.headers.get('Authorization')}"}, fault.headers
        self.close_connection = effect in ("drop", "hang", "cut")
        if effect == "hang":
            hub.ended.wait()
        if effect in ("drop", "hang"):
            return
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            flipped = effect == "flip" and data[:-1] + bytes([data[-1] ^ 1])
            self.wfile.write(data[: len(data) // 2] if effect == "cut" else flipped or data)

    do_GET = do_HEAD = do_POST = do_PUT = _serve  # noqa: N815

    def log_message(self, *_):
        pass


def files_of(folder, prefix=None):
    """What a repo would hold of this folder."""
    prefix = f"{folder.name}/" if prefix is None else prefix
    files = (path for path in folder.rglob("*") if path.is_file() and ".ckptfix" not in path.relative_to(folder).parts)
    return {prefix + path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def below(files, prefix):
    return {path: data for path, data in files.items() if path.startswith(prefix)}
