from tests.live.guard.conftest import in_own_folder  # noqa: F401
