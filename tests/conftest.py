import functools
import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"
if find_spec("hypothesis"):  # The device tests also run where only pytest is installed.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", help="The kind of device for the tests marked gpu. By default CUDA, or else the CPU.")


@pytest.fixture
def device(request):
    import torch

    return request.config.getoption("--device") or ("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def no_accelerate_settings(tmp_path, monkeypatch):
    """A developer's own accelerate config must not reach the tests."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf-home"))
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)


@pytest.fixture(autouse=True, scope="session")
def local_loras_load_offline():
    """In offline mode, older diffusers won't look for a LoRA's file even in a local folder."""
    from diffusers.loaders import lora_base

    lora_base.HF_HUB_OFFLINE = False


@pytest.fixture
def for_newer_libraries(monkeypatch):
    """ckptfix judges for these, whatever is installed. So it is only for tests that load nothing."""
    from ckptfix.targets import libraries

    versions = libraries.read().versions | {"diffusers": "0.43.0", "transformers": "5.27.1"}
    monkeypatch.setattr(libraries, "_installed", lambda: versions)


@pytest.fixture
def copy_of(tmp_path):
    from tests.support import Sample

    return lambda name: Sample(name).copy(tmp_path / name)


@pytest.fixture
def healthy(copy_of):
    return copy_of("sd-lora-te")


@pytest.fixture
def broken(copy_of):
    """Its repair replaces, adds and removes files."""
    return copy_of("dblora-0.19.3-te")


@pytest.fixture(autouse=True)
def seeded():
    """So that no test's random model depends on the tests before it."""
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_checkpoint_chosen():
    """The hook remembers for the whole process which checkpoint `prepare_resume` chose."""
    from ckptfix.live.guard import latest

    vars(latest.CHOICE).update(vars(latest.ResumeChoice()))


@pytest.fixture(autouse=True)
def short_watch(monkeypatch):
    """ckptfix watches a fresh, damaged save to see whether it is still being written."""
    from ckptfix.store import activity

    monkeypatch.setattr(activity, "_WATCH", 0.05)


@pytest.fixture(scope="session")
def forks():
    """Run `ckptfix run` or `ckptfix verify` in a fork of a clean process that has imported the libraries already."""
    from tests.generated import processes

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), processes.import_for_forks) as clean:
        yield lambda *words, **variables: clean.submit(
            processes.ckptfix_in, Path.cwd(), os.environ | variables, *words
        ).result()


@pytest.fixture(autouse=True, scope="session")
def versions_are_read_once():
    from ckptfix.targets import libraries

    libraries._installed = functools.cache(libraries._installed)


@pytest.fixture(autouse=True, scope="module")
def frozen_heap(local_loras_load_offline):
    """The hook and verify search the heap, and libraries and earlier tests would be most of each search."""
    gc.collect()
    gc.freeze()
