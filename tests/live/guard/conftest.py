import sys

import pytest
from accelerate.state import AcceleratorState, GradientState

import ckptfix
from ckptfix.live.guard import deletions, patches
from tests.live.guard import train as script


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    # A new one would add another audit hook, which can't be removed and slows every later test.
    own_saves = patches._own_saves()
    vars(own_saves).update(vars(patches._own_saves.__wrapped__()), _is_listening=own_saves._is_listening)
    yield
    vars(deletions.KEPT).update(vars(deletions.Kept()))
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def train():
    """The script in this process. `guard` says where it calls ckptfix."""

    def run(*words, guard="before_prepare", lossy=False):
        calls = {guard: lambda accelerator: ckptfix.guard(accelerator, lossy=lossy)} if guard else {}
        try:
            return script.main([str(word) for word in words], **calls)[1]
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()

    return run
