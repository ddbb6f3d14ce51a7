import gc

import pytest

from tests.live.guard.conftest import in_own_folder  # noqa: F401


@pytest.fixture(autouse=True)
def quick_collections():
    """Each `train` collects garbage, which takes longer than its steps if it goes through all that was imported."""
    gc.freeze()
    yield
    gc.unfreeze()
