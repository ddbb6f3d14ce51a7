import shutil
import sys
from pathlib import Path

import pytest

from tests.trainers.one_file import plain_script


@pytest.fixture
def out(tmp_path, monkeypatch):
    """The output folder of a plain run that stopped at step 4. The script is `train.py` in the current folder."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(plain_script.__file__, "train.py")
    plain_script.main([])
    return Path("out")


@pytest.fixture
def command():
    return ["--", sys.executable, "train.py", "--steps", "8", "--resume", "out/ckpt_4.pt"]
