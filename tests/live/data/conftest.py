import pytest
from accelerate.state import AcceleratorState, GradientState

import ckptfix
from tests.live.data import train as script
from tests.live.guard.conftest import in_own_folder  # noqa: F401

# The hook's line ends with this if the run was stopped right at its save.
UNCHECKED = ". No later step is recorded to compare with, so any state that the script never saves is unchecked"


@pytest.fixture
def train():
    """The script in this process, which goes on from the newest checkpoint if there is one."""

    def run(*words, guard=True):
        words = ["--resume_from_checkpoint", "latest", *map(str, words)]
        try:
            return script.main(words, ckptfix.guard) if guard else script.main(words)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()

    return run


@pytest.fixture
def twin(train):
    """The run that was never stopped, with no hook."""
    return lambda *words: train(*words, "--output_dir", "twin", guard=False)
