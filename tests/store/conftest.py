import pytest

from tests.support import editing


@pytest.fixture
def small(broken):
    """`broken` with one attention block, for tests that repair it hundreds of times."""
    with editing(broken / "pytorch_lora_weights.bin") as weights:
        for key in list(weights)[8:]:
            del weights[key]
        weights.update({key: tensor.clone() for key, tensor in weights.items()})
    with editing(broken / "optimizer.bin") as optimizer:
        optimizer["state"] = {slot: optimizer["state"][slot] for slot in range(8)}
        optimizer["param_groups"][0]["params"] = list(range(8))
    return broken
