"""Files that parse, and hold the wrong thing somewhere inside."""

import copy
import shutil

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import Report, Sample, contents

ODD_VALUES = [None, -1, 0, 2**70, float("nan"), "x", [], [None], {}, {1: 2}, (), (1,), {1}]
ODD_TENSORS = [torch.ones(()), torch.ones(0), torch.ones(3, 2), torch.ones(4, 8, dtype=torch.uint8), torch.ones(1) * 1j]
FILES = ["optimizer.bin", "scheduler.bin", "random_states_0.pkl", "pytorch_lora_weights.bin"]


@settings(max_examples=200)
@given(name=st.sampled_from(FILES), odd=st.sampled_from([*ODD_VALUES, *ODD_TENSORS, "delete"]), data=st.data())
def test_no_wrong_value_gives_a_traceback_or_a_half_repair(tmp_path, name, odd, data):
    shutil.rmtree(tmp_path / "run", ignore_errors=True)
    folder = Sample("dblora-0.19.3-te").copy(tmp_path / "run")
    value = holder = torch.load(folder / name, weights_only=False)
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 3))):
            break
        holder = holder[key]
    if isinstance(odd, str) and odd == "delete":
        del holder[key]
    else:
        holder[key] = copy.deepcopy(odd)
    torch.save(value, folder / name)

    before = contents(folder)
    if Report("repair", folder, "--lossy").exit_code:
        assert contents(folder) == before
    else:
        assert Report("inspect", folder).exit_code == 0
