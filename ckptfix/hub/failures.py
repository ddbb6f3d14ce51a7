"""Which of the client's failures are worth another try, and what to tell the user about the rest.

Its releases use three HTTP libraries between them, so errors are told apart by name and status, and not by class.
"""

import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ckptfix.core.errors import CkptfixError

T = TypeVar("T")
WAITS = (1, 2, 4, 8)  # These are the seconds to wait before each further try.
_LONGEST_WAIT = 300  # This is the window of the Hub's rate limits, in seconds.
_TRANSPORTS = ("httpx", "httpcore", "requests", "urllib3", "ssl")
_LOGIN = "run `hf auth login`, or set HF_TOKEN"


class HubError(CkptfixError):
    """A failed request to the Hub, with a message for the user."""

    def __init__(self, message: str, *, status: int | None = None, code: str = "", wait: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code  # This is the Hub's error code, such as RevisionNotFound.
        self.wait = wait  # Another try must wait at least this many seconds. None means that it would not help.


def retried(attempt: Callable[[], T], tell: Callable[[str], None]) -> T:
    """Return the result of `attempt`, waiting and calling it again after each temporary `HubError`."""
    for pause in WAITS:
        try:
            return attempt()
        except HubError as error:
            if error.wait is None:
                raise
            tell(f"Trying again in {max(pause, error.wait)} s: {error}")
            time.sleep(max(pause, error.wait))
    try:
        return attempt()
    except HubError as error:
        if error.wait is None:
            raise
        raise HubError(f"{error}. It was tried {len(WAITS) + 1} times", status=error.status) from error


def translated(error: Exception, repo: str, token: str | None) -> Exception:
    """Return the `HubError` that explains an error of the client. An error about a local file is returned as it is."""
    causes = list(_chain(error))
    names = {type(cause).__name__ for cause in causes}
    if "OfflineModeIsEnabled" in names:
        return HubError("the Hub can't be used in offline mode; unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE")
    if "LocalTokenNotFoundError" in names:
        return HubError(f"you are not logged in to the Hub; {_LOGIN}", status=401)
    for cause in causes:
        if (response := getattr(cause, "response", None)) is not None and response.status_code >= 400:
            server_message = getattr(cause, "server_message", None) or response.headers.get("X-Error-Message") or ""
            return _error_for_response(response, _redacted(server_message, token), repo, bool(token))
    detail = _redacted(str(error) or type(error).__name__, token)
    if _is_from_xet(error):
        return HubError(f"the Xet transfer failed ({detail}); with HF_HUB_DISABLE_XET=1 the client does without Xet")
    for cause in causes:
        if isinstance(cause, ConnectionError | TimeoutError) or type(cause).__module__.startswith(_TRANSPORTS):
            detail = _redacted(str(cause) or type(cause).__name__, token)
            return HubError(f"the connection to the Hub failed ({detail})", wait=0)
    if isinstance(error, OSError) and error.errno:
        return error
    if isinstance(error, OSError) or "JSONDecodeError" in names:  # A file of the wrong size, or a proxy's error page.
        return HubError(f"the Hub's answer was incomplete ({detail})", wait=0)
    return HubError(f"the Hub's client failed on {repo}: {detail}")


def _error_for_response(response: Any, server_message: str, repo: str, has_token: bool) -> HubError:
    status, code, wait = response.status_code, response.headers.get("X-Error-Code", ""), None
    detail = f"({status}: {server_message})" if server_message else f"({status})"
    if code == "GatedRepo":
        message = f"{repo} is gated {detail}; ask for access on its page"
        if not has_token:
            message += f", then {_LOGIN}"
    elif code == "RevisionNotFound":
        message = f"{repo} has no such branch, tag or commit {detail}"
    elif code == "RepoNotFound" and has_token and status == 404:
        message = f"there is no repo {repo}, or your token may not see it {detail}"
    elif status == 401 and has_token:
        message = f"the Hub doesn't accept your token {detail}; {_LOGIN}, which takes precedence"
    elif status == 401 or code == "RepoNotFound":
        message = f"you are not logged in, and {repo} is private, absent or not yours {detail}; {_LOGIN}"
    elif status == 403:
        message = f"the Hub forbids this on {repo} {detail}; check your token's access, and the account's storage"
    elif status == 429:
        reset_match = re.search(r"\bt=([0-9]+)", response.headers.get("RateLimit", ""))
        seconds = reset_match[1] if reset_match else response.headers.get("Retry-After", "")
        wait = int(seconds) if seconds.isdecimal() else 0
        message = f"the Hub's rate limit is reached {detail}"
        if wait > _LONGEST_WAIT:
            message += f", for the next {wait} s"
        wait = wait if wait <= _LONGEST_WAIT else None
    elif status == 412:
        message, wait = f"someone else committed to {repo} meanwhile {detail}", 0
    elif status == 408 or status >= 500:
        message, wait = f"the Hub is not answering properly {detail}", 0
    else:
        message = f"the Hub refused a request about {repo} {detail}"
    return HubError(message, status=status, code=code, wait=wait)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _is_from_xet(error: Exception) -> bool:
    """Return whether the error was raised by a Xet transfer, judged by the innermost function of its traceback.

    hf_xet raises built-in errors, after retries of its own, and the client doesn't fall back to LFS.
    """
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    is_local = isinstance(error, OSError) and error.errno
    return bool(trace and "xet" in trace.tb_frame.f_code.co_name and not is_local)


def _redacted(text: str, token: str | None) -> str:
    """Return the text as one short line, without tokens or URL queries. A signed URL is as secret as a token."""
    text = text.replace(token, "***") if token else text
    text = re.sub(r"\bhf_[A-Za-z0-9]{20,}|(?<=Bearer )\S+", "***", text)
    return " ".join(re.sub(r"\?[\w-]+=[^\s)'\"]*", "", text).split())[:300]
