import socket
import time

import pytest
from huggingface_hub import constants, file_download, utils

from tests.hub.server import TOKEN, Hub


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """The client reads its settings on import, so they are set in it, and in the environment for subprocesses."""
    server, home = Hub(), tmp_path / "hf-home"
    settings = {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(int(value)))
    for name, value in {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "NO_PROXY": "*", "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)
    for name in ("HUGGING_FACE_HUB_TOKEN", "TRANSFORMERS_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    settings |= {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN_PATH": str(home / "token"),
        "HF_STORED_TOKENS_PATH": str(home / "stored_tokens"),
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    template = "HUGGINGFACE_CO_URL_TEMPLATE"  # Before 1.0, downloads go by a copy of it.
    monkeypatch.setattr(file_download, template, settings[template], raising=False)
    forget_sessions = getattr(utils, "reset_sessions", lambda: None)  # Before 1.0, one keeps its offline mode.
    forget_sessions()
    yield server
    forget_sessions()
    server.close()


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The pauses before ckptfix's retries and the client's, which are noted and not made."""
    noted = []
    monkeypatch.setattr(time, "sleep", noted.append)
    return noted


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    """A setting that `hub` has missed fails the test, and no request goes to the real Hub."""
    resolve, others = socket.getaddrinfo, []

    def guarded(host, *args, **kwargs):
        if host != "127.0.0.1":
            others.append(host)
            raise socket.gaierror(f"{host} is not the tests' Hub")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not others
